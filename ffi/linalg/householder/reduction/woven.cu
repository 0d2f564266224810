// The leg of a block that has a float32 matrix to itself, woven over its threads. A thread's sums
// stay in registers over a whole band, so nearly all of a pass is arithmetic.

#include <utility>

#include "common/quad.cuh"
#include "linalg/householder/panels.h"
#include "linalg/householder/reduction/launch.cuh"
#include "linalg/householder/reduction/shared_memory.cuh"
#include "linalg/householder/reduction/weave.h"
#include "linalg/scaling.h"

namespace jax_ops::linalg::reduction {
namespace woven {

using Floats = Quad<float>;

// A lambda that is called for real would move the matrix out of its registers.
#define JAX_OPS_INLINED __attribute__((always_inline))

// Calls `visit.operator()<i>()` for i from 0 to kCount - 1.
template <int kCount, typename Visit>
__device__ __forceinline__ void Unrolled(Visit visit) {
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) JAX_OPS_INLINED {
    (visit.template operator()<kIndices>(), ...);
  }(std::make_integer_sequence<int, kCount>());
}

// A vector's entry (band, i, p) is at the place (band, p, i), so that a thread reads quads.
template <int kLength, int kSums>
struct Vectors {
  Forms<float> warp_sums[kMaxWarps];
  float pivots[2];  // As in the Handover.
  float padding[14];
  float u[kLength], w[kLength], x[kLength], last_row[kLength], sums[kSums][kLength];
  float diagonal[kLength], upper[kLength];  // The results, in their own order.
};

struct Factors {
  Floats u, w, x;
};

struct Patch {
  Floats rows[4];
};

template <int kSide, int kBands>
class Block {
 public:
  __device__ Block(const Reduction<float>& job, const Leg& leg) : job_(job), leg_(leg) {}

  __device__ __forceinline__ void Reduce() {
    Load();
    int kept = householder::Panels<float>{job_.n}.RowOffset(leg_.size), last = leg_.size - 1;
    // Each size has a loop of its own, so that a pass has no branch.
    Unrolled<4 * kBands / kRowsAtOnce>([&]<int kDone>() JAX_OPS_INLINED {
      constexpr int kRows = 4 * kBands - kRowsAtOnce * kDone;
#pragma unroll 1
      for (; last >= max(leg_.final_size, (kRows - kRowsAtOnce) * kSide); --last) {
        __syncthreads();
        Pass<kRows>(last);
        kept -= householder::Panels<float>{job_.n}.WidthOfRow(last);
        __syncthreads();
        Reflect<CeilDiv(kRows, 4) * kBandRows>(last, kept);
      }
    });
    __syncthreads();
    for (int i = leg_.final_size + thread_; i < leg_.size; i += kThreads) {
      job_.diagonal[blockIdx.x][i] = shared_.diagonal[i];
      job_.upper[blockIdx.x][i] = shared_.upper[i];
    }
    if (leg_.final_size > 0) HandOver();
  }

 private:
  static constexpr Weave kWeave{kSide};
  static constexpr int kThreads = kWeave.Threads(), kWarps = kThreads / kWarpSize;
  static constexpr int kBandRows = kWeave.BandRows(), kSums = kWeave.PartialSums();
  static constexpr int kHeld = std::min(kBands, Weave::kHeldBands), kWarpsAcross = kSide / 8;
  static constexpr int kRowsAtOnce = 2;  // That a thread drops.
  using Shared = Vectors<kBands * kBandRows, kSums>;
  static_assert(sizeof(Shared) == kWeave.FixedBytes(kBands));

  __device__ static int PlaceOf(unsigned index) {
    return index / kBandRows * kBandRows + index % kSide * 4 + index / kSide % 4;
  }
  __device__ static int IndexAt(unsigned place) {
    return place / kBandRows * kBandRows + place % 4 * kSide + place / 4 % kSide;
  }

  // This thread's row i of a patch that is not in registers.
  __device__ __forceinline__ Floats& Stored(int band, int column, int i) const {
    const int patch = TileCount(band) + column - Weave::kHeldPatches;
    return stored_[(4 * patch + i) * kThreads];
  }

