// The last stages: from the tridiagonal matrix's unsorted eigenpairs to the results.

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "linalg/eigh/stages.h"
#include "linalg/peak.h"
#include "linalg/rank.cuh"
#include "linalg/scaling.h"

namespace jax_ops::linalg::eigh {
namespace finish {

constexpr int kThreads = 128;

template <typename T>
__device__ bool IsSolved(const Workspace<T>& work, int matrix) {
  return *work.largest[matrix] < kInfinity<RealOf<T>> && *work.status[matrix] == Status::kSolved;
}

template <typename T>
__device__ RealOf<T> Unscaled(const Workspace<T>& work, int matrix, RealOf<T> value) {
  return IsSolved(work, matrix) ? Scaling(*work.largest[matrix]).Undo(value) : kNaN<RealOf<T>>;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) Unscale(Finish<T> job) {
  const int matrix = blockIdx.y, i = blockIdx.x * kThreads + threadIdx.x;
  RealOf<T>* values = job.problem.Slice(matrix, 1).values;
  if (i < job.problem.count) values[i] = Unscaled(job.work, matrix, values[i]);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) Sort(Finish<T> job) {
  const auto& [problem, work] = job;
  const int n = problem.n, matrix = blockIdx.y, i = blockIdx.x * kThreads + threadIdx.x;
  const int place = RankInBlock(work.diagonal[matrix], n, min(i, n - 1)) - problem.first;
  if (i >= n || place < 0 || place >= problem.count) return;
  work.order[matrix][place] = i;
  problem.Slice(matrix, 1).values[place] = Unscaled(work, matrix, work.diagonal[matrix][i]);
}

constexpr int kSelectedPerThread = 4;

// A thread has the same chunk of a few vectors.
template <typename T>
__global__ void __launch_bounds__(kThreads) Select(Finish<T> job) {
  const auto& [problem, work] = job;
  const int stride = RowStride(problem.n), chunks = stride / kChunkLength<T>, matrix = blockIdx.y;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int first = thread / chunks * kSelectedPerThread,
            column = thread % chunks * kChunkLength<T>;
  if (first >= problem.count) return;
  const auto phases = Chunk<T>::Of([&](int c) {
    return column + c >= problem.n ? T(0) : kIsComplex<T> ? work.phases[matrix][column + c] : T(1);
  });
  const RealOf<T>* found = work.spare.template As<RealOf<T>>()[matrix] + column;
  Chunk<T> selected[kSelectedPerThread];
#pragma unroll
  for (int r = 0; r < kSelectedPerThread; ++r) {
    const int row = work.order[matrix][min(first + r, problem.count - 1)];
    selected[r] = Chunk<T>::Of([&](int c) { return phases[c] * found[row * stride + c]; });
  }
#pragma unroll
  for (int r = 0; r < kSelectedPerThread; ++r) {
    if (first + r < problem.count)
      ChunkAt(work.vectors[matrix] + (first + r) * stride + column) = selected[r];
  }
}

constexpr int kLanesPerVector = 8, kVectors = 32;

template <typename T>
__device__ Peak<T> FindPeak(const T* vector, int length, int lane) {
  constexpr int kLength = kChunkLength<T>;
  Peak<T> peak;
#pragma unroll 8
  for (int i = kLength * lane; i < length; i += kLength * kLanesPerVector) {
    const Chunk<T> x = ChunkAt(vector + i);
#pragma unroll
    for (int c = 0; c < kLength; ++c) peak.Offer(x[c], i + c);
  }
#pragma unroll
  for (int distance = 1; distance < kLanesPerVector; distance *= 2)
    peak.Merge(FromPartner(peak, distance));
  return peak;
}

// A block writes 32 adjacent columns.
template <typename T>
__global__ void __launch_bounds__(kVectors* kLanesPerVector, 3) Write(Finish<T> job) {
  constexpr int kLength = kChunkLength<T>;
  constexpr int kSpan = 32 * kLength;  // Components that are transposed at a time.
  __shared__ T staged[kSpan][kVectors + 1];
  const auto& [problem, work] = job;
  const int n = problem.n, stride = RowStride(n), count = problem.count;
  const int matrix = blockIdx.y, first = blockIdx.x * kVectors;
  const int own = threadIdx.x / kLanesPerVector, lane = threadIdx.x % kLanesPerVector;
  const int place = min(first + own, count - 1);
  const T* vector =
      work.vectors[matrix] + (job.IsInPlace() ? work.order[matrix][place] : place) * stride;
  const Orientation<T> orientation = FindPeak(vector, stride, lane).Orient(IsSolved(work, matrix));

  T* result = problem.Slice(matrix, 1).vectors + first;
  const int column = threadIdx.x % kVectors;
  for (int top = 0; top < n; top += kSpan) {
#pragma unroll
    for (int round = 0; round < kSpan / (kLength * kLanesPerVector); ++round) {
      const int i = kLength * (round * kLanesPerVector + lane);
      const Chunk<T> x = ChunkAt(vector + min(top + i, stride - kLength));
#pragma unroll
      for (int c = 0; c < kLength; ++c) staged[i + c][own] = orientation.Apply(x[c], top + i + c);
    }
    __syncthreads();
#pragma unroll
    for (int round = 0; round < kSpan / kLanesPerVector; ++round) {
      const int i = round * kLanesPerVector + threadIdx.x / kVectors;
      if (top + i < n && first + column < count)
        result[(top + i) * count + column] = staged[i][column];
    }
    __syncthreads();
  }
}

template <typename T>
cudaError_t LaunchThreads(void (*kernel)(Finish<T>), int threads, const Finish<T>& job,
                          cudaStream_t stream) {
  return Launch(kernel, {dim3(CeilDiv(threads, kThreads), job.problem.batch), kThreads}, stream,
                job);
}

}  // namespace finish

template <typename T>
cudaError_t Finish<T>::UnscaleValues(cudaStream_t stream) const {
  return finish::LaunchThreads(finish::Unscale<T>, problem.count, *this, stream);
}

template <typename T>
cudaError_t Finish<T>::SortValues(cudaStream_t stream) const {
  return finish::LaunchThreads(finish::Sort<T>, problem.n, *this, stream);
}

template <typename T>
cudaError_t Finish<T>::SelectVectors(cudaStream_t stream) const {
  const int threads =
      CeilDiv(problem.count, finish::kSelectedPerThread) * (RowStride(problem.n) / kChunkLength<T>);
  return finish::LaunchThreads(finish::Select<T>, threads, *this, stream);
}

template <typename T>
cudaError_t Finish<T>::WriteVectors(cudaStream_t stream) const {
  using namespace finish;
  const Grid grid{dim3(CeilDiv(problem.count, kVectors), problem.batch),
                  kVectors * kLanesPerVector};
  return Launch(Write<T>, grid, stream, *this);
}

#define JAX_OPS_INSTANTIATE(T) template struct Finish<T>;
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::eigh
