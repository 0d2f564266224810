// A block's product on the tensor cores, 32 of the depth at a time: a *chunk* of four *steps*.
//
// Each warp has 16 rows, and makes its left factor in registers. The block splits the right factor
// once, into shared memory, in the order that Hopper's warpgroups read. Older cards load the same
// words a warp at a time. Which entry of the depth is which step's k-th is the caller's choice.

#pragma once

#include "common/warpgroup.cuh"
#include "pyramid/fragments.cuh"

namespace jax_ops::pyramid {

inline constexpr int kWarpRows = 16, kChunkDepth = 32, kSliceColumns = 32;

// The chunks that the tensor cores, which truncate, may add up themselves.
inline constexpr int kShortSum = 8;

// A lane's left factor in a chunk, by step: [row is line + 8][k is slot + 4].
using LeftChunk = Floats[2][2];

// A warp stages *units* of the right factor: four tiles of 8 x 8, of which a lane has the entries
// k = 2 StagedPair() and the next, in the column StagedColumn().
__device__ inline int StagedPair() { return Lane() / 16 * 2 + Lane() % 2; }
__device__ inline int StagedColumn() { return Lane() / 2 % 8; }

enum class Unit {
  kStepOfSlice,  // Unit u is step u % 4 of slice u / 4. Column n of its tile j is its 4 n + j.
  kTileOfChunk,  // Unit u is the four steps of tile u.
};

// In half precision a factor keeps no rest, so this rounds, in a way that keeps a NaN.
template <typename F>
__device__ __forceinline__ float WeightedEntry(float weight, float query) {
  if constexpr (!F::kIsHalf) return weight * query;
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(weight * query));
  return __uint_as_float(rounded);
}

template <typename F, typename Entry, int kSlices, int kWarps, Unit kUnit>
class StagedProduct {
 public:
  static constexpr int kTiles = 4 * kSlices, kParts = F::kIsHalf ? 1 : 2;

  struct Staged {
    uint2 words[4][kTiles][kParts][kWarpSize];
  };
  // Each thread's sums so far, where the depth is longer than a short sum.
  using Totals = Floats[kTiles][kWarps * kWarpSize];

  static size_t SharedBytes(int chunks) {
    return sizeof(Staged) + (chunks > kShortSum ? sizeof(Totals) : 0);
  }

  // `fetch(unit, k % 2)` starts to load the lane's entries of the unit's four tiles.
  template <typename Fetch>
  __device__ __forceinline__ void FetchRight(Fetch fetch) {
    ForEachUnit([&](int i, unsigned unit) {
      right_[i][0] = fetch(unit, 0), right_[i][1] = fetch(unit, 1);
    });
  }

  // Adds a chunk. `make_left(to)` makes that factor of what has come. Each factor's next chunk is
  // asked for as soon as its registers are free.
  template <typename MakeLeft, typename NextLeft, typename NextRight>
  __device__ __forceinline__ void Add(MakeLeft make_left, NextLeft fetch_left,
                                      NextRight fetch_right) {
    __syncthreads();
    StageRight();
    fetch_right();
    LeftChunk left;
    make_left(left);
    Left<F> steps[4];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      steps[j] = Left<F>({left[0][0][j], left[1][0][j], left[0][1][j], left[1][1][j]});
    fetch_left();
    __syncthreads();
    Multiply(steps);
  }

