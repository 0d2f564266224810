// Matrix products of float32 accuracy on the half-precision tensor cores.
//
// Each operand is split into a high and a low half as it is staged, and three of the four products
// of halves are taken. Tensor cores truncate as they add, so their sums cover 32 terms and are then
// added up in ordinary registers. Operands must be below 64 in magnitude; their error is 2^-23 of
// each entry or 2^-35, whichever is larger.
//
// A `Product` is constructed in each block from the launch's argument, and finds its matrices with
// blockIdx.y and blockIdx.z. It has:
//   rows, columns, depth   the sizes, which may be below the launch's
//   left                   an operand [rows, depth]
//   right                  an operand [depth, columns], or [columns, depth] if kRightTransposed
//   result                 a MatrixView [rows, columns], which is added to if kAccumulates
// An operand's Fetch(row, column) starts to load four entries of a row, and Entries(fetched) gives
// them. Rows are read and written in whole quads. Past `depth`, such a quad must be finite, and
// zero in one operand if both hold the depth along their rows.

#pragma once

#include <cstdint>
#include <utility>

#include "common/launch.cuh"
#include "common/mma.cuh"
#include "common/portable.h"
#include "common/quad.cuh"
#include "common/warp.cuh"

namespace jax_ops {

struct MatrixView {
  float* first;
  int stride;

  __device__ float* At(int row, int column) const { return first + (row * stride + column); }
  __device__ Quad<float> Fetch(int row, int column) const { return QuadAt(At(row, column)); }
  __device__ static Quad<float> Entries(const Quad<float>& fetched) { return fetched; }
};

namespace split_product {

inline constexpr int kStepDepth = 32;
inline constexpr int kWarpSide =
    32;  // A warp computes a square of the result, in strips of 16 rows.
inline constexpr int kStrips = kWarpSide / 16;

// Lifts the low halves of small entries out of the subnormal range.
inline constexpr float kLift = 1024;

// One operand's tile for one step of the depth, on its way from global to shared memory.
// `kExtent` is its size along the result's axis.
template <typename Operand, int kExtent, bool kDepthInRows, int kThreads>
class StagedTile {
 public:
  static constexpr int kRows = kDepthInRows ? kExtent : kStepDepth;
  static constexpr int kColumns = kDepthInRows ? kStepDepth : kExtent;
  static constexpr int kStride = 2 * kColumns + 8;  // High halves, low halves, padding.
  static constexpr int kHalves = kRows * kStride;

  __device__ StagedTile(const Operand& operand, int first, int extent, int depth)
      : operand_(operand), first_(first), extent_(extent), depth_(depth) {}

  // Reads past an edge are moved inside it: they reach no result, or are multiplied by zero.
  __device__ void Fetch(int k) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const int row =
          kDepthInRows ? min(first_ + Row(i), extent_ - 1) : min(k + Row(i), depth_ - 1);
      const int column =
          kDepthInRows ? min(k + Column(), depth_ - 1) : min(first_ + Column(), extent_ - 1);
      fetched_[i] = operand_.Fetch(row, column & ~3);
    }
  }

  __device__ void Split(int k, uint16_t* tile) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const bool inside = k + (kDepthInRows ? Column() : Row(i)) < depth_;
      Quad<float> x = operand_.Entries(fetched_[i]) * (inside ? kLift : 0.0f);
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        *reinterpret_cast<uint2*>(tile + Row(i) * kStride + part * kColumns + Column()) = {
            TakeHalves(x[0], x[1]), TakeHalves(x[2], x[3])};
      }
    }
  }

  // The 16 x 16 halves at `offset` along the extent and `k` along the depth, as four 8 x 8 matrices
  // in the order that a left operand needs, or a right one.
  template <bool kLeft>
  __device__ static void Load(uint32_t (&to)[4], const uint16_t* tile, int part, int offset,
                              int k) {
    const int lane = Lane(), inner = lane & 8, outer = lane / 16 * 8;
    offset += kLeft ? inner : outer;
    k += kLeft ? outer : inner;
    const int row = (kDepthInRows ? offset : k) + lane % 8, column = kDepthInRows ? k : offset;
    LoadFragments<!kDepthInRows>(to, tile + row * kStride + part * kColumns + column);
  }

 private:
  static constexpr int kThreadsPerRow = kColumns / 4;
  static constexpr int kQuads = kRows * kThreadsPerRow / kThreads;

  __device__ static int Column() { return threadIdx.x % kThreadsPerRow * 4; }

  __device__ static int Row(int i) {
    int row = threadIdx.x / kThreadsPerRow;
    // Short rows that are stored together lie four apart, and so in different banks.
    if (kDepthInRows) row = (row & ~7) | (row & 1) << 2 | (row & 6) >> 1;
    return row + i * (kThreads / kThreadsPerRow);
  }

  const Operand& operand_;
  const int first_, extent_, depth_;
  decltype(std::declval<Operand>().Fetch(0, 0)) fetched_[kQuads];
};

