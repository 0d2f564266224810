// Batches of matrix products on the tensor cores, in float32 or float64.
//
// A `Product` is constructed in each block from the launch's argument, and finds its matrices with
// blockIdx.y and blockIdx.z. It has:
//   rows, columns, depth   the sizes, which may be below the launch's
//   left                   an operand [rows, depth]
//   right                  an operand [depth, columns], or [columns, depth] if kRightTransposed
//   result                 a MatrixView [rows, columns], which is added to if kAccumulates
//   kNeedsShortSums        whether float64 too adds up its terms in blocks, as float32 always does
// An operand's Fetch(row, column) starts to load a chunk of a row, and Entries(fetched) gives it.
// Rows are read and written in whole quads. Past `depth`, such a quad must be finite, and zero in
// one operand if both hold the depth along their rows.

#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "common/double_product.cuh"
#include "common/launch.cuh"
#include "common/matrix_view.cuh"
#include "common/portable.h"
#include "common/split_product.cuh"
#include "common/warpgroup_product.cuh"

namespace jax_ops {
namespace product {

template <typename Product>
using StepsOf = std::conditional_t<std::is_same_v<decltype(Product::result), MatrixView<float>>,
                                   SplitSteps, DoubleSteps<Product::kNeedsShortSums>>;

inline constexpr int kWarpColumns = 32, kStripRows = 16;

// One operand's tile for one step of the depth, on its way from global to shared memory.
// `kExtent` is its size along the result's axis.
template <typename Steps, typename Operand, int kExtent, bool DepthInRows, int kThreads>
class StagedTile {
 public:
  static constexpr bool kDepthInRows = DepthInRows;
  static constexpr int kRows = kDepthInRows ? kExtent : Steps::kDepth;
  static constexpr int kColumns = kDepthInRows ? Steps::kDepth : kExtent;
  static constexpr int kStride = Steps::Stride(kColumns), kSize = kRows * kStride;

  __device__ StagedTile(const Operand& operand, int first, int extent, int depth)
      : operand_(operand), first_(first), extent_(extent), depth_(depth) {}

  // Reads past an edge are moved inside it: they reach no result, or are multiplied by zero.
  __device__ void Fetch(int k) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int row =
          kDepthInRows ? min(first_ + Row(i), extent_ - 1) : min(k + Row(i), depth_ - 1);
      const int column =
          kDepthInRows ? min(k + Column(), depth_ - 1) : min(first_ + Column(), (extent_ - 1) | 3);
      fetched_[i] = operand_.Fetch(row, column & -kLength);
    }
  }

  __device__ void Stage(int k, typename Steps::Staged* tile) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      Steps::template Stage<kColumns>(tile + Row(i) * kStride + Column(),
                                      operand_.Entries(fetched_[i]),
                                      k + (kDepthInRows ? Column() : Row(i)) < depth_);
    }
  }

 private:
  static constexpr int kLength = kChunkLength<typename Steps::Real>;
  static constexpr int kThreadsPerRow = kColumns / kLength;
  static constexpr int kChunks = kRows * kThreadsPerRow / kThreads;

  __device__ static int Column() { return threadIdx.x % kThreadsPerRow * kLength; }

  __device__ static int Row(int i) {
    const int row = threadIdx.x / kThreadsPerRow;
    return (kDepthInRows ? Steps::SpreadRow(row) : row) + i * (kThreads / kThreadsPerRow);
  }

  const Operand& operand_;
  const int first_, extent_, depth_;
  decltype(std::declval<Operand>().Fetch(0, 0)) fetched_[kChunks];
};

// A block's share of the result, a warp's rows of that, and the blocks on each multiprocessor.
template <int Rows, int Columns, int WarpRows, int Resident>
struct Tiling {
  static constexpr int kRows = Rows, kColumns = Columns, kWarpRows = WarpRows, kResident = Resident;
  static constexpr int kThreads = Rows / WarpRows * (Columns / kWarpColumns) * kWarpSize;

  template <typename Product>
  using Left = StagedTile<StepsOf<Product>, decltype(Product::left), kRows, true, kThreads>;
  template <typename Product>
  using Right = StagedTile<StepsOf<Product>, decltype(Product::right), kColumns,
                           Product::kRightTransposed, kThreads>;
};

template <typename Real>
struct alignas(2 * sizeof(Real)) Pair {
  Real first, second;
};

