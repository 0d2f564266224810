// expert_coreset in one launch, with a warp for each row. An example takes a block, or where there
// are few a cluster, whose blocks share out the rows at first and then the experts.

#include <algorithm>

#include "block_diffusion/experts/top_k.cuh"
#include "common/cluster.cuh"
#include "common/quad.cuh"
#include "common/remembered.h"

namespace jax_ops::block_diffusion {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kClusterBlocks = 8;
constexpr int kAtOnce = 8;
constexpr float kDropped = -1e30f;

// Masses are summed in fixed point, where the order of the rows cannot change a bit. Each
// probability has a coarse and a fine part, since shared memory adds only 32 bits natively.
constexpr float kPartScale = 1 << 16;

struct alignas(8) FixedPoint {
  unsigned coarse, fine;
};

// Adds a row's probabilities of its top_k experts to their masses, or counts it as spoiled.
__device__ void AddRow(const CoresetProblem& p, LogitRow row, FixedPoint* sums,
                       FixedPoint& spoiled) {
  const Choice choice = row.TakeLargest(p.top_k);
  const float largest = __shfl_sync(kWholeWarp, choice.logit, 0);
  const float term = __expf(choice.logit - largest);
  const float sum = SumOverLanes(term) + row.SumOfRest(p.experts, largest);
  if (isnan(sum) && Lane() == 0) atomicAdd(&spoiled.coarse, 1);
  if (const float scaled = __fdividef(term * kPartScale, sum); scaled > 0) {
    atomicAdd(&sums[choice.expert].coarse, static_cast<unsigned>(scaled));
    atomicAdd(&sums[choice.expert].fine,
              static_cast<unsigned>((scaled - floorf(scaled)) * kPartScale));
  }
}

// Four adjacent lanes sum the mass that ranks before `expert`, so nothing has to be sorted.
__device__ float MassBefore(const float* masses, int experts, int expert) {
  const float own = masses[expert];
  // Earlier experts win ties. For a mass of zero this is NaN, but nobody needs that sum.
  const float just_below = __int_as_float(__float_as_int(own) - 1);
  const int neighbour = expert / 4 * 4 + Lane() % 4;
  float before = neighbour < expert && masses[neighbour] == own ? own : 0;
#pragma unroll 4
  for (int first = Lane() % 4 * 4; first < experts; first += 16) {
    const Quad<float> others = QuadAt(masses + first);
    const float bar = first + 4 <= expert ? just_below : own;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (others[i] > bar) before += others[i];
    }
  }
  return SumOverLanes<4>(before);
}

// The experts that one of an example's blocks decides on, and writes.
__host__ __device__ int ExpertsPerBlock(int experts, int blocks) {
  return RoundUp(CeilDiv(experts, blocks), kWarpSize);
}

// Writes the experts from `first` to `end`. A warp takes 32 of them in a few rows at a time.
template <typename T>
__device__ void WriteLogits(const CoresetProblem& p, const T* logits, T* result, const bool* kept,
                            int first, int end) {
  const unsigned down = CeilDiv(p.rows, kAtOnce);
#pragma unroll 1
  for (unsigned task = WarpIndex();; task += blockDim.x / kWarpSize) {
    const int expert = first + task / down * kWarpSize + Lane(), row = task % down * kAtOnce;
    if (expert >= end) return;
    const int at = row * p.experts + expert, loaded = kept[expert] ? p.rows - row : 0;
    T values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      values[i] = i < loaded ? logits[at + i * p.experts] : T(kDropped);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (row + i < p.rows) result[at + i * p.experts] = values[i];
    }
  }
}

