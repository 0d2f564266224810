// Chooses a solver, and feeds the large one as many matrices at a time as its workspace holds.

#include "linalg/eigh/solve.h"

#include <algorithm>

#include "common/device.h"
#include "linalg/eigh/stages.h"
#include "linalg/householder/strips.h"
#include "linalg/parts.h"

namespace jax_ops::linalg::eigh {
namespace {

// Beyond this, Jacobi's extra work outweighs its shorter chain of steps.
constexpr int kFewPerMultiprocessor = 3;

template <typename T>
cudaError_t SolvePart(const Problem<T>& problem, std::byte* buffer, const DeviceLimits& device,
                      cudaStream_t stream) {
  using Real = RealOf<T>;
  const int batch = problem.batch, n = problem.n, count = problem.count;
  Arena arena(buffer, batch);
  const Workspace<T> work(arena, n, problem.vectors ? count : 0);
  const tridiagonal::Matrices<Real> band{batch, n, work.diagonal, work.off};
  const Finish<T> finish{problem, work};

  JAX_OPS_CUDA_TRY(Load(problem, work, stream));
  const reduction::Reduction<T> reduce{batch,         n,          work.spare,      work.largest,
                                       work.diagonal, work.upper, work.reflectors, work.reduction};
  JAX_OPS_CUDA_TRY(reduce.Run(stream));
  if constexpr (kIsComplex<T>) {
    const tridiagonal::MakeReal<T> make_real{work.upper, band, work.phases};
    JAX_OPS_CUDA_TRY(make_real.Run(stream));
  }
  if (!problem.vectors) {
    const tridiagonal::Bisection<Real> bisect{band, problem.first, count, {problem.values, count}};
    JAX_OPS_CUDA_TRY(bisect.Run(stream));
    return finish.UnscaleValues(stream);
  }

  Batched<Real> found = work.spare.template As<Real>(), other = work.vectors.template As<Real>();
  if (finish.IsInPlace()) std::swap(found, other);
  const tridiagonal::DivideAndConquer<Real> divide{
      band, found, other, work.records, work.status, problem.most_iterations};
  JAX_OPS_CUDA_TRY(divide.Run(stream));
  JAX_OPS_CUDA_TRY(finish.SortValues(stream));
  if (!finish.IsInPlace()) JAX_OPS_CUDA_TRY(finish.SelectVectors(stream));
  const householder::BackTransform<T> back{batch, n,          work.reflectors,  work.vectors,
                                           count, work.spare, work.partial_sums};
  if constexpr (std::is_same_v<T, float>) {
    namespace strips = householder::strips;
    const strips::Columns columns{{problem.vectors, int64_t{n} * count},
                                  finish.IsInPlace() ? work.order : Batched<int>{},
                                  {problem.values, count}};
    if (strips::Suits(back, device)) return strips::Run(back, columns, device, stream);
  }
  JAX_OPS_CUDA_TRY(back.Run(stream));
  return finish.WriteVectors(stream);
}

template <typename T>
cudaError_t SolveLarge(const Problem<T>& problem, std::span<std::byte> workspace,
                       const DeviceLimits& device, cudaStream_t stream) {
  const int part = PartSize<Workspace<T>>(workspace.size(), problem.batch, device.multiprocessors,
                                          problem.n, problem.vectors ? problem.count : 0);
  for (int64_t first = 0; first < problem.batch; first += part) {
    JAX_OPS_CUDA_TRY(SolvePart(problem.Slice(first, part), workspace.data(), device, stream));
  }
  return cudaSuccess;
}

}  // namespace

template <typename T>
size_t WorkspaceBytes(int64_t batch, int n, int vectors) {
  if (batch == 0 || n <= Traits<T>::kSmallLimit) return 0;
  return BoundedBytes<Workspace<T>>(batch, n, vectors);
}

template <typename T>
cudaError_t Solve(const Problem<T>& problem, std::span<std::byte> workspace, cudaStream_t stream) {
  if (problem.n <= Traits<T>::kTinyLimit) return SolveTiny(problem, stream);
  DeviceLimits device;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(device));
  if (problem.n > Traits<T>::kSmallLimit) return SolveLarge(problem, workspace, device, stream);
  const bool few =
      problem.n <= kFewLimit && problem.batch <= kFewPerMultiprocessor * device.multiprocessors;
  return few ? SolveFew(problem, stream) : SolveSmall(problem, stream);
}

#define JAX_OPS_INSTANTIATE(T)                          \
  template size_t WorkspaceBytes<T>(int64_t, int, int); \
  template cudaError_t Solve(const Problem<T>&, std::span<std::byte>, cudaStream_t);
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::eigh