template <typename Product, typename Tiles, typename Argument>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kResident)
    Multiply(Argument argument, int column_tiles) {
  using Steps = StepsOf<Product>;
  using Real = typename Steps::Real;
  using Left = typename Tiles::template Left<Product>;
  using Right = typename Tiles::template Right<Product>;
  constexpr int kWarpsDown = Tiles::kRows / Tiles::kWarpRows;
  constexpr int kStrips = Tiles::kWarpRows / kStripRows;

  const Product product(argument);
  const int first_row = blockIdx.x / column_tiles * Tiles::kRows;
  const int first_column = blockIdx.x % column_tiles * Tiles::kColumns;
  if (first_row >= product.rows || first_column >= product.columns) return;

  const int warp = WarpIndex(), lane = Lane();
  const int warp_row = warp % kWarpsDown * Tiles::kWarpRows;
  const int warp_column = warp / kWarpsDown * kWarpColumns;
  const bool has_work =
      first_row + warp_row < product.rows && first_column + warp_column < product.columns;

  Real sums[kStrips][4][4] = {};
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kStrips * 8; ++i) {
      const int strip = i / 8, half = i / 4 % 2, j = i % 4;
      const int row = first_row + warp_row + strip * kStripRows + half * 8 + lane / 4;
      const int column = first_column + warp_column + j * 8 + lane % 4 * 2;
      if (row < product.rows && (column & ~3) < product.columns) {
        visit(*reinterpret_cast<Pair<Real>*>(product.result.At(row, column)),
              sums[strip][j][2 * half], sums[strip][j][2 * half + 1]);
      }
    }
  };

  Left left(product.left, first_row, product.rows, product.depth);
  Right right(product.right, first_column, product.columns, product.depth);
  left.Fetch(0);
  right.Fetch(0);
  if constexpr (Product::kAccumulates) {
    for_each_pair([](Pair<Real> stored, Real& x, Real& y) { x = stored.first, y = stored.second; });
  }
  for (int k = 0; k < product.depth; k += Steps::kDepth) {
    auto* tiles = DynamicShared<typename Steps::Staged>() +
                  k / Steps::kDepth % 2 * (Left::kSize + Right::kSize);
    left.Stage(k, tiles);
    right.Stage(k, tiles + Left::kSize);
    if (k + Steps::kDepth < product.depth) {
      left.Fetch(k + Steps::kDepth);
      right.Fetch(k + Steps::kDepth);
    }
    __syncthreads();
    if (has_work) Steps::template Multiply<Left, Right>(tiles, warp_row, warp_column, sums);
  }
  for_each_pair([](Pair<Real>& stored, Real x, Real y) { stored = {x, y}; });
}

}  // namespace product

// Launches `count` x `batch` products of at most `rows` x `columns` results.
template <typename Product, typename Argument>
cudaError_t LaunchProducts(const Argument& argument, int rows, int columns, int count, int batch,
                           cudaStream_t stream) {
  using Steps = product::StepsOf<Product>;
  if constexpr (std::is_same_v<Steps, product::SplitSteps>) {
    using product::kWideSide;
    const auto kernel = product::MultiplyWide<Product, Argument>;
    const int across = CeilDiv(columns, kWideSide);
    const dim3 blocks(CeilDiv(rows, kWideSide) * across, count, batch);
    DeviceLimits device;
    JAX_OPS_CUDA_TRY(ReadCurrentLimits(device));
    if (std::min(rows, columns) > kWideSide / 2 &&
        2 * int64_t{blocks.x} * count * batch >= device.multiprocessors &&
        warpgroup::IsAvailable(kernel, device)) {
      const Grid grid{blocks, 2 * warpgroup::kThreads, 4 * sizeof(warpgroup::Tile)};
      return Launch(kernel, grid, stream, argument, across);
    }
  }
  const auto launch = [&]<typename Tiles>(Tiles) {
    const int column_tiles = CeilDiv(columns, Tiles::kColumns);
    constexpr size_t kSharedBytes =
        2 * sizeof(typename Steps::Staged) *
        (Tiles::template Left<Product>::kSize + Tiles::template Right<Product>::kSize);
    const dim3 blocks(CeilDiv(rows, Tiles::kRows) * column_tiles, count, batch);
    return Launch(product::Multiply<Product, Tiles, Argument>,
                  {blocks, Tiles::kThreads, kSharedBytes}, stream, argument, column_tiles);
  };
  // Tall tiles read less through L2, and square ones waste less at an edge or on a small grid.
  constexpr int64_t kEnoughBlocks = 512;
  const int tall = CeilDiv(rows, 128);
  const bool little_waste = 8 * tall * 128 <= 9 * RoundUp(rows, 64) && columns >= 128;
  if (little_waste && int64_t{tall} * CeilDiv(columns, 64) * count * batch >= kEnoughBlocks) {
    return launch(product::Tiling<128, 64, Steps::kTallWarpRows, 2>());
  }
  return launch(product::Tiling<64, 64, 32, Steps::kSquareResident>());
}

}  // namespace jax_ops
