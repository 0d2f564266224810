// Chooses a solver. The large one factors narrow panels on chip, and applies their reflectors to
// the rest of a block of columns. The columns beyond it get the whole block's at once.

#include "linalg/qr/solve.h"

#include "linalg/parts.h"
#include "linalg/qr/stages.h"

namespace jax_ops::linalg::qr {
namespace {

// Beyond this, products on the tensor cores beat one reflector at a time.
template <typename T>
bool IsSmall(Shape shape) {
  constexpr int kMostBytes = 36 << 10, kMostColumns = 48;
  return shape.Columns() <= kMostColumns &&
         int64_t{shape.m} * shape.Columns() * int64_t{sizeof(T)} <= kMostBytes;
}

template <typename T>
class Part {
 public:
  Part(const Problem<T>& problem, std::byte* buffer, cudaStream_t stream)
      : problem_(problem), arena_(buffer, problem.batch), stream_(stream) {}

  cudaError_t Solve() const {
    const Transfer<T> transfer{problem_, work_};
    JAX_OPS_CUDA_TRY(transfer.Load(stream_));
    JAX_OPS_CUDA_TRY(Factor());
    JAX_OPS_CUDA_TRY(transfer.WriteR(stream_));
    if (problem_.q_columns == 0) return cudaSuccess;
    JAX_OPS_CUDA_TRY(transfer.LoadIdentity(stream_));
    for (int block = (problem_.Rank() - 1) / kBlock * kBlock; block >= 0; block -= kBlock) {
      const int end = std::min(block + kBlock, problem_.Rank());
      JAX_OPS_CUDA_TRY(Reflect(block, end, block, problem_.q_columns, /*adjoint=*/false));
    }
    return transfer.WriteQ(stream_);
  }

 private:
  using Panel = householder::PanelFactorization<T>;
  static constexpr int kBlock = Traits<T>::kPanelRows;

  cudaError_t Factor() const {
    if (!work_.mail.empty())
      JAX_OPS_CUDA_TRY(cudaMemsetAsync(work_.mail.data(), 0, work_.mail.size(), stream_));
    for (int block = 0; block < problem_.Rank(); block += kBlock) {
      const int block_end = std::min(block + kBlock, problem_.Rank());
      for (int first = block; first < block_end; first += Panel::kWidth) {
        const int end = std::min(first + Panel::kWidth, block_end);
        const Panel panel{arena_.batch(),   work_.stride,  first,
                          end - first,      first - block, work_.columns,
                          work_.reflectors, work_.taus,    work_.mail.data()};
        JAX_OPS_CUDA_TRY(panel.Run(stream_));
        JAX_OPS_CUDA_TRY(Reflect(first, end, end, block_end, /*adjoint=*/true));
      }
      JAX_OPS_CUDA_TRY(Reflect(block, block_end, block_end, problem_.n, /*adjoint=*/true));
    }
    return cudaSuccess;
  }

  // Applies a range of the reflectors to a range of the columns.
  cudaError_t Reflect(int first, int end, int first_column, int end_column, bool adjoint) const {
    if (first_column == end_column) return cudaSuccess;
    const int64_t stride = work_.stride;
    return householder::BlockReflector<T>{
        .batch = arena_.batch(),
        .stride = work_.stride,
        .length = work_.stride - first,
        .reflectors = work_.reflectors.From(first * stride + first),
        .taus = work_.taus.From(first),
        .rows = end - first,
        .adjoint = adjoint,
        .vectors = work_.columns.From(first_column * stride + first),
        .count = end_column - first_column,
        .projections = work_.projections}
        .Run(stream_);
  }

  const Problem<T> problem_;
  Arena arena_;
  const Workspace<T> work_{arena_, problem_};
  const cudaStream_t stream_;
};

}  // namespace

template <typename T>
size_t WorkspaceBytes(int64_t batch, int m, int n, int q_columns) {
  const Shape shape{m, n, q_columns};
  return batch == 0 || IsSmall<T>(shape) ? 0 : BoundedBytes<Workspace<T>>(batch, shape);
}

template <typename T>
cudaError_t Solve(const Problem<T>& problem, std::span<std::byte> workspace, cudaStream_t stream) {
  DeviceLimits device;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(device));
  if (IsSmall<T>(problem)) return SolveSmall(problem, device, stream);
  const int part = PartSize<Workspace<T>, Shape>(workspace.size(), problem.batch,
                                                 device.multiprocessors, problem);
  for (int64_t first = 0; first < problem.batch; first += part)
    JAX_OPS_CUDA_TRY(Part<T>(problem.Slice(first, part), workspace.data(), stream).Solve());
  return cudaSuccess;
}

#define JAX_OPS_INSTANTIATE(T)                               \
  template size_t WorkspaceBytes<T>(int64_t, int, int, int); \
  template cudaError_t Solve(const Problem<T>&, std::span<std::byte>, cudaStream_t);
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::qr
