// The small solver: a lane group takes a matrix from input to result in one launch.

#include <algorithm>

#include "linalg/eigh/stages.h"
#include "linalg/householder/in_lane_group.cuh"
#include "linalg/peak.h"
#include "linalg/scaling.h"
#include "linalg/tridiagonal/implicit_ql.cuh"

namespace jax_ops::linalg::eigh {
namespace {

// Calls `copy(offset, entry)` for the entries of the warp's matrices, in their order in memory.
template <typename T, int kLanes, typename Copy>
__device__ void ForEachEntry(const LaneGroup<T, kLanes>& group, const Problem<T>& problem,
                             Copy copy) {
  const unsigned n = problem.n, entries = problem.batch * n * n, inverse_n = UINT32_MAX / n + 1;
  __syncwarp();
#pragma unroll 8
  for (unsigned offset = threadIdx.x; offset < entries; offset += kWarpSize) {
    const unsigned row = __umulhi(offset, inverse_n), matrix = __umulhi(row, inverse_n);
    copy(offset, group.EntryOfGroup(matrix, row - matrix * n, offset - row * n));
  }
}

// Makes the matrix's columns the group's rows.
template <typename T, int kLanes>
__device__ Scaling<RealOf<T>> Load(const LaneGroup<T, kLanes>& group, const Problem<T>& problem) {
  const int n = problem.n;
  for (int i = 0; i < RoundUp(n, 4); ++i) group.SetRow(i, {});
  const T* __restrict__ a = problem.a;
  ForEachEntry(group, problem, [&](unsigned offset, T& entry) { entry = a[offset]; });
  RealOf<T> largest = 0;
  group.ForEachPair(n, [&](T& lower, T& upper) {
    const T entry = LowerEntry(lower, upper, &lower == &upper, problem.triangle);
    lower = Conj(entry), upper = entry;
    largest = max(largest, Magnitude(entry));
  });
  const Scaling<RealOf<T>> scaling(MaxOverLanes<kLanes>(largest));
  for (int i = 0; i < n; ++i) {
    const Quad<T> row = group.Row(i);
    group.SetRow(i, Quad<T>::Of([&](int c) { return scaling.Apply(row[c]); }));
  }
  return scaling;
}

// The places of this lane's four eigenvalues in ascending order. Padding stays where it is.
template <typename T, int kLanes>
__device__ Quad<int> Ranks(const LaneGroup<T, kLanes>& group, int n, const Quad<RealOf<T>>& own) {
  Quad<int> ranks{};
  for (int j = 0; j < n; ++j) {
    const RealOf<T> other = group.Band(j).diagonal;
#pragma unroll
    for (int c = 0; c < 4; ++c) ranks[c] += j < group.Column(c) ? other <= own[c] : other < own[c];
  }
  return Quad<int>::Of([&](int c) { return group.Column(c) < n ? ranks[c] : group.Column(c); });
}

// Gives each column unit length, its phase and its place.
template <typename T, int kLanes>
__device__ void ArrangeColumns(const LaneGroup<T, kLanes>& group, int n, const Quad<int>& ranks,
                               bool solved) {
  using Reals = Quad<RealOf<T>>;
  Reals squares{};
  for (int i = 0; i < n; ++i) {
    const Quad<T> row = group.Row(i);
    squares += Reals::Of([&](int c) { return Square(row[c]); });
  }
  const auto inverse_norms = Reals::Of([&](int c) { return InverseSqrt(squares[c]); });
  Peak<T> peaks[4];
  for (int i = 0; i < n; ++i) {
    const Quad<T> row = group.Row(i);
#pragma unroll
    for (int c = 0; c < 4; ++c) peaks[c].Offer(row[c] * inverse_norms[c], i);
  }
  Orientation<T> orientations[4];
#pragma unroll
  for (int c = 0; c < 4; ++c) orientations[c] = peaks[c].Orient(solved);
  for (int i = 0; i < n; ++i) {
    const Quad<T> row = group.Row(i);
    __syncwarp();
#pragma unroll
    for (int c = 0; c < 4; ++c)
      group.Entry(i, ranks[c]) = orientations[c].Apply(row[c] * inverse_norms[c], i);
  }
}

template <typename T, int kLanes, bool kVectors>
__global__ void __launch_bounds__(kWarpSize) SolveByLaneGroups(Problem<T> whole, int per_warp) {
  using Group = LaneGroup<T, kLanes>;
  const Problem<T> problem = whole.Slice(int64_t{blockIdx.x} * per_warp, per_warp);
  const int n = problem.n;
  const Group group(n);

  const Scaling<RealOf<T>> scaling = Load(group, problem);
  const Quad<T> phases = householder::Tridiagonalize(group, n);
  if constexpr (kVectors) {
    householder::MultiplyReflectors(group, n, phases);
    group.Transpose(n);
  }
  const bool solved =
      tridiagonal::Diagonalize<kVectors>(group, n, problem.most_iterations) && scaling.finite();

  const auto values =
      Quad<RealOf<T>>::Of([&](int c) { return group.Band(min(group.Column(c), n - 1)).diagonal; });
  const Quad<int> ranks = Ranks(group, n, values);
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    if (group.index < problem.batch && ranks[c] < n) {
      problem.values[group.index * n + ranks[c]] =
          solved ? scaling.Undo(values[c]) : kNaN<RealOf<T>>;
    }
  }
  if constexpr (kVectors) {
    group.Transpose(n);
    ArrangeColumns(group, n, ranks, solved);
    ForEachEntry(group, problem,
                 [&](unsigned offset, T entry) { problem.vectors[offset] = entry; });
  }
}

template <typename T, int kLanes>
cudaError_t SolveWithFewestLanes(const Problem<T>& problem, cudaStream_t stream) {
  using Group = LaneGroup<T, kLanes>;
  if constexpr (Group::kColumns < Traits<T>::kSmallLimit) {
    if (problem.n > Group::kColumns) return SolveWithFewestLanes<T, 2 * kLanes>(problem, stream);
  }
  const auto kernel =
      problem.vectors ? SolveByLaneGroups<T, kLanes, true> : SolveByLaneGroups<T, kLanes, false>;
  // A small batch is spread over more warps, one for each scheduler.
  DeviceLimits device;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(device));
  const int per_warp =
      std::min<int64_t>(CeilDiv(problem.batch, 4 * device.multiprocessors), +Group::kGroups);
  const dim3 blocks(CeilDiv(problem.batch, per_warp));
  return Launch(kernel, {blocks, kWarpSize, Group::SharedBytes(problem.n)}, stream, problem,
                per_warp);
}

}  // namespace

template <typename T>
cudaError_t SolveSmall(const Problem<T>& problem, cudaStream_t stream) {
  return SolveWithFewestLanes<T, 4>(problem, stream);
}

#define JAX_OPS_INSTANTIATE(T) template cudaError_t SolveSmall(const Problem<T>&, cudaStream_t);
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::eigh