  // Calls `visit(row, first column, entries, count of them)` on each row of each patch, in the
  // bands of a matrix of `size`.
  template <typename Visit>
  __device__ __forceinline__ void ForEachPatchRow(int size, Visit visit) {
    Unrolled<kHeld>([&]<int kBand>() JAX_OPS_INLINED {
      if (kBand * kBandRows >= size) return;
#pragma unroll
      for (int k = 0; k < 4 * (kBand + 1); ++k) {
        visit(kBand * kBandRows + k % 4 * kSide + p_, k / 4 * kBandRows + q_,
              held_[TileCount(kBand) + k / 4].rows[k % 4], k / 4 == kBand ? k % 4 + 1 : 4);
      }
    });
#pragma unroll 1
    for (int band = kHeld; band < kBands && band * kBandRows < size; ++band) {
#pragma unroll 1
      for (int column = 0; column <= band; ++column) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          visit(band * kBandRows + i * kSide + p_, column * kBandRows + q_, Stored(band, column, i),
                column == band ? i + 1 : 4);
        }
      }
    }
  }

  // The first leg starts with a step that eliminates nothing and only fetches the last row.
  __device__ __forceinline__ void Load() {
    const bool is_first = leg_.size == job_.n;
    const Scaling<float> scaling(is_first ? *job_.largest[blockIdx.x] : 0);
    const float* __restrict__ tiles = job_.tiles[blockIdx.x];
    ForEachPatchRow(leg_.size, [&](int row, int column, Floats& entries, int count) {
      entries = Floats::Of([&](int c) {
        if (c >= count) return 0.0f;
        // A load behind a branch would wait for the one before it.
        const int inside = min(row, leg_.size - 1);
        const float x = tiles[EntryOffset<float>(inside, min(column + c * kSide, inside | 15))];
        return scaling.Apply(x) * (row == inside);
      });
    });
    const Handover<float> saved(job_.work, blockIdx.x);
    for (int place = threadIdx.x; place < kBands * kBandRows; place += kThreads) {
      const int index = IndexAt(place);
      const bool exists = !is_first && index < leg_.size;
      VectorRuns<float>& runs = saved.vectors[index / 4];
      shared_.u[place] = exists ? runs.u[index % 4] : 0;
      shared_.w[place] = exists ? runs.w[index % 4] : 0;
      shared_.x[place] = exists ? runs.x[index % 4] : 0;
    }
    const int parity = (leg_.size - 1) & 1;
    if (threadIdx.x == 0) shared_.pivots[parity] = is_first ? 0 : saved.pivots[parity];
  }

  // Tiles on the diagonal are whole, so they also get the mirror of what the threads hold.
  __device__ __forceinline__ void HandOver() {
    float* tiles = job_.tiles[blockIdx.x];
    ForEachPatchRow(leg_.final_size, [&](int row, int first, const Floats& entries, int count) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const int column = first + c * kSide;
        if (c >= count || row >= leg_.final_size) continue;
        tiles[EntryOffset<float>(row, column)] = entries[c];
        if (row / kTileSide<float> == column / kTileSide<float> && row / kSide != column / kSide)
          tiles[EntryOffset<float>(column, row)] = entries[c];
      }
    });
    const Handover<float> saved(job_.work, blockIdx.x);
    for (int index = threadIdx.x; index < leg_.final_size; index += kThreads) {
      VectorRuns<float>& runs = saved.vectors[index / 4];
      runs.u[index % 4] = shared_.u[PlaceOf(index)];
      runs.w[index % 4] = shared_.w[PlaceOf(index)];
      runs.x[index % 4] = shared_.x[PlaceOf(index)];
    }
    const int parity = (leg_.final_size - 1) & 1;
    if (threadIdx.x == 0) saved.pivots[parity] = shared_.pivots[parity];
  }

  __device__ __forceinline__ Factors FactorsAt(int band, int own) const {
    const int place = band * kBandRows + 4 * own;
    return {QuadAt(shared_.u + place), QuadAt(shared_.w + place), QuadAt(shared_.x + place)};
  }

  struct Sums {
    Floats columns[kBands] = {};
    Forms<float> forms = {};
  };

  // Updates the first `kRows` rows of a band's patches, and multiplies them by x. A stored row is
  // asked for as soon as the one before it has left its registers.
  template <int kBand, int kRows, bool kIsTop>
  __device__ __forceinline__ void PassBand(Sums& sums, unsigned last) {
    constexpr bool kIsStored = kBand >= kHeld;
    const Factors down = FactorsAt(kBand, p_);
    Patch fetched;
#pragma unroll
    for (int i = 0; i < kRows * kIsStored; ++i) fetched.rows[i] = Stored(kBand, 0, i);
    Factors across = FactorsAt(0, q_);
    Floats row_sums{};
    Unrolled<kBand + 1>([&]<int kColumn>() JAX_OPS_INLINED {
      Patch& patch = kIsStored ? fetched : held_[kIsStored ? 0 : TileCount(kBand) + kColumn];
      const Factors own = across;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int count = kColumn < kBand ? 4 : i + 1;
#pragma unroll
        for (int c = 0; c < count; ++c) {
          float& entry = patch.rows[i][c];
          entry = fmaf(-down.w[i], own.u[c], fmaf(-down.u[i], own.w[c], entry));
          row_sums[i] = fmaf(entry, own.x[c], row_sums[i]);
          if (kColumn < kBand || c < i)
            sums.columns[kColumn][c] = fmaf(entry, down.x[i], sums.columns[kColumn][c]);
        }
        if (i == kRows - 1 && kColumn < kBand) across = FactorsAt(kColumn + 1, q_);
        if (kIsTop && i >= kRows - kRowsAtOnce && kBand * kBandRows + i * kSide + p_ == last) {
          // A sum is a copy. Storing the held entries themselves would pin them to aligned
          // registers.
          QuadAt(shared_.last_row + kColumn * kBandRows + 4 * q_) = Floats::Of([&](int c) {
            return c >= count ? 0.0f : kIsStored ? patch.rows[i][c] : patch.rows[i][c] + 0.0f;
          });
        }
        if (kIsStored) Stored(kBand, kColumn, i) = patch.rows[i];
        if (kIsStored && kColumn < kBand) patch.rows[i] = Stored(kBand, kColumn + 1, i);
      }
    });