  // The sum of `chunks` chunks, whose numbers the fetches are given.
  template <typename MakeLeft, typename NextLeft, typename NextRight>
  __device__ __forceinline__ void Sum(int chunks, MakeLeft make_left, NextLeft fetch_left,
                                      NextRight fetch_right) {
    Totals& totals = *reinterpret_cast<Totals*>(DynamicShared<Staged>() + 1);
    if (chunks > 0) fetch_right(0), fetch_left(0);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks;) {
      const bool is_first = chunk == 0;
#pragma unroll 1
      for (const int end = min(chunk + kShortSum, chunks); chunk < end; ++chunk) {
        // Fetching the last chunk again is cheaper than a branch.
        const int next = min(chunk + 1, chunks - 1);
        Add(make_left, [&] { fetch_left(next); }, [&] { fetch_right(next); });
      }
#pragma unroll
      for (int tile = 0; tile < kTiles && !is_first; ++tile) {
        const Floats total = totals[tile][threadIdx.x];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums_[tile][i] += total[i];
      }
      if (chunk == chunks) break;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        totals[tile][threadIdx.x] = Floats::Of([&](int i) { return sums_[tile][i]; });
      Clear();
    }
  }

  // Of row line + 8 `half`, in the column 2 slot + `odd` of the four tiles from `first`.
  __device__ __forceinline__ Floats SumsAt(int half, int first, int odd) const {
    return Floats::Of([&](int j) { return sums_[first + j][2 * half + odd]; });
  }

  __device__ __forceinline__ void Clear() {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) sums_[i / 4][i % 4] = 0;
  }

  __device__ int warp() const { return warp_; }

 private:
  static constexpr int kOwnUnits = CeilDiv(kTiles, kWarps);

  template <typename Visit>
  __device__ __forceinline__ void ForEachUnit(Visit visit) {
#pragma unroll
    for (int i = 0; i < kOwnUnits; ++i) {
      const unsigned unit = i * kWarps + warp_;
      if (kTiles % kWarps == 0 || unit < kTiles) visit(i, unit);
    }
  }

  __device__ __forceinline__ void StageRight() {
    Staged& staged = *DynamicShared<Staged>();
    ForEachUnit([&](int i, unsigned unit) {
      const Floats even = *right_[i][0], odd = *right_[i][1];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Right<F> pair({even[j], odd[j]});
        auto& tile = kUnit == Unit::kStepOfSlice ? staged.words[unit % 4][unit / 4 * 4 + j]
                                                 : staged.words[j][unit];
        tile[0][Lane()] = {pair.high[0], pair.high[1]};
        if (!F::kIsHalf) tile[kParts - 1][Lane()] = {pair.low[0], pair.low[1]};
      }
    });
#if JAX_OPS_HAS_WARPGROUPS
    warpgroup::PublishTiles();
#endif
  }

#if JAX_OPS_HAS_WARPGROUPS
  __device__ __forceinline__ void Multiply(Left<F> (&steps)[4]) {
    // In units of 16 bytes: half of a part's depth, a tile's high or low part, and the whole tile.
    constexpr uint32_t kHalf = 8, kPart = 2 * kHalf, kTile = kParts * kPart;
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(DynamicShared<Staged>()));
    const uint32_t first = FromLane(address / 16 | kHalf << 16, 0);
    auto& sums = reinterpret_cast<float (&)[4 * kTiles]>(sums_);
    const auto hold = [&] {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        asm volatile("" : "+r"(steps[i / 4].high[i % 4])::"memory");
        if (!F::kIsHalf) asm volatile("" : "+r"(steps[i / 4].low[i % 4])::"memory");
      }
#pragma unroll
      for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
    };
    hold();
    warpgroup::BeginSteps();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t right = first + j * kTiles * kTile;
      if (!F::kIsHalf)
        warpgroup::StartSlices<__nv_bfloat16, kTile>(sums, steps[j].low, right + kPart);
      warpgroup::StartSlices<float, kTile>(sums, steps[j].high, right);
    }
    warpgroup::AwaitSteps();
    hold();
  }
#else
  __device__ __forceinline__ void Multiply(const Left<F> (&steps)[4]) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const auto* words =
          reinterpret_cast<const uint32_t*>(DynamicShared<Staged>()->words[i / kTiles][i % kTiles]);
      Right<F> right;
#pragma unroll
      for (int part = 0; part < 2 * kParts; ++part)
        (part < 2 ? right.high : right.low)[part % 2] = words[part * kWarpSize + Lane()];
      AddProduct(sums_[i % kTiles], steps[i / kTiles], right);
    }
  }
#endif

  const int warp_ = unsigned(WarpIndex()) % kWarps;
  Fetched<F::kWhole, Entry> right_[kOwnUnits][2];
  float sums_[kTiles][4] = {};
};

// Calls `worker` with the step's Format and the slices of channels for a block, of which there are
// `row_blocks` for each example. Wide blocks split less, and narrow ones fill the device.
template <typename Worker>
cudaError_t WithFormatAndSlices(const Step& step, int row_blocks, Worker worker) {
  DeviceLimits limits;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(limits));
  const int all = CeilDiv(step.channels, kSliceColumns), widest = CeilDiv(all, CeilDiv(all, 3));
  const int64_t blocks = int64_t{step.examples} * row_blocks * CeilDiv(all, widest);
  const int slices = blocks < limits.multiprocessors ? 1 : widest;
  return WithFormat(step, [&]<typename F>(F) {
    return DispatchSize<1, F::kWhole ? 3 : 1>(
        slices, [&]<int kSlices>() { return worker.template operator()<F, kSlices>(); });
  });
}

}  // namespace jax_ops::pyramid
