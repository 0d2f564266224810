// A matrix in memory, row by row.

#pragma once

#include "common/pack.cuh"

namespace jax_ops {

// Rows start at multiples of 16 bytes, and there are at most 2^32 entries. It is also the plainest
// operand of a product.
template <typename T>
struct MatrixView {
  T* first;
  int stride;

  __device__ T* At(int row, int column) const { return first + unsigned(row) * stride + column; }
  __device__ MatrixView From(int column) const { return {first + column, stride}; }
  __device__ Chunk<T> Fetch(int row, int column) const { return ChunkAt(At(row, column)); }
  __device__ static Chunk<T> Entries(const Chunk<T>& fetched) { return fetched; }
};

}  // namespace jax_ops
