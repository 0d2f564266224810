// The cells that a warp takes through a product with the hubs.

#pragma once

#include "pyramid/staged_product.cuh"
#include "pyramid/stages.h"

namespace jax_ops::pyramid {

template <typename F>
__device__ void PrefetchHubs(const HubProduct& product) {
  PrefetchTogether(product.matrices,
                   product.hubs * product.rank * product.channels * sizeof(typename F::Stored));
}

// The warps take the patches and then the coarse cells. Those that are left over repeat the last
// cell, since a warpgroup works as one.
struct CellTile {
  int level, first, cells;

  JAX_OPS_PORTABLE static int Count(int patches, int coarse_cells) {
    return CeilDiv(patches, kWarpRows) + CeilDiv(coarse_cells, kWarpRows);
  }

  __device__ CellTile(int tile, int patches, int coarse_cells) {
    const int patch_tiles = CeilDiv(patches, kWarpRows);
    level = tile < patch_tiles || coarse_cells == 0 ? kPatch : kCoarse;
    first = (level == kPatch ? tile : tile - patch_tiles) * kWarpRows;
    cells = level == kPatch ? patches : coarse_cells;
  }

  // A lane has two cells.
  __device__ bool Has(int half) const { return first + Line() + 8 * half < cells; }
  __device__ unsigned Cell(int half) const { return min(first + Line() + 8 * half, cells - 1); }
};

}  // namespace jax_ops::pyramid
