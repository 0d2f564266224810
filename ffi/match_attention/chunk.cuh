// Sixteen bytes of a feature vector, which is what one lane loads and works on.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "match_attention/problem.h"

namespace jax_ops::match_attention {

template <int kSize>
struct Floats {
  float values[kSize];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  __device__ void AddMultiple(float factor, const Floats& x) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += factor * x[i];
  }
};

// Two adjacent values of type T.
template <typename T>
struct Pair;

template <>
struct Pair<float> {
  float2 both;

  __device__ static Pair Round(float x, float y) { return {{x, y}}; }
  __device__ float2 Widen() const { return both; }
  __device__ Pair SignOfMinus(Pair other) const {
    const auto sign = [](float a, float b) { return (a > b ? 1.f : 0.f) - (a < b ? 1.f : 0.f); };
    return {{sign(both.x, other.both.x), sign(both.y, other.both.y)}};
  }
};

template <>
struct Pair<__half> {
  __half2_raw both;

  __device__ static Pair Round(float x, float y) { return {__floats2half2_rn(x, y)}; }
  __device__ float2 Widen() const { return __half22float2(both); }
  __device__ Pair SignOfMinus(Pair other) const {
    const __half2 a = both, b = other.both;
    return {__hsub2(__hgt2(a, b), __hlt2(a, b))};
  }
};

template <>
struct Pair<__nv_bfloat16> {
  __nv_bfloat162_raw both;

  __device__ static Pair Round(float x, float y) { return {__floats2bfloat162_rn(x, y)}; }
  __device__ float2 Widen() const { return __bfloat1622float2(both); }
  __device__ Pair SignOfMinus(Pair other) const {
    const __nv_bfloat162 a = both, b = other.both;
    return {__hsub2(__hgt2(a, b), __hlt2(a, b))};
  }
};

template <typename T>
struct alignas(16) Chunk {
  static constexpr int kSize = 16 / sizeof(T);
  using Wide = Floats<kSize>;

  Pair<T> pairs[kSize / 2];

  // Through the read-only cache, for global memory that the kernel does not write.
  __device__ static Chunk Load(const Chunk* from) {
    return __builtin_bit_cast(Chunk, __ldg(reinterpret_cast<const uint4*>(from)));
  }

  __device__ void Store(Chunk* to) const {
    *reinterpret_cast<uint4*>(to) = __builtin_bit_cast(uint4, *this);
  }

  __device__ static Chunk Round(const Wide& x) {
    Chunk rounded;
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) rounded.pairs[i] = Pair<T>::Round(x[2 * i], x[2 * i + 1]);
    return rounded;
  }

  __device__ Wide Widen() const {
    Wide wide;
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      const float2 pair = pairs[i].Widen();
      wide[2 * i] = pair.x;
      wide[2 * i + 1] = pair.y;
    }
    return wide;
  }
};

// A window's weights in global memory move four at a time.
template <typename T>
struct alignas(4 * sizeof(T)) FourWeights {
  Pair<T> low, high;

  __device__ static FourWeights Load(const FourWeights* from) {
    using Bits = std::conditional_t<sizeof(T) == 2, uint2, uint4>;
    return __builtin_bit_cast(FourWeights, __ldg(reinterpret_cast<const Bits*>(from)));
  }

  __device__ static FourWeights Round(const Floats<4>& x) {
    return {Pair<T>::Round(x[0], x[1]), Pair<T>::Round(x[2], x[3])};
  }

  __device__ Floats<4> Widen() const {
    const float2 first = low.Widen(), second = high.Widen();
    return {first.x, first.y, second.x, second.y};
  }
};

// The chunks' share of the L1 distance, or of the dot product.
template <Similarity kSimilarity, int kSize>
__device__ float Measure(const Floats<kSize>& a, const Floats<kSize>& b) {
  const auto term = [&](int i) {
    return kSimilarity == Similarity::kL1 ? fabsf(a[i] - b[i]) : a[i] * b[i];
  };
  float sum = term(0);
#pragma unroll
  for (int i = 1; i < kSize; ++i) sum += term(i);
  return sum;
}

// The gradient in `own` of an unscaled score, -|own - other| or own . other.
template <Similarity kSimilarity, typename T>
__device__ auto Slope(const Chunk<T>& own, Chunk<T> other) {
  if constexpr (kSimilarity == Similarity::kL1) {
#pragma unroll
    for (int i = 0; i < Chunk<T>::kSize / 2; ++i) {
      other.pairs[i] = other.pairs[i].SignOfMinus(own.pairs[i]);
    }
  }
  return other.Widen();
}

}  // namespace jax_ops::match_attention
