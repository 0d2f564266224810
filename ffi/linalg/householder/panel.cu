// A team of blocks holds a panel in registers, a few whole rows in each thread. Rows beyond what
// the device can hold stay in global memory.
//
// A step sums the products of its column's raw tail with every column, itself included, so it needs
// one sum over the team. Each update moves the columns down a register, which keeps the current one
// in the first.

#include "linalg/householder/panel.h"

#include <algorithm>

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "common/relaxed.cuh"
#include "common/warp.cuh"
#include "linalg/householder/reflector.h"

namespace jax_ops::linalg::householder {
namespace panel {

constexpr int kMostWarps = 8, kMostThreads = kMostWarps * kWarpSize;

// The most blocks that use the mail at one time.
constexpr int kMostMailers = 256;

template <typename T>
constexpr int kHeldRows = 16 / sizeof(RealOf<T>);

// A row of the panel as reals, one for each lane.
template <typename T>
struct alignas(16) LaneRow {
  RealOf<T> reals[kWarpSize];

  __device__ T& Entry(int column) { return reinterpret_cast<T*>(reals)[column]; }
};

template <typename T>
struct BlockMemory {
  LaneRow<T> warp_sums[2][kMostWarps], pivot_row[2];  // By the parity of the step.
  LaneRow<T> team_sums[kMostWarps], multiples[kMostWarps];
};

// Sums each of `x` over the warp, and gives lane i the sum of x[i % kCount].
template <int kCount, typename Real>
__device__ Real SumAndDeal(Real (&x)[kCount]) {
  if constexpr (kCount == 1) {
    return x[0];
  } else {
    Real half[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) half[i] = Trade(x[i], x[i + kCount / 2], kCount / 2);
    return SumAndDeal(half);
  }
}

template <typename T>
class Block {
 public:
  using Real = RealOf<T>;
  static constexpr int kWidth = PanelFactorization<T>::kWidth, kHeld = kHeldRows<T>;

  __device__ Block(const PanelFactorization<T>& job, int first_matrix)
      : job_(job), matrix_(first_matrix + blockIdx.y) {}

  __device__ void Factor() {
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
#pragma unroll
      for (int r = 0; r < kHeld; ++r)
        held_[r][c] = c < job_.width && Row(r) < rows_ ? *At(columns_, c, Row(r)) : T(0);
    }
    if (blockIdx.x == 0) {
      for (int row = threadIdx.x; row < job_.zeros; row += blockDim.x) {
        for (int c = 0; c < job_.width; ++c) *At(reflectors_, c, -1 - row) = T(0);
      }
    }
    int j = 0;
#pragma unroll 1
    for (; job_.width - j > kWidth / 2; ++j) Step<kWidth>(j);
#pragma unroll 1
    for (; j < job_.width; ++j) Step<kWidth / 2>(j);
  }

 private:
  __device__ int Row(int r) const { return (blockIdx.x * kHeld + r) * blockDim.x + threadIdx.x; }
  __device__ T* At(T* corner, int column, int row) const {
    return corner + int64_t{column} * job_.stride + row;
  }

  template <typename Visit>
  __device__ void ForEachStoredRow(Visit visit) const {
    const int threads = gridDim.x * blockDim.x;
#pragma unroll 4
    for (int row = kHeld * threads + blockIdx.x * blockDim.x + threadIdx.x; row < rows_;
         row += threads)
      visit(row);
  }

