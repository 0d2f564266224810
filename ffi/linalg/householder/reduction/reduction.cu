// Plans a reduction for the current device, and launches its legs.

#include "linalg/householder/reduction/reduction.h"

#include "common/remembered.h"
#include "linalg/householder/reduction/launch.cuh"
#include "linalg/householder/reduction/plan.h"
#include "linalg/householder/reduction/shared_memory.cuh"

namespace jax_ops::linalg::reduction {
namespace {

template <typename T>
cudaError_t DescribeDevice(Device& device) {
  DeviceLimits limits;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(limits));
  const auto count_clusters = [&] {
    Device found{limits};
    for (int resident = 1; resident <= 2; ++resident) {
      for (int team = 2; team <= kMaxCluster; ++team) {
        found.clusters[resident - 1][team] =
            std::min(ClusterLegs<T>::Resident(team, kMaxWarps / resident),
                     resident * limits.multiprocessors / team);
      }
    }
    return found;
  };
  device = Remembered(count_clusters, limits);
  return cudaSuccess;
}

template <typename T>
cudaError_t FindPlan(int batch, int n, std::vector<Leg>& legs) {
  Planner planner;
  JAX_OPS_CUDA_TRY(MakePlanner<T>(batch, std::nullopt, planner));
  if (const auto forced = forced_plan.Get()) {
    const auto adopted = planner.Adopt(*forced, n);
    if (adopted) legs = *adopted;
    return adopted ? cudaSuccess : cudaErrorInvalidConfiguration;
  }
  const DeviceLimits& limits = planner.device;
  legs = Remembered([&] { return planner.Plan(n); }, batch, n, limits, planner.costs);
  return cudaSuccess;
}

template <typename T>
cudaError_t RunAnyLeg(const Reduction<T>& job, const Leg& leg, cudaStream_t stream) {
  if constexpr (kFormat<T>.can_weave) {
    if (leg.link == Link::kWoven)
      return (leg.team == 1 ? RunWovenLeg : RunWovenClusterLeg)(job, leg, stream);
  }
  switch (leg.link) {
    case Link::kAlone:
      return AloneLegs<T>::Run(job, leg, stream);
    case Link::kCluster:
      return ClusterLegs<T>::Run(job, leg, stream);
    case Link::kMailbox:
      return MailboxLegs<T>::Run(job, leg, stream);
    case Link::kLattice:
      return LatticeLegs<T>::Run(job, leg, stream);
    default:
      return StreamedLegs<T>::Run(job, leg, stream);
  }
}

}  // namespace

template <typename T>
cudaError_t MakePlanner(int batch, std::optional<DeviceLimits> limits, Planner& planner) {
  planner = {kFormat<T>, forced_costs.Get().value_or(kCosts<T>), {}, batch};
  if (!limits) return DescribeDevice<T>(planner.device);
  planner.device = {*limits};
  return cudaSuccess;
}

template <typename T>
Workspace<T>::Workspace(Arena& arena, int n)
    : mail(arena.Take<std::byte>(
          std::max(MailboxLegs<T>::MostMailBytes(n), LatticeLegs<T>::MostMailBytes(n)))),
      streaming(arena.Take<T>(StreamedLegs<T>::WorkspaceLength(n))) {
  arena.Carve(Handover<T>::Length(n), handover);
}

template <typename T>
cudaError_t Reduction<T>::Run(cudaStream_t stream) const {
  std::vector<Leg> legs;
  JAX_OPS_CUDA_TRY(FindPlan<T>(batch, n, legs));
  for (const Leg& leg : legs) JAX_OPS_CUDA_TRY(RunAnyLeg(*this, leg, stream));
  return cudaSuccess;
}

#define JAX_OPS_INSTANTIATE(T)  \
  template struct Workspace<T>; \
  template struct Reduction<T>; \
  template cudaError_t MakePlanner<T>(int, std::optional<DeviceLimits>, Planner&);
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::reduction
