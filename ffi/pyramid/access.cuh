// Moves four adjacent values between memory, in any supported dtype, and float32 registers.

#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "common/async_copy.cuh"
#include "common/mma.cuh"
#include "common/quad.cuh"
#include "pyramid/problem.h"

namespace jax_ops::pyramid {
enum class BFloat16 : uint16_t {};
}

template <>
inline constexpr jax_ops::Dtype jax_ops::kDtypeOf<jax_ops::pyramid::BFloat16> =
    jax_ops::Dtype::kBfloat16;

namespace jax_ops::pyramid {

using Floats = Quad<float>;

// This block's example, from its row `row` of `length` values on.
template <typename T = float>
__device__ T* Row(const Arrays& batch, int64_t row = 0, int length = 0) {
  return reinterpret_cast<T*>(batch.first + blockIdx.y * batch.stride) + row * length;
}

// `rows` rows of `length` values further on in global memory. Left to itself, the compiler adds
// up every offset anew, in 64 bits.
template <typename T>
__device__ T* Below(T* first, unsigned rows, unsigned length) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(rows), "r"(length * unsigned{sizeof(T)}));
  __builtin_assume(__isGlobal(first));
  return first;
}

__device__ inline float Widen(float x) { return x; }
__device__ inline float Widen(BFloat16 x) {
  return __uint_as_float(static_cast<uint32_t>(x) << 16);
}

// Loads the first `count` of four values, and gives zeros for the rest. If `kWhole`, rows are whole
// aligned quads, so that any positive count means all four.
template <bool kWhole = true, typename T>
__device__ Floats Load(const T* from, int count = 4) {
  if constexpr (!kWhole) {
    return Floats::Of([&](int i) { return i < count ? Widen(from[i]) : 0.0f; });
  } else if constexpr (std::is_same_v<T, float>) {
    float4 x = {};
    if (count > 0) x = *reinterpret_cast<const float4*>(from);
    return {x.x, x.y, x.z, x.w};
  } else {
    uint2 x = {};
    if (count > 0) x = *reinterpret_cast<const uint2*>(from);
    return {__uint_as_float(x.x << 16), __uint_as_float(x.x & 0xffff0000),
            __uint_as_float(x.y << 16), __uint_as_float(x.y & 0xffff0000)};
  }
}

// A Load that is waited for only where its values are used.
template <bool kWhole, typename T>
class Fetched {
 public:
  Fetched() = default;
  __device__ Fetched(const T* from, int count) {
    if constexpr (kIsPacked) {
      bits_ = count > 0 ? *reinterpret_cast<const uint2*>(from) : uint2{};
    } else {
      bits_ = Load<kWhole>(from, count);
    }
  }

  __device__ Floats operator*() const {
    if constexpr (kIsPacked) {
      return Load(reinterpret_cast<const T*>(&bits_));
    } else {
      return bits_;
    }
  }

 private:
  static constexpr bool kIsPacked = kWhole && std::is_same_v<T, BFloat16>;
  std::conditional_t<kIsPacked, uint2, Floats> bits_;
};

// The blocks along x ask L2 for the first `bytes` of their example.
__device__ inline void PrefetchTogether(const Arrays& batch, uint32_t bytes) {
#pragma unroll 1
  for (uint32_t line = blockIdx.x * blockDim.x + threadIdx.x; line < CeilDiv(bytes, 128);
       line += gridDim.x * blockDim.x)
    PrefetchToL2(Row<std::byte>(batch) + 128 * line);
}

template <bool kWhole = true, typename T>
__device__ void Store(T* to, const Floats& x, int count = 4) {
  if constexpr (!kWhole) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i >= count) continue;
      if constexpr (std::is_same_v<T, float>) {
        to[i] = x[i];
      } else {
        to[i] = static_cast<BFloat16>(RoundPair<__nv_bfloat16>(x[i], 0));
      }
    }
  } else if constexpr (std::is_same_v<T, float>) {
    if (count > 0) *reinterpret_cast<float4*>(to) = {x[0], x[1], x[2], x[3]};
  } else if (count > 0) {
    *reinterpret_cast<uint2*>(to) = {RoundPair<__nv_bfloat16>(x[0], x[1]),
                                     RoundPair<__nv_bfloat16>(x[2], x[3])};
  }
}

// Four ranks by four channels of one cell's matrix.
struct Tile {
  Floats rows[4];

  // `ranks` and `count` are what is left of the matrix, down and across, from its entry `to` on.
  template <bool kWhole, typename T>
  __device__ void Write(T* to, int channels, int ranks, int count) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) Store<kWhole>(to + i * channels, rows[i], i < ranks ? count : 0);
  }

  __device__ void Scale(const Floats& decay) {
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = rows[i] * decay[i];
  }

  __device__ void AddOuter(const Floats& query, const Floats& value) {
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i].AddMultiple(query[i], value);
  }

  __device__ void AddReadTo(Floats& context, const Floats& query) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) context.AddMultiple(query[i], rows[i]);
  }
};

// A Tile on its way.
template <bool kWhole, typename T>
class FetchedTile {
 public:
  FetchedTile() = default;
  __device__ FetchedTile(const T* from, unsigned channels, int ranks, int count) {
#pragma unroll
    for (int i = 0; i < 4; ++i) rows_[i] = {from + i * channels, i < ranks ? count : 0};
  }

  __device__ Tile operator*() const { return {*rows_[0], *rows_[1], *rows_[2], *rows_[3]}; }

 private:
  Fetched<kWhole, T> rows_[4];
};

__device__ inline float DecayOf(const Bank& bank, int rank) {
  return Row(bank.decay)[min(rank, bank.decays - 1)];
}

// The types of a kernel's banks, and of its values and contexts.
template <typename BankType, typename VectorType, bool kWholeQuads>
struct Format {
  using Stored = BankType;
  using Vector = VectorType;
  using BankTile = FetchedTile<kWholeQuads, BankType>;
  static constexpr bool kWhole = kWholeQuads;
  // Then banks, values, queries and their cotangents are all exact in TF32.
  static constexpr bool kIsHalf = std::is_same_v<BankType, BFloat16>;
};

// Calls `worker` with the step's Format.
template <typename Worker>
cudaError_t WithFormat(const Step& step, Worker worker) {
  const auto with = [&]<typename Stored, typename Vector>() {
    if (step.channels % 4) return worker(Format<Stored, Vector, false>());
    return worker(Format<Stored, Vector, true>());
  };
  if (step.bank_dtype == Dtype::kBfloat16) return with.template operator()<BFloat16, BFloat16>();
  return WithType<float, BFloat16>(step.vector_dtype, [&]<typename Vector>() {
    return with.template operator()<float, Vector>();
  });
}

}  // namespace jax_ops::pyramid
