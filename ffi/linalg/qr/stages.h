// The launchers of QR's own kernels, and the arrays that pass between them.

#pragma once

#include <cuda_runtime_api.h>

#include "common/device.h"
#include "linalg/householder/block_reflector.h"
#include "linalg/householder/panel.h"
#include "linalg/qr/problem.h"

namespace jax_ops::linalg::qr {

// Takes matrices that fit in shared memory from input to result.
template <typename T>
cudaError_t SolveSmall(const Problem<T>& problem, const DeviceLimits& device, cudaStream_t stream);

template <typename T>
struct Workspace {
  int stride;

  // The largest magnitude in each column of the input, and then zero if all are finite.
  Batched<RealOf<T>> largest;

  Batched<T> columns;  // A's, scaled, which become R's. Then Q's.
  Batched<T> reflectors, taus;
  std::span<std::byte> mail;
  std::span<T> projections;

  Workspace(Arena& arena, Shape shape) : stride(RowStride(shape.m)) {
    arena.Carve(shape.n + 1, largest);
    arena.Carve(int64_t{shape.Columns()} * stride, columns);
    arena.Carve(int64_t{shape.Rank()} * stride, reflectors);
    arena.Carve(shape.Rank(), taus);
    const size_t mail_bytes = householder::PanelFactorization<T>::MailBytes(stride);
    if (std::byte* first = arena.Take<std::byte>(mail_bytes)) mail = {first, mail_bytes};
    const size_t sums = householder::BlockReflector<T>::ProjectionsLength(
        arena.batch(), shape.Rank(), shape.Columns(), stride);
    if (T* first = arena.Take<T>(sums)) projections = {first, sums};
  }
};

// The stages that move matrices in and out. One that is not finite gives NaN.
template <typename T>
struct Transfer {
  Problem<T> problem;
  Workspace<T> work;

  cudaError_t Load(cudaStream_t stream) const;
  cudaError_t WriteR(cudaStream_t stream) const;
  cudaError_t LoadIdentity(cudaStream_t stream) const;
  cudaError_t WriteQ(cudaStream_t stream) const;
};

}  // namespace jax_ops::linalg::qr
