// A thread's entries in a woven leg. Its sums stay in registers over a whole band, so nearly all of
// a pass is arithmetic.

#pragma once

#include <utility>

#include "common/async_copy.cuh"
#include "common/quad.cuh"
#include "linalg/householder/reduction/shared_memory.cuh"
#include "linalg/householder/reduction/weave.h"
#include "linalg/scaling.h"

// A lambda that is called for real would move the matrix out of its registers.
#define JAX_OPS_INLINED __attribute__((always_inline))

namespace jax_ops::linalg::reduction::woven {

using Floats = Quad<float>;

// Calls `visit.operator()<i>()` for i from 0 to kCount - 1.
template <int kCount, typename Visit>
__device__ __forceinline__ void Unrolled(Visit visit) {
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) JAX_OPS_INLINED {
    (visit.template operator()<kIndices>(), ...);
  }(std::make_integer_sequence<int, kCount>());
}

template <int kSide, int kTeam, int kBands>
class Entries {
 public:
  static constexpr Weave kWeave{kSide, kTeam};
  static constexpr int kThreads = kWeave.Threads(), kWarps = kThreads / kWarpSize;
  static constexpr int kBandRows = kWeave.BandRows(), kPlaces = kBands * kBandRows;
  static constexpr int kPiece = kWeave.PieceSide(), kLayers = kWeave.Layers();
  static constexpr int kAcross = kWeave.BlocksAcross(), kDown = kWeave.BlocksDown();
  static constexpr int kWarpTerms = kWeave.WarpTerms(), kLastRow = (kLayers + 1) * kWarpTerms;

  // What a pass reads and leaves. A vector's entry (band, i, p) is at the place (band, p, i), so
  // that a thread reads quads.
  struct Memory {
    Forms<float> warp_sums[kMaxWarps];
    float pivots[2];  // As in the Handover.
    float padding[14];
    float u[kPlaces], w[kPlaces], x[kPlaces];
    // For the block's own p or q: the terms of each layer's row sums, those of the column sums, and
    // the last row.
    float strips[kLastRow + 1][kPlaces / kAcross];
  };

  __device__ static int PlaceOf(unsigned index) {
    return index / kBandRows * kBandRows + index % kSide * 4 + index / kSide % 4;
  }
  __device__ static int IndexAt(unsigned place) {
    return place / kBandRows * kBandRows + place % 4 * kSide + place / 4 % kSide;
  }

  __device__ Entries(const Reduction<float>& job, const Leg& leg) : job_(job), leg_(leg) {}

  __device__ static int Matrix() { return blockIdx.x / kTeam; }
  __device__ static int Rank() { return blockIdx.x % kTeam; }
  __device__ int warp() const { return warp_; }
  __device__ int thread() const { return thread_; }

  // The first leg starts with a step that eliminates nothing and only fetches the last row.
  __device__ __forceinline__ void Load() {
    const bool is_first = leg_.size == job_.n;
    const float largest = is_first ? *job_.largest[Matrix()] : 0;
    ForEachEntry(leg_.size, [&](float& entry, bool is_held, Home home) JAX_OPS_INLINED {
      if (!home.exists) {
        entry = 0;
      } else if (is_held) {
        entry = *home.own;
      } else {
        StartNumberCopy(entry, *home.own);
      }
    });
    const Handover<float> saved(job_.work, Matrix());
    for (int place = threadIdx.x; place < kPlaces; place += kThreads) {
      const int index = IndexAt(place);
      const bool exists = !is_first && index < leg_.size;
      VectorRuns<float>& runs = saved.vectors[index / 4];
      shared_.u[place] = exists ? runs.u[index % 4] : 0;
      shared_.w[place] = exists ? runs.w[index % 4] : 0;
      shared_.x[place] = exists ? runs.x[index % 4] : 0;
    }
    const int parity = (leg_.size - 1) & 1;
    if (threadIdx.x == 0) shared_.pivots[parity] = is_first ? 0 : saved.pivots[parity];
    AwaitCopies();
    if (!is_first) return;
    const Scaling<float> scaling(largest);
    ForEachEntry(leg_.size, [&](float& entry, bool, Home) { entry = scaling.Apply(entry); });
  }

  // Runs the leg's steps. After each pass and a barrier, `reflect.operator()<live bands>(last)`
  // must fill in the vectors and the pivot. Each size has a loop of its own, so that a pass has no
  // branch.
  template <typename Reflect>
  __device__ __forceinline__ void Reduce(Reflect reflect) {
    int last = leg_.size - 1;
    Unrolled<4 * kBands / kRowsAtOnce>([&]<int kDone>() JAX_OPS_INLINED {
      constexpr int kRows = 4 * kBands - kRowsAtOnce * kDone;
#pragma unroll 1
      for (; last >= max(leg_.final_size, (kRows - kRowsAtOnce) * kSide); --last) {
        __syncthreads();
        Pass<kRows>(last);
        __syncthreads();
        reflect.template operator()<CeilDiv(kRows, 4)>(last);
      }
    });
    __syncthreads();
  }

