// The woven leg of a cluster. Every block comes to hold all of A x, and so works out the whole
// step.
//
// Each block hears from all the others at every step, so none is more than a step ahead, and two
// sets of inboxes can alternate.

#include "common/cluster.cuh"
#include "linalg/householder/panels.h"
#include "linalg/householder/reduction/launch.cuh"
#include "linalg/householder/reduction/woven_entries.cuh"

namespace jax_ops::linalg::reduction {
namespace woven {

// Terms of A x, and then the last row.
template <int kTerms, int kQuads>
struct Inbox {
  Floats slots[kTerms + 1][kQuads];

  __device__ Floats Sum(int quad) const {
    Floats sum = slots[0][quad];
#pragma unroll
    for (int i = 1; i < kTerms; ++i) sum += slots[i][quad];
    return sum;
  }
  __device__ float SumAt(int place) const {
    float sum = At(0, place);
#pragma unroll
    for (int i = 1; i < kTerms; ++i) sum += At(i, place);
    return sum;
  }

  __device__ Floats& Row(int quad) { return slots[kTerms][quad]; }
  __device__ float RowAt(int place) const { return At(kTerms, place); }

  __device__ float At(int slot, int place) const {
    return reinterpret_cast<const float*>(slots[slot])[place];
  }
};

template <int kSide, int kTeam>
class ClusterBlock {
 public:
  __device__ ClusterBlock(const Reduction<float>& job, const Leg& leg)
      : job_(job), leg_(leg), entries_(job, leg) {}

  __device__ __forceinline__ void Reduce() {
    if (threadIdx.x < 4)
      cluster::Initialize(&shared_.mail[threadIdx.x / 2].counts[threadIdx.x % 2]);
    entries_.Load();
    cluster::Synchronize();
    entries_.Reduce([&]<int kLive>(int last) JAX_OPS_INLINED {
      Mail& mail = shared_.mail[last & 1];
      const int phase = (leg_.size - 1 - last) / 2 & 1;
      SendStrips<kLive>(mail, last);
      SendForms<kLive>(mail);
      const bool has_quads = entries_.warp() * kWarpSize < kLive * kSide;
      if constexpr (kRelays) {
        if (has_quads) cluster::Await(&mail.counts[kOfSlice], phase), Relay(mail);
      }
      if (last + 1 < leg_.size) KeepResults(last + 1);
      if (has_quads) cluster::Await(&mail.counts[kOfWhole], phase), Reflect(mail, last);
    });
    KeepResults(leg_.final_size);
    if (leg_.final_size > 0) entries_.HandOver();
    // No block may leave while its messages are under way.
    cluster::Synchronize();
  }

 private:
  static constexpr Weave kWeave{kSide, kTeam};
  static constexpr int kBands = kWeave.MostBands(), kTerms = kWeave.BlockTerms();
  static constexpr bool kRelays = kWeave.Relays();
  static constexpr int kSlice = kSide / kTeam;  // The quads of each band that a block adds up.
  static constexpr int kOfSlice = 0, kOfWhole = 1;
  using Own = Entries<kSide, kTeam, kBands>;

  struct DirectMail {
    uint64_t counts[2];
    Floats forms[kTeam];
    Inbox<kRelays ? 1 : kTerms, kBands * kSide> whole;
  };
  struct RelayedMail : DirectMail {
    Inbox<kTerms, kBands * kSlice> slice;
  };
  using Mail = std::conditional_t<kRelays, RelayedMail, DirectMail>;

  struct Memory : Own::Memory {
    Mail mail[2];
    float diagonal, upper;  // The results of the previous step.
  };
  static_assert(sizeof(Memory) == kWeave.FixedBytes(kBands));

  // Half a warp adds up one band of a layer's row sums or of the column sums, or takes one of the
  // last row.
  template <int kLive>
  __device__ __forceinline__ void SendStrips(Mail& mail, int last) const {
    constexpr int kLayers = Own::kLayers, kPiece = Own::kPiece, kQuads = kLive * kPiece;
    const int down = Own::Rank() / Own::kAcross, across = Own::Rank() % Own::kAcross;
    const bool has_last_row = unsigned(last) / kPiece % Own::kDown == down;
#pragma unroll
    for (int first = 0; first < (kLayers + 2) * kQuads; first += Own::kThreads) {
      const unsigned job = first + entries_.thread(), kind = job / kQuads, quad = job % kQuads;
      if (kind > kLayers + has_last_row) break;
      const auto term = [&](int i) {
        return Floats(QuadAt(shared_.strips[kind * Own::kWarpTerms + i] + 4 * quad));
      };
      Floats sum = term(0);
      if (kind <= kLayers) {
        Floats other = term(2);
        sum += term(1), other += term(3), sum += other;
      }
      const int slot = kind < kLayers ? across : kind == kLayers ? Own::kAcross + down : kTerms;
      const unsigned piece = kind < kLayers ? kind * Own::kDown + down : across;
      const unsigned band = quad / kPiece, in_band = piece * kPiece + quad % kPiece;
      if constexpr (kRelays) {
        cluster::Send(in_band / kSlice, &mail.slice.slots[slot][band * kSlice + in_band % kSlice],
                      sum, &mail.counts[kOfSlice]);
      } else {
#pragma unroll
        for (int to = 0; to < kTeam; ++to) {
          cluster::Send(to, &mail.whole.slots[slot][band * kSide + in_band], sum,
                        &mail.counts[kOfWhole]);
        }
      }
    }
  }

