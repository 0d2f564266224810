// Divide and conquer: leaves by QL, then one merge for each level. The schedule depends on n alone.

#include <bit>
#include <utility>

#include "common/device.h"
#include "linalg/tridiagonal/merge.cuh"

namespace jax_ops::linalg::tridiagonal {

template <typename Real>
cudaError_t DivideAndConquer<Real>::Run(cudaStream_t stream) const {
  const unsigned leaves = std::bit_ceil<unsigned>(CeilDiv(matrices.n, Traits<Real>::kLeafLimit));
  Level<Real> level{matrices, records, status, most_iterations, RowStride(matrices.n)};
  level.nodes = leaves, level.from = scratch, level.to = vectors;
  // The two buffers alternate, and the last merge must write to `vectors`.
  if (std::countr_zero(leaves) % 2) std::swap(level.from, level.to);
  JAX_OPS_CUDA_TRY(SolveLeaves(level, stream));
  while (level.nodes /= 2) {
    std::swap(level.from, level.to);
    JAX_OPS_CUDA_TRY(Deflate(level, stream));
    JAX_OPS_CUDA_TRY(SolveSecular(level, stream));
    JAX_OPS_CUDA_TRY(CombineVectors(level, stream));
  }
  return cudaSuccess;
}

#define JAX_OPS_INSTANTIATE(Real) template struct DivideAndConquer<Real>;
JAX_OPS_FOR_EACH_REAL(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::tridiagonal
