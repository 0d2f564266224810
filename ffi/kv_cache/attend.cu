// Decoding attention. A task's tiles are dealt out to the warps of one block, or of several where
// tasks alone would not fill the device. Each warp streams its tiles with no block-wide barrier.

#include <cooperative_groups.h>

#include <algorithm>

#include "common/launch.cuh"
#include "kv_cache/lookup.cuh"
#include "kv_cache/partial.cuh"
#include "kv_cache/problem.h"
#include "kv_cache/reader.cuh"

namespace jax_ops::kv_cache {
namespace {

constexpr int kStages = 2;
constexpr int kMostWarps = 8;

// Leaves the warp's Partial of each query where its tiles were.
template <typename Q, typename T, int kDim>
__device__ void AttendToTiles(const Problem& p, const Task& task, int tile, int step,
                              Tile<T, kDim>* stages) {
  const int lane = Lane();
  // All of these loads are under way before anything waits for one.
  const int length = __ldg(task.Of<int>(kLength));
  const Lookup look_up(p, task);
  Entries entries[kStages];
#pragma unroll
  for (int s = 0; s < kStages; ++s) entries[s] = look_up(tile + s * step);
  const Products<Q, T, kDim> products(task.Input<Q>(task.query(lane / 4)), p.dim);

  const Reader<T, kDim> reader(p, task, length);
  if (const int skipped = reader.first_tile()) {
    tile += skipped;
#pragma unroll
    for (int s = 0; s < kStages; ++s) entries[s] = look_up(tile + s * step);
  }
  const int end = reader.end_tile();
  Addends addends[kStages] = {};
#pragma unroll
  for (int s = 0; s < kStages; ++s) {
    if (tile + s * step < end) addends[s] = reader.Copy(tile + s * step, entries[s], stages[s]);
    CloseCopyGroup();
  }

  float peak[2] = {kLowestPeak, kLowestPeak}, total[2] = {}, sums[kDim / 16][4] = {};
  for (int stage = 0; tile < end; tile += step, stage = stage + 1 < kStages ? stage + 1 : 0) {
    const int ahead = tile + kStages * step;
    const Entries next = look_up(ahead);
    AwaitCopyGroups<kStages - 1>();
    __syncwarp();
    if (addends[0].disputed) reader.Quarantine(stages[stage], addends[0]);

    float scores[4] = {}, decay[2];
    products.Score(stages[stage], scores);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float addend = addends[0].of[j];
      // The zero turns -inf, from a query or key that is not finite, into NaN.
      scores[j] = addend == -INFINITY ? addend : scores[j] * p.scale + fmaf(scores[j], 0, addend);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float top = fmaxf(peak[i], fmaxf(scores[i], scores[i + 2]));
#pragma unroll
      for (int d = 4; d < kWarpSize; d *= 2) top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, d));
      decay[i] = Weight(peak[i], top);
      peak[i] = top;
      scores[i] = Weight(scores[i], top);
      scores[i + 2] = Weight(scores[i + 2], top);
      total[i] = total[i] * decay[i] + (scores[i] + scores[i + 2]);
    }
    products.Accumulate(stages[stage], scores, decay, sums);
    __syncwarp();

#pragma unroll
    for (int s = 1; s < kStages; ++s) addends[s - 1] = addends[s];
    if (ahead < end) addends[kStages - 1] = reader.Copy(ahead, next, stages[stage]);
    CloseCopyGroup();
  }

#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float* to = reinterpret_cast<float*>(stages) + ScoreColumn(i) * Partial::Floats(kDim);
    // A value that is not finite spoils every dim.
#pragma unroll
    for (int d = 0; d < kDim / 8; ++d) total[i] = fmaf(sums[d / 2][d % 2 * 2 + i], 0, total[i]);
#pragma unroll
    for (int d = 4; d < kWarpSize; d *= 2) total[i] += __shfl_xor_sync(kWholeWarp, total[i], d);
    if (lane < 4) to[kDim] = peak[i], to[kDim + 1] = total[i];
#pragma unroll
    for (int d = 0; d < kDim / 8; ++d) to[8 * d + lane / 4] = sums[d / 2][d % 2 * 2 + i];
  }
}

__device__ float* SplitPartial(float* workspace, int dim, int column, int split, int splits) {
  return workspace + ((blockIdx.x * kQueries + column) * splits + split) * Partial::Floats(dim);
}

constexpr int kMergingLanes = 16;

// The task's blocks share this work. Adjacent lanes take different splits of the same four dims.
template <typename Q, int kDim>
__device__ void MergeSplits(const Problem& p, const Task& task, unsigned valid, float* workspace) {
  const int splits = gridDim.y, part = threadIdx.x % kMergingLanes;
  for (int i = (blockIdx.y * blockDim.x + threadIdx.x) / kMergingLanes;
       i < task.queries() * (kDim / 4); i += splits * blockDim.x / kMergingLanes) {
    const int column = i / (kDim / 4), d = i % (kDim / 4) * 4;
    if (d >= p.dim) continue;  // A warp has eight dims, so it stays whole.
    Partial merged;
#pragma unroll 1
    for (int split = part; split < splits; split += kMergingLanes) {
      merged.Merge(Partial::Load(SplitPartial(workspace, p.dim, column, split, splits), p.dim, d));
    }
    const float weight = Weight(merged.peak, MaxOverLanes<kMergingLanes>(merged.peak));
    for (float* x : {&merged.total, &merged.sum.x, &merged.sum.y, &merged.sum.z, &merged.sum.w}) {
      *x = SumOverLanes<kMergingLanes>(*x * weight);
    }
    if (part == 0) merged.Finish(task.Output<Q>(task.query(column)) + d, valid >> column & 1);
  }
}