  // At most `kLive` columns are left.
  template <int kLive>
  __device__ void Step(int j) {
    LaneRow<T>& pivot_row = shared_.pivot_row[j & 1];
    if (Row(0) == j) {
#pragma unroll
      for (int c = 0; c < kLive; c += kChunkLength<T>)
        ChunkAt(&pivot_row.Entry(c)) = Chunk<T>::Of([&](int i) { return held_[0][c + i]; });
    }
    LaneRow<T>& own_sums = shared_.warp_sums[j & 1][warp_];
    own_sums.reals[Lane()] = SumTails<kLive>(j);
    if (has_stored_rows_) AddStoredTails(j, own_sums);
    __syncthreads();
    LaneRow<T>* parts = shared_.warp_sums[j & 1];
    if (gridDim.x > 1) {
      Exchange(j, parts, pivot_row);
      parts = shared_.team_sums;
      __syncthreads();
    }

    const int own = Lane() % kLive;
    T sum = parts[0].Entry(own);
#pragma unroll
    for (int warp = 1; warp < kMostWarps; ++warp) {
      if (warp * kWarpSize < blockDim.x) sum += parts[warp].Entry(own);
    }
    const RealingReflector<T> reflector(pivot_row.Entry(0), FromLane(Re(sum), 0));
    if (Lane() < kLive) {
      shared_.multiples[warp_].Entry(own) =
          -Conj(reflector.tau) * reflector.Project(pivot_row.Entry(own), sum);
    }
    __syncwarp();
    if (Row(0) <= j) *At(columns_, j, Row(0)) = Row(0) < j ? held_[0][0] : T(reflector.beta);
    if (Row(0) == j) job_.taus[matrix_][job_.first + j] = reflector.tau;
    Reflect<kLive>(j, reflector.scale);
    if (has_stored_rows_) ReflectStored(j, reflector.scale);
  }

  // This lane's real of the warp's sums.
  template <int kLive>
  __device__ Real SumTails(int j) const {
    T sums[kLive] = {};
#pragma unroll
    for (int r = 0; r < kHeld; ++r) {
      const T x = r > 0 || Row(0) > j ? Conj(held_[r][0]) : T(0);
#pragma unroll
      for (int c = 0; c < kLive; ++c) sums[c] = MultiplyAdd(x, held_[r][c], sums[c]);
    }
    constexpr int kReals = kLive * kParts<T>;
    Real reals[kReals];
#pragma unroll
    for (int i = 0; i < kReals; ++i)
      reals[i] = i % kParts<T> ? Im(sums[i / kParts<T>]) : Re(sums[i / kParts<T>]);
    const Real dealt = SumAndDeal(reals);
    return kReals < kWarpSize ? dealt + FromPartner(dealt, kReals) : dealt;
  }

  template <int kLive>
  __device__ void Reflect(int j, T scale) {
    T u[kHeld];
#pragma unroll
    for (int r = 0; r < kHeld; ++r) {
      u[r] = r > 0 || Row(0) > j ? scale * held_[r][0] : T(Row(0) == j);
      if (Row(r) < rows_) *At(reflectors_, j, Row(r)) = u[r];
    }
    LaneRow<T>& multiples = shared_.multiples[warp_];
#pragma unroll
    for (int first = 0; first < kLive; first += kChunkLength<T>) {
      const Chunk<T> some = ChunkAt(&multiples.Entry(first));
#pragma unroll
      for (int c = first == 0; c < kChunkLength<T>; ++c) {
#pragma unroll
        for (int r = 0; r < kHeld; ++r)
          held_[r][first + c - 1] = MultiplyAdd(u[r], some[c], held_[r][first + c]);
      }
    }
#pragma unroll
    for (int r = 0; r < kHeld; ++r) held_[r][kLive - 1] = T(0);
  }

  __device__ void AddStoredTails(int j, LaneRow<T>& sums) const {
#pragma unroll 1
    for (int c = j; c < job_.width; ++c) {
      T sum = T(0);
      ForEachStoredRow([&](int row) {
        sum = MultiplyAdd(Conj(*At(columns_, j, row)), *At(columns_, c, row), sum);
      });
      __syncwarp();
      sum = SumOverLanes(sum);
      if (Lane() == 0) sums.Entry(c - j) += sum;
    }
  }

  __device__ void ReflectStored(int j, T scale) const {
    const T* __restrict__ tail = At(columns_, j, 0);
    T* __restrict__ reflector = At(reflectors_, j, 0);
    ForEachStoredRow([&](int row) { reflector[row] = scale * tail[row]; });
#pragma unroll 1
    for (int c = j + 1; c < job_.width; ++c) {
      const T multiple = shared_.multiples[warp_].Entry(c - j);
      T* __restrict__ column = At(columns_, c, 0);
      ForEachStoredRow(
          [&](int row) { column[row] = MultiplyAdd(scale * tail[row], multiple, column[row]); });
    }
  }

