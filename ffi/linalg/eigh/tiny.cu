// The tiny solver on the GPU: a thread for each matrix, staged through shared memory.

#include "common/launch.cuh"
#include "linalg/eigh/jacobi.h"
#include "linalg/eigh/stages.h"

namespace jax_ops::linalg::eigh {
namespace {

constexpr int kThreads = 64;

// Copies the block's records between dense global memory and a stride free of bank conflicts.
template <int kSize, typename Copy>
__device__ void ForEachEntry(int records, Copy copy) {
#pragma unroll
  for (int round = 0; round < kSize; ++round) {
    const int i = round * kThreads + threadIdx.x;
    if (i < records * kSize) copy(i, i / kSize, i % kSize);
  }
}

template <typename T, int N, bool kVectors>
__global__ void __launch_bounds__(kThreads) SolveByThreads(Problem<T> whole) {
  __shared__ T matrices[kThreads][N * N | 1];
  __shared__ RealOf<T> values[kThreads][N | 1];
  const Problem<T> problem = whole.Slice(int64_t{blockIdx.x} * kThreads, kThreads);
  const int count = problem.batch, own = threadIdx.x;

  ForEachEntry<N * N>(count, [&](int i, int m, int j) { matrices[m][j] = problem.a[i]; });
  __syncthreads();
  if (own < count) {
    Jacobi<T, N, kVectors>().Solve(matrices[own], problem.triangle, problem.most_iterations,
                                   values[own], matrices[own]);
  }
  __syncthreads();
  ForEachEntry<N>(count, [&](int i, int m, int j) { problem.values[i] = values[m][j]; });
  if constexpr (kVectors) {
    ForEachEntry<N * N>(count, [&](int i, int m, int j) { problem.vectors[i] = matrices[m][j]; });
  }
}

}  // namespace

template <typename T>
cudaError_t SolveTiny(const Problem<T>& problem, cudaStream_t stream) {
  return DispatchSize<1, Traits<T>::kTinyLimit>(problem.n, [&]<int N>() {
    const auto kernel = problem.vectors ? SolveByThreads<T, N, true> : SolveByThreads<T, N, false>;
    return Launch(kernel, {dim3(CeilDiv(problem.batch, kThreads)), kThreads}, stream, problem);
  });
}

#define JAX_OPS_INSTANTIATE(T) template cudaError_t SolveTiny(const Problem<T>&, cudaStream_t);
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::eigh
