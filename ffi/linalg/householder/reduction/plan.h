// Chooses the legs of a reduction.

#pragma once

#include <compare>
#include <optional>
#include <vector>

#include "common/device.h"
#include "linalg/householder/reduction/costs.h"
#include "linalg/householder/reduction/leg.h"

namespace jax_ops::linalg::reduction {

struct Device : DeviceLimits {
  // The clusters that run at once, by blocks on each multiprocessor, less one, and by size.
  int clusters[2][kMaxCluster + 1] = {};
};

struct Planner {
  Format format;
  Terms costs;
  Device device;
  int batch;

  // Every leg that can start at `size`, each running to the end. The last is streamed, so there is
  // a plan for any size on any device.
  std::vector<Leg> Legs(int size) const;

  Terms TermsOf(const Leg& leg) const;

  // The legs that the cost model expects to be fastest.
  std::vector<Leg> Plan(int n) const;

  // The legs of these shapes and sizes for this batch, unless they are no plan for n.
  std::optional<std::vector<Leg>> Adopt(const std::vector<Leg>& legs, int n) const;
};

// For tests and for fitting the costs.
inline Override<std::vector<Leg>> forced_plan;
inline Override<Terms> forced_costs;

// For the current device, or else for one of the given limits and no clusters.
template <typename T>
cudaError_t MakePlanner(int batch, std::optional<DeviceLimits> limits, Planner& planner);

}  // namespace jax_ops::linalg::reduction
