// A step of a float64 product, on the double-precision tensor cores.

#pragma once

#include "common/mma.cuh"
#include "common/pack.cuh"
#include "common/warp.cuh"

namespace jax_ops::product {

// Summing each step from zero rounds the total far less often, but takes more registers.
template <bool kAddsStepsApart>
struct DoubleSteps {
  using Real = double;
  using Staged = double;
  static constexpr int kDepth = 16;
  static constexpr int kTallWarpRows = 64, kSquareResident = kAddsStepsApart ? 2 : 3;

  // Half a warp reads four entries from each of four rows, which then lie in different banks.
  static constexpr int Stride(int columns) { return columns + 4; }

  __device__ static int SpreadRow(int row) { return row; }

  template <int kColumns>
  __device__ static void Stage(double* to, const Chunk<double>& entries, bool wanted) {
    ChunkAt(to) = Chunk<double>::Of([&](int c) { return wanted ? entries[c] : 0; });
  }

  template <typename Left, typename Right, int kStrips>
  __device__ static void Multiply(const double* tiles, int row, int column,
                                  double (&sums)[kStrips][4][4]) {
    if constexpr (!kAddsStepsApart) {
      Accumulate<Left, Right>(tiles, row, column, sums);
    } else {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        double step[1][4][4] = {};
        Accumulate<Left, Right>(tiles, row + 16 * strip, column, step);
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[strip][i / 4][i % 4] += step[0][i / 4][i % 4];
      }
    }
  }

 private:
  template <typename Left, typename Right, int kStrips>
  __device__ static void Accumulate(const double* tiles, int row, int column,
                                    double (&sums)[kStrips][4][4]) {
#pragma unroll
    for (int k = 0; k < kDepth; k += 4) {
      double right[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) right[j] = Load<Right>(tiles + Left::kSize, column + 8 * j, k);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const double upper = Load<Left>(tiles, row + 16 * strip, k);
        const double lower = Load<Left>(tiles, row + 16 * strip + 8, k);
#pragma unroll
        for (int j = 0; j < 4; ++j) MultiplyDoubles(sums[strip][j], upper, lower, right[j]);
      }
    }
  }

  // This lane's entry of the 8 x 4 at `offset` along the extent and `k` along the depth.
  template <typename Tile>
  __device__ static double Load(const double* tile, int offset, int k) {
    offset += Line(), k += Lane() % 4;
    return tile[Tile::kDepthInRows ? offset * Tile::kStride + k : k * Tile::kStride + offset];
  }
};

}  // namespace jax_ops::product
