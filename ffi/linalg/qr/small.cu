// The small solver: a block takes a few matrices from input to result, a reflector at a time.
//
// Each column has its own lanes. A finished column keeps its raw tail, which stands for the
// reflector, until the same column of Q replaces it.

#include <algorithm>

#include "common/warp.cuh"
#include "linalg/householder/reflector.h"
#include "linalg/qr/stages.h"
#include "linalg/scaling.h"
#include "linalg/shared_columns.cuh"

namespace jax_ops::linalg::qr {
namespace {

constexpr int kMostThreads = 512;

template <typename T>
struct ColumnRecord {
  householder::RealingReflector<T> reflector;
  RealOf<T> unscale;
  bool is_spoiled;  // In a matrix's first record: whether any of its entries is not finite.
};

template <typename T>
struct TailSums {
  T product = T(0);
  RealOf<T> square = 0;

  __device__ void operator+=(const TailSums& x) { product += x.product, square += x.square; }
};

template <typename T>
class Block {
 public:
  using Real = RealOf<T>;

  __device__ Block(const Problem<T>& problem, const SharedColumns<T>& shared)
      : problem_(problem), shared_(shared) {}

  __device__ void Solve() const {
    Load();
    for (int j = 0; j < problem_.Rank(); ++j) Eliminate(j);
    ForEachEntry(matrices_, problem_.RRows(), problem_.n, [&](int at, int matrix, int i, int j) {
      const ColumnRecord<T>& record = Record(matrix, j);
      const T entry = i < j ? shared_.Column(matrix, j)[i] : T(i == j ? record.reflector.beta : 0);
      problem_.r[at] = OrNaN(matrix, entry * record.unscale);
    });
    if (problem_.q_columns == 0) return;
    __syncthreads();
    FormQ();
    ForEachEntry(matrices_, problem_.m, problem_.q_columns, [&](int at, int matrix, int i, int j) {
      problem_.q[at] = OrNaN(matrix, shared_.Column(matrix, j)[i]);
    });
  }

 private:
  static constexpr int kLength = kChunkLength<T>;

  __device__ ColumnRecord<T>& Record(int matrix, int column) const {
    return shared_.template After<ColumnRecord<T>>(matrices_)[matrix * shared_.columns + column];
  }

  __device__ T OrNaN(int matrix, T entry) const {
    return Record(matrix, 0).is_spoiled ? T(kNaN<Real>) : entry;
  }

  // Calls `visit(top)` with the first row of each of this lane's chunks, from the one with `row`.
  template <typename Visit>
  __device__ void ForEachChunk(unsigned row, Visit visit) const {
#pragma unroll 2
    for (int chunk = row / kLength + lane_; chunk < shared_.chunks; chunk += shared_.lanes)
      visit(chunk * kLength);
  }

  __device__ void Load() const {
    shared_.Clear(matrices_);
    if (has_column_ && lane_ == 0) Record(matrix_, column_).is_spoiled = false;
    __syncthreads();
    const T* __restrict__ a = problem_.a;
    ForEachEntry(matrices_, problem_.m, problem_.n,
                 [&](int at, int matrix, int i, int j) { shared_.Column(matrix, j)[i] = a[at]; });
    __syncthreads();
    Real largest = 0;
    if (has_column_) {
      ForEachChunk(0, [&](int top) {
        const Chunk<T> x = ChunkAt(own_ + top);
#pragma unroll
        for (int c = 0; c < kLength; ++c) largest = std::fmax(largest, Magnitude(x[c]));
      });
    }
    __syncwarp();
    for (int distance = 1; distance < shared_.lanes; distance *= 2)
      largest = std::fmax(largest, FromPartner(largest, distance));
    const Scaling<Real> scaling(largest);
    if (has_column_) {
      ForEachChunk(0, [&](int top) {
        const Chunk<T> x = ChunkAt(own_ + top);
        ChunkAt(own_ + top) = Chunk<T>::Of([&](int c) { return scaling.Apply(x[c]); });
      });
      if (lane_ == 0) Record(matrix_, column_).unscale = scaling.Undo(Real(1));
      if (!scaling.finite()) Record(matrix_, 0).is_spoiled = true;
    }
    __syncthreads();
  }

  // Below row j: column j times this one, and times itself. The whole warp must call it.
  __device__ TailSums<T> SumTails(int j, bool takes_part) const {
    TailSums<T> sums;
    const T* tail = shared_.Column(matrix_, j);
    if (takes_part) {
      ForEachChunk(j + 1, [&](int top) {
        const Chunk<T> x = ChunkAt(tail + top), y = ChunkAt(own_ + top);
#pragma unroll
        for (int c = 0; c < kLength; ++c) {
          if (top + c > j) sums += {Conj(x[c]) * y[c], Square(x[c])};
        }
      });
    }
    __syncwarp();
    return SumOverSomeLanes(sums, shared_.lanes);
  }

