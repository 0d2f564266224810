// The entry to eigh's CUDA solvers.

#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "linalg/eigh/problem.h"

namespace jax_ops::linalg::eigh {

// The workspace that Solve would like, for `vectors` eigenvectors of each matrix. It is bounded: a
// batch that needs more is solved in parts.
template <typename T>
size_t WorkspaceBytes(int64_t batch, int n, int vectors);

// `workspace` must hold at least WorkspaceBytes(1, ...).
template <typename T>
cudaError_t Solve(const Problem<T>& problem, std::span<std::byte> workspace, cudaStream_t stream);

}  // namespace jax_ops::linalg::eigh
