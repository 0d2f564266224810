// A warpgroup's products with a tile: on Hopper's warpgroup instruction, or else on the
// warp's. Both lay their registers out in the same way.

#pragma once

#include <cstdint>
#include <type_traits>

#include "common/mma.cuh"
#include "kv_cache/blocked/tile.cuh"

namespace jax_ops::kv_cache::blocked {

// A square of halves as a left operand: four registers for each 16 of its columns.
struct Weights {
  uint32_t steps[4][4];

  __device__ uint32_t& Pair(int i) { return steps[i / 4][i % 4]; }
};

template <typename T>
__device__ __forceinline__ Weights Rounded(const Square& square) {
  Weights left;
#pragma unroll
  for (int i = 0; i < 16; ++i)
    left.Pair(i) = RoundPair<T>(square.entries[2 * i], square.entries[2 * i + 1]);
  return left;
}

#if JAX_OPS_HAS_WARPGROUPS

// Eight rows take 64 chunks, whether they lie along the depth or across it.
inline constexpr uint32_t kEightRows = 64, kHighWord = kEightRows | 1 << 30;

__device__ __forceinline__ uint32_t Descriptor(const void* tile, int chunks) {
  return uint32_t(__cvta_generic_to_shared(tile)) / 16 + (kEightRows << 16) + chunks;
}

// Step `step` of the depth, against one panel.
template <typename T, int kDim>
__device__ __forceinline__ void StartStep(Square& sums, const uint32_t (&left)[4],
                                          Tile<kDim>& right, int panel, int step) {
  const int offset = panel * 8 * kEightRows + 2 * step * kEightRows;
  warpgroup::StartStep<T, false, true, kHighWord>(sums.entries, left, Descriptor(&right, offset));
}

// dots = left right^T
template <typename T, int kDim>
__device__ __forceinline__ void StartDots(Square& dots, Tile<kDim>& left, Tile<kDim>& right) {
  warpgroup::StartSharedStep<T, false, kHighWord>(dots.entries, Descriptor(&left, 0),
                                                  Descriptor(&right, 0));
#pragma unroll
  for (int i = 1; i < kDim / 16; ++i) {
    const int offset = i / 4 * 8 * kEightRows + i % 4 * 2;
    warpgroup::StartSharedStep<T, true, kHighWord>(dots.entries, Descriptor(&left, offset),
                                                   Descriptor(&right, offset));
  }
}

// Keeps the compiler from moving work on these registers past here.
__device__ __forceinline__ void Hold(Square& square) {
#pragma unroll
  for (float& x : square.entries) asm volatile("" : "+f"(x)::"memory");
}

template <int kCount>
__device__ __forceinline__ void Hold(Square (&squares)[kCount]) {
#pragma unroll
  for (Square& square : squares) Hold(square);
}

__device__ __forceinline__ void Hold(Weights& left) {
#pragma unroll
  for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(left.Pair(i))::"memory");
}

// Runs the products that `start` starts, which use just these registers. It must not branch.
template <typename Start, typename... Registers>
__device__ __forceinline__ void Multiply(Start start, Registers&... registers) {
  (Hold(registers), ...);
  warpgroup::BeginSteps();
  start();
  warpgroup::AwaitSteps();
  (Hold(registers), ...);
}

#else

template <typename T, bool kTransposed = false, int kDim>
__device__ __forceinline__ void StartStep(Square& sums, const uint32_t (&left)[4],
                                          Tile<kDim>& right, int panel, int step) {
  const int lane = Lane();
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    const uint4& chunk =
        kTransposed
            ? right.At(16 * part + lane / 16 * 8 + lane % 8, 8 * panel + 2 * step + lane / 8 % 2)
            : right.At(16 * step + lane % 16, 8 * panel + 2 * part + lane / 16);
    uint32_t pairs[4];
    LoadFragments<!kTransposed>(pairs, reinterpret_cast<const uint16_t*>(&chunk));
    float (*fours)[4] = reinterpret_cast<float (*)[4]>(sums.entries + 8 * part);
    MultiplyFragments<T>(fours[0], left, pairs[0], pairs[1]);
    MultiplyFragments<T>(fours[1], left, pairs[2], pairs[3]);
  }
}

template <typename T, int kDim>
__device__ __forceinline__ void StartDots(Square& dots, Tile<kDim>& left, Tile<kDim>& right) {
  dots = {};
  const int row = (Square::Row(0) & -16) + Lane() % 16;
#pragma unroll
  for (int i = 0; i < kDim / 16; ++i) {
    uint32_t pairs[4];
    LoadFragments<false>(pairs,
                         reinterpret_cast<const uint16_t*>(&left.At(row, 2 * i + Lane() / 16)));
    StartStep<T, true>(dots, pairs, right, i / 4, i % 4);
  }
}

template <typename Start, typename... Registers>
__device__ __forceinline__ void Multiply(Start start, Registers&...) {
  start();
}

#endif

// sums += weights right
template <typename T, int kDim>
__device__ __forceinline__ void StartWeightedSums(Square (&sums)[kDim / kSide],
                                                  const Weights& weights, Tile<kDim>& right) {
#pragma unroll
  for (int i = 0; i < kDim / 16; ++i)
    StartStep<T>(sums[i / 4], weights.steps[i % 4], right, i / 4, i % 4);
}

// Zero, or NaN if some entry is not finite.
template <int kCount>
__device__ __forceinline__ float ZeroIfFinite(const Square (&squares)[kCount]) {
  float zero = 0;
#pragma unroll
  for (int i = 0; i < 32 * kCount; ++i) zero = fmaf(squares[i / 32].entries[i % 32], 0, zero);
  return zero;
}

}  // namespace jax_ops::kv_cache::blocked
