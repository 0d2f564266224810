// Solves a merge's secular equation, and describes the eigenvectors of D + z z^T.
//
// They are formed from the z for which the computed roots are exact (Gu and Eisenstat), which makes
// them orthogonal however close the roots are.
//
// In each kernel a root has `kLanes` lanes: one, which reads the poles from shared memory, or a
// warp, which deals them out among its lanes.

#include "common/launch.cuh"
#include "linalg/tridiagonal/secular_root.cuh"

namespace jax_ops::linalg::tridiagonal {
namespace {

constexpr int kMaxThreads = 128, kMaxSteps = 100;

template <int kLanes>
__device__ int OwnRoot() {
  if constexpr (kLanes == 1) return blockIdx.x * blockDim.x + threadIdx.x;
  return blockIdx.x * (kMaxThreads / kWarpSize) + WarpIndex();
}

// A function that gives `make(j)` for every pole. The whole block must call it.
template <int kLanes, typename Make>
__device__ auto Provide(int count, Make make) {
  if constexpr (kLanes == 1) {
    auto* staged = DynamicShared<decltype(make(0))>();
    if (blockIdx.x * blockDim.x < count) {
      for (int j = threadIdx.x; j < count; j += blockDim.x) staged[j] = make(j);
    }
    __syncthreads();
    return [staged](int j) { return staged[j]; };
  } else {
    return make;
  }
}

template <typename Real, int kLanes>
__global__ void __launch_bounds__(kMaxThreads) FindRoots(Level<Real> level) {
  const Node node(level);
  const int count = *node.Of(level.root_counts), i = OwnRoot<kLanes>();
  const Pole<Real>* poles = node.Of(level.poles);
  const auto pole = Provide<kLanes>(count, [&](int j) { return poles[j]; });
  if (i >= count) return;
  Root<Real> root;
  const bool found = FindRoot<kLanes>(pole, count, i, min(kMaxSteps, level.most_iterations), root);
  if (threadIdx.x % kLanes != 0) return;
  if (!found) *level.status[node.matrix] = Status::kNotConverged;
  node.Of(level.roots)[i] = root;
  node.Of(level.diagonal)[i] = root.origin + root.offset;
}

// A pole, and its distances to the roots on either side.
template <typename Real>
struct Neighbours {
  Real at, below, above;
};

// A product of factors 1 + q with q > 0, kept as its excess over 1. Adding two multiplies them.
template <typename Real>
struct Excess {
  Real value = 0;

  __device__ void operator+=(Excess q) { value += std::fma(value, q.value, q.value); }
};

// weight_i = prod_j (root_j - d_i) / prod_{j != i} (d_j - d_i). Pairing each pole with the root on
// its far side makes every factor exceed 1.
template <typename Real, int kLanes>
__global__ void __launch_bounds__(kMaxThreads) FindExactWeights(Level<Real> level) {
  const Node node(level);
  const int count = *node.Of(level.root_counts), i = OwnRoot<kLanes>();
  const int lane = threadIdx.x % kLanes;
  const Root<Real>* roots = node.Of(level.roots);
  const Pole<Real>* poles = node.Of(level.poles);
  const auto pole = Provide<kLanes>(count, [&](int j) {
    const Real at = poles[j].at;
    return Neighbours<Real>{at, roots[max(j - 1, 0)].DistanceTo(at), -roots[j].DistanceTo(at)};
  });
  if (i >= count) return;

  const Neighbours<Real> own = pole(i);
  Excess<Real> left, right;
#pragma unroll 8
  for (int j = 1 + lane; j < i; j += kLanes)
    left += {pole(j).below * Reciprocal(own.at - pole(j).at)};
#pragma unroll 8
  for (int j = count - 1 - lane; j > i; j -= kLanes)
    right += {pole(j).above * Reciprocal(pole(j).at - own.at)};
  left = SumOverLanes<kLanes>(left), right = SumOverLanes<kLanes>(right);
  if (lane != 0) return;
  const double unpaired = i > 0 ? own.below / (double{own.at} - pole(0).at) : 1;
  node.Of(level.exact_weights)[i] = own.above * unpaired * (1.0 + left.value) * (1.0 + right.value);
}

// New eigenvector i is the sum over the old ones j of
//   inverse_norm_i term_weight_j / (term_pole_j - root_i).
template <typename Real, int kLanes>
__global__ void __launch_bounds__(kMaxThreads) FindCoefficients(Level<Real> level) {
  constexpr Real kFarAway = 1e30f;
  const Node node(level);
  const int count = *node.Of(level.root_counts), i = OwnRoot<kLanes>();
  const Pole<Real>* poles = node.Of(level.poles);
  const Real* weights = node.Of(level.exact_weights);
  const auto exact = [&](int j) { return Pole<Real>{poles[j].at, weights[j]}; };
  const auto pole = Provide<kLanes>(count, exact);

  if (const int row = blockIdx.x * blockDim.x + threadIdx.x; row < RoundUp(node.Size(), 4)) {
    Pole<Real> term{kFarAway, 0};
    if (row < node.Size()) {
      if (const auto [j, z] = node.Of(level.members)[row]; j >= 0)
        term = {poles[j].at, static_cast<Real>(z * sqrt(double{weights[j]} / poles[j].weight))};
    }
    node.Of(level.term_poles)[row] = term.at;
    node.Of(level.term_weights)[row] = term.weight;
  }
  if (i >= count) return;
  Root<Real>& root = node.Of(level.roots)[i];
  SideSum<Real> left, right;
  SumSides<kLanes>(pole, count, i + 1, i + 1, Root<Real>(root), left, right);
  if (threadIdx.x % kLanes == 0) root.inverse_norm = InverseSqrt(left.slope + right.slope);
}

template <typename Real, int kLanes>
cudaError_t LaunchWithLanes(const Level<Real>& level, cudaStream_t stream) {
  const int size = level.LargestNode(), blocks = CeilDiv(size * kLanes, kMaxThreads);
  const auto launch = [&](auto kernel, size_t record_bytes) {
    const Grid grid{dim3(blocks, level.nodes, level.batch),
                    RoundUp(CeilDiv(size * kLanes, blocks), kWarpSize),
                    kLanes == 1 ? size * record_bytes : 0};
    return Launch(kernel, grid, stream, level);
  };
  JAX_OPS_CUDA_TRY(launch(FindRoots<Real, kLanes>, sizeof(Pole<Real>)));
  JAX_OPS_CUDA_TRY(launch(FindExactWeights<Real, kLanes>, sizeof(Neighbours<Real>)));
  return launch(FindCoefficients<Real, kLanes>, sizeof(Pole<Real>));
}

}  // namespace

template <typename Real>
cudaError_t SolveSecular(const Level<Real>& level, cudaStream_t stream) {
  DeviceLimits device;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(device));
  // A warp repeats a step's scalar work in every lane. That pays while the multiprocessors have
  // few roots each, for the length of their sums.
  const int size = level.LargestNode();
  const bool few = int64_t{level.batch} * level.n * 8 <= int64_t{size} * device.multiprocessors;
  return few || size > kStagedLimit ? LaunchWithLanes<Real, kWarpSize>(level, stream)
                                    : LaunchWithLanes<Real, 1>(level, stream);
}

#define JAX_OPS_INSTANTIATE(Real) \
  template cudaError_t SolveSecular(const Level<Real>&, cudaStream_t);
JAX_OPS_FOR_EACH_REAL(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::tridiagonal
