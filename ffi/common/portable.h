// Helpers for code that compiles for both the host and the device.

#pragma once

#ifdef __CUDACC__
#define JAX_OPS_PORTABLE __host__ __device__ __forceinline__
#else
#define JAX_OPS_PORTABLE inline
#endif

namespace jax_ops {

template <typename A, typename B>
JAX_OPS_PORTABLE constexpr auto CeilDiv(A a, B b) {
  return (a + b - 1) / b;
}

template <typename A, typename B>
JAX_OPS_PORTABLE constexpr auto RoundUp(A a, B b) {
  return CeilDiv(a, b) * b;
}

// Types for which this is not one instruction overload it.
template <typename T>
JAX_OPS_PORTABLE T MultiplyAdd(T a, T b, T sum) {
  return sum + a * b;
}

// Calls `worker.operator()<N>()` for the run-time `n`, which must lie in [First, Last].
template <int First, int Last, typename Worker>
auto DispatchSize(int n, Worker&& worker) {
  if constexpr (First < Last) {
    if (n > First) return DispatchSize<First + 1, Last>(n, worker);
  }
  return worker.template operator()<First>();
}

}  // namespace jax_ops
