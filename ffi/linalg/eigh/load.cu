// The first stage: from the input to Hermitian tiles.

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "common/warp.cuh"
#include "linalg/eigh/stages.h"
#include "linalg/scaling.h"

namespace jax_ops::linalg::eigh {
namespace load {

using reduction::kTileSide, reduction::TileCount;

template <typename T>
constexpr int kThreads = 4 * kTileSide<T>;

// A block for each tile.
template <typename T>
__global__ void __launch_bounds__(kThreads<T>, 12)
    CutTiles(Problem<T> problem, Batched<T> tiles, Batched<RealOf<T>> largest_of,
             Batched<Status> status) {
  using Bits = std::conditional_t<sizeof(RealOf<T>) == 4, unsigned, unsigned long long>;
  constexpr int kSide = kTileSide<T>, kRun = reduction::kRunLength<T>, kLength = kChunkLength<T>;
  __shared__ T lower[kSide][kSide + 1], upper[kSide][kSide + 1];
  const int n = problem.n, tile = blockIdx.x, matrix = blockIdx.y;
  const int line = reduction::TriangleRow(tile);
  const int top = line * kSide, left = (tile - TileCount(line)) * kSide;

  const T* __restrict__ a = problem.Slice(matrix, 1).a;
  const auto read = [&](int i, int j) { return i < n && j < n ? a[i * n + j] : T(0); };
#pragma unroll
  for (int round = 0; round < kSide / 4; ++round) {
    const int i = 4 * round + threadIdx.x / kSide, j = threadIdx.x % kSide;
    lower[i][j] = read(top + i, left + j);
    upper[j][i] = read(left + i, top + j);
  }
  __syncthreads();

  // A warp writes one row of every lane's share.
  const int warp = threadIdx.x / kWarpSize;
  const reduction::TileShare share(Lane());
  const int i = share.row * kRun + warp;
  RealOf<T> largest = 0;
#pragma unroll
  for (int c = 0; c < 2 * kRun; c += kLength) {
    const auto entries = Chunk<T>::Of([&](int offset) {
      const int j = share.columns[c / kRun] * kRun + c % kRun + offset,
                below = top + i - (left + j);
      const T entry = below >= 0
                          ? LowerEntry(lower[i][j], upper[i][j], below == 0, problem.triangle)
                          : Conj(LowerEntry(upper[i][j], lower[i][j], false, problem.triangle));
      largest = std::fmax(largest, Magnitude(entry));
      return entry;
    });
    ChunkAt(tiles[matrix] + tile * reduction::kTileEntries<T> + (2 * kRun * warp + c) * kWarpSize +
            Lane() * kLength) = entries;
  }
  // Magnitudes order as their bits do.
  const Bits bits = MaxOverLanes(Reinterpret<Bits>(largest));
  if (Lane() == 0) atomicMax(reinterpret_cast<Bits*>(largest_of[matrix]), bits);
  if (tile == 0 && threadIdx.x == 0) *status[matrix] = Status::kSolved;
}

}  // namespace load

template <typename T>
cudaError_t Load(const Problem<T>& problem, const Workspace<T>& work, cudaStream_t stream) {
  using namespace load;
  JAX_OPS_CUDA_TRY(
      cudaMemsetAsync(work.largest.first, 0, problem.batch * sizeof(RealOf<T>), stream));
  const Grid grid{dim3(TileCount(CeilDiv(problem.n, kTileSide<T>)), problem.batch), kThreads<T>};
  return Launch(CutTiles<T>, grid, stream, problem, work.spare, work.largest, work.status);
}

#define JAX_OPS_INSTANTIATE(T) \
  template cudaError_t Load(const Problem<T>&, const Workspace<T>&, cudaStream_t);
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::eigh
