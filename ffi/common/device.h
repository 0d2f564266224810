// The device limits that launchers plan with.

#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <compare>

#include "common/override.h"

#define JAX_OPS_CUDA_TRY(expression)                                                   \
  do {                                                                                 \
    if (const cudaError_t status = (expression); status != cudaSuccess) return status; \
  } while (false)

namespace jax_ops {

inline constexpr int kMaxCluster = 16;

struct DeviceLimits {
  int multiprocessors;
  int shared_per_block;
  int shared_per_multiprocessor;
  int largest_cluster;  // In blocks: 1 on a card without clusters.

  auto operator<=>(const DeviceLimits&) const = default;
};

// Lowers every device's limits, so that a test can run another card's plans.
inline Override<DeviceLimits> device_ceiling;

inline cudaError_t ReadCurrentLimits(DeviceLimits& limits) {
  int device, has_clusters;
  JAX_OPS_CUDA_TRY(cudaGetDevice(&device));
  const auto read = [&](int& limit, cudaDeviceAttr attribute) {
    return cudaDeviceGetAttribute(&limit, attribute, device);
  };
  JAX_OPS_CUDA_TRY(read(limits.multiprocessors, cudaDevAttrMultiProcessorCount));
  JAX_OPS_CUDA_TRY(read(limits.shared_per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin));
  JAX_OPS_CUDA_TRY(
      read(limits.shared_per_multiprocessor, cudaDevAttrMaxSharedMemoryPerMultiprocessor));
  JAX_OPS_CUDA_TRY(read(has_clusters, cudaDevAttrClusterLaunch));
  limits.largest_cluster = has_clusters ? kMaxCluster : 1;
  if (const auto ceiling = device_ceiling.Get()) {
    for (const auto limit :
         {&DeviceLimits::multiprocessors, &DeviceLimits::shared_per_block,
          &DeviceLimits::shared_per_multiprocessor, &DeviceLimits::largest_cluster}) {
      limits.*limit = std::min(limits.*limit, *ceiling.*limit);
    }
  }
  return cudaSuccess;
}

}  // namespace jax_ops
