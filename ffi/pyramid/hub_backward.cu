// The gradients of the hub queries and weights.
//
// For the read, let t[p, g, r] be the context's cotangent at p times row r of hub g; for the write,
// the value at p times that row of the hub's cotangent. Then the query's gradient is the sum over g
// of weights[p, g] t, and the weights' the sum over r of query[p, r] t.
//
// A product gives t for four hubs by 16 ranks, of which a lane has one quad of ranks. The k-th
// entries of a chunk's steps are one quad of channels.

#include <algorithm>

#include "pyramid/cell_tile.cuh"

namespace jax_ops::pyramid {
namespace {

constexpr int kWarps = 8, kRanks = 16;

template <typename F>
using Product = StagedProduct<F, typename F::Stored, 2, kWarps, Unit::kTileOfChunk>;

struct Products {
  HubProduct sides[2];
  int count;  // Of the sides that any level takes part in, which come first.

  JAX_OPS_PORTABLE int cells(int level) const {
    return std::max(sides[0].routes[level].cells, sides[1].routes[level].cells);
  }
};

// Where a chunk lies. The channels change fastest, and the ranks slowest.
struct Cursor {
  int channel, side, hub, r;

  __device__ void Advance(const Products& products) {
    const HubProduct& sizes = products.sides[0];
    if ((channel += kChunkDepth) < sizes.channels) return;
    if (channel = 0; ++side < products.count) return;
    if (side = 0; (hub += 4) < sizes.hubs) return;
    hub = 0, r += kRanks;
  }
};

template <typename F>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    HubBackward(const __grid_constant__ Products products,
                const __grid_constant__ Gradients gradients) {
  const int hubs = products.sides[0].hubs, rank = products.sides[0].rank;
  const int channels = products.sides[0].channels, padded = Padded(rank);
  for (int side = 0; side < products.count; ++side) PrefetchHubs<F>(products.sides[side]);
  Product<F> t;
  const CellTile tile(blockIdx.x * kWarps + t.warp(), products.cells(kPatch),
                      products.cells(kCoarse));
  const auto route_of = [&](int side) -> const HubRoute& {
    return products.sides[side].routes[tile.level];
  };
  const LevelGradients& to = gradients.levels[tile.level];

  Fetched<F::kWhole, typename F::Vector> vectors[2][2];
  Cursor next{};
  const auto fetch_right = [&] {
    const auto* matrices = Row<const typename F::Stored>(products.sides[next.side].matrices);
    t.FetchRight([&](unsigned unit, int odd) {
      const int hub = next.hub + unit % 4, own = next.channel + 8 * StagedPair();
      const int r = next.r + StagedColumn() / 2 * 4 + unit / 4 * 2 + StagedColumn() % 2;
      return Fetched<F::kWhole, typename F::Stored>(
          matrices + unsigned((hub * rank + r) * channels + own) + 4 * odd,
          hub < hubs && r < rank ? channels - own - 4 * odd : 0);
    });
  };
  const auto fetch_left = [&] {
    const HubRoute& route = route_of(next.side);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = next.channel + 4 * Slot(), right = i % 2 * 16;
      vectors[i / 2][i % 2] = {
          Row<typename F::Vector>(route.vectors) + (tile.Cell(i / 2) * channels + own) + right,
          route.cells > 0 && next.r < rank ? channels - own - right : 0};
    }
    next.Advance(products);
  };
  const auto make_left = [&](LeftChunk& left) {
#pragma unroll
    for (int i = 0; i < 4; ++i) left[i / 2][i % 2] = *vectors[i / 2][i % 2];
  };
  fetch_right(), fetch_left();

#pragma unroll 1
  for (int first_rank = 0; first_rank < rank; first_rank += kRanks) {
    const int r = first_rank + 4 * Slot();
    Floats queries[2], query_sums[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const HubRoute& route = route_of(route_of(0).cells == 0);
      queries[half] = Load(Row(route.query) + (tile.Cell(half) * padded + r), rank - r);
    }
#pragma unroll 1
    for (int hub = 0; hub < hubs; hub += 4) {
      float weight_sums[2] = {};
#pragma unroll 1
      for (int side = 0; side < products.count; ++side) {
        const HubRoute& route = route_of(side);
        const float even = products.sides[0].even_weight;
        Floats weights[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          weights[half] = route.weights
                              ? Load(Row(route.weights) + (tile.Cell(half) * Padded(hubs) + hub))
                              : Floats{even, even, even, even};
        }
#pragma unroll 1
        for (int channel = 0; channel < channels;) {
#pragma unroll 1
          for (const int end = min(channel + kShortSum * kChunkDepth, channels); channel < end;
               channel += kChunkDepth) {
            t.Add(make_left, fetch_left, fetch_right);
          }
#pragma unroll
          for (int half = 0; half < 2 && route.cells > 0; ++half) {
            Floats by_hub = {};
#pragma unroll
            for (int c = 0; c < 4; ++c) {
              const Floats terms = t.SumsAt(half, c / 2 * 4, c % 2);
              query_sums[half][c] = weights[half].Dot(terms, query_sums[half][c]);
              by_hub.AddMultiple(queries[half][c], terms);
            }
            if (route.weights) weight_sums[half] += SumAndDeal<1>(by_hub);
          }
          t.Clear();
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (!to.hub_weights || !tile.Has(half)) continue;
        float& sum = Row(to.hub_weights)[tile.Cell(half) * Padded(hubs) + hub + Slot()];
        if (first_rank > 0) weight_sums[half] += sum;
        sum = weight_sums[half];
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Store(Row(to.hub_query) + (tile.Cell(half) * padded + r), query_sums[half],
            tile.Has(half) ? rank - r : 0);
    }
  }
}

}  // namespace

cudaError_t DifferentiateHubRoutes(const Step& step, const HubProduct& read,
                                   const HubProduct& write, const Gradients& gradients,
                                   cudaStream_t stream) {
  Products products{};
  for (const HubProduct& side : {read, write}) {
    if (side.routes[kPatch].cells || side.routes[kCoarse].cells)
      products.sides[products.count++] = side;
  }
  if (products.count == 0) return cudaSuccess;
  const int tiles = CellTile::Count(products.cells(kPatch), products.cells(kCoarse));
  return WithFormat(step, [&]<typename F>(F) {
    const Grid grid{dim3(CeilDiv(tiles, kWarps), step.examples), kWarps * kWarpSize,
                    Product<F>::SharedBytes(1)};
    return Launch(HubBackward<F>, grid, stream, products, gradients);
  });
}

}  // namespace jax_ops::pyramid
