// Plans a reduction for the current device, and launches its legs.

#include "linalg/householder/reduction/reduction.h"

#include <map>
#include <tuple>

#include "linalg/householder/reduction/launch.cuh"
#include "linalg/householder/reduction/plan.h"
#include "linalg/householder/reduction/shared_memory.cuh"

namespace jax_ops::linalg::reduction {
namespace {

// Asking for the clusters is slow, so each thread remembers the answers.
template <typename T>
cudaError_t DescribeDevice(Device& device) {
  thread_local std::map<std::pair<int, DeviceLimits>, Device> known;
  int index;
  JAX_OPS_CUDA_TRY(cudaGetDevice(&index));
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(device));
  const auto [entry, is_new] = known.try_emplace({index, device}, device);
  for (int resident = 1; resident <= 2 && is_new; ++resident) {
    for (int team = 2; team <= kMaxCluster; ++team) {
      entry->second.clusters[resident - 1][team] =
          std::min(ClusterLegs<T>::Resident(team, kMaxWarps / resident),
                   resident * device.multiprocessors / team);
    }
  }
  device = entry->second;
  return cudaSuccess;
}

// So is planning a large matrix.
template <typename T>
cudaError_t FindPlan(int batch, int n, std::vector<Leg>& legs) {
  constexpr size_t kMostRemembered = 4096;
  thread_local std::map<std::tuple<int, int, int, DeviceLimits, Terms>, std::vector<Leg>> known;
  Planner planner;
  JAX_OPS_CUDA_TRY(MakePlanner<T>(batch, std::nullopt, planner));
  if (const auto forced = forced_plan.Get()) {
    const auto adopted = planner.Adopt(*forced, n);
    if (adopted) legs = *adopted;
    return adopted ? cudaSuccess : cudaErrorInvalidConfiguration;
  }
  int index;
  JAX_OPS_CUDA_TRY(cudaGetDevice(&index));
  if (known.size() == kMostRemembered) known.clear();
  const auto [entry, is_new] = known.try_emplace({index, batch, n, planner.device, planner.costs});
  if (is_new) entry->second = planner.Plan(n);
  legs = entry->second;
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
