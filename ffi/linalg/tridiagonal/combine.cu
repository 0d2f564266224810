// Forms a merge's eigenvectors from those of its halves. A half's rows are defined in its own
// columns only, and count as zero in the other's.

#include "common/product.cuh"
#include "linalg/tridiagonal/merge.cuh"

namespace jax_ops::linalg::tridiagonal {
namespace {

// The eigenvectors of D + z z^T, which are computed as the product needs them and never stored.
template <typename Real>
struct SecularVectors {
  const Root<Real>* roots;
  const Real *poles, *weights;

  struct Fetched {
    Root<Real> root;
    Chunk<Real> poles, weights;
  };

  __device__ Fetched Fetch(int row, int column) const {
    return {roots[row], ChunkAt(poles + column), ChunkAt(weights + column)};
  }

  __device__ static Chunk<Real> Entries(const Fetched& x) {
    return Chunk<Real>::Of([&](int c) {
      return x.weights[c] * Reciprocal(x.root.DistanceTo(x.poles[c])) * x.root.inverse_norm;
    });
  }
};

// The roots' eigenvectors, in the columns of one half.
template <typename Real>
struct RootVectors {
  static constexpr bool kRightTransposed = false, kAccumulates = false, kNeedsShortSums = false;
  int rows, columns, depth;
  SecularVectors<Real> left;
  MatrixView<Real> right, result;

  __device__ explicit RootVectors(const Level<Real>& level) {
    const Node node(level, blockIdx.y / 2, blockIdx.z);
    const int first = blockIdx.y % 2 ? node.middle : node.begin;
    rows = *node.Of(level.root_counts);
    columns = depth = (blockIdx.y % 2 ? node.end : node.middle) - first;
    left = {node.Of(level.roots), level.term_poles[node.matrix] + first,
            level.term_weights[node.matrix] + first};
    right = {level.from[node.matrix] + first * level.stride + first, level.stride};
    result = {level.to[node.matrix] + node.begin * level.stride + first, level.stride};
  }
};

constexpr int kDeflationThreads = 128, kStepsPerThread = 8;

// A thread follows the runs of deflations that start among its steps, in one chunk of columns.
template <typename Real>
__global__ void __launch_bounds__(kDeflationThreads) DeflatedVectors(Level<Real> level) {
  const Node node(level);
  const int size = node.Size(), chunks = RoundUp(size, 4) / kChunkLength<Real>;
  const int thread = blockIdx.x * kDeflationThreads + threadIdx.x;
  const int column = node.begin + thread % chunks * kChunkLength<Real>;
  const int first = thread / chunks * kStepsPerThread, end = min(first + kStepsPerThread, size);
  if (*node.Of(level.root_counts) == size) return;

  const Deflation<Real>* steps = node.Of(level.deflations);
  const auto continues = [&](int i) { return i < size && steps[i].weight_before > 0; };
  int i = first;
  while (i < end && continues(i)) ++i;
  if (i >= end) return;

  const int corner = node.begin * level.stride + column;
  const Real* from = level.from[node.matrix] + corner;
  Real* to = level.to[node.matrix] + corner;
  Chunk<Real> sum{};
  for (; i < end || continues(i); ++i) {
    const auto [source, target, z, before] = steps[i];
    if (target < 0 && !continues(i + 1)) continue;
    Chunk<Real> old{};
    if ((node.begin + source < node.middle) == (column < node.middle))
      old = ChunkAt(from + source * level.stride);
    if (before > 0) {
      const Real inverse_before = InverseSqrt(before), inverse_joint = InverseSqrt(before + z * z);
      Chunk<Real> rotated = old * (before * inverse_before * inverse_joint);
      rotated.AddMultiple(-z * inverse_joint * inverse_before, sum);
      ChunkAt(to + target * level.stride) = rotated;
      sum.AddMultiple(z, old);
    } else {
      if (target >= 0) ChunkAt(to + target * level.stride) = old;
      sum = old * z;
    }
  }
}

}  // namespace

template <typename Real>
cudaError_t CombineVectors(const Level<Real>& level, cudaStream_t stream) {
  const int size = level.LargestNode(), batch = level.batch;
  JAX_OPS_CUDA_TRY(LaunchProducts<RootVectors<Real>>(level, size, RoundUp(size / 2, 4),
                                                     2 * level.nodes, batch, stream));
  const int threads = size / kChunkLength<Real> * CeilDiv(size, kStepsPerThread);
  const Grid grid{dim3(CeilDiv(threads, kDeflationThreads), level.nodes, batch), kDeflationThreads};
  return Launch(DeflatedVectors<Real>, grid, stream, level);
}

#define JAX_OPS_INSTANTIATE(Real) \
  template cudaError_t CombineVectors(const Level<Real>&, cudaStream_t);
JAX_OPS_FOR_EACH_REAL(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::tridiagonal
