// The order of the stages. Whatever reads a bank comes before what replaces it.
//
// The cells wait on memory and the hubs on arithmetic, so the two run side by side.

#include "common/side_stream.h"
#include "pyramid/stages.h"

namespace jax_ops::pyramid {
namespace {

HubProduct HubRead(const Step& step, const Arrays& matrices) {
  HubProduct product{step.hubs, step.hub.rank, step.channels, 1.0f / step.hubs, matrices};
  for (int i = 0; i < kLevels; ++i) {
    const Level& level = step.levels[i];
    if (!level.hub_context) continue;
    product.routes[i] = {level.cells(), level.hub_query, level.hub_weights, level.hub_context};
  }
  return product;
}

HubProduct HubWrite(const Step& step, const Arrays& matrices) {
  HubProduct product{step.hubs, step.hub.rank, step.channels, 1.0f / step.hubs, matrices};
  for (int i = 0; i < kLevels; ++i) {
    const Level& level = step.levels[i];
    if (!level.writes_hub) continue;
    product.routes[i] = {level.cells(), level.hub_query,
                         step.weighted_hub_write ? level.hub_weights : Arrays{}, level.value};
  }
  return product;
}

// Sets each value's gradient to its part through the hub write, which later stages add to.
cudaError_t StartValueGradients(const Step& step, const Gradients& gradients, cudaStream_t stream) {
  HubProduct transposed = HubWrite(step, step.hub.after);
  for (int i = 0; i < kLevels; ++i) transposed.routes[i].vectors = gradients.levels[i].value;
  return ReadHubs(step, transposed, /*float32_vectors=*/true, stream);
}

}  // namespace

cudaError_t Forward(const Step& step, cudaStream_t stream) {
  const auto cells = [&](cudaStream_t own) { return AdvanceCells(step, own); };
  const auto hubs = [&](cudaStream_t own) {
    JAX_OPS_CUDA_TRY(
        ReadHubs(step, HubRead(step, step.hub.before), /*float32_vectors=*/false, own));
    return WriteHubs(step, HubWrite(step, step.hub.before), own);
  };
  return RunSideBySide(stream, cells, hubs);
}

cudaError_t Backward(const Step& step, const Gradients& gradients, const Workspace& workspace,
                     cudaStream_t stream) {
  const auto cells = [&](cudaStream_t own) {
    // One launch for each level, so that the additions to a patch's value come in a fixed order.
    for (const int level : {kCoarse, kPatch})
      JAX_OPS_CUDA_TRY(DifferentiateCells(step, level, gradients, workspace, own));
    return SumTerms(step, gradients, workspace, own);
  };
  const auto hubs = [&](cudaStream_t own) {
    JAX_OPS_CUDA_TRY(DifferentiateHubRoutes(step, HubRead(step, step.hub.before),
                                            HubWrite(step, step.hub.after), gradients, own));
    JAX_OPS_CUDA_TRY(DifferentiateHubDecay(step, gradients, own));
    return WriteHubs(step, HubRead(step, step.hub.after), own);
  };
  JAX_OPS_CUDA_TRY(StartValueGradients(step, gradients, stream));
  return RunSideBySide(stream, hubs, cells);
}

}  // namespace jax_ops::pyramid
