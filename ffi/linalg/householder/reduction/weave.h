// How a woven leg lays a float32 matrix over a square of threads.
//
// Thread (p, q) has the entries (side i + p, side j + q) for i >= j, so all threads shrink alike.
// It takes them in *patches* of 4 x 4, and a *band* is a row of patches. The first bands are in
// registers, and the last, which die first, in shared memory.

#pragma once

#include <algorithm>

#include "linalg/householder/reduction/tiles.h"

namespace jax_ops::linalg::reduction {

struct Weave {
  static constexpr int kMostBands = 6, kHeldBands = 4, kHeldPatches = TileCount(kHeldBands);

  int side;  // 8 or 16

  JAX_OPS_PORTABLE constexpr int Threads() const { return side * side; }
  JAX_OPS_PORTABLE constexpr int BandRows() const { return 4 * side; }
  JAX_OPS_PORTABLE constexpr int Bands(int size) const { return CeilDiv(size, BandRows()); }
  JAX_OPS_PORTABLE constexpr int PatchEntries() const { return 16 * Threads(); }

  JAX_OPS_PORTABLE constexpr int SharedPatches(int size) const {
    return std::max(TileCount(Bands(size)) - kHeldPatches, 0);
  }

  // A small matrix has a kernel of its own, which needs fewer registers.
  JAX_OPS_PORTABLE constexpr int KernelBands(int size) const {
    return side == 8 && Bands(size) <= 2 ? 2 : kMostBands;
  }
  JAX_OPS_PORTABLE constexpr int MostResident(int bands) const {
    return bands == 2 ? 10 : 256 / Threads();
  }

  // The terms of an entry of A x that the warps leave.
  JAX_OPS_PORTABLE constexpr int PartialSums() const { return side / 2; }

  // Scalars, six vectors and the partial sums come before the patches.
  JAX_OPS_PORTABLE constexpr int FixedBytes(int bands) const {
    return 128 + (6 + PartialSums()) * bands * BandRows() * sizeof(float);
  }
  JAX_OPS_PORTABLE constexpr int SharedBytes(int size) const {
    return FixedBytes(KernelBands(size)) + SharedPatches(size) * PatchEntries() * sizeof(float);
  }
};

}  // namespace jax_ops::linalg::reduction
