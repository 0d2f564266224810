// Decays the hubs and adds every cell's write, as a product over the cells. Its rows are the hubs',
// with the ranks padded to whole quads, and a step is eight adjacent cells.

#include "pyramid/cell_tile.cuh"

namespace jax_ops::pyramid {
namespace {

constexpr int kWarps = 4;

template <typename F, int kSlices>
using WriteProduct = StagedProduct<F, typename F::Vector, kSlices, kWarps, Unit::kStepOfSlice>;

// The chunks take the patches and then the coarse cells.
JAX_OPS_PORTABLE int Chunks(const HubProduct& product) {
  return CeilDiv(product.routes[kPatch].cells, kChunkDepth) +
         CeilDiv(product.routes[kCoarse].cells, kChunkDepth);
}

struct Writers {
  const HubRoute& route;
  int first;

  __device__ static Writers Of(const HubProduct& product, int chunk) {
    const int coarse = chunk - CeilDiv(product.routes[kPatch].cells, kChunkDepth);
    return {product.routes[coarse < 0 ? kPatch : kCoarse],
            (coarse < 0 ? chunk : coarse) * kChunkDepth};
  }
};

template <typename F, int kSlices>
__global__ void __launch_bounds__(kWarps* kWarpSize, 3)
    HubWrite(const __grid_constant__ HubProduct product, const Bank bank) {
  constexpr int kColumns = kSlices * kSliceColumns;
  WriteProduct<F, kSlices> writes;
  const int hubs = product.hubs, rank = product.rank, channels = product.channels;
  const int across = CeilDiv(channels, kColumns), first_channel = blockIdx.x % across * kColumns;
  // A lane's two rows are adjacent. Those past the last repeat a row of the last hub.
  const int row = (blockIdx.x / across * kWarps + writes.warp()) * kWarpRows + 2 * Line();
  const bool exists = row / Padded(rank) < hubs;
  const int hub = min(row / Padded(rank), hubs - 1), r = row % Padded(rank);
  const int own_channel = first_channel + 4 * StagedColumn();

  float2 queries[8];
  float weights[8];
  const auto fetch_left = [&](int chunk) {
    const auto [route, first] = Writers::Of(product, chunk);
    const float *query = Row(route.query) + r, *weight = Row(route.weights) + hub;
    // Cells past the last repeat it, and meet zeros.
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const unsigned cell = min(first + 4 * i + Slot(), route.cells - 1);
      queries[i] = *reinterpret_cast<const float2*>(Below(query, cell, Padded(rank)));
      weights[i] = route.weights ? *Below(weight, cell, Padded(hubs)) : product.even_weight;
    }
  };
  const auto fetch_right = [&](int chunk) {
    const auto [route, first] = Writers::Of(product, chunk);
    const auto* vectors = Row<const typename F::Vector>(route.vectors) + own_channel;
    writes.FetchRight([&](unsigned unit, int odd) {
      const unsigned cell = first + writes.warp() % 4 * 8 + 2 * StagedPair() + odd;
      const int right = unit / 4 * kSliceColumns;
      return Fetched<F::kWhole, typename F::Vector>(
          Below(vectors, cell, channels) + right,
          cell < route.cells ? channels - own_channel - right : 0);
    });
  };
  const auto make_left = [&](LeftChunk& left) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      left[0][i % 2][i / 2] = WeightedEntry<F>(weights[i], queries[i].x);
      left[1][i % 2][i / 2] = WeightedEntry<F>(weights[i], queries[i].y);
    }
  };
  PrefetchHubs<F>(product);
  writes.Sum(Chunks(product), make_left, fetch_left, fetch_right);

  const auto for_each_quad = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 4 * kSlices; ++i) {
      const int half = i / 2 % 2;
      const int channel = first_channel + i / 4 * kSliceColumns + 8 * Slot() + i % 2 * 4;
      visit(i, half, unsigned((hub * rank + r + half) * channels + channel),
            exists && r + half < rank ? channels - channel : 0);
    }
  };
  // All loads come first, since the stores may be to the same array.
  Fetched<F::kWhole, typename F::Stored> olds[4 * kSlices];
  for_each_quad([&](int i, int, unsigned entry, int count) {
    olds[i] = {Row<typename F::Stored>(product.matrices) + entry, count};
  });
  const float decays[2] = {DecayOf(bank, r), DecayOf(bank, r + 1)};
  for_each_quad([&](int i, int half, unsigned entry, int count) {
    Floats sum = writes.SumsAt(half, i / 4 * 4, i % 2);
    sum.AddMultiple(decays[half], *olds[i]);
    Store<F::kWhole>(Row<typename F::Stored>(bank.after) + entry, sum, count);
  });
}

}  // namespace

cudaError_t WriteHubs(const Step& step, const HubProduct& product, cudaStream_t stream) {
  const int down = CeilDiv(product.hubs * Padded(product.rank), kWarps * kWarpRows);
  return WithFormatAndSlices(step, down, [&]<typename F, int kSlices>() {
    const Grid grid{dim3(down * CeilDiv(step.channels, kSlices * kSliceColumns), step.examples),
                    kWarps * kWarpSize, WriteProduct<F, kSlices>::SharedBytes(Chunks(product))};
    return Launch(HubWrite<F, kSlices>, grid, stream, product, step.hub);
  });
}

}  // namespace jax_ops::pyramid
