// Sets up a merge's secular equation, leaving out what is an eigenpair already to within rounding.

#include "common/launch.cuh"
#include "common/warp.cuh"
#include "linalg/rank.cuh"
#include "linalg/tridiagonal/merge.cuh"

namespace jax_ops::linalg::tridiagonal {
namespace {

constexpr int kSortThreads = 128;

// The pole that a run of members has formed so far.
struct Run {
  double at, weight;

  // Whether rotating the next member's z away would couple the two negligibly.
  __device__ bool Absorbs(const Run& next, double tolerance) const {
    const double gap = next.at - at, bound = tolerance * (weight + next.weight);
    return weight > 0 && gap * gap * weight * next.weight <= bound * bound;
  }
};

// One warp walks the old eigenpairs in ascending order, 32 at a time. One with a negligible z is
// kept as it is. The others start a pole or join the one before, and only joins take turns.
template <typename Real>
__device__ void Scan(const Level<Real>& level, const Node& node, const Candidate<Real>* sorted) {
  const Real coupling = std::abs(level.off[node.matrix][node.middle - 1]);
  const int size = node.Size(), lane = threadIdx.x;
  const unsigned lower = (1u << lane) - 1, through = 2 * lower + 1;
  // The scaled matrix has an entry of 1/2 or more. Poles end up at least two ulps apart.
  const Real tolerance =
      kEps<Real> * std::fmax(std::fmax(Real(0.5), coupling),
                             std::fmax(-sorted[0].value, sorted[size - 1].value));
  const Real least_z = tolerance / std::sqrt(coupling);

  int poles = 0, members = 0;
  Run carried{};
  Candidate<Real> ahead = sorted[min(lane, size - 1)];
  for (int i = lane; i - lane < size; i += kWarpSize) {
    auto [value, z, row] = ahead;
    ahead = sorted[min(i + kWarpSize, size - 1)];
    const bool is_member = i < size && std::abs(z) > least_z;
    const unsigned member_lanes = __ballot_sync(kWholeWarp, is_member);
    const int previous_lane = 31 - __clz(member_lanes & lower);

    Run run{value, double{z} * z};
    Real weight_before = 0;
    unsigned join_lanes = 0;
    for (int settled = -1;;) {
      Run previous = FromLane(run, max(previous_lane, 0));
      if (previous_lane < 0) previous = carried;
      const unsigned joins = __ballot_sync(
          kWholeWarp, is_member && lane > settled && previous.Absorbs(run, tolerance));
      if (joins == 0) break;
      settled = __ffs(joins) - 1;
      join_lanes |= 1u << settled;
      if (lane == settled) {
        const double joint = previous.weight + run.weight;
        const double shift = (run.at - previous.at) *
                             (static_cast<Real>(run.weight) * Reciprocal(static_cast<Real>(joint)));
        value = run.at - shift, weight_before = previous.weight;
        run = {previous.at + shift, joint};
      }
    }

    // Deflated eigenpairs fill the rows from the end. Their steps list the members first.
    const unsigned pole_lanes = member_lanes & ~join_lanes, later = member_lanes & ~through;
    const int pole = poles + __popc(pole_lanes & through) - 1,
              member = members + __popc(member_lanes & lower);
    const int target = pole_lanes >> lane & 1 ? -1 : size - i + pole;
    if (i < size) {
      node.Of(level.members)[row] = {is_member ? pole : -1, z};
      node.Of(level.deflations)[is_member ? member : size - 1 - (i - member)] = {row, target, z,
                                                                                 weight_before};
      if (target >= 0) node.Of(level.diagonal)[target] = value;
    }
    if (is_member && !(later & -later & join_lanes)) {
      node.Of(level.poles)[pole] = {static_cast<Real>(run.at), static_cast<Real>(run.weight)};
    }
    if (member_lanes) carried = FromLane(run, 31 - __clz(member_lanes));
    poles += __popc(pole_lanes), members += __popc(member_lanes);
    __syncwarp();  // The next round may write the last pole again.
  }
  if (lane == 0) *node.Of(level.root_counts) = poles;
}

// Old eigenpair i. Its z is made of the components on either side of the tear.
template <typename Real>
__device__ Candidate<Real> CandidateAt(const Level<Real>& level, const Node& node, int i) {
  const Real off = level.off[node.matrix][node.middle - 1], root = std::sqrt(std::abs(off));
  const int row = node.begin + i;
  const Real* tear = level.from[node.matrix] + row * level.stride + node.middle;
  const Real z = row < node.middle ? root * tear[-1] : std::copysign(root, off) * tear[0];
  return {node.Of(level.diagonal)[i], z, i};
}

template <typename Real>
__global__ void __launch_bounds__(kStagedLimit / 2) SortAndDeflate(Level<Real> level) {
  const Node node(level);
  const int size = node.Size();
  auto* keys = DynamicShared<Key<Real>>();
  // The compiler may read the last keys as a whole quad.
  auto* sorted = reinterpret_cast<Candidate<Real>*>(keys + RoundUp(size, 4));
  for (int i = threadIdx.x; i < size; i += blockDim.x)
    keys[i] = OrderKey(node.Of(level.diagonal)[i]);
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    const Candidate<Real> candidate = CandidateAt(level, node, i);
    sorted[CountBefore(keys, size, keys[i], i)] = candidate;
  }
  __syncthreads();
  if (WarpIndex() == 0) Scan(level, node, sorted);
}

// The same in two launches, for a merge too large for one block.
template <typename Real>
__global__ void __launch_bounds__(kSortThreads) SortCandidates(Level<Real> level) {
  const Node node(level);
  const int size = node.Size(), i = blockIdx.x * kSortThreads + threadIdx.x;
  const int rank = RankInBlock(node.Of(level.diagonal), size, min(i, size - 1));
  if (i < size) node.Of(level.candidates)[rank] = CandidateAt(level, node, i);
}

template <typename Real>
__global__ void __launch_bounds__(kWarpSize) DeflateSorted(Level<Real> level) {
  const Node node(level);
  Scan(level, node, node.Of(level.candidates));
}

}  // namespace

template <typename Real>
cudaError_t Deflate(const Level<Real>& level, cudaStream_t stream) {
  const int size = level.LargestNode();
  const dim3 nodes(1, level.nodes, level.batch);
  if (size <= kStagedLimit) {
    const Grid grid{nodes, RoundUp(size / 2, kWarpSize),
                    size * (sizeof(Key<Real>) + sizeof(Candidate<Real>))};
    return Launch(SortAndDeflate<Real>, grid, stream, level);
  }
  const Grid sort{dim3(CeilDiv(size, kSortThreads), level.nodes, level.batch), kSortThreads};
  JAX_OPS_CUDA_TRY(Launch(SortCandidates<Real>, sort, stream, level));
  return Launch(DeflateSorted<Real>, {nodes, kWarpSize}, stream, level);
}

#define JAX_OPS_INSTANTIATE(Real) template cudaError_t Deflate(const Level<Real>&, cudaStream_t);
JAX_OPS_FOR_EACH_REAL(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::tridiagonal
