// Reductions over adjacent lanes. The whole warp must call them, and every lane gets the result.

#pragma once

namespace jax_ops {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xffffffff;

__device__ inline int Lane() { return threadIdx.x % kWarpSize; }

// The shuffle tells the compiler that branches on the result do not split the warp.
__device__ inline int WarpIndex() { return __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0); }

template <int kLanes = kWarpSize, typename T>
__device__ T SumOverLanes(T x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    x += __shfl_xor_sync(kWholeWarp, x, distance);
  return x;
}

// Sums two values over two lanes that are `distance` apart. Unlike the other reductions, it gives
// the lower lane only the first sum, and the upper the second.
__device__ inline float Trade(float first, float second, int distance) {
  const bool is_upper = threadIdx.x & distance;
  return (is_upper ? second : first) +
         __shfl_xor_sync(kWholeWarp, is_upper ? first : second, distance);
}

template <int kLanes = kWarpSize, typename T>
__device__ T MaxOverLanes(T x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    const T other = __shfl_xor_sync(kWholeWarp, x, distance);
    x = other > x ? other : x;
  }
  return x;
}

}  // namespace jax_ops
