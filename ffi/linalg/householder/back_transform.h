// The stage that applies a sequence of reflectors to vectors.

#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "linalg/arena.h"
#include "linalg/householder/panels.h"

namespace jax_ops::linalg::householder {

template <typename T>
struct BackTransform {
  int batch, n;

  // In Panels. A reflector need only be written to the end of the chunk that holds its last entry.
  Batched<T> reflectors;

  // [count, RowStride(n)], at most n unit vectors, padded with zeros. Reflector 0 acts first.
  Batched<T> vectors;
  int count;

  Batched<T> scratch;
  std::span<T> partial_sums;  // Lets a small batch's products be split over more blocks.

  // Enough for strips.h too.
  static int ScratchLength(int n);

  static int64_t PartialSumsLength(int batch, int n) {
    constexpr int64_t kEnoughToFillTheDevice = 512 * 64 * 64 / kParts<T>;
    return std::min(int64_t{batch} * n * n / 2, kEnoughToFillTheDevice);
  }

  cudaError_t Run(cudaStream_t stream) const;
};

}  // namespace jax_ops::linalg::householder
