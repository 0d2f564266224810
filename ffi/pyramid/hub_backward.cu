// The gradients of the hub queries and weights.
//
// For the read, let t[p, g, r] be the context's cotangent at p times row r of hub g; for the write,
// the value at p times that row of the hub's cotangent. Then the query's gradient is the sum over g
// of weights[p, g] t, and the weights' the sum over r of query[p, r] t. A warp takes 32 cells.

#include <algorithm>

#include "common/launch.cuh"
#include "pyramid/staging.cuh"

namespace jax_ops::pyramid {
namespace {

constexpr int kWarps = 4;
constexpr int kStride = kTileChannels + 4;  // Puts two lines' rows in different banks.

struct Products {
  HubProduct sides[2];

  JAX_OPS_PORTABLE int cells(int level) const {
    return std::max(sides[0].routes[level].cells, sides[1].routes[level].cells);
  }
};

// Each is [hub][cell].
struct WarpShared {
  float weights[kStagedHubs][kTileCells], weight_sums[kStagedHubs][kTileCells];
};

// A lane's two ranks, each for its four cells.
using RankPair = Floats[2];

// `vectors` has eight adjacent channels for each cell; j and j + 4 are the lane's depth in product
// j.
__device__ void AddSlice(const Floats (&vectors)[4][2], const RankPair& queries,
                         const float (*matrices)[kStride], int hubs, bool weighted,
                         float even_weight, WarpShared& own, RankPair& query_sums) {
  Left rows[2][4];
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const auto &upper = vectors[k / 4 * 2], &lower = vectors[k / 4 * 2 + 1];
    const int j = k % 4;
    rows[k / 4][j] = Left({upper[0][j], lower[0][j], upper[1][j], lower[1][j]});
  }
#pragma unroll 1
  for (int g = 0; g < hubs; ++g) {
    const float* row = &matrices[g * kTileRanks + Line()][8 * Slot()];
    const Floats left = QuadAt(row), right = QuadAt(row + 4);
    float t[2][4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Right columns({left[j], right[j]});
#pragma unroll
      for (int half = 0; half < 2; ++half) AddProduct(t[half], rows[half][j], columns);
    }
    const Floats weight = weighted ? QuadAt(&own.weights[g][4 * Line()])
                                   : Floats{even_weight, even_weight, even_weight, even_weight};
    Floats weight_sums = {};
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const int i = k / 2;
      query_sums[k % 2][i] += weight[i] * t[k / 4][k % 4];
      weight_sums[i] += queries[k % 2][i] * t[k / 4][k % 4];
    }
    if (weighted) own.weight_sums[g][threadIdx.x % kWarpSize] += SumAndDeal<1>(weight_sums);
  }
}

template <typename F>
__global__ void __launch_bounds__(kWarps* kWarpSize, 3)
    HubBackward(const __grid_constant__ Products products,
                const __grid_constant__ Gradients gradients) {
  __shared__ __align__(16) float matrices[kStagedHubs * kTileRanks][kStride];
  __shared__ __align__(16) WarpShared shared[kWarps];

  const HubProduct &read = products.sides[0], &write = products.sides[1];
  const int rank = read.rank, padded = Padded(rank), channels = read.channels;
  const int warp = WarpIndex(), lane = Lane();
  const CellTile tile(blockIdx.x * kWarps + warp, products.cells(kPatch), products.cells(kCoarse));
  // Where both are on, the read has the write's query, and weights if the write has.
  const HubRoute& inputs = (read.routes[tile.level].cells ? read : write).routes[tile.level];
  const LevelGradients& to = gradients.levels[tile.level];
  WarpShared& own = shared[warp];

#pragma unroll 1
  for (int first_hub = 0; first_hub < read.hubs; first_hub += kStagedHubs) {
    const int hubs = min(kStagedHubs, read.hubs - first_hub);
    if (!tile.empty()) StageWeights(own.weights, read, inputs.weights, tile, first_hub);
    for (int g = 0; g < kStagedHubs; ++g) own.weight_sums[g][lane] = 0;

#pragma unroll 1
    for (int first_rank = 0; first_rank < rank; first_rank += kTileRanks) {
      const auto for_entries = [&](auto visit) {
#pragma unroll
        for (int k = 0; k < 8; ++k) {
          const int r = first_rank + 2 * Slot() + k % 2;
          if (r < padded && tile.Has(k / 2)) visit(k % 2, k / 2, tile.Cell(k / 2) * padded + r);
        }
      };
      RankPair queries = {}, query_sums = {};
      for_entries([&](int k, int i, unsigned entry) {
        queries[k][i] = Row(inputs.query)[entry];
        if (first_hub > 0) query_sums[k][i] = Row(to.hub_query)[entry];
      });
#pragma unroll 1
      for (const HubProduct& product : products.sides) {
        if (product.routes[kPatch].cells + product.routes[kCoarse].cells == 0) continue;
        const HubRoute& route = product.routes[tile.level];
        const bool has_work = route.cells > 0 && !tile.empty();
#pragma unroll 1
        for (int first_channel = 0; first_channel < channels; first_channel += kTileChannels) {
          StageHubs<F::kWhole, typename F::Stored>(matrices, product,
                                                   {first_hub, hubs, first_rank, first_channel});
          Floats vectors[4][2];
#pragma unroll
          for (int k = 0; k < 8; ++k) {
            const int channel = first_channel + 8 * Slot() + k % 2 * 4;
            vectors[k / 2][k % 2] = Load<F::kWhole>(
                Row<typename F::Vector>(route.vectors) + (tile.Cell(k / 2) * channels + channel),
                has_work ? channels - channel : 0);
          }
          AwaitStaging();
          if (has_work) {
            AddSlice(vectors, queries, matrices, hubs, bool{route.weights}, product.even_weight,
                     own, query_sums);
          }
          __syncthreads();
        }
      }
      for_entries(
          [&](int k, int i, unsigned entry) { Row(to.hub_query)[entry] = query_sums[k][i]; });
    }

    if (!to.hub_weights || tile.first + lane >= tile.cells) continue;
#pragma unroll 1
    for (int g = 0; g < hubs; g += 4) {
      Store(Row(to.hub_weights, tile.first + lane, Padded(read.hubs)) + first_hub + g,
            Floats::Of([&](int i) { return own.weight_sums[g + i][lane]; }));
    }
  }
}

}  // namespace

cudaError_t DifferentiateHubRoutes(const Step& step, const HubProduct& read,
                                   const HubProduct& write, const Gradients& gradients,
                                   cudaStream_t stream) {
  const Products products{read, write};
  const int tiles =
      CeilDiv(products.cells(kPatch), kTileCells) + CeilDiv(products.cells(kCoarse), kTileCells);
  if (tiles == 0) return cudaSuccess;
  const Grid grid{dim3(CeilDiv(tiles, kWarps), step.examples), kWarps * kWarpSize};
  return WithFormat(step, [&]<typename F>(F) {
    return Launch(HubBackward<F>, grid, stream, products, gradients);
  });
}

}  // namespace jax_ops::pyramid
