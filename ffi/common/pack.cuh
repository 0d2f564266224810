// A few adjacent values, which move in wide memory accesses.

#pragma once

#include <utility>

#include "common/portable.h"

namespace jax_ops {

template <typename T, int N>
struct alignas(16) Pack {
  static_assert(N * sizeof(T) % 16 == 0 && N <= 4);
  static constexpr int kLength = N;

  T values[N];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ T operator[](int i) const { return values[i]; }

  // Value `i % N` for a run-time `i`, without moving the pack out of registers.
  __device__ T Select(int i) const {
    const auto pick = [](bool second, T x, T y) { return second ? y : x; };
    return pick(i & 1, pick(i & 2, values[0], values[2 % N]),
                pick(i & 2, values[1 % N], values[3 % N]));
  }

  // The values `f(0)` to `f(N - 1)`.
  template <typename F>
  __device__ static Pack Of(F f) {
    return Of(f, std::make_integer_sequence<int, N>());
  }

  __device__ void operator+=(const Pack& x) {
    *this = Of([&](int i) { return values[i] + x[i]; });
  }

  __device__ void AddMultiple(T factor, const Pack& x) {
    *this = Of([&](int i) { return MultiplyAdd(factor, x[i], values[i]); });
  }

  __device__ Pack operator*(T factor) const {
    return Of([&](int i) { return values[i] * factor; });
  }

  // It conjugates neither side.
  __device__ T Dot(const Pack& x, T sum = {}) const {
#pragma unroll
    for (int i = 0; i < N; ++i) sum = MultiplyAdd(values[i], x[i], sum);
    return sum;
  }

 private:
  template <typename F, int... kIndices>
  __device__ static Pack Of(F f, std::integer_sequence<int, kIndices...>) {
    return {{f(kIndices)...}};
  }
};

// `first` must be aligned to 16 bytes.
template <int N, typename T>
__device__ Pack<T, N>& PackAt(T* first) {
  return *static_cast<Pack<T, N>*>(__builtin_assume_aligned(first, 16));
}

template <int N, typename T>
__device__ Pack<T, N> PackAt(const T* first) {
  return *static_cast<const Pack<T, N>*>(__builtin_assume_aligned(first, 16));
}

// What one access moves: 16 bytes.
template <typename T>
inline constexpr int kChunkLength = 16 / sizeof(T);

template <typename T>
using Chunk = Pack<T, kChunkLength<T>>;

template <typename T>
__device__ decltype(auto) ChunkAt(T* first) {
  return PackAt<kChunkLength<T>>(first);
}

}  // namespace jax_ops
