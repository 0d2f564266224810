// The launchers of eigh's own kernels.

#pragma once

#include <cuda_runtime_api.h>

#include "linalg/eigh/problem.h"
#include "linalg/eigh/workspace.h"

namespace jax_ops::linalg::eigh {

// The largest matrix that gets a whole block when the batch is small.
inline constexpr int kFewLimit = 32;

// These take a matrix from input to result.
template <typename T>
cudaError_t SolveTiny(const Problem<T>& problem, cudaStream_t stream);
template <typename T>
cudaError_t SolveFew(const Problem<T>& problem, cudaStream_t stream);
template <typename T>
cudaError_t SolveSmall(const Problem<T>& problem, cudaStream_t stream);

// Symmetrises the input into tiles in `spare`, and sets `largest` and `status`.
template <typename T>
cudaError_t Load(const Problem<T>& problem, const Workspace<T>& work, cudaStream_t stream);

// The stages after the tridiagonal problem. A matrix that has failed gets NaN.
template <typename T>
struct Finish {
  Problem<T> problem;
  Workspace<T> work;

  // Whether the eigenvectors are transformed back where divide and conquer leaves them, unsorted.
  JAX_OPS_PORTABLE bool IsInPlace() const { return !kIsComplex<T> && problem.count == problem.n; }

  // Undoes the scaling of values that are in the results already.
  cudaError_t UnscaleValues(cudaStream_t stream) const;

  // Fills `order`, and writes the values.
  cudaError_t SortValues(cudaStream_t stream) const;

  // Copies the wanted vectors from `spare` to `vectors`, in order and with their phases.
  cudaError_t SelectVectors(cudaStream_t stream) const;

  // Applies the phase rule, and writes the vectors as columns.
  cudaError_t WriteVectors(cudaStream_t stream) const;
};

}  // namespace jax_ops::linalg::eigh