template <typename T, int kBlocks>
__global__ void __launch_bounds__(kMostThreads)
    CoresetKernel(const __grid_constant__ CoresetProblem p) {
  // The count of rows whose softmax is NaN follows the padded masses.
  __shared__ FixedPoint sums[kExpertLimit + 1];
  alignas(16) __shared__ float masses[kExpertLimit + 1];
  __shared__ bool kept[kExpertLimit];
  const auto await_example = [] { kBlocks > 1 ? cluster::Synchronize() : __syncthreads(); };

  const int64_t example = blockIdx.x / kBlocks;
  const T* logits = p.logits.Of<T>(p.batch, example);
  const int length = LengthOf(p.lengths, p.batch, example, p.rows), padded = RoundUp(p.experts, 8);
  const int rank = blockIdx.x % kBlocks, warp = WarpIndex(), warps = blockDim.x / kWarpSize;
#pragma unroll 1
  for (int e = threadIdx.x; e <= padded; e += blockDim.x) sums[e] = {};
  __syncthreads();
#pragma unroll 1
  for (int row = warp * kBlocks + rank; row < p.rows; row += warps * kBlocks) {
    // Loaded whatever the length, so as not to wait for that first.
    const LogitRow loaded(logits + row * p.experts, p.experts, DynamicShared<int>());
    if (row < length) AddRow(p, loaded, sums, sums[padded]);
  }
  await_example();
#pragma unroll 1
  for (int e = threadIdx.x; e <= padded; e += blockDim.x) {
    FixedPoint mass = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const FixedPoint part = kBlocks > 1 ? *cluster::InBlock(block, sums + e) : sums[e];
      mass.coarse += part.coarse, mass.fine += part.fine;
    }
    masses[e] = mass.coarse + mass.fine / kPartScale;
  }
  // Also keeps a block from leaving while others read its sums.
  await_example();

  float total = 0;
#pragma unroll 1
  for (int e = 4 * Lane(); e < padded; e += 4 * kWarpSize) {
    total = QuadAt(masses + e).Dot({1, 1, 1, 1}, total);
  }
  total = SumOverLanes(total);
  const int share = ExpertsPerBlock(p.experts, kBlocks), start = rank * share;
  const int end = min(start + share, p.experts);
#pragma unroll 1
  for (int first = start + warp * 8; first < end; first += warps * 8) {
    const int e = first + Lane() / 4;
    const float before = MassBefore(masses, padded, e);
    const bool keep = total > 0 ? masses[e] > 0 && (before == 0 || before < p.top_p * total)
                                : e == 0 || p.top_p > 0;
    if (Lane() % 4 == 0) kept[e] = keep || masses[padded] > 0;
  }
  __syncthreads();
  WriteLogits(p, logits, static_cast<T*>(p.result) + example * p.logits.elements, kept, start, end);
}

Grid GridOf(const CoresetProblem& p, int blocks) {
  const int wanted = std::max(CeilDiv(p.rows, blocks), p.experts / kWarpSize + 1);
  const int warps = std::min(wanted, LogitRow::MostWarps(p.experts));
  return {.blocks = dim3(p.batch.size * blocks),
          .threads = warps * kWarpSize,
          .shared_bytes = static_cast<size_t>(warps * LogitRow::Bytes(p.experts)),
          .cluster = blocks};
}

// The answer is that for the largest blocks.
template <typename T>
bool HasClusters(const DeviceLimits& limits) {
  const Grid largest{.blocks = dim3(kClusterBlocks),
                     .threads = kMostThreads,
                     .shared_bytes = LogitRow::kMostBytes,
                     .cluster = kClusterBlocks};
  const auto count = [&] { return ResidentClusters(CoresetKernel<T, kClusterBlocks>, largest); };
  return Remembered(count, limits) > 0;
}

}  // namespace

cudaError_t Coreset(const CoresetProblem& p, cudaStream_t stream) {
  if (p.rows == 0) return cudaSuccess;
  if (p.batch.size > INT_MAX) return cudaErrorInvalidConfiguration;
  DeviceLimits limits;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(limits));
  return WithType<float, Bfloat16>(p.dtype, [&]<typename T>() {
    if (p.batch.size * kClusterBlocks <= limits.multiprocessors && HasClusters<T>(limits))
      return Launch(CoresetKernel<T, kClusterBlocks>, GridOf(p, kClusterBlocks), stream, p);
    return Launch(CoresetKernel<T, 1>, GridOf(p, 1), stream, p);
  });
}

}  // namespace jax_ops::block_diffusion