#pragma unroll
    for (int i = 0; i < kRows; ++i) sums.forms += {down.x[i] * row_sums[i], Square(down.x[i])};
    shared_.sums[q_ / 4][kBand * kBandRows + 4 * p_ + q_ % 4] = SumAndDeal<1, 4>(row_sums);
  }

  // The bands from `kFirst` to `kEnd`, of a thread that has `kRows` rows in all.
  template <int kFirst, int kEnd, int kRows>
  __device__ __forceinline__ void PassBands(Sums& sums, int last) {
    Unrolled<kEnd - kFirst>([&]<int kIndex>() JAX_OPS_INLINED {
      constexpr int kBand = kEnd - 1 - kIndex, kLeft = kRows - 4 * kBand;
      PassBand<kBand, std::min(kLeft, 4), kLeft <= 4>(sums, last);
    });
  }

  template <int kRows>
  __device__ __forceinline__ void Pass(int last) {
    constexpr int kLive = CeilDiv(kRows, 4);
    Sums sums;
    if constexpr (kLive <= kHeld) {
      PassBands<0, kLive, kRows>(sums, last);
    } else {
      // Patches in registers are bound by arithmetic and the others by shared memory, so half of
      // the warps start with each kind.
#pragma unroll 1
      for (int turn = 0; turn < 2; ++turn) {
        if (turn == 2 * warp_ / kWarps) {
          PassBands<0, kHeld, kRows>(sums, last);
        } else {
          PassBands<kHeld, kLive, kRows>(sums, last);
        }
      }
    }
#pragma unroll
    for (int band = 0; band < kLive; ++band) {
      const int place = band * kBandRows + 4 * q_;
      sums.forms.form += QuadAt(shared_.x + place).Dot(sums.columns[band]);
      shared_.sums[kSums / 2 + p_ / 4][place + p_ % 4] = SumAndDeal<2, 8>(sums.columns[band]);
    }
    const float total = SumOverLanes<16>(Trade(sums.forms.form, sums.forms.square, 16));
    Forms<float>& own = shared_.warp_sums[warp_];
    if (Lane() % 16 == 0) (Lane() ? own.square : own.form) = total;
  }

  __device__ __forceinline__ float Product(int place) const {
    float halves[2] = {};
#pragma unroll
    for (int i = 0; i < kSums; ++i) halves[i % 2] += shared_.sums[i][place];
    return halves[0] + halves[1];
  }

  // Turns x into the reflector u and A x into w, and updates the last column into the next x.
  template <int kPlaces>
  __device__ __forceinline__ void Reflect(int last, int kept) const {
    if (kPlaces < kThreads && warp_ * kWarpSize >= kPlaces) return;
    Forms<float> forms[2] = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) forms[warp % 2] += shared_.warp_sums[warp];
    forms[0] += forms[1];
    const int last_place = PlaceOf(last);
    // Each row of threads has summed the same squares.
    const Step<float> step({forms[0].form, forms[0].square / kSide, shared_.last_row[last_place],
                            Product(last_place), shared_.pivots[last & 1]});
    Step<float>::Entries entries[CeilDiv(kPlaces, kThreads)];
#pragma unroll
    for (int first = 0; first < kPlaces; first += kThreads) {
      const int place =
          first + kThreads > kPlaces && first + thread_ >= kPlaces ? thread_ : first + thread_;
      entries[first / kThreads] =
          step.At(place == last_place, shared_.x[place], Product(place), shared_.last_row[place]);
    }
#pragma unroll
    for (int first = 0; first < kPlaces; first += kThreads) {
      const int place = first + thread_, index = first + IndexAt(thread_);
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
  const int warp_ = WarpIndex();
  // The shuffle keeps it in a register: reading threadIdx again and again is slow.
  const unsigned thread_ = FromLane(threadIdx.x, Lane()) % kThreads;
  // A warp is four rows of eight threads, whose bits alternate for the reason that TileShare gives.
  const unsigned p_ =
      thread_ / kWarpSize / kWarpsAcross * 4 + (thread_ >> 1 & 1) + (thread_ >> 2 & 2);
  const unsigned q_ = thread_ / kWarpSize % kWarpsAcross * 8 + (thread_ & 1) + (thread_ >> 1 & 2) +
                      (thread_ >> 2 & 4);
  Shared& shared_ = *DynamicShared<Shared>();
  Floats* const stored_ = reinterpret_cast<Floats*>(&shared_ + 1) + thread_;
  float* const reflectors_ = job_.reflectors.first ? job_.reflectors[blockIdx.x] : nullptr;
  Patch held_[TileCount(kHeld)];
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