  // The last warp has the least else to do. It also says how many bytes this block awaits.
  template <int kLive>
  __device__ __forceinline__ void SendForms(Mail& mail) const {
    const int to = Own::kThreads - 1 - entries_.thread();
    if (to >= kTeam) return;
    const auto [form, square] = SumOfWarps(shared_.warp_sums);
    cluster::Send(to, mail.forms + Own::Rank(), Floats{form, square}, &mail.counts[kOfWhole]);
    if (to != 0) return;
    constexpr int kSlots = std::extent_v<decltype(mail.whole.slots)>;
    cluster::Expect(&mail.counts[kOfWhole], (kSlots * kLive * kSide + kTeam) * sizeof(Floats));
    if constexpr (kRelays)
      cluster::Expect(&mail.counts[kOfSlice], (kTerms + 1) * kLive * kSlice * sizeof(Floats));
  }

  // A thread for each quad of the slice and each block that it goes to.
  __device__ __forceinline__ void Relay(RelayedMail& mail) const {
    const unsigned thread = entries_.thread(), band = thread / kSide, to = thread % kSide / kSlice;
    const int own = band * kSlice + thread % kSlice;
    const int quad = band * kSide + Own::Rank() * kSlice + thread % kSlice;
    const Floats sum = mail.slice.Sum(own), row = mail.slice.Row(own);
    cluster::Send(to, &mail.whole.slots[0][quad], sum, &mail.counts[kOfWhole]);
    cluster::Send(to, &mail.whole.Row(quad), row, &mail.counts[kOfWhole]);
  }

  // Turns x into the reflector u and A x into w, and updates the last column into the next x.
  __device__ __forceinline__ void Reflect(Mail& mail, int last) const {
    const auto of_block = [&](int i) { return Forms<float>{mail.forms[i][0], mail.forms[i][1]}; };
    Forms<float> forms[2] = {of_block(0), of_block(1)};
#pragma unroll
    for (int i = 2; i < kTeam; ++i) forms[i % 2] += of_block(i);
    forms[0] += forms[1];
    const int last_place = Own::PlaceOf(last), quad = entries_.thread();
    const Step<float> step({forms[0].form, forms[0].square / kSide, mail.whole.RowAt(last_place),
                            mail.whole.SumAt(last_place), shared_.pivots[last & 1]});
    const Floats x = QuadAt(shared_.x + 4 * quad), product = mail.whole.Sum(quad);
    const Floats row = mail.whole.Row(quad);
    const int to_last = last - Own::IndexAt(4 * quad);
    Floats u, w, next;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const auto entries = step.At(c * kSide == to_last, x[c], product[c], row[c]);
      u[c] = c * kSide <= to_last ? entries.u : 0, w[c] = c * kSide <= to_last ? entries.w : 0;
      next[c] = c * kSide < to_last - 1 ? entries.next : 0;
      if (c * kSide == to_last - 1) shared_.pivots[~last & 1] = entries.next;
    }
    QuadAt(shared_.u + 4 * quad) = u, QuadAt(shared_.w + 4 * quad) = w;
    QuadAt(shared_.x + 4 * quad) = next;
    if (quad == 0) shared_.diagonal = step.diagonal(), shared_.upper = step.upper();
  }

  // Writes out what the step for row `last` found, which fills the next one's wait. A thread takes
  // what it worked out itself, and the blocks take turns by warp.
  __device__ __forceinline__ void KeepResults(int last) {
    kept_ -= householder::Panels<float>{job_.n}.WidthOfRow(last);
    const int quad = entries_.thread(), first = Own::IndexAt(4 * quad);
    if (entries_.warp() % kTeam != Own::Rank() || first > (last | 3)) return;
    if (quad == 0) {
      job_.diagonal[Own::Matrix()][last] = shared_.diagonal;
      job_.upper[Own::Matrix()][last] = shared_.upper;
    }
    if (!job_.reflectors.first) return;
    const Floats u = QuadAt(shared_.u + 4 * quad);
    float* reflector = job_.reflectors[Own::Matrix()] + (kept_ + first);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (first + c * kSide <= (last | 3)) reflector[c * kSide] = u[c];
    }
  }

  const Reduction<float>& job_;
  const Leg& leg_;
  Own entries_;
  Memory& shared_ = *DynamicShared<Memory>();
  // The latest reflector's offset.
  int kept_ = householder::Panels<float>{job_.n}.RowOffset(leg_.size);
};

template <int kSide, int kTeam>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    RunLegInCluster(const __grid_constant__ Reduction<float> job, const __grid_constant__ Leg leg) {
#if __CUDA_ARCH__ >= 900
  ClusterBlock<kSide, kTeam>(job, leg).Reduce();
#endif
}

}  // namespace woven

cudaError_t RunWovenClusterLeg(const Reduction<float>& job, const Leg& leg, cudaStream_t stream) {
  using woven::RunLegInCluster;
  const Weave weave = leg.AsWeave();
  Grid grid{dim3(job.batch * leg.team), weave.Threads(),
            static_cast<size_t>(weave.SharedBytes(leg.size))};
  grid.cluster = leg.team;
  const auto kernel = leg.team == 2   ? RunLegInCluster<32, 2>
                      : leg.team == 4 ? RunLegInCluster<32, 4>
                                      : RunLegInCluster<64, 8>;
  return Launch(kernel, grid, stream, job, leg);
}

}  // namespace jax_ops::linalg::reduction
