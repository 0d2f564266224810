// The first stage: from the input to symmetric tiles.

#include "common/launch.cuh"
#include "common/quad.cuh"
#include "common/warp.cuh"
#include "eigh/scalar.h"
#include "eigh/stages.h"

namespace jax_ops::eigh {
namespace load {

constexpr int kWarps = 4;

// A block for each tile.
__global__ void __launch_bounds__(kWarps* kWarpSize, 12)
    CutTiles(Problem<float> problem, Workspace work) {
  __shared__ float lower[kTileSide][kTileSide + 1], upper[kTileSide][kTileSide + 1];
  const int n = problem.n, tile = blockIdx.x, matrix = blockIdx.y;
  const int warp = threadIdx.x / kWarpSize, lane = Lane();
  const int tile_row = (sqrtf(8 * tile + 2) - 1) / 2;
  const int top = tile_row * kTileSide, left = (tile - TileCount(tile_row)) * kTileSide;

  const float* a = problem.Slice(matrix, 1).a;
  const auto read = [&](int i, int j) { return i < n && j < n ? __ldg(a + i * n + j) : 0.0f; };
#pragma unroll
  for (int round = 0; round < kTileSide / kWarps; ++round) {
    const int i = round * kWarps + warp;
    lower[i][lane] = read(top + i, left + lane);
    upper[lane][i] = read(left + i, top + lane);
  }
  __syncthreads();

  const TileShare share(lane);
  const int i = share.row + warp;
  float largest = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto entries = Quad<float>::Of([&](int c) {
      const int j = share.columns[half] + c;
      const float entry = top + i >= left + j
                              ? SymmetricEntry(lower[i][j], upper[i][j], problem.triangle)
                              : SymmetricEntry(upper[i][j], lower[i][j], problem.triangle);
      largest = fmaxf(largest, Magnitude(entry));
      return entry;
    });
    QuadAt(work.spare[matrix] + tile * kTileEntries + 4 * ((2 * warp + half) * kWarpSize + lane)) =
        entries;
  }
  // Magnitudes order as their bits do.
  const int bits = __reduce_max_sync(kWholeWarp, __float_as_int(largest));
  if (lane == 0) atomicMax(reinterpret_cast<int*>(work.largest[matrix]), bits);
}

}  // namespace load

cudaError_t Load(const Problem<float>& problem, const Workspace& work, cudaStream_t stream) {
  JAX_OPS_CUDA_TRY(cudaMemsetAsync(work.largest.first, 0, work.batch * sizeof(float), stream));
  const dim3 blocks(TileCount(CeilDiv(work.n, kTileSide)), work.batch);
  return Launch(load::CutTiles, {blocks, load::kWarps * kWarpSize}, stream, problem, work);
}

}  // namespace jax_ops::eigh
