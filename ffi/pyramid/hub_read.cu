// Every cell reads the hubs, as a product over all their rows. The k-th entries of a chunk's steps
// are one quad of a hub's ranks.

#include "common/divisor.cuh"
#include "pyramid/cell_tile.cuh"

namespace jax_ops::pyramid {
namespace {

constexpr int kChunkQuads = kChunkDepth / 4;

// Two warpgroups share the splitting of the hubs, where their registers suffice.
template <int kSlices>
constexpr int kWarps = kSlices == 2 ? 8 : 4;

template <typename F, int kSlices>
using ReadProduct =
    StagedProduct<F, typename F::Stored, kSlices, kWarps<kSlices>, Unit::kStepOfSlice>;

JAX_OPS_PORTABLE int Chunks(const HubProduct& product) {
  return CeilDiv(product.hubs * CeilDiv(product.rank, 4), kChunkQuads);
}

template <typename F, typename Vector, int kSlices>
__global__ void __launch_bounds__(kWarps<kSlices>* kWarpSize, kWarps<kSlices> == 4 ? 3 : 2)
    HubRead(const __grid_constant__ HubProduct product, const Divisor rank_quads) {
  constexpr int kColumns = kSlices * kSliceColumns;
  PrefetchHubs<F>(product);
  ReadProduct<F, kSlices> reads;
  const unsigned hubs = product.hubs, rank = product.rank;
  const int channels = product.channels, across = CeilDiv(channels, kColumns);
  const int first_channel = blockIdx.x % across * kColumns;
  const CellTile tile(blockIdx.x / across * kWarps<kSlices> + reads.warp(),
                      product.routes[kPatch].cells, product.routes[kCoarse].cells);
  const HubRoute& route = product.routes[tile.level];

  const float *query_of[2], *weights_of[2];
  for (int half = 0; half < 2; ++half) {
    query_of[half] = Row(route.query) + tile.Cell(half) * Padded(rank);
    weights_of[half] = Row(route.weights) + tile.Cell(half) * Padded(hubs);
  }
  const bool has_weights = bool{route.weights};
  const int own_channel = first_channel + 4 * StagedColumn();
  const auto* matrices = Row<const typename F::Stored>(product.matrices) + own_channel;

  Floats queries[2][2];
  float weights[2][2];
  const auto fetch_left = [&](int chunk) {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      unsigned hub = chunk * kChunkQuads + Slot() + 4 * k;
      const unsigned r = 4 * rank_quads.Split(hub);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        queries[half][k] = Load(Below(query_of[half], r, 1), hub < hubs);
        weights[half][k] =
            has_weights && hub < hubs ? *Below(weights_of[half], hub, 1) : product.even_weight;
      }
    }
  };
  const auto fetch_right = [&](int chunk) {
    reads.FetchRight([&](unsigned unit, int odd) {
      unsigned hub = chunk * kChunkQuads + 2 * StagedPair() + odd;
      const unsigned r = 4 * rank_quads.Split(hub) + reads.warp() % 4;
      const int right = unit / 4 * kSliceColumns;
      return Fetched<F::kWhole, typename F::Stored>(
          Below(matrices, hub * rank + r, channels) + right,
          hub < hubs && r < rank ? channels - own_channel - right : 0);
    });
  };
  const auto make_left = [&](LeftChunk& left) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int half = i / 8, k = i / 4 % 2;
      left[half][k][i % 4] = WeightedEntry<F>(weights[half][k], queries[half][k][i % 4]);
    }
  };
  reads.Sum(Chunks(product), make_left, fetch_left, fetch_right);

#pragma unroll
  for (int i = 0; i < 4 * kSlices; ++i) {
    const int half = i / 2 % 2, slice = i / 4;
    const int channel = first_channel + slice * kSliceColumns + 8 * Slot() + i % 2 * 4;
    Store<F::kWhole>(Row<Vector>(route.vectors) + (tile.Cell(half) * channels + channel),
                     reads.SumsAt(half, 4 * slice, i % 2), tile.Has(half) ? channels - channel : 0);
  }
}

}  // namespace

cudaError_t ReadHubs(const Step& step, const HubProduct& product, bool float32_vectors,
                     cudaStream_t stream) {
  const int tiles = CellTile::Count(product.routes[kPatch].cells, product.routes[kCoarse].cells);
  if (tiles == 0) return cudaSuccess;
  return WithFormatAndSlices(step, CeilDiv(tiles, 4), [&]<typename F, int kSlices>() {
    const int down = CeilDiv(tiles, kWarps<kSlices>);
    const Grid grid{dim3(down * CeilDiv(step.channels, kSlices * kSliceColumns), step.examples),
                    kWarps<kSlices> * kWarpSize,
                    ReadProduct<F, kSlices>::SharedBytes(Chunks(product))};
    const auto kernel =
        float32_vectors ? HubRead<F, float, kSlices> : HubRead<F, typename F::Vector, kSlices>;
    return Launch(kernel, grid, stream, product, Divisor(CeilDiv(product.rank, 4)));
  });
}

}  // namespace jax_ops::pyramid
