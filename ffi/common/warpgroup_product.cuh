// A float32 Product, as product.cuh describes it, on Hopper's warpgroups.
//
// A block has 128 x 128 results, and each of its two warpgroups 64 rows of them. They take turns:
// while one multiplies, the other splits its own left operand and half of the next right one.

#pragma once

#include "common/warpgroup.cuh"

namespace jax_ops::product {

inline constexpr int kWideSide = 2 * warpgroup::kSide;

#if JAX_OPS_HAS_WARPGROUPS

// A square of an operand. Reads past an edge are moved inside it, and past the depth give zeros.
template <typename Operand, bool kIsRight, bool kDepthInRows>
class FetchedSquare {
 public:
  __device__ FetchedSquare(const Operand& operand, int first, int extent, int depth)
      : operand_(operand), first_(first), extent_(extent), depth_(depth) {}

  __device__ __forceinline__ void Fetch(int k) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = Row(i / 4), column = Square::QuadColumn(i % 4);
      fetched_[i] =
          kDepthInRows
              ? operand_.Fetch(min(first_ + row, extent_ - 1), min(k + column, depth_ - 1) & -4)
              : operand_.Fetch(min(k + row, depth_ - 1), min(first_ + column, extent_ - 1) & -4);
    }
  }

  __device__ __forceinline__ void Split(int k, warpgroup::Halves& halves) const {
    Square square;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool wanted = k + (kDepthInRows ? Square::QuadColumn(i % 4) : Row(i / 4)) < depth_;
      square.SetQuad(i / 4, i % 4,
                     operand_.Entries(fetched_[i]) * (wanted ? warpgroup::kLift : 0.0f));
    }
    halves.SplitLifted(square);
  }

 private:
  using Square = warpgroup::Square;

  // The right operand's rows meet the left one's columns or become the result's.
  __device__ static int Row(int half) {
    return kIsRight ? Square::RowAsColumn(half) : Square::Row(half);
  }

  const Operand& operand_;
  const int first_, extent_, depth_;
  decltype(std::declval<Operand>().Fetch(0, 0)) fetched_[8];
};

template <typename Product>
__device__ __forceinline__ void MultiplyWideTile(const Product& product, int top, int left_edge) {
  using namespace warpgroup;
  const int group = WarpIndex() / 4, first_row = top + group * kSide;
  FetchedSquare<decltype(product.left), false, true> left(product.left, first_row, product.rows,
                                                          product.depth);
  FetchedSquare<decltype(product.right), true, Product::kRightTransposed> right(
      product.right, left_edge + group * kSide, product.columns, product.depth);
  const auto tiles = [](int k) { return DynamicShared<Tile>() + k / kSide % 2 * 2; };
  const auto stage_right = [&](int k) {
    Halves halves;
    right.Split(k, halves);
    halves.Store(tiles(k)[group]);
    if (k + kSide < product.depth) right.Fetch(k + kSide);
  };
  const auto split_left = [&](int k, Halves& halves) {
    left.Split(k, halves);
    if (k + kSide < product.depth) left.Fetch(k + kSide);
  };
  Square sums[2] = {};
  const auto for_each_quad = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = first_row + Square::Row(i / 8);
      const int column = left_edge + i / 4 % 2 * kSide + Square::QuadColumn(i % 4);
      if (row < product.rows && column < product.columns)
        visit(QuadAt(product.result.At(row, column)), sums[i / 4 % 2], i / 8, i % 4);
    }
  };

  right.Fetch(0);
  left.Fetch(0);
  if constexpr (Product::kAccumulates) {
    for_each_quad(
        [](Quad<float> x, Square& sum, int half, int quad) { sum.SetQuad(half, quad, x); });
  }
  Halves halves;
  stage_right(0);
  if (group == 0) split_left(0, halves);
  for (int k = 0; k < product.depth; k += kSide) {
    PublishTiles();
    __syncthreads();
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      if (turn == group) {
        AddProduct<Product::kRightTransposed>(sums[0], halves, tiles(k)[0]);
        AddProduct<Product::kRightTransposed>(sums[1], halves, tiles(k)[1]);
      } else {
        if (k + kSide < product.depth) stage_right(k + kSide);
        if (k + turn * kSide < product.depth) split_left(k + turn * kSide, halves);
      }
    }
  }
  for_each_quad(
      [](Quad<float>& x, Square& sum, int half, int quad) { x = sum.GetQuad(half, quad); });
}

#endif

template <typename Product, typename Argument>
__global__ void __launch_bounds__(warpgroup::Bound(2 * warpgroup::kThreads), 1)
    MultiplyWide(Argument argument, int column_tiles) {
#if JAX_OPS_HAS_WARPGROUPS
  const Product product(argument);
  const int top = blockIdx.x / column_tiles * kWideSide,
            left = blockIdx.x % column_tiles * kWideSide;
  if (top < product.rows && left < product.columns) MultiplyWideTile(product, top, left);
#endif
}

}  // namespace jax_ops::product
