// Four adjacent values, which move in one wide memory access.

#pragma once

#include "common/warp.cuh"

namespace jax_ops {

template <typename T>
struct alignas(16) Quad {
  T values[4];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ T operator[](int i) const { return values[i]; }

  // Value `i % 4` for a run-time `i`, without moving the quad out of registers.
  __device__ T Select(int i) const {
    const auto pick = [](bool second, T x, T y) { return second ? y : x; };
    return pick(i & 1, pick(i & 2, values[0], values[2]), pick(i & 2, values[1], values[3]));
  }

  // The values `f(0)` to `f(3)`.
  template <typename F>
  __device__ static Quad Of(F f) {
    return {f(0), f(1), f(2), f(3)};
  }

  __device__ void operator+=(const Quad& x) {
    *this = Of([&](int i) { return values[i] + x[i]; });
  }

  __device__ void AddMultiple(T factor, const Quad& x) {
    *this = Of([&](int i) { return values[i] + factor * x[i]; });
  }

  __device__ Quad operator*(T factor) const {
    return Of([&](int i) { return values[i] * factor; });
  }

  __device__ T Dot(const Quad& x, T sum = 0) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += values[i] * x[i];
    return sum;
  }
};

// `first` must be aligned to 16 bytes.
template <typename T>
__device__ Quad<T>& QuadAt(T* first) {
  return *static_cast<Quad<T>*>(__builtin_assume_aligned(first, 16));
}

template <typename T>
__device__ Quad<T> QuadAt(const T* first) {
  return *static_cast<const Quad<T>*>(__builtin_assume_aligned(first, 16));
}

// Sums `x` over the four lanes that differ in two bits, and gives each the entry that those bits
// spell. That takes three shuffles, where giving all to all takes eight.
template <int kLowBit, int kHighBit = 2 * kLowBit>
__device__ float SumAndDeal(const Quad<float>& x) {
  const float even = Trade(x[0], x[2], kHighBit), odd = Trade(x[1], x[3], kHighBit);
  return Trade(even, odd, kLowBit);
}

}  // namespace jax_ops