  __device__ __forceinline__ void HandOver() {
    ForEachEntry(leg_.final_size, [&](float entry, bool, Home home) JAX_OPS_INLINED {
      if (home.exists && !home.is_borrowed) *home.own = entry;
      if (home.has_mirror) *home.mirror = entry;
    });
    if (Rank() != 0) return;
    const Handover<float> saved(job_.work, Matrix());
    for (int index = threadIdx.x; index < leg_.final_size; index += kThreads) {
      VectorRuns<float>& runs = saved.vectors[index / 4];
      runs.u[index % 4] = shared_.u[PlaceOf(index)];
      runs.w[index % 4] = shared_.w[PlaceOf(index)];
      runs.x[index % 4] = shared_.x[PlaceOf(index)];
    }
    const int parity = (leg_.final_size - 1) & 1;
    if (threadIdx.x == 0) saved.pivots[parity] = shared_.pivots[parity];
  }

 private:
  static constexpr int kTile = kTileSide<float>, kPerTile = std::max(kTile / kSide, 1);
  static constexpr int kHeld = std::min(kBands, kWeave.HeldBands()), kWarpsAcross = kPiece / 8;
  static constexpr int kRowsAtOnce = kTeam == 1 ? 2 : 1;  // That a thread drops.
  static constexpr int kLayerRows = kSide / kLayers;

  struct Factors {
    Floats u, w, x;
  };

  struct Patch {
    Floats rows[4];
  };

  struct Sums {
    Floats columns[kBands] = {};
    Forms<float> forms = {};
  };

  // An entry's place among the tiles.
  struct Home {
    float *own, *mirror;
    bool exists;
    bool is_borrowed;  // From the mirror, since the entry's own tile would be above the diagonal.
    bool has_mirror;   // In a tile on the diagonal, and in no thread.
  };

  // This thread's row i of a patch that is not in registers.
  __device__ __forceinline__ Floats& Stored(int layer, int band, int column, int i) const {
    const int patch = (TileCount(band) + column - TileCount(kHeld)) * kLayers + layer;
    return stored_[(4 * patch + i) * kThreads];
  }

  // Calls `visit(entry, is_held, home)` on the thread's entries that a pass over a matrix of `size`
  // reaches. Within a tile, each bit of an index flips fixed bits of the offset. So loads share a
  // few addresses, and can all start at once.
  template <typename Visit>
  __device__ __forceinline__ void ForEachEntry(int size, Visit visit) {
    float* tiles = job_.tiles[Matrix()];
    const unsigned own = EntryOffset<float>(p_, q_ % kTile);
    const unsigned mirror = EntryOffset<float>(q_ % kTile, p_);
    const int tiles_right = kSide > kTile ? q_ / kTile : 0;
    const auto at = [&](int row, int column, unsigned offset) JAX_OPS_INLINED {
      return tiles + (offset ^ EntryOffset<float>(row % kTile, column % kTile)) +
             (TileCount(row / kTile) + column / kTile) * kTileEntries<float>;
    };
    const auto home_of = [&](int layer, int i, int j) JAX_OPS_INLINED {
      const int row = i * kSide + layer * kLayerRows, column = j * kSide;
      const bool is_borrowed = i == j && layer == 0 && tiles_right;
      return Home{is_borrowed ? at(row + kTile, column, mirror)
                              : at(row, column, own) + tiles_right * kTileEntries<float>,
                  at(column, row, mirror), kSide <= kTile || row + is_borrowed * kTile < size,
                  is_borrowed, i != j && i / kPerTile == j / kPerTile};
    };
    Unrolled<4 * kBands / kPerTile * kLayers>([&]<int kIndex>() JAX_OPS_INLINED {
      constexpr int kFirst = kIndex / kLayers * kPerTile, kLayer = kIndex % kLayers;
      if (kFirst * kSide >= size) return;
#pragma unroll
      for (int i = kFirst; i < kFirst + kPerTile; ++i) {
#pragma unroll
        for (int j = 0; j <= i; ++j) {
          if constexpr (kFirst / 4 < kHeld) {
            visit(held_[kLayer][TileCount(i / 4) + j / 4].rows[i % 4][j % 4], true,
                  home_of(kLayer, i, j));
          } else {
            visit(Stored(kLayer, i / 4, j / 4, i % 4)[j % 4], false, home_of(kLayer, i, j));
          }
        }
      }
    });
  }

  __device__ __forceinline__ Factors FactorsAt(int band, int own) const {
    const int place = band * kBandRows + 4 * own;
    return {QuadAt(shared_.u + place), QuadAt(shared_.w + place), QuadAt(shared_.x + place)};
  }

  // The quad of a strip that belongs to this p or q.
  __device__ __forceinline__ float* InStrip(int strip, int band, unsigned own) const {
    return shared_.strips[strip] + 4 * (band * kPiece + own % kPiece);
  }

