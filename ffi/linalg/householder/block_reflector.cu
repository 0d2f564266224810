// The vectors E become E + Y V, where V are the reflectors. One product gives V V^H and E V^H, from
// which each row of Y follows by substitution: y_j = -tau_j ((E V^H)_j + sum_i y_i (V V^H)_ij),
// over the reflectors i that act before j.

#include "linalg/householder/block_reflector.h"

#include "linalg/product.cuh"

namespace jax_ops::linalg::householder {
namespace block_reflector {

template <typename T>
struct Job : BlockReflector<T> {
  int parts, span;  // The depth of the projections is split into `parts` of `span` entries.

  JAX_OPS_PORTABLE int Side() const { return RowStride(this->rows); }
  JAX_OPS_PORTABLE int64_t PartLength() const { return int64_t{this->rows + this->count} * Side(); }

  // V V^H, and below it E V^H and then Y. Part 0 comes to hold the sum of all.
  __device__ MatrixView<T> Sums(int part = 0) const {
    return {this->projections.data() + (int64_t{blockIdx.z} * parts + part) * PartLength(), Side()};
  }
  __device__ MatrixView<T> Multiples() const { return {Sums().At(this->rows, 0), Side()}; }
  __device__ MatrixView<T> Reflectors() const {
    return {this->reflectors[blockIdx.z], this->stride};
  }
  __device__ MatrixView<T> Vectors() const { return {this->vectors[blockIdx.z], this->stride}; }
};

template <typename Real>
struct Stacked {
  MatrixView<Real> upper, lower;
  int upper_rows;

  __device__ Chunk<Real> Fetch(int row, int column) const {
    return ChunkAt(row < upper_rows ? upper.At(row, column) : lower.At(row - upper_rows, column));
  }
  __device__ static Chunk<Real> Entries(const Chunk<Real>& fetched) { return fetched; }
};

template <typename T>
struct Project {
  static constexpr bool kRightTransposed = true, kAccumulates = false, kNeedsShortSums = true;

  int rows, columns, depth;
  Stacked<RealOf<T>> left;
  RightOperand<T> right;
  MatrixView<RealOf<T>> result;

