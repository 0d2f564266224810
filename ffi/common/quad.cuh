// Four adjacent values.

#pragma once

#include "common/pack.cuh"
#include "common/warp.cuh"

namespace jax_ops {

template <typename T>
using Quad = Pack<T, 4>;

// `first` must be aligned to 16 bytes.
template <typename T>
__device__ decltype(auto) QuadAt(T* first) {
  return PackAt<4>(first);
}

// Sums `x` over the four lanes that differ in two bits, and gives each the entry that those bits
// spell. That takes three shuffles, where giving all to all takes eight.
template <int kLowBit, int kHighBit = 2 * kLowBit, typename T>
__device__ T SumAndDeal(const Quad<T>& x) {
  const T even = Trade(x[0], x[2], kHighBit), odd = Trade(x[1], x[3], kHighBit);
  return Trade(even, odd, kLowBit);
}

}  // namespace jax_ops
