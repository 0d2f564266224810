// What each kind of leg offers to the stage.

#pragma once

#include "common/launch.cuh"
#include "linalg/householder/reduction/leg.h"
#include "linalg/householder/reduction/reduction.h"

namespace jax_ops::linalg::reduction {

template <typename T>
struct AloneLegs {
  static cudaError_t Run(const Reduction<T>& job, const Leg& leg, cudaStream_t stream);
};

template <typename T>
struct ClusterLegs {
  static cudaError_t Run(const Reduction<T>& job, const Leg& leg, cudaStream_t stream);
  static int Resident(int team, int warps);
};

template <typename T>
struct MailboxLegs {
  static cudaError_t Run(const Reduction<T>& job, const Leg& leg, cudaStream_t stream);
  static size_t MostMailBytes(int n);
};

template <typename T>
struct LatticeLegs {
  static cudaError_t Run(const Reduction<T>& job, const Leg& leg, cudaStream_t stream);
  static size_t MostMailBytes(int n);
};

template <typename T>
struct StreamedLegs {
  static cudaError_t Run(const Reduction<T>& job, const Leg& leg, cudaStream_t stream);
  static int WorkspaceLength(int n);
};

cudaError_t RunWovenLeg(const Reduction<float>& job, const Leg& leg, cudaStream_t stream);
cudaError_t RunWovenClusterLeg(const Reduction<float>& job, const Leg& leg, cudaStream_t stream);

// The `count` matrices from the `first`.
template <typename T>
Reduction<T> Part(Reduction<T> job, int first, int count) {
  const auto skip = [&](auto&... arrays) {
    ((arrays.first = arrays.first ? arrays[first] : nullptr), ...);
  };
  skip(job.tiles, job.largest, job.diagonal, job.upper, job.reflectors, job.work.handover);
  job.batch = std::min(count, job.batch - first);
  return job;
}

}  // namespace jax_ops::linalg::reduction
