// Eigenvalues alone, from Sturm counts. An eigenvalue's bits are found from the top, which ends on
// adjacent reals, so a diagonal matrix comes out exact.

#include "common/launch.cuh"
#include "linalg/rank.cuh"
#include "linalg/tridiagonal/stages.h"

namespace jax_ops::linalg::tridiagonal {
namespace {

constexpr int kThreads = 128;
constexpr int kStagedRows = 2048;

template <typename Real>
struct alignas(2 * sizeof(Real)) Row {
  Real diagonal, coupling;  // The square of the entry to its left.
};

// The number of eigenvalues below x. The whole block must call it. A matrix that fits in shared
// memory stays there after the first call.
template <typename Real>
__device__ int CountBelow(const Matrices<Real>& matrices, Real x, bool is_first) {
  Row<Real>* rows = DynamicShared<Row<Real>>();
  const int n = matrices.n, matrix = blockIdx.y;
  int count = 0;
  Real inverse = 0;
  for (int first = 0; first < n; first += kStagedRows) {
    const int staged = min(n - first, kStagedRows);
    if (is_first || n > kStagedRows) {
      __syncthreads();
      for (int i = threadIdx.x; i < staged; i += kThreads) {
        const Real off = first + i > 0 ? matrices.off[matrix][first + i - 1] : 0;
        rows[i] = {matrices.diagonal[matrix][first + i], off * off};
      }
      __syncthreads();
    }
#pragma unroll 8
    for (int i = 0; i < staged; ++i) {
      const Real pivot = std::fma(-rows[i].coupling, inverse, rows[i].diagonal - x);
      count += Reinterpret<Key<Real>>(pivot) / kTopBit<Real>;
      // Kept finite, or a zero coupling would make it NaN.
      const Real size = std::fmax(std::abs(pivot), kNegligibleSquare<Real>);
      inverse = Reciprocal(std::copysign(size, pivot));
    }
  }
  return count;
}

// A round settles `bits` bits. An eigenvalue has a lane for each of their values, or for one bit a
// single lane.
template <typename Real>
__global__ void __launch_bounds__(kThreads) BisectValues(Bisection<Real> job, int bits, int lanes) {
  const int matrix = blockIdx.y, own = (blockIdx.x * kThreads + threadIdx.x) / lanes;
  const Key<Real> digit = threadIdx.x % lanes + 1;
  Key<Real> key = 0;
  for (int left = 8 * sizeof(Real); left > 0;) {
    const int width = min(bits, left);
    left -= width;
    const bool is_digit = digit >> width == 0;
    const Real x = FromOrderKey<Real>(key | (is_digit ? digit : 1) << left);
    const int below = CountBelow(job.matrices, x, left + width == 8 * sizeof(Real));
    const unsigned votes = __ballot_sync(kWholeWarp, is_digit && below <= job.first + own);
    const Key<Real> passed = __popc(votes >> (Lane() & -lanes) << (kWarpSize - lanes));
    key |= passed << left;
  }
  if (own < job.count && digit == 1) job.values[matrix][own] = FromOrderKey<Real>(key);
}

}  // namespace

template <typename Real>
cudaError_t Bisection<Real>::Run(cudaStream_t stream) const {
  // More lanes do more work in fewer rounds, which pays while the device has threads to spare.
  constexpr int64_t kThreadsPerMultiprocessor = 512;
  DeviceLimits device;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(device));
  const int64_t spare = kThreadsPerMultiprocessor * device.multiprocessors / matrices.batch / count;
  int bits = 1;
  while (bits < 5 && 2 << bits <= spare) ++bits;
  const int lanes = bits > 1 ? 1 << bits : 1;
  const Grid grid{dim3(CeilDiv(count * lanes, kThreads), matrices.batch), kThreads,
                  std::min(matrices.n, kStagedRows) * sizeof(Row<Real>)};
  return Launch(BisectValues<Real>, grid, stream, *this, bits, lanes);
}

#define JAX_OPS_INSTANTIATE(Real) template struct Bisection<Real>;
JAX_OPS_FOR_EACH_REAL(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::tridiagonal
