// The link of a block that has a matrix to itself.

#include "linalg/householder/reduction/block.cuh"

namespace jax_ops::linalg::reduction {
namespace {

template <typename T>
class Alone : public WholeVectors<T> {
 public:
  __device__ Alone(std::byte*, const Leg&, SharedMemory<T> shared) : WholeVectors<T>(shared) {}

  __device__ Dealt share() const { return {0, 1}; }
  __device__ void BeginStep(int) const {}
  __device__ void Close() const {}

  __device__ void TakeRow(int run, const Run<T>& entries, int) const {
    this->shared_.LastRow()[run] = entries;
  }

  __device__ void Gather(Block<T, Alone>& block, int last) const {
    block.KeepPrevious(last);
    block.SumForms(last, [&](int run) {
      const Run<T> product = block.OwnProduct(run);
      this->shared_.Vectors()[run].w = product;
      return product;
    });
  }
};

}  // namespace

template <typename T>
cudaError_t AloneLegs<T>::Run(const Reduction<T>& job, const Leg& leg, cudaStream_t stream) {
  return LaunchTeams<Alone<T>>(job, leg, stream);
}

#define JAX_OPS_INSTANTIATE(T) template struct AloneLegs<T>;
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::reduction
