// Moves matrices between XLA's rows and the workspace's columns.

#include <bit>

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "common/warp.cuh"
#include "linalg/qr/stages.h"
#include "linalg/scaling.h"

namespace jax_ops::linalg::qr {
namespace transfer {

constexpr int kSide = kWarpSize, kWarps = 4, kSlabRows = 256;

// The corner of a block's part of a matrix with so many columns.
struct Corner {
  int top, left;

  __device__ Corner(int columns, int part_rows = kSide) {
    const unsigned across = CeilDiv(columns, kSide);
    top = blockIdx.x / across * part_rows, left = blockIdx.x % across * kSide;
  }
};

// Calls `write(j, i, read(i, j))` on the block's tile. Adjacent lanes differ in the last index.
template <typename T, typename Read, typename Write>
__device__ void Transpose(int rows, int columns, Read read, Write write) {
  __shared__ T tile[kSide][kSide + 1];
  const auto [top, left] = Corner(columns);
  const int lane = Lane(), warp = threadIdx.x / kWarpSize;
  T entries[kSide / kWarps];
#pragma unroll
  for (int i = 0; i < kSide / kWarps; ++i) {
    const int row = top + i * kWarps + warp;
    entries[i] = row < rows && left + lane < columns ? read(row, left + lane) : T(0);
  }
#pragma unroll
  for (int i = 0; i < kSide / kWarps; ++i) tile[i * kWarps + warp][lane] = entries[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSide / kWarps; ++i) {
    const int j = i * kWarps + warp;
    if (top + lane < rows && left + j < columns) write(left + j, top + lane, tile[lane][j]);
  }
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize) FindLargest(Transfer<T> job) {
  using Bits = typename Traits<RealOf<T>>::Bits;
  using Atomic = std::conditional_t<sizeof(Bits) == 4, unsigned, unsigned long long>;
  const Problem<T> problem = job.problem.Slice(blockIdx.y, 1);
  const auto [top, left] = Corner(problem.n, kSlabRows);
  const int column = left + Lane(), bottom = min(top + kSlabRows, problem.m);
  if (column >= problem.n) return;
  RealOf<T> largest = 0;
#pragma unroll 8
  for (int row = top + threadIdx.x / kWarpSize; row < bottom; row += kWarps)
    largest = std::fmax(largest, Magnitude(problem.a[int64_t{row} * problem.n + column]));
  RealOf<T>* found = job.work.largest[blockIdx.y];
  // Magnitudes order as their bits do.
  atomicMax(reinterpret_cast<Atomic*>(found + column), Reinterpret<Atomic>(largest));
  if (largest == kInfinity<RealOf<T>>) found[problem.n] = largest;
}

// Each column has a scale of its own, so its errors are relative to itself. Single-precision
// products need its norm below 32, and lose digits of entries that are far below 1.
template <typename T>
RealOf<T> Headroom(int m) {
  return std::ldexp(RealOf<T>(16), -int(std::bit_width(m - 1u) + 1) / 2);
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize) Load(Transfer<T> job, RealOf<T> headroom) {
  const Problem<T> problem = job.problem.Slice(blockIdx.y, 1);
  const int own = min(Corner(problem.n).left + Lane(), problem.n - 1);
  const Scaling scaling(job.work.largest[blockIdx.y][own]);
  T* columns = job.work.columns[blockIdx.y];
  Transpose<T>(
      job.work.stride, problem.n,
      [&](int64_t i, int j) {
        return i < problem.m ? scaling.Apply(problem.a[i * problem.n + j]) * headroom : T(0);
      },
      [&](int64_t j, int i, T entry) { columns[j * job.work.stride + i] = entry; });
}

template <typename T>
__device__ bool IsFinite(const Transfer<T>& job) {
  return job.work.largest[blockIdx.y][job.problem.n] == 0;
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    WriteR(Transfer<T> job, RealOf<T> inverse_headroom) {
  const Problem<T> problem = job.problem.Slice(blockIdx.y, 1);
  const int own = min(Corner(problem.RRows()).top + Lane(), problem.n - 1);
  const Scaling scaling(job.work.largest[blockIdx.y][own]);
  const bool is_finite = IsFinite(job);
  const T* columns = job.work.columns[blockIdx.y];
  Transpose<T>(
      problem.n, problem.RRows(),
      [&](int64_t j, int i) { return i <= j ? columns[j * job.work.stride + i] : T(0); },
      [&](int64_t i, int j, T entry) {
        problem.r[i * problem.n + j] =
            is_finite ? scaling.Undo(entry * inverse_headroom) : T(kNaN<RealOf<T>>);
      });
}

constexpr int kIdentityThreads = 256;

template <typename T>
__global__ void __launch_bounds__(kIdentityThreads) LoadIdentity(Transfer<T> job) {
  const int64_t offset = (int64_t{blockIdx.x} * kIdentityThreads + threadIdx.x) * kChunkLength<T>;
  const int column = offset / job.work.stride, row = offset % job.work.stride;
  if (column >= job.problem.q_columns) return;
  ChunkAt(job.work.columns[blockIdx.y] + offset) =
      Chunk<T>::Of([&](int c) { return T(row + c == column); });
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize) WriteQ(Transfer<T> job) {
  const Problem<T> problem = job.problem.Slice(blockIdx.y, 1);
  const bool is_finite = IsFinite(job);
  const T* columns = job.work.columns[blockIdx.y];
  Transpose<T>(
      problem.q_columns, problem.m,
      [&](int64_t j, int i) { return columns[j * job.work.stride + i]; },
      [&](int64_t i, int j, T entry) {
        problem.q[i * problem.q_columns + j] = is_finite ? entry : T(kNaN<RealOf<T>>);
      });
}

inline Grid Tiles(int batch, int rows, int columns, int part_rows = kSide) {
  return {dim3(CeilDiv(rows, part_rows) * CeilDiv(columns, kSide), batch), kWarps * kWarpSize};
}

}  // namespace transfer

template <typename T>
cudaError_t Transfer<T>::Load(cudaStream_t stream) const {
  using namespace transfer;
  const auto [m, n, q_columns] = Shape(problem);
  const size_t bytes = problem.batch * work.largest.stride * sizeof(RealOf<T>);
  JAX_OPS_CUDA_TRY(cudaMemsetAsync(work.largest.first, 0, bytes, stream));
  JAX_OPS_CUDA_TRY(Launch(FindLargest<T>, Tiles(problem.batch, m, n, kSlabRows), stream, *this));
  return Launch(transfer::Load<T>, Tiles(problem.batch, work.stride, n), stream, *this,
                Headroom<T>(m));
}

template <typename T>
cudaError_t Transfer<T>::WriteR(cudaStream_t stream) const {
  return Launch(transfer::WriteR<T>, transfer::Tiles(problem.batch, problem.n, problem.RRows()),
                stream, *this, 1 / transfer::Headroom<T>(problem.m));
}

template <typename T>
cudaError_t Transfer<T>::LoadIdentity(cudaStream_t stream) const {
  using transfer::kIdentityThreads;
  const int64_t chunks = int64_t{problem.q_columns} * work.stride / kChunkLength<T>;
  const Grid grid{dim3(CeilDiv(chunks, kIdentityThreads), problem.batch), kIdentityThreads};
  return Launch(transfer::LoadIdentity<T>, grid, stream, *this);
}

template <typename T>
cudaError_t Transfer<T>::WriteQ(cudaStream_t stream) const {
  return Launch(transfer::WriteQ<T>, transfer::Tiles(problem.batch, problem.q_columns, problem.m),
                stream, *this);
}

#define JAX_OPS_INSTANTIATE(T) template struct Transfer<T>;
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::qr
