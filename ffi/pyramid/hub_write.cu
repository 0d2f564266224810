// Decays the hubs and adds every cell's write, as a product over the cells on the tensor cores.
//
// A block owns up to 16 hubs by 8 ranks by 32 channels, and a team of warps takes four hubs each.
// Several teams take the cells in turn, and add up in a fixed order.

#include <algorithm>

#include "common/launch.cuh"
#include "pyramid/staging.cuh"

namespace jax_ops::pyramid {
namespace {

constexpr int kMostWarps = 8;
constexpr int kWarpHubs = 4;
constexpr int kDepth = 8;  // Cells in one product.
constexpr int kStagedCells = 64;

// The rows' lengths put the four slots' cells in different banks.
struct Writers {
  float vectors[kStagedCells][kTileChannels + 8];
  float weights[kStagedCells][kStagedHubs + 4];
  float queries[kStagedCells][kTileRanks];
};

// A lane's four rows in a product are adjacent channels, and its columns are two ranks.
using Sums = Floats[kWarpHubs][2];

union alignas(16) Shared {
  Writers stages[2];
  Floats sums[kMostWarps][2 * kWarpHubs][kWarpSize];
};

// Cells past the last are zeros.
template <typename F>
__device__ void StageWriters(Writers& to, const HubProduct& product, const HubRoute& route,
                             const HubWindow& window, int first_cell) {
  const auto stage = [&]<int kQuads, bool kWhole, typename T>(auto& rows, const T* first,
                                                              int length, int first_column) {
    const int column = threadIdx.x % kQuads * 4, count = length - first_column - column;
#pragma unroll 2
    for (int row = threadIdx.x / kQuads; row < kStagedCells; row += blockDim.x / kQuads) {
      const unsigned cell = first_cell + row;
      StageQuad<kWhole>(&rows[row][column], first + (cell * length + first_column + column),
                        cell < route.cells ? count : 0);
    }
  };
  stage.template operator()<kTileChannels / 4, F::kWhole>(
      to.vectors, Row<const typename F::Vector>(route.vectors), product.channels,
      window.first_channel);
  stage.template operator()<kTileRanks / 4, true>(to.queries, Row<const float>(route.query),
                                                  Padded(product.rank), window.first_rank);
  if (route.weights) {
    stage.template operator()<kStagedHubs / 4, true>(to.weights, Row<const float>(route.weights),
                                                     Padded(product.hubs), window.first_hub);
  } else {
    for (int i = threadIdx.x; i < kStagedCells * kStagedHubs; i += blockDim.x) {
      to.weights[i / kStagedHubs][i % kStagedHubs] = product.even_weight;
    }
  }
}

__device__ void AddWrites(const Writers& writers, int first_cell, int first_hub, Sums& sums) {
  const int a = first_cell + Slot(), b = a + 4;
  const Floats x = QuadAt(&writers.vectors[a][4 * Line()]);
  const Floats y = QuadAt(&writers.vectors[b][4 * Line()]);
  const Floats of_a = QuadAt(&writers.weights[a][first_hub]) * writers.queries[a][Line()];
  const Floats of_b = QuadAt(&writers.weights[b][first_hub]) * writers.queries[b][Line()];
  const Left vectors[2] = {Left({x[0], x[1], y[0], y[1]}), Left({x[2], x[3], y[2], y[3]})};
#pragma unroll
  for (int g = 0; g < kWarpHubs; ++g) {
    const Right queries({of_a[g], of_b[g]});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float written[4] = {};
      AddProduct(written, vectors[half], queries);
#pragma unroll
      for (int k = 0; k < 4; ++k) sums[g][k % 2][2 * half + k / 2] += written[k];
    }
  }
}

template <typename F>
__global__ void __maxnreg__(96)
    HubWrite(const __grid_constant__ HubProduct product, const Bank bank, int team_warps) {
  __shared__ Shared shared;
  const int hubs = product.hubs, rank = product.rank, channels = product.channels;
  const int block_hubs = team_warps * kWarpHubs, hub_tiles = CeilDiv(hubs, block_hubs);
  const int rank_tiles = CeilDiv(rank, kTileRanks), tile = blockIdx.x;
  const HubWindow window{tile % hub_tiles * block_hubs, block_hubs,
                         tile / hub_tiles % rank_tiles * kTileRanks,
                         tile / hub_tiles / rank_tiles * kTileChannels};
  const int warp = WarpIndex(), member = warp % team_warps, team = warp / team_warps;
  const int teams = blockDim.x / kWarpSize / team_warps, lane = Lane();

  const int patch_stages = CeilDiv(product.routes[kPatch].cells, kStagedCells);
  const int stages = patch_stages + CeilDiv(product.routes[kCoarse].cells, kStagedCells);
  Sums sums = {};
  int staged_cells = 0;
#pragma unroll 1
  for (int next = 0; next <= stages; ++next) {
    const int cells = staged_cells;
    AwaitStaging();
    if (next < stages) {
      const HubRoute& route = product.routes[next < patch_stages ? kPatch : kCoarse];
      const int first_cell = (next < patch_stages ? next : next - patch_stages) * kStagedCells;
      StageWriters<F>(shared.stages[next & 1], product, route, window, first_cell);
      staged_cells = min(kStagedCells, route.cells - first_cell);
    }
#pragma unroll 1
    for (int cell = team * kDepth; cell < cells; cell += teams * kDepth) {
      AddWrites(shared.stages[~next & 1], cell, member * kWarpHubs, sums);
    }
  }

  __syncthreads();
#pragma unroll
  for (int k = 0; k < 2 * kWarpHubs; ++k) shared.sums[warp][k][lane] = sums[k / 2][k % 2];
  __syncthreads();
  const int channel = window.first_channel + 4 * Line();
#pragma unroll 2
  for (int k = team; k < 2 * kWarpHubs; k += teams) {
    const int hub = window.first_hub + member * kWarpHubs + k / 2;
    const int r = window.first_rank + 2 * Slot() + k % 2;
    const int count = hub < hubs && r < rank ? channels - channel : 0;
    const unsigned entry = (hub * rank + r) * channels + channel;
    const Floats old = Load<F::kWhole>(Row<typename F::Stored>(product.matrices) + entry, count);
    const float decay = DecayOf(bank, r);
    Floats total = {};
    for (int other = member; other < teams * team_warps; other += team_warps) {
      total += shared.sums[other][k][lane];
    }
    total.AddMultiple(decay, old);
    Store<F::kWhole>(Row<typename F::Stored>(bank.after) + entry, total, count);
  }
}

}  // namespace

cudaError_t WriteHubs(const Step& step, const HubProduct& product, cudaStream_t stream) {
  DeviceLimits limits;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(limits));
  const int hub_quads = CeilDiv(product.hubs, kWarpHubs);
  const int others = CeilDiv(product.rank, kTileRanks) * CeilDiv(product.channels, kTileChannels);
  const auto tiles = [&](int team_warps) { return CeilDiv(hub_quads, team_warps) * others; };
  const auto blocks = [&](int team_warps) { return int64_t{tiles(team_warps)} * step.examples; };

  // Few examples are spread over the device in smaller teams, and more of them.
  int team_warps = CeilDiv(hub_quads, CeilDiv(hub_quads, kStagedHubs / kWarpHubs));
  if (blocks(team_warps) < limits.multiprocessors) team_warps = 1;
  const int teams = (blocks(team_warps) < 2 * limits.multiprocessors ? 8 : 4) / team_warps;
  const Grid grid{dim3(tiles(team_warps), step.examples), teams * team_warps * kWarpSize};
  return WithFormat(step, [&]<typename F>(F) {
    return Launch(HubWrite<F>, grid, stream, product, step.hub, team_warps);
  });
}

}  // namespace jax_ops::pyramid
