// The woven leg of a block that has a matrix to itself.

#include "linalg/householder/panels.h"
#include "linalg/householder/reduction/launch.cuh"
#include "linalg/householder/reduction/woven_entries.cuh"

namespace jax_ops::linalg::reduction {
namespace woven {

template <int kSide, int kBands>
class Block {
 public:
  __device__ Block(const Reduction<float>& job, const Leg& leg)
      : job_(job), leg_(leg), entries_(job, leg) {}

  __device__ __forceinline__ void Reduce() {
    entries_.Load();
    int kept = householder::Panels<float>{job_.n}.RowOffset(leg_.size);
    entries_.Reduce([&]<int kLive>(int last) JAX_OPS_INLINED {
      kept -= householder::Panels<float>{job_.n}.WidthOfRow(last);
      Reflect<kLive * Own::kBandRows>(last, kept);
    });
    for (int i = leg_.final_size + entries_.thread(); i < leg_.size; i += kThreads) {
      job_.diagonal[blockIdx.x][i] = shared_.diagonal[i];
      job_.upper[blockIdx.x][i] = shared_.upper[i];
    }
    if (leg_.final_size > 0) entries_.HandOver();
  }

 private:
  using Own = Entries<kSide, 1, kBands>;
  static constexpr int kThreads = Own::kThreads;

  struct Memory : Own::Memory {
    float diagonal[Own::kPlaces], upper[Own::kPlaces];  // The results, in their own order.
  };
  static_assert(sizeof(Memory) == Own::kWeave.FixedBytes(kBands));

  __device__ __forceinline__ float Product(int place) const {
    float halves[2] = {shared_.strips[0][place], shared_.strips[1][place]};
#pragma unroll
    for (int i = 2; i < Own::kLastRow; ++i) halves[i % 2] += shared_.strips[i][place];
    return halves[0] + halves[1];
  }

  // Turns x into the reflector u and A x into w, and updates the last column into the next x.
  template <int kPlaces>
  __device__ __forceinline__ void Reflect(int last, int kept) const {
    if (kPlaces < kThreads && entries_.warp() * kWarpSize >= kPlaces) return;
    Forms<float> forms[2] = {shared_.warp_sums[0], shared_.warp_sums[1]};
#pragma unroll
    for (int warp = 2; warp < Own::kWarps; ++warp) forms[warp % 2] += shared_.warp_sums[warp];
    forms[0] += forms[1];
    const float* last_row = shared_.strips[Own::kLastRow];
    const int last_place = Own::PlaceOf(last), thread = entries_.thread();
    const Step<float> step({forms[0].form, forms[0].square / kSide, last_row[last_place],
                            Product(last_place), shared_.pivots[last & 1]});
    Step<float>::Entries entries[CeilDiv(kPlaces, kThreads)];
#pragma unroll
    for (int first = 0; first < kPlaces; first += kThreads) {
      const int place =
          first + kThreads > kPlaces && first + thread >= kPlaces ? thread : first + thread;
      entries[first / kThreads] =
          step.At(place == last_place, shared_.x[place], Product(place), last_row[place]);
    }
#pragma unroll
    for (int first = 0; first < kPlaces; first += kThreads) {
      const int place = first + thread, index = first + Own::IndexAt(thread);
      const auto [u, w, next] = entries[first / kThreads];
      if (first + kThreads > kPlaces && place >= kPlaces) break;
      shared_.u[place] = index <= last ? u : 0, shared_.w[place] = index <= last ? w : 0;
      shared_.x[place] = index < last - 1 ? next : 0;
      if (index == last - 1) shared_.pivots[~last & 1] = next;
      if (index == last)
        shared_.diagonal[last] = step.diagonal(), shared_.upper[last] = step.upper();
      if (reflectors_ && index <= (last | 3)) reflectors_[kept + index] = index <= last ? u : 0;
    }
  }

  const Reduction<float>& job_;
  const Leg& leg_;
  Own entries_;
  Memory& shared_ = *DynamicShared<Memory>();
  float* const reflectors_ = job_.reflectors.first ? job_.reflectors[blockIdx.x] : nullptr;
};

template <int kSide, int kBands>
__global__ void __launch_bounds__(kSide* kSide, Weave{kSide}.MostResident(kBands))
    RunLeg(const __grid_constant__ Reduction<float> job, const __grid_constant__ Leg leg) {
  Block<kSide, kBands>(job, leg).Reduce();
}

}  // namespace woven

cudaError_t RunWovenLeg(const Reduction<float>& job, const Leg& leg, cudaStream_t stream) {
  using woven::RunLeg;
  const Weave weave = leg.AsWeave();
  const int bands = weave.KernelBands(leg.size);
  const Grid grid{dim3(job.batch), weave.Threads(),
                  static_cast<size_t>(weave.SharedBytes(leg.size))};
  const auto kernel = weave.side == 16 ? RunLeg<16, 6> : bands == 2 ? RunLeg<8, 2> : RunLeg<8, 6>;
  return Launch(kernel, grid, stream, job, leg);
}

}  // namespace jax_ops::linalg::reduction
