// Reductions over adjacent lanes. The whole warp must call them, and every lane gets the result.

#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace jax_ops {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xffffffff;

__device__ inline int Lane() { return threadIdx.x % kWarpSize; }

// The shuffle tells the compiler that branches on the result do not split the warp.
__device__ inline int WarpIndex() { return __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0); }

// The bytes of `x` as another type.
template <typename To, typename From>
__device__ __forceinline__ To Reinterpret(const From& x) {
  static_assert(sizeof(To) == sizeof(From));
  To same;
  memcpy(&same, &x, sizeof(To));
  return same;
}

// Extends `shuffle` from numbers to records.
template <typename T, typename Shuffle>
__device__ __forceinline__ T ShuffleWords(const T& x, Shuffle shuffle) {
  if constexpr (std::is_arithmetic_v<T>) {
    return shuffle(x);
  } else {
    struct Words {
      uint32_t each[sizeof(T) / 4];
    };
    Words words = Reinterpret<Words>(x);
#pragma unroll
    for (uint32_t& word : words.each) word = shuffle(word);
    return Reinterpret<T>(words);
  }
}

// The `x` of one lane among each `kLanes` adjacent ones.
template <int kLanes = kWarpSize, typename T>
__device__ __forceinline__ T FromLane(const T& x, int lane) {
  return ShuffleWords(x, [&](auto word) { return __shfl_sync(kWholeWarp, word, lane, kLanes); });
}

// The `x` of the lane whose number differs in the bits of `distance`.
template <typename T>
__device__ __forceinline__ T FromPartner(const T& x, int distance) {
  return ShuffleWords(x, [&](auto word) { return __shfl_xor_sync(kWholeWarp, word, distance); });
}

template <int kLanes = kWarpSize, typename T>
__device__ T SumOverLanes(T x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) x += FromPartner(x, distance);
  return x;
}

// The same over a power of two of lanes that is known only at run time.
template <typename T>
__device__ T SumOverSomeLanes(T x, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) x += FromPartner(x, distance);
  return x;
}

// Sums two values over two lanes that are `distance` apart. Unlike the other reductions, it gives
// the lower lane only the first sum, and the upper the second.
template <typename T>
__device__ T Trade(T first, T second, int distance) {
  const bool is_upper = threadIdx.x & distance;
  return (is_upper ? second : first) + FromPartner(is_upper ? first : second, distance);
}

template <int kLanes = kWarpSize, typename T>
__device__ T MaxOverLanes(T x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    const T other = FromPartner(x, distance);
    x = other > x ? other : x;
  }
  return x;
}

}  // namespace jax_ops