// A block's share of the result, and the blocks on each multiprocessor.
template <int Rows, int Columns, int Resident>
struct Tiling {
  static constexpr int kRows = Rows, kColumns = Columns, kResident = Resident;
  static constexpr int kThreads = Rows / kWarpSide * (Columns / kWarpSide) * kWarpSize;

  template <typename Product>
  using Left = StagedTile<decltype(Product::left), kRows, true, kThreads>;
  template <typename Product>
  using Right = StagedTile<decltype(Product::right), kColumns, Product::kRightTransposed, kThreads>;
};

template <typename Left, typename Right>
__device__ void MultiplyStep(const uint16_t* tiles, int row, int column,
                             float (&sums)[kStrips][4][4]) {
  constexpr int kHigh = 0, kLow = 1;
  uint32_t right[2][2][2][4];  // [part][half of the depth][half of the columns]
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    Right::template Load<false>(right[i / 4][i / 2 % 2][i % 2], tiles + Left::kHalves, i / 4,
                                column + i % 2 * 16, i / 2 % 2 * 16);
  }
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    uint32_t left[2][2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      Left::template Load<true>(left[i / 2][i % 2], tiles, i / 2, row + strip * 16, i % 2 * 16);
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

template <typename Product, typename Tiles, typename Argument>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kResident)
    Multiply(Argument argument, int column_tiles) {
  using Left = typename Tiles::template Left<Product>;
  using Right = typename Tiles::template Right<Product>;
  constexpr int kWarpsDown = Tiles::kRows / kWarpSide;

  const Product product(argument);
  const int first_row = blockIdx.x / column_tiles * Tiles::kRows;
  const int first_column = blockIdx.x % column_tiles * Tiles::kColumns;
  if (first_row >= product.rows || first_column >= product.columns) return;

  const int warp = WarpIndex(), lane = Lane();
  const int warp_row = warp % kWarpsDown * kWarpSide, warp_column = warp / kWarpsDown * kWarpSide;
  const bool has_work =
      first_row + warp_row < product.rows && first_column + warp_column < product.columns;

  float sums[kStrips][4][4] = {};
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kStrips * 8; ++i) {
      const int strip = i / 8, half = i / 4 % 2, j = i % 4;
      const int row = first_row + warp_row + strip * 16 + half * 8 + lane / 4;
      const int column = first_column + warp_column + j * 8 + lane % 4 * 2;
      if (row < product.rows && (column & ~3) < product.columns) {
        visit(*reinterpret_cast<float2*>(product.result.At(row, column)), sums[strip][j][2 * half],
              sums[strip][j][2 * half + 1]);
      }
    }
  };

  Left left(product.left, first_row, product.rows, product.depth);
  Right right(product.right, first_column, product.columns, product.depth);
  left.Fetch(0);
  right.Fetch(0);
  if constexpr (Product::kAccumulates) {
    for_each_pair([](float2 stored, float& x, float& y) { x = stored.x, y = stored.y; });
  }
  for (int k = 0; k < product.depth; k += kStepDepth) {
    uint16_t* tiles =
        DynamicShared<uint16_t>() + k / kStepDepth % 2 * (Left::kHalves + Right::kHalves);
    left.Split(k, tiles);
    right.Split(k, tiles + Left::kHalves);
    if (k + kStepDepth < product.depth) {
      left.Fetch(k + kStepDepth);
      right.Fetch(k + kStepDepth);
    }
    __syncthreads();
    if (has_work) MultiplyStep<Left, Right>(tiles, warp_row, warp_column, sums);
  }
  for_each_pair([](float2& stored, float x, float y) { stored = {x, y}; });
}

}  // namespace split_product

// Launches `count` x `batch` products of at most `rows` x `columns` results.
template <typename Product, typename Argument>
cudaError_t LaunchProducts(const Argument& argument, int rows, int columns, int count, int batch,
                           cudaStream_t stream) {
  const auto launch = [&]<typename Tiles>(Tiles) {
    const int column_tiles = CeilDiv(columns, Tiles::kColumns);
    constexpr size_t kSharedBytes =
        2 * sizeof(uint16_t) *
        (Tiles::template Left<Product>::kHalves + Tiles::template Right<Product>::kHalves);
    const dim3 blocks(CeilDiv(rows, Tiles::kRows) * column_tiles, count, batch);
    return Launch(split_product::Multiply<Product, Tiles, Argument>,
                  {blocks, Tiles::kThreads, kSharedBytes}, stream, argument, column_tiles);
  };
  // Tall tiles read less through L2, and square ones waste less at an edge or on a small grid.
  constexpr int64_t kEnoughBlocks = 512;
  const int tall = CeilDiv(rows, 128);
  const bool little_waste = 8 * tall * 128 <= 9 * RoundUp(rows, 64) && columns >= 128;
  if (little_waste && int64_t{tall} * CeilDiv(columns, 64) * count * batch >= kEnoughBlocks) {
    return launch(split_product::Tiling<128, 64, 2>());
  }
  return launch(split_product::Tiling<64, 64, 3>());
}

}  // namespace jax_ops