  // Makes this column `old(entry)` plus a multiple of reflector j, from row `first` on.
  template <typename Old>
  __device__ void AddReflector(int j, T multiple, T scale, int first, Old old) const {
    const T* tail = shared_.Column(matrix_, j);
    const T factor = multiple * scale;
    ForEachChunk(first, [&](int top) {
      const Chunk<T> x = ChunkAt(tail + top), y = ChunkAt(own_ + top);
      ChunkAt(own_ + top) = Chunk<T>::Of([&](int c) {
        const T entry = old(top + c, y[c]);
        return top + c > j    ? MultiplyAdd(factor, x[c], entry)
               : top + c == j ? entry + multiple
                              : entry;
      });
    });
  }

  __device__ void Reflect(int j, T multiple, T scale) const {
    AddReflector(j, multiple, scale, j, [](int, T entry) { return entry; });
  }

  __device__ void Eliminate(int j) const {
    const bool takes_part = has_column_ && column_ >= j && column_ < problem_.n;
    const T head = takes_part ? own_[j] : T(0);
    const TailSums<T> sums = SumTails(j, takes_part);
    if (takes_part) {
      const householder::RealingReflector<T> reflector(shared_.Column(matrix_, j)[j], sums.square);
      if (column_ > j) {
        Reflect(j, -Conj(reflector.tau) * reflector.Project(head, sums.product), reflector.scale);
      } else if (lane_ == 0) {
        Record(matrix_, j).reflector = reflector;
      }
    }
    __syncthreads();
  }

  // A column starts in the step after the last that reads its tail.
  __device__ void FormQ() const {
    const bool is_wanted = has_column_ && column_ < problem_.q_columns;
    const auto unit = [&](int row, T) { return T(row == column_); };
    for (int j = problem_.Rank() - 1; j >= -1; --j) {
      if (is_wanted && min(column_, problem_.Rank()) == j + 1) {
        if (column_ < problem_.Rank()) {
          const auto reflector = Record(matrix_, column_).reflector;
          AddReflector(column_, -reflector.tau, reflector.scale, 0, unit);
        } else {
          AddReflector(column_, T(0), T(0), 0, unit);
        }
      }
      __syncwarp();
      const bool takes_part = is_wanted && column_ > j && j >= 0;
      const TailSums<T> sums = SumTails(j, takes_part);
      if (takes_part) {
        const auto reflector = Record(matrix_, j).reflector;
        Reflect(j, -reflector.tau * reflector.Project(T(0), sums.product), reflector.scale);
      }
      __syncthreads();
    }
  }

  const Problem<T> problem_;
  const SharedColumns<T> shared_;
  const int matrices_ = problem_.batch;
  const int lane_ = threadIdx.x & (shared_.lanes - 1);
  const int column_ = threadIdx.x / shared_.lanes % shared_.columns;
  const int matrix_ = threadIdx.x / shared_.lanes / shared_.columns;
  const bool has_column_ = matrix_ < matrices_;
  T* const own_ = shared_.Column(matrix_, column_);
};

template <typename T>
__global__ void __launch_bounds__(kMostThreads)
    SolveByColumns(Problem<T> whole, SharedColumns<T> shared, int per_block) {
  Block<T>(whole.Slice(int64_t{blockIdx.x} * per_block, per_block), shared).Solve();
}

}  // namespace

template <typename T>
cudaError_t SolveSmall(const Problem<T>& problem, const DeviceLimits& device, cudaStream_t stream) {
  constexpr int kUsualThreads = 128, kUsualBytes = 32 << 10;
  SharedColumns<T> shared{CeilDiv(problem.m, kChunkLength<T>), 1, problem.Columns()};
  // Every lane repeats a step's scalar work, which costs nothing while the device has room.
  const auto wants_more_lanes = [&] {
    const bool has_room = problem.batch * shared.columns * shared.lanes <=
                          int64_t{device.multiprocessors} * kUsualThreads;
    return shared.chunks > shared.lanes * (has_room ? 2 : 12);
  };
  while (wants_more_lanes() && shared.lanes < kWarpSize &&
         2 * shared.lanes * shared.columns <= kMostThreads)
    shared.lanes *= 2;
  const int threads = shared.lanes * shared.columns;
  const int bytes = shared.Entries() * sizeof(T) + shared.columns * sizeof(ColumnRecord<T>);
  const int per_block = std::max(std::min(kUsualThreads / threads, kUsualBytes / bytes), 1);
  const Grid grid{dim3(CeilDiv(problem.batch, per_block)), RoundUp(per_block * threads, kWarpSize),
                  static_cast<size_t>(per_block * bytes)};
  return Launch(SolveByColumns<T>, grid, stream, problem, shared, per_block);
}

#define JAX_OPS_INSTANTIATE(T) \
  template cudaError_t SolveSmall(const Problem<T>&, const DeviceLimits&, cudaStream_t);
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::qr
