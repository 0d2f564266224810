// The arrays that pass between the stages of the large solver.

#pragma once

#include <algorithm>

#include "linalg/householder/back_transform.h"
#include "linalg/householder/reduction/reduction.h"
#include "linalg/tridiagonal/stages.h"

namespace jax_ops::linalg::eigh {

template <typename T>
struct Workspace {
  using Real = RealOf<T>;

  Batched<Real> largest;  // The largest magnitude in the input.
  Batched<Status> status;
  Batched<Real> diagonal, off;
  Batched<T> upper, phases;  // For real matrices, `off` and nothing.
  reduction::Workspace<T> reduction;

  // In turn: the tiles, one of divide and conquer's buffers, and the back-transform's scratch.
  Batched<T> spare;

  // The rest is null without eigenvectors.
  Batched<T> reflectors;
  Batched<T> vectors;  // Divide and conquer's other buffer, then the eigenvectors in rows.
  tridiagonal::Records<Real> records;
  std::span<T> partial_sums;
  Batched<int> order;  // The rows of the tridiagonal matrix's eigenvectors, by ascending value.

  Workspace(Arena& arena, int n, int wanted_vectors) : reduction(arena, n) {
    const int stride = RowStride(n), lines = CeilDiv(n, reduction::kTileSide<T>);
    const int tiles = reduction::TileCount(lines) * reduction::kTileEntries<T>;
    arena.Carve(1, largest, status);
    arena.Carve(stride, diagonal, off);
    if constexpr (kIsComplex<T>) {
      arena.Carve(stride, upper, phases);
    } else {
      upper = off;
    }
    if (wanted_vectors == 0) {
      arena.Carve(tiles, spare);
      return;
    }
    const int real_square = n * stride / kParts<T>;
    const int scratch = householder::BackTransform<T>::ScratchLength(n);
    arena.Carve(RoundUp(std::max({tiles, real_square, scratch}), 32), spare);
    arena.Carve(householder::Panels<T>{n}.Entries(), reflectors);
    arena.Carve(std::max(real_square, wanted_vectors * stride), vectors);
    records = {arena, n};
    const size_t sums = householder::BackTransform<T>::PartialSumsLength(arena.batch(), n);
    if (T* first = arena.Take<T>(sums)) partial_sums = {first, sums};
    arena.Carve(stride, order);
  }
};

}  // namespace jax_ops::linalg::eigh
