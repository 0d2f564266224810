// The tree of divide and conquer, and the steps of a merge.

#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "linalg/tridiagonal/stages.h"

namespace jax_ops::linalg::tridiagonal {

// Larger merges are not staged in shared memory, of which a small card has too little.
inline constexpr int kStagedLimit = 1024;

// One level of the tree: `nodes` nearly equal ranges of rows that start at whole quads.
template <typename Real>
struct Level : Matrices<Real>, Records<Real> {
  Batched<Status> status;
  int most_iterations;
  int stride;
  int nodes;
  Batched<Real> from, to;  // The eigenvectors of the level below, and of this one.

  JAX_OPS_PORTABLE int Boundary(int index, int parts) const {
    return std::min(index * (stride / 4) / parts * 4, +this->n);
  }
  JAX_OPS_PORTABLE int LargestNode() const { return 4 * CeilDiv(stride / 4, nodes); }
};

// A node's records lie in [begin, end) of the level's arrays.
struct Node {
  int matrix, begin, middle, end;

  template <typename Real>
  __device__ Node(const Level<Real>& level, int index, int matrix)
      : matrix(matrix),
        begin(level.Boundary(index, level.nodes)),
        middle(level.Boundary(2 * index + 1, 2 * level.nodes)),
        end(level.Boundary(index + 1, level.nodes)) {}

  template <typename Real>
  __device__ explicit Node(const Level<Real>& level) : Node(level, blockIdx.y, blockIdx.z) {}

  __device__ int Size() const { return end - begin; }

  template <typename T>
  __device__ T* Of(const Batched<T>& array) const {
    return array[matrix] + begin;
  }
};

template <typename Real>
cudaError_t SolveLeaves(const Level<Real>& level, cudaStream_t stream);

// The steps of a merge, in order. The roots' eigenvectors take a node's first rows.
template <typename Real>
cudaError_t Deflate(const Level<Real>& level, cudaStream_t stream);
template <typename Real>
cudaError_t SolveSecular(const Level<Real>& level, cudaStream_t stream);
template <typename Real>
cudaError_t CombineVectors(const Level<Real>& level, cudaStream_t stream);

}  // namespace jax_ops::linalg::tridiagonal
