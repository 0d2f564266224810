// QR on the GPU, for any batch.

#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>

#include "linalg/qr/problem.h"

namespace jax_ops::linalg::qr {

// Bounded for any batch. `Solve` works with as little as one matrix's.
template <typename T>
size_t WorkspaceBytes(int64_t batch, int m, int n, int q_columns);

template <typename T>
cudaError_t Solve(const Problem<T>& problem, std::span<std::byte> workspace, cudaStream_t stream);

}  // namespace jax_ops::linalg::qr