  // A band's row sums, which are yet to be added over the warp. Loads cannot pass the store, so it
  // is put off until the next band's arithmetic can hide the shuffles.
  struct RowSums {
    Floats terms;
    float* to;

    __device__ __forceinline__ void Keep() const { *to = SumAndDeal<1, 4>(terms); }
  };

  // Updates the first `kRows` rows of a band's patches, and multiplies them by x. A stored row is
  // asked for as soon as the one before it has left its registers.
  template <int kLayer, int kBand, int kRows, bool kIsTop>
  __device__ __forceinline__ RowSums PassBand(Sums& sums, const RowSums* before, unsigned last) {
    constexpr bool kIsStored = kBand >= kHeld;
    const unsigned p = p_ + kLayer * kLayerRows;
    const Factors down = FactorsAt(kBand, p);
    Patch fetched;
#pragma unroll
    for (int i = 0; i < kRows * kIsStored; ++i) fetched.rows[i] = Stored(kLayer, kBand, 0, i);
    Factors across = FactorsAt(0, q_);
    Floats row_sums{};
    Unrolled<kBand + 1>([&]<int kColumn>() JAX_OPS_INLINED {
      Patch& patch =
          kIsStored ? fetched : held_[kLayer][kIsStored ? 0 : TileCount(kBand) + kColumn];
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
        if (kIsTop && i >= kRows - kRowsAtOnce && kBand * kBandRows + i * kSide + p == last) {
          // A sum is a copy. Storing the held entries themselves would pin them to aligned
          // registers.
          QuadAt(InStrip(kLastRow, kColumn, q_)) = Floats::Of([&](int c) {
            return c >= count ? 0.0f : kIsStored ? patch.rows[i][c] : patch.rows[i][c] + 0.0f;
          });
        }
        if (kIsStored) Stored(kLayer, kBand, kColumn, i) = patch.rows[i];
        if (kIsStored && kColumn < kBand) patch.rows[i] = Stored(kLayer, kBand, kColumn + 1, i);
      }
      if (kColumn == std::min(kBand, 1) && before) before->Keep();
    });
#pragma unroll
    for (int i = 0; i < kRows; ++i) sums.forms += {down.x[i] * row_sums[i], Square(down.x[i])};
    return {row_sums, InStrip(kLayer * kWarpTerms + q_ % kPiece / 4, kBand, p_) + q_ % 4};
  }

  // The bands from `kFirst` to `kEnd`, of a thread that has `kRows` rows in each layer.
  template <int kFirst, int kEnd, int kRows>
  __device__ __forceinline__ void PassBands(Sums& sums, int last) {
    RowSums rows;
    Unrolled<(kEnd - kFirst) * kLayers>([&]<int kIndex>() JAX_OPS_INLINED {
      constexpr int kBand = kEnd - 1 - kIndex / kLayers, kLeft = kRows - 4 * kBand;
      rows = PassBand<kIndex % kLayers, kBand, std::min(kLeft, 4), kLeft <= 4>(
          sums, kIndex > 0 ? &rows : nullptr, last);
    });
    rows.Keep();
  }

  // Each row of the square sums the same squares, so their total is `kSide` times x^T x.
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
    float columns[kLive];
#pragma unroll
    for (int band = 0; band < kLive; ++band) {
      sums.forms.form += QuadAt(shared_.x + band * kBandRows + 4 * q_).Dot(sums.columns[band]);
      columns[band] = SumAndDeal<2, 8>(sums.columns[band]);
    }
    const float total = SumOverLanes<16>(Trade(sums.forms.form, sums.forms.square, 16));
#pragma unroll
    for (int band = 0; band < kLive; ++band)
      InStrip(kLayers * kWarpTerms + p_ % kPiece / 4, band, q_)[p_ % 4] = columns[band];
    Forms<float>& own = shared_.warp_sums[warp_];
    if (thread_ % 16 == 0) (thread_ & 16 ? own.square : own.form) = total;
  }

  const Reduction<float>& job_;
  const Leg& leg_;
  const int warp_ = WarpIndex();
  // The shuffle keeps it in a register: reading threadIdx again and again is slow.
  const unsigned thread_ = FromLane(threadIdx.x, Lane()) % kThreads;
  // A warp is four rows of eight threads, whose bits alternate for the reason that TileShare gives.
  const unsigned p_ = Rank() / kAcross * kPiece + thread_ / kWarpSize / kWarpsAcross * 4 +
                      (thread_ >> 1 & 1) + (thread_ >> 2 & 2);
  const unsigned q_ = Rank() % kAcross * kPiece + thread_ / kWarpSize % kWarpsAcross * 8 +
                      (thread_ & 1) + (thread_ >> 1 & 2) + (thread_ >> 2 & 4);
  Memory& shared_ = *DynamicShared<Memory>();
  Floats* const stored_ = SharedMemory<float>::At<Floats>(kWeave.FixedBytes(kBands)) + thread_;
  Patch held_[kLayers][TileCount(kHeld)] = {};
};

}  // namespace jax_ops::linalg::reduction::woven
