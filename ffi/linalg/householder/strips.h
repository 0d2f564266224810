// The back-transform of float32 vectors on Hopper, in two launches that also write the results.

#pragma once

#include "common/device.h"
#include "linalg/householder/back_transform.h"

namespace jax_ops::linalg::householder::strips {

// Where the vectors end, as columns whose phases follow the rule of peak.h.
struct Columns {
  Batched<float> matrices;  // [n, count]
  Batched<int> order;       // The vector for each column, or null if they are in order.
  Batched<float> values;    // A column becomes NaN if its value is.
};

// Whether the device has the kernels, and they beat a launch for each product.
bool Suits(const BackTransform<float>& job, const DeviceLimits& device);

int ScratchLength(int n);

cudaError_t Run(const BackTransform<float>& job, const Columns& columns, const DeviceLimits& device,
                cudaStream_t stream);

}  // namespace jax_ops::linalg::householder::strips
