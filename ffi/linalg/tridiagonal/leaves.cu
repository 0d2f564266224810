// Tears the tridiagonal matrix into leaves, and solves each with a lane group.

#include "linalg/tridiagonal/implicit_ql.cuh"
#include "linalg/tridiagonal/merge.cuh"

namespace jax_ops::linalg::tridiagonal {
namespace {

template <typename Real>
using Group = LaneGroup<Real, Traits<Real>::kLeafLimit / 4>;

template <typename Real>
__global__ void __launch_bounds__(kWarpSize) DiagonalizeLeaves(Level<Real> level) {
  constexpr int kLanes = Group<Real>::kColumns / 4;
  const Group<Real> group(level.LargestNode());
  // Groups past the end repeat the last leaf, and write nothing.
  const int leaves = level.nodes * level.batch;
  const int own = blockIdx.x * Group<Real>::kGroups + group.index, index = min(own, leaves - 1);
  const Node leaf(level, index % level.nodes, index / level.nodes);
  const int size = leaf.Size();
  Real* diagonal = leaf.Of(level.diagonal);
  const Real* off = leaf.Of(level.off);

  for (int i = group.lane; i < size; i += kLanes) {
    Real entry = diagonal[i];
    if (i == 0 && leaf.begin > 0) entry -= std::abs(off[-1]);
    if (i == size - 1) entry -= std::abs(off[i]);
    group.Draft(i) = {entry, off[i]};
  }
  for (int i = 0; i < size; ++i) group.SetRow(i, group.UnitRow(i));

  const bool converged = Diagonalize<true>(group, size, level.most_iterations);
  if (own >= leaves) return;
  if (!converged) *level.status[leaf.matrix] = Status::kNotConverged;

  for (int i = group.lane; i < size; i += kLanes) diagonal[i] = group.Band(i).diagonal;
  if (group.Column(0) >= size) return;
  Real* vectors = leaf.Of(level.to) + leaf.begin * level.stride + group.Column(0);
  for (int i = 0; i < size; ++i) QuadAt(vectors + i * level.stride) = group.Row(i);
}

}  // namespace

template <typename Real>
cudaError_t SolveLeaves(const Level<Real>& level, cudaStream_t stream) {
  const Grid grid{dim3(CeilDiv(level.nodes * level.batch, Group<Real>::kGroups)), kWarpSize,
                  Group<Real>::SharedBytes(level.LargestNode())};
  return Launch(DiagonalizeLeaves<Real>, grid, stream, level);
}

#define JAX_OPS_INSTANTIATE(Real) \
  template cudaError_t SolveLeaves(const Level<Real>&, cudaStream_t);
JAX_OPS_FOR_EACH_REAL(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::tridiagonal