  __device__ explicit Project(const Job<T>& job) {
    const int first = blockIdx.y * job.span;
    const auto reflectors = AsReals(job.Reflectors().From(first));
    rows = job.rows + job.count, columns = kParts<T> * job.rows;
    depth = kParts<T> * min(job.length - first, job.span);
    left = {reflectors, AsReals(job.Vectors().From(first)), job.rows};
    right = {reflectors};
    result = AsReals(job.Sums(blockIdx.y));
  }
};

template <typename T>
struct Update : PlainProduct<T, false, true> {
  __device__ explicit Update(const Job<T>& job)
      : Update::PlainProduct(job.count, job.length, job.rows, job.Multiples(), job.Reflectors(),
                             job.Vectors()) {}
};

constexpr int kThreads = 256, kAddingLanes = 4;

template <typename T>
__global__ void __launch_bounds__(kThreads) AddParts(Job<T> job) {
  const int64_t index =
      (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kAddingLanes * kChunkLength<T>;
  // The product writes whole quads of reals, and nothing past them.
  const bool is_inside = index < job.PartLength() && index % job.Side() < job.rows;
  Chunk<T> sum{};
  if (is_inside) {
#pragma unroll 4
    for (int part = threadIdx.x % kAddingLanes; part < job.parts; part += kAddingLanes)
      sum += Chunk<T>(ChunkAt(job.Sums(part).first + index));
  }
  __syncwarp();
  sum = SumOverLanes<kAddingLanes>(sum);
  if (is_inside && threadIdx.x % kAddingLanes == 0) ChunkAt(job.Sums().first + index) = sum;
}

// A group of lanes shares a few vectors. Lane l has their entries l, l + kGroup and so on.
constexpr int kGroup = 8;

template <typename T>
constexpr int kVectorsPerBlock = kThreads / kGroup * kChunkLength<T>;

// In shared memory the reflectors are numbered in the order in which they act, and row i is
// -tau_j (V V^H)_ij for the later j, with each lane's entries in chunks.
template <typename T, int kMostRows>
__global__ void __launch_bounds__(kThreads, 2) Substitute(Job<T> job) {
  constexpr int kSlots = kMostRows / kGroup, kChunk = kChunkLength<T>, kVectors = kChunk;
  T* const factors = DynamicShared<T>();
  T* const coupling = factors + kMostRows;
  const int rows = job.rows, lane = threadIdx.x % kGroup;
  const auto place = [&](int turn) { return job.adjoint ? turn : rows - 1 - turn; };
  const MatrixView<T> gram = job.Sums(), multiples = job.Multiples();
  const int first = blockIdx.x * kVectorsPerBlock<T> + threadIdx.x / kGroup * kVectors;

  // Loads are moved inside the matrix, since one behind a branch would wait for the one before it.
  const int own = threadIdx.x % kMostRows, own_place = place(min(own, rows - 1));
  const T tau = job.taus[blockIdx.z][own_place];
  const T factor = own >= rows ? T(0) : job.adjoint ? -Conj(tau) : -tau;
  if (threadIdx.x < kMostRows) factors[own] = factor;
  const int offset = (own / (kGroup * kChunk) * kGroup + lane) * kChunk + own / kGroup % kChunk;
#pragma unroll 16
  for (int i = threadIdx.x / kMostRows; i < rows; i += kThreads / kMostRows) {
    const T product = *gram.At(place(min(i, own)), own_place);
    coupling[i * kMostRows + offset] = product * (i < own ? factor : T(0));
  }
  T y[kSlots][kVectors];
#pragma unroll
  for (int i = 0; i < kSlots * kVectors; ++i) {
    const int slot = i / kVectors, v = i % kVectors;
    y[slot][v] =
        *multiples.At(min(first + v, job.count - 1), place(min(slot * kGroup + lane, rows - 1)));
  }
  __syncthreads();
  if (FromLane(first, 0) >= job.count) return;
#pragma unroll
  for (int i = 0; i < kSlots * kVectors; ++i) {
    T& x = y[i / kVectors][i % kVectors];
    x = x * factors[i / kVectors * kGroup + lane];
  }

#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll 1
    for (int i = slot * kGroup; i < min(rows, (slot + 1) * kGroup); ++i) {
      T known[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) known[v] = FromLane<kGroup>(y[slot][v], i);
#pragma unroll
      for (int chunk = slot / kChunk; chunk < kSlots / kChunk; ++chunk) {
        const Chunk<T> row = ChunkAt(coupling + i * kMostRows + (chunk * kGroup + lane) * kChunk);
#pragma unroll
        for (int k = 0; k < kChunk * kVectors; ++k) {
          const int c = k / kVectors, later = chunk * kChunk + c, v = k % kVectors;
          if (later >= slot) y[later][v] = MultiplyAdd(known[v], row[c], y[later][v]);
        }
      }
    }
    const int j = slot * kGroup + lane;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (j < job.Side() && first + v < job.count)
        *multiples.At(first + v, j < rows ? place(j) : j) = y[slot][v];
    }
  }
}

template <typename T, int kMostRows>
cudaError_t LaunchSubstitute(const Job<T>& job, cudaStream_t stream) {
  const Grid grid{dim3(CeilDiv(job.count, kVectorsPerBlock<T>), 1, job.batch), kThreads,
                  (1 + job.rows) * kMostRows * sizeof(T)};
  return Launch(Substitute<T, kMostRows>, grid, stream, job);
}

// A block's time follows the depth, so few blocks share theirs out.
template <typename T>
Job<T> Plan(const BlockReflector<T>& stage, const DeviceLimits& device) {
  constexpr int kLeastSpan = 128 / kParts<T>, kResident = 3;
  Job<T> job{stage};
  const int64_t blocks =
      int64_t{job.batch} * CeilDiv(job.rows + job.count, 64) * CeilDiv(kParts<T> * job.rows, 64);
  const int64_t room = job.projections.size() / job.batch / job.PartLength();
  const int wanted = std::min<int64_t>(
      {kResident * device.multiprocessors / blocks, room, job.length / kLeastSpan});
  job.span =
      RoundUp(CeilDiv(job.length, std::max(wanted, CeilDiv(job.length, job.kLongestSum))), 32);
  job.parts = CeilDiv(job.length, job.span);
  return job;
}

}  // namespace block_reflector

template <typename T>
cudaError_t BlockReflector<T>::Run(cudaStream_t stream) const {
  using namespace block_reflector;
  DeviceLimits device;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(device));
  const Job<T> job = Plan(*this, device);
  JAX_OPS_CUDA_TRY(
      LaunchProducts<Project<T>>(job, rows + count, kParts<T> * rows, job.parts, batch, stream));
  if (job.parts > 1) {
    const int64_t threads = job.PartLength() / kChunkLength<T> * kAddingLanes;
    const Grid add{dim3(CeilDiv(threads, kThreads), 1, batch), kThreads};
    JAX_OPS_CUDA_TRY(Launch(AddParts<T>, add, stream, job));
  }
  constexpr int kFewRows = 32 / kParts<T>;
  const auto substitute =
      rows <= kFewRows ? LaunchSubstitute<T, kFewRows> : LaunchSubstitute<T, Traits<T>::kPanelRows>;
  JAX_OPS_CUDA_TRY(substitute(job, stream));
  return LaunchProducts<Update<T>>(job, count, kParts<T> * length, 1, batch, stream);
}

#define JAX_OPS_INSTANTIATE(T) template struct BlockReflector<T>;
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::householder
