// One warp's work on one tile.

#pragma once

#include "common/quad.cuh"
#include "common/warp.cuh"
#include "eigh/layout.h"
#include "eigh/reduction/shared_memory.cuh"

namespace jax_ops::eigh::reduction {

// Which sum SumAndDeal gives a lane.
template <int kLowBit, int kHighBit>
__device__ int DealtIndex(int lane) {
  return (lane & kHighBit ? 2 : 0) + (lane & kLowBit ? 1 : 0);
}

// A lane's terms of a tile's two parts of A x.
struct TileProduct {
  Quad<float> rows, columns[2];

  // Adds them over the warp. A diagonal tile has no column sums.
  __device__ void Store(const TilePlace& place, float* partial_sums, int lane) const {
    const TileShare share(lane);
    const auto halved = Quad<float>::Of(
        [&](int c) { return columns[0][c] + __shfl_xor_sync(kWholeWarp, columns[1][c], 16); });
    const float row_sum = SumAndDeal<1, 4>(rows), column_sum = SumAndDeal<2, 8>(halved);
    (partial_sums + share.row + DealtIndex<1, 4>(lane))[place.row_sums] = row_sum;
    if (place.top != place.left)
      (partial_sums + share.columns[0] + DealtIndex<2, 8>(lane))[place.column_sums] = column_sum;
  }
};

// A lane's share of a tile.
struct Tile {
  Quad<float> quads[2][4];  // [half of the columns][row]

  __device__ void Load(const float* tile, int lane) {
#pragma unroll
    for (int i = 0; i < 8; ++i) quads[i % 2][i / 2] = QuadAt(tile + 4 * (i * kWarpSize + lane));
  }

  __device__ void Store(float* tile, int lane) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) QuadAt(tile + 4 * (i * kWarpSize + lane)) = quads[i % 2][i / 2];
  }

  template <typename Change>
  __device__ void Map(Change change) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Quad<float>& quad = quads[i % 2][i / 2];
      quad = Quad<float>::Of([&](int c) { return change(quad[c]); });
    }
  }

  __device__ TileProduct UpdateAndMultiply(const TilePlace& place, const VectorQuads* vectors,
                                           int lane) {
    const TileShare share(lane);
    const VectorQuads& rows = (vectors + share.row / 4)[place.top];
    const Quad<float> row_u = rows.u, row_w = rows.w, row_x = rows.x;
    TileProduct product{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const VectorQuads& columns = (vectors + share.columns[half] / 4)[place.left];
      const Quad<float> u = columns.u, w = columns.w, x = columns.x;
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        Quad<float>& entries = quads[half][r];
        entries.AddMultiple(-row_u[r], w);
        entries.AddMultiple(-row_w[r], u);
        product.rows[r] = entries.Dot(x, product.rows[r]);
        product.columns[half].AddMultiple(row_x[r], entries);
      }
    }
    return product;
  }

  // Calls `take(quad, entries)` in the lanes that hold a part of the matrix's row `row`.
  template <typename Take>
  __device__ void Extract(const TilePlace& place, int row, int lane, Take take) const {
    const TileShare share(lane);
    if (place.top + share.row / 4 != row >> 2) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Quad<float>* rows = quads[half];
      take(place.left + share.columns[half] / 4, Quad<float>::Of([&](int c) {
             return Quad<float>{rows[0][c], rows[1][c], rows[2][c], rows[3][c]}.Select(row);
           }));
    }
  }
};

}  // namespace jax_ops::eigh::reduction
