// The back-transform of float32 vectors on Hopper, in two launches.

#pragma once

#include "common/device.h"
#include "linalg/householder/back_transform.h"

namespace jax_ops::linalg::householder::strips {

// Whether the device has the kernels, and they beat a launch for each product.
bool Suits(const BackTransform<float>& job, const DeviceLimits& device);

int ScratchLength(int n);

cudaError_t Run(const BackTransform<float>& job, const DeviceLimits& device, cudaStream_t stream);

}  // namespace jax_ops::linalg::householder::strips
