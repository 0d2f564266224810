// The backward pass: its stages, over as many planes at a time as the workspace holds.

#include <algorithm>
#include <bit>
#include <climits>

#include "common/launch.cuh"
#include "match_attention/ledger.cuh"

namespace jax_ops::match_attention {

cudaError_t Backward(const Problem& problem, const Cotangents& cotangents,
                     const Gradients& gradients, const Workspace& workspace, cudaStream_t stream) {
  const int at_once =
      std::min(workspace.planes, INT_MAX / std::max(problem.query_pixels(), problem.key_pixels()));
  // Whole examples, or else a power of two of heads, which tiles can take side by side.
  const int examples = std::max(at_once / problem.heads, 1);
  const int heads = at_once < problem.heads ? std::bit_floor<unsigned>(at_once) : problem.heads;

  for (int64_t example = 0; example < problem.batch.size; example += examples) {
    for (int head = 0; head < problem.heads; head += heads) {
      const Planes planes{static_cast<int>(example),
                          std::min<int>(examples, problem.batch.size - example), head,
                          std::min(heads, problem.heads - head)};
      const Ledger ledger = Ledger::In(workspace, problem, planes);
      JAX_OPS_CUDA_TRY(ReserveSlots(problem, ledger, stream));
      JAX_OPS_CUDA_TRY(QueryGradients(problem, cotangents, gradients, ledger, stream));
      JAX_OPS_CUDA_TRY(KeyGradients(problem, cotangents, gradients, ledger, stream));
    }
  }
  return cudaSuccess;
}

}  // namespace jax_ops::match_attention
