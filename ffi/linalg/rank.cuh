// Sorting by counting: each thread finds the place of its own value.

#pragma once

#include "common/warp.cuh"
#include "linalg/scalar.h"

namespace jax_ops::linalg {

// An integer that orders as its real does. It orders NaN too, so ranks are always a permutation.
template <typename Real>
using Key = typename Traits<Real>::Bits;

template <typename Real>
inline constexpr Key<Real> kTopBit = Key<Real>{1} << (8 * sizeof(Real) - 1);

template <typename Real>
__device__ Key<Real> OrderKey(Real x) {
  const auto bits = Reinterpret<Key<Real>>(x);
  return bits & kTopBit<Real> ? ~bits : bits | kTopBit<Real>;
}

template <typename Real>
__device__ Real FromOrderKey(Key<Real> key) {
  return Reinterpret<Real>(key & kTopBit<Real> ? key ^ kTopBit<Real> : ~key);
}

// How many of the keys go before `own`, which stands at `index` and so may lie outside them. Equal
// keys keep their order.
template <typename Key>
__device__ int CountBefore(const Key* keys, int count, Key own, int index) {
  int rank = 0;
#pragma unroll 8
  for (int j = 0; j < min(index, count); ++j) rank += keys[j] <= own;
#pragma unroll 8
  for (int j = count - 1; j > max(index, -1); --j) rank += keys[j] < own;
  return rank;
}

// The place of `values[index]` in ascending order. The whole block must call it.
template <typename Real>
__device__ int RankInBlock(const Real* values, int count, int index) {
  constexpr int kStaged = 1024;
  __shared__ Key<Real> keys[kStaged];
  const Key<Real> own = OrderKey(values[index]);
  int rank = 0;
  for (int first = 0; first < count; first += kStaged) {
    const int staged = min(count - first, kStaged);
    if (first > 0) __syncthreads();
    for (int j = threadIdx.x; j < staged; j += blockDim.x) keys[j] = OrderKey(values[first + j]);
    __syncthreads();
    rank += CountBefore(keys, staged, own, index - first);
  }
  return rank;
}

}  // namespace jax_ops::linalg
