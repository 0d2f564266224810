// Brings the operands of the hub products into shared memory, as float32.

#pragma once

#include <type_traits>

#include "pyramid/access.cuh"
#include "pyramid/fragments.cuh"
#include "pyramid/stages.h"

namespace jax_ops::pyramid {

inline constexpr int kStagedHubs = 16;

// Starts to copy a quad as Load would read it. AwaitStaging completes the block's copies.
template <bool kWhole, typename T>
__device__ void StageQuad(float* to, const T* from, int count) {
  if constexpr (kWhole && std::is_same_v<T, float>) {
    if (count > 0) return StartCopy<64>(to, from);
  }
  QuadAt(to) = Load<kWhole>(from, count);
}

__device__ inline void AwaitStaging() {
  AwaitCopies();
  __syncthreads();
}

// The part of the hubs that a block works on.
struct HubWindow {
  int first_hub, hubs, first_rank, first_channel;
};

// `to` is [hub * kTileRanks + rank][channel], with zeros outside the matrices.
template <bool kWhole, typename Stored, int kStride>
__device__ void StageHubs(float (*to)[kStride], const HubProduct& product,
                          const HubWindow& window) {
  const int rank = product.rank, channels = product.channels;
  const int column = threadIdx.x % 8 * 4, channel = window.first_channel + column;
  const Stored* first = Row<Stored>(product.matrices);
#pragma unroll 4
  for (unsigned row = threadIdx.x / 8; row < window.hubs * kTileRanks; row += blockDim.x / 8) {
    const unsigned hub = window.first_hub + row / kTileRanks;
    const unsigned r = window.first_rank + row % kTileRanks;
    StageQuad<kWhole>(&to[row][column], first + ((hub * rank + r) * channels + channel),
                      r < rank ? channels - channel : 0);
  }
}

// The 32 cells of one warp, where a block's warps take the patches and then the coarse cells.
struct CellTile {
  int level, first, cells;

  __device__ CellTile(int tile, int patches, int coarse_cells) {
    const int patch_tiles = CeilDiv(patches, kTileCells);
    level = tile < patch_tiles ? kPatch : kCoarse;
    first = (tile < patch_tiles ? tile : tile - patch_tiles) * kTileCells;
    cells = tile < patch_tiles ? patches : coarse_cells;
  }

  __device__ bool empty() const { return first >= cells; }

  // A lane's four rows in a product are adjacent cells. Those past the last repeat it.
  __device__ bool Has(int i) const { return first + 4 * Line() + i < cells; }
  __device__ unsigned Cell(int i) const { return min(first + 4 * Line() + i, cells - 1); }
};

// `to` is the warp's own [hub][cell].
__device__ inline void StageWeights(float (*to)[kTileCells], const HubProduct& product,
                                    const Batched& weights, const CellTile& tile, int first_hub) {
  const int lane = Lane(), cell = min(tile.first + lane, tile.cells - 1);
  Floats quads[kStagedHubs / 4];
#pragma unroll
  for (int i = 0; i < kStagedHubs / 4; ++i) {
    const int hub = first_hub + 4 * i;
    quads[i] =
        Load(Row(weights, cell, Padded(product.hubs)) + hub, weights ? product.hubs - hub : 0);
  }
#pragma unroll
  for (int g = 0; g < kStagedHubs; ++g) {
    to[g][lane] = weights ? quads[g / 4][g % 4] : product.even_weight;
  }
}

}  // namespace jax_ops::pyramid
