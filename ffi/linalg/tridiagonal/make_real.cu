// Scales the rows and columns of a Hermitian tridiagonal matrix by phases that make it real.

#include "common/launch.cuh"
#include "common/warp.cuh"
#include "linalg/tridiagonal/stages.h"

namespace jax_ops::linalg::tridiagonal {
namespace {

// Each phase is the one before times that of the entry below the diagonal. Only the ratio of
// neighbours matters, so errors may add up along the matrix.
template <typename T>
__global__ void __launch_bounds__(kWarpSize) MultiplyPhases(MakeReal<T> job) {
  const int n = job.real.n, matrix = blockIdx.x, lane = threadIdx.x;
  if (lane == 0) job.phases[matrix][0] = T(1);
  T carried = T(1);
  for (int i = lane; i - lane < n; i += kWarpSize) {
    const Polar<T> upper(i < n ? job.upper[matrix][i] : T(0));
    // Every lane multiplies in the same order, so that neighbours share their rounding errors.
    T own = carried;
#pragma unroll 8
    for (int j = 0; j < kWarpSize; ++j) {
      carried = carried * Conj(FromLane(upper.phase, j));
      if (j == lane) own = carried;
    }
    carried = Polar<T>(carried).phase;
    if (i < n) job.real.off[matrix][i] = upper.length;
    if (i + 1 < n) job.phases[matrix][i + 1] = Polar<T>(own).phase;
  }
}

}  // namespace

template <typename T>
cudaError_t MakeReal<T>::Run(cudaStream_t stream) const {
  return Launch(MultiplyPhases<T>, {dim3(real.batch), kWarpSize}, stream, *this);
}

#define JAX_OPS_INSTANTIATE(T) template struct MakeReal<T>;
JAX_OPS_FOR_EACH_COMPLEX(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::tridiagonal