// The grid is [tasks, splits].
template <typename Q, typename T, int kDim>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    AttendToSplit(const __grid_constant__ Problem p, const __grid_constant__ Numbering numbering,
                  float* workspace) {
  const Task task(p, numbering, blockIdx.x);
  const int warp = WarpIndex(), warps = blockDim.x / kWarpSize, splits = gridDim.y;
  // Loaded now, so that nothing waits for it at the end.
  const uint8_t lanes_valid = task.Of<uint8_t>(kValid)[task.query(threadIdx.x % kQueries).beam];
  Tile<T, kDim>* tiles = DynamicShared<Tile<T, kDim>>();
  AttendToTiles<Q>(p, task, blockIdx.y * warps + warp, splits * warps, tiles + warp * kStages);
  const unsigned valid = __ballot_sync(kWholeWarp, lanes_valid);
  __syncthreads();

  for (int i = threadIdx.x; i < task.queries() * (kDim / 4); i += blockDim.x) {
    const int column = i / (kDim / 4), d = i % (kDim / 4) * 4;
    if (d >= p.dim) continue;
    const auto of_warp = [&](int w) {
      const float* partials = reinterpret_cast<float*>(tiles + w * kStages);
      return Partial::Load(partials + column * Partial::Floats(kDim), kDim, d);
    };
    Partial merged = of_warp(0);
#pragma unroll 1
    for (int w = 1; w < warps; ++w) merged.Merge(of_warp(w));
    if (splits == 1) {
      merged.Finish(task.Output<Q>(task.query(column)) + d, valid >> column & 1);
    } else {
      merged.Store(SplitPartial(workspace, p.dim, column, blockIdx.y, splits), p.dim, d);
    }
  }
  if (splits == 1) return;
  cooperative_groups::this_grid().sync();
  MergeSplits<Q, kDim>(p, task, valid, workspace);
}

// What starting a warp, and merging splits, must be spread over.
constexpr int kTilesWorthAWarp = 16;
constexpr int kTilesWorthASplit = 6;
// On a multiprocessor. More only add to the merging.
constexpr int kWarpsToFillMemory = 10;

struct Plan {
  int warps, splits;
};

// `resident` warps fit on a multiprocessor. Only the capacity is known here, not the length.
Plan MakePlan(const Problem& p, int64_t tasks, int resident, int multiprocessors,
              size_t workspace_floats) {
  const int tiles = CeilDiv(std::min(p.capacity, p.left + p.rows), kSlots);
  // All blocks run at once if they can, since a last wave of a few leaves the memory idle. If they
  // cannot, long tasks get more warps, which shortens that wave.
  const int each = CeilDiv(tasks, multiprocessors), in_one_wave = resident / each;
  const int wanted = in_one_wave > 0 ? std::min(in_one_wave, CeilDiv(kWarpsToFillMemory, each))
                                     : tiles / kTilesWorthAWarp;
  const int warps = std::max(1, std::min({wanted, kMostWarps, resident, CeilDiv(tiles, kStages)}));
  const int64_t room = workspace_floats / (tasks * kQueries * Partial::Floats(p.dim));
  const int64_t splits =
      std::min<int64_t>({multiprocessors / tasks, CeilDiv(tiles, warps * kStages), room});
  return {warps,
          tiles > warps * kTilesWorthASplit ? static_cast<int>(std::max<int64_t>(splits, 1)) : 1};
}

template <typename Q, typename T, int kDim>
cudaError_t AttendAs(const Problem& p, std::span<float> workspace, cudaStream_t stream) {
  constexpr size_t kWarpBytes = kStages * sizeof(Tile<T, kDim>);
  static_assert(kWarpBytes >= kQueries * Partial::Floats(kDim) * sizeof(float));
  const auto kernel = AttendToSplit<Q, T, kDim>;
  DeviceLimits limits;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(limits));
  int resident;
  JAX_OPS_CUDA_TRY(
      WithLaunchConfig(kernel, Grid{1, kWarpSize, kWarpBytes}, stream, [&](const auto&) {
        return cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, kWarpSize,
                                                             kWarpBytes);
      }));
  // The runtime answers for the real card, which has more shared memory than lowered limits.
  resident = std::min<int>(resident, limits.shared_per_block / kWarpBytes);
  const Numbering numbering(p);
  const auto [warps, splits] =
      MakePlan(p, numbering.tasks, resident, limits.multiprocessors, workspace.size());
  const Grid grid{dim3(numbering.tasks, splits), warps * kWarpSize, kWarpBytes * warps,
                  /*cooperative=*/splits > 1};
  return Launch(kernel, grid, stream, p, numbering, workspace.data());
}

template <typename Q, typename T>
cudaError_t AttendAs(const Problem& p, std::span<float> workspace, cudaStream_t stream) {
  if (p.dim <= 64) return AttendAs<Q, T, 64>(p, workspace, stream);
  if (p.dim <= 128) return AttendAs<Q, T, 128>(p, workspace, stream);
  return AttendAs<Q, T, kLargestDim>(p, workspace, stream);
}

}  // namespace

cudaError_t Attend(const Problem& p, std::span<float> workspace, cudaStream_t stream) {
  return WithType<float, __half, __nv_bfloat16>(p.cache_dtype, [&]<typename T>() {
    return p.query_dtype == Dtype::kFloat32 ? AttendAs<float, T>(p, workspace, stream)
                                            : AttendAs<T, T>(p, workspace, stream);
  });
}

}  // namespace jax_ops::kv_cache