  // Each block posts its sums, and the first also the pivot's row. A message's tag is unique to the
  // step and the matrix. No block gets two steps ahead, so two sets of slots are enough.
  __device__ void Exchange(int j, const LaneRow<T>* warp_sums, LaneRow<T>& pivot_row) const {
    constexpr int kAtOnce = 4;
    const int team = gridDim.x;
    Message* slots = reinterpret_cast<Message*>(job_.mail) +
                     (2 * blockIdx.y + (j & 1)) * (team + 1) * kWarpSize + Lane();
    const uint64_t tag = uint64_t(job_.first + j + 1) << 32 | matrix_;
    const auto post = [&](int slot, double x) {
      StoreRelaxed(slots + slot * kWarpSize, {Reinterpret<uint64_t>(x), tag});
    };
    const auto await = [&](int slot, Message message) {
      while (message.second != tag) message = LoadRelaxed(slots + slot * kWarpSize);
      return Reinterpret<double>(message.first);
    };

    if (warp_ == 0) {
      Real sum = 0;
#pragma unroll
      for (int warp = 0; warp < kMostWarps; ++warp) sum += warp_sums[warp].reals[Lane()];
      post(blockIdx.x, sum);
    } else if (warp_ == kMostWarps - 1) {
      if (blockIdx.x == 0) post(team, pivot_row.reals[Lane()]);
      if (blockIdx.x > 0) pivot_row.reals[Lane()] = await(team, {});
    }
    Real sum = 0;
#pragma unroll 1
    for (int first = warp_; first < team; first += kAtOnce * kMostWarps) {
      Message messages[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int slot = first + i * kMostWarps;
        messages[i] = slot < team ? LoadRelaxed(slots + slot * kWarpSize) : Message{0, tag};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) sum += Real(await(first + i * kMostWarps, messages[i]));
    }
    shared_.team_sums[warp_].reals[Lane()] = sum;
  }

  const PanelFactorization<T>& job_;
  const int matrix_, warp_ = WarpIndex(), rows_ = job_.stride - job_.first;
  const bool has_stored_rows_ = rows_ > kHeld* gridDim.x* blockDim.x;
  T* const columns_ = At(job_.columns[matrix_], job_.first, job_.first);
  T* const reflectors_ = At(job_.reflectors[matrix_], job_.first, job_.first);
  BlockMemory<T>& shared_ = *DynamicShared<BlockMemory<T>>();
  T held_[kHeld][kWidth];
};

// A team is a row of the grid.
template <typename T>
__global__ void __launch_bounds__(kMostThreads, 1)
    Factor(const __grid_constant__ PanelFactorization<T> job, int first_matrix) {
  Block<T>(job, first_matrix).Factor();
}

}  // namespace panel

template <typename T>
size_t PanelFactorization<T>::MailBytes(int stride) {
  using namespace panel;
  // A team has a slot more than its blocks, of which it has at least two.
  return stride > kHeldRows<T> * kMostThreads ? 3 * kMostMailers * kWarpSize * sizeof(Message) : 0;
}

template <typename T>
cudaError_t PanelFactorization<T>::Run(cudaStream_t stream) const {
  using namespace panel;
  DeviceLimits device;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(device));
  const int threads = RoundUp(CeilDiv(stride - first, kHeldRows<T>), kWarpSize);
  const int mailers = std::min(device.multiprocessors, kMostMailers);
  const int team = std::min(CeilDiv(threads, kMostThreads), mailers);
  const int teams = team == 1 ? batch : mailers / team;
  for (int matrix = 0; matrix < batch; matrix += teams) {
    const Grid grid{dim3(team, std::min(teams, batch - matrix)), std::min(threads, kMostThreads),
                    sizeof(BlockMemory<T>), /*cooperative=*/team > 1};
    JAX_OPS_CUDA_TRY(Launch(Factor<T>, grid, stream, *this, matrix));
  }
  return cudaSuccess;
}

#define JAX_OPS_INSTANTIATE(T) template struct PanelFactorization<T>;
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::householder
