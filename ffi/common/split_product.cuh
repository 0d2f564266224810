// A step of a product of float32 accuracy, on the half-precision tensor cores.
//
// Each operand is split into a high and a low half as it is staged, and three of the four products
// of halves are taken. Tensor cores truncate as they add, so their sums cover 32 terms and are then
// added up in ordinary registers. Operands must be below 64 in magnitude; their error is 2^-23 of
// each entry or 2^-35, whichever is larger.

#pragma once

#include <cstdint>

#include "common/mma.cuh"
#include "common/pack.cuh"
#include "common/warp.cuh"

namespace jax_ops::product {

// Lifts the low halves of small entries out of the subnormal range.
inline constexpr float kLift = 1024;

struct SplitSteps {
  using Real = float;
  using Staged = uint16_t;
  static constexpr int kDepth = 32;
  static constexpr int kTallWarpRows = 32, kSquareResident = 3;

  // A row holds its high halves, its low halves and padding.
  static constexpr int Stride(int columns) { return 2 * columns + 8; }

  // Short rows that are stored together lie four apart, and so in different banks.
  __device__ static int SpreadRow(int row) { return (row & ~7) | (row & 1) << 2 | (row & 6) >> 1; }

  template <int kColumns>
  __device__ static void Stage(uint16_t* to, const Chunk<float>& entries, bool wanted) {
    Chunk<float> x = entries * (wanted ? kLift : 0.0f);
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      *reinterpret_cast<uint2*>(to + part * kColumns) = {TakeHalves(x[0], x[1]),
                                                         TakeHalves(x[2], x[3])};
    }
  }

  template <typename Left, typename Right, int kStrips>
  __device__ static void Multiply(const uint16_t* tiles, int row, int column,
                                  float (&sums)[kStrips][4][4]) {
    constexpr int kHigh = 0, kLow = 1;
    uint32_t right[2][2][2][4];  // [part][half of the depth][half of the columns]
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Load<Right, false>(right[i / 4][i / 2 % 2][i % 2], tiles + Left::kSize, i / 4,
                         column + i % 2 * 16, i / 2 % 2 * 16);
    }
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      uint32_t left[2][2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        Load<Left, true>(left[i / 2][i % 2], tiles, i / 2, row + strip * 16, i % 2 * 16);
      float step[4][4] = {};
      const auto add = [&](int left_part, int right_part) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int half = i / 4, j = i % 4;
          const uint32_t* b = right[right_part][half][j / 2] + j % 2 * 2;
          MultiplyFragments<__half>(step[j], left[left_part][half], b[0], b[1]);
        }
      };
      add(kLow, kHigh);
      add(kHigh, kLow);
      add(kHigh, kHigh);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        sums[strip][i / 4][i % 4] += step[i / 4][i % 4] * (1 / (kLift * kLift));
    }
  }

 private:
  // The 16 x 16 halves at `offset` along the extent and `k` along the depth, as four 8 x 8 matrices
  // in the order that a left operand needs, or a right one.
  template <typename Tile, bool kLeft>
  __device__ static void Load(uint32_t (&to)[4], const uint16_t* tile, int part, int offset,
                              int k) {
    const int lane = Lane(), inner = lane & 8, outer = lane / 16 * 8;
    offset += kLeft ? inner : outer;
    k += kLeft ? outer : inner;
    const int row = (Tile::kDepthInRows ? offset : k) + lane % 8;
    const int column = Tile::kDepthInRows ? k : offset;
    LoadFragments<!Tile::kDepthInRows>(to,
                                       tile + row * Tile::kStride + part * Tile::kColumns + column);
  }
};

}  // namespace jax_ops::product
