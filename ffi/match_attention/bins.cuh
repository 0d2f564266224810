// Gives blocks sites whose windows are near each other, wherever the positions lie.
//
// A pass has two launches. In the first, a block takes a tile of queries. A warp whose windows are
// scattered leaves each site in a *bin*: the list for a tile of one plane's keys. In the
// second, a block takes the bins of a tile. A full bin refuses a site, whose keys are then in
// demand and so in cache.

#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "match_attention/tile.cuh"

namespace jax_ops::match_attention {

// The blocks of either launch on a multiprocessor.
inline constexpr int kResident = 8;

struct Bins {
  Tiles tiles;  // Of keys, with the heads of the queries' tiles.
  uint32_t blocks = 0, capacity = 0;
  uint32_t* counts;  // [block][head], and last whether any is above zero.
  uint32_t* sites;   // [block][capacity][head]: counted through the tiles of queries.

  // `words` has the `BinWords` of the tiling's planes. Without any, the bins have no capacity.
  static Bins In(uint32_t* words, const Problem& problem, const Tiling& tiling) {
    const int64_t room = tiling.planes.count() * problem.plane().BinWords();
    if (room == 0 || int64_t{tiling.Blocks()} * tiling.sites > UINT_MAX) return {};
    const int64_t keys = tiling.sites * problem.key_pixels() / problem.query_pixels();
    Bins bins{Tiles::Over(tiling.planes, problem.key_height, problem.key_width,
                          std::max<int64_t>(keys, 1 << tiling.head_bits), tiling.lanes)};
    bins.blocks = bins.tiles.Blocks();
    bins.capacity = std::max<int64_t>((room - 1) / bins.Count() - 1, 0);
    bins.counts = words, bins.sites = words + bins.Count() + 1;
    return bins;
  }

  JAX_OPS_PORTABLE uint32_t Count() const { return blocks << tiles.head_bits; }

  __device__ uint32_t& IsInUse() const { return counts[Count()]; }

  __device__ uint32_t& Entry(uint32_t block, uint32_t i) const {
    return sites[(uint64_t{block} * capacity << tiles.head_bits) + i];
  }

  // Returns whether there was room for the calling thread's site.
  __device__ bool Take(const Tiling& tiling, const Place& query, const Match& match) const {
    const uint32_t block = tiles.BlockOf({query.example, query.head, match.x.first, match.y.first});
    const uint32_t head = threadIdx.x & ((1 << tiles.head_bits) - 1);
    const uint32_t turn = atomicAdd(counts + (block << tiles.head_bits | head), 1);
    if (turn >= capacity) return false;
    Entry(block, turn << tiles.head_bits | head) = blockIdx.x * tiling.sites + threadIdx.x;
    return true;
  }
};

// Whether most windows lie far from that of the next pixel. The whole warp must call it.
__device__ inline bool IsScattered(const Problem& problem, const Tiling& tiling,
                                   const Match& match) {
  const int2 own{match.x.first, match.y.first}, next = FromPartner(own, 1 << tiling.head_bits);
  const bool is_far = abs(own.x - next.x) > 2 * problem.window_width() ||
                      abs(own.y - next.y) > 2 * problem.window_height();
  return __popc(__ballot_sync(kWholeWarp, is_far)) > kWarpSize * 3 / 4;
}

// The whole block calls `work(count, place, match)`, with a site for each of the tiling's first
// threads. None exists past `count`, and perhaps none at all.
template <bool kFromBins, typename Work>
__device__ __forceinline__ void ForEachRound(const Problem& problem, const Tiling& tiling,
                                             const Bins& bins, Work work) {
  if constexpr (!kFromBins) {
    const Place place = tiling.PlaceOf(threadIdx.x);
    Match match = threadIdx.x < tiling.sites ? FindMatch(problem, place) : Match{};
    if (bins.capacity > 0 && IsScattered(problem, tiling, match)) {
      // Stores to one address would take turns.
      if (Lane() == 0 && !bins.IsInUse()) bins.IsInUse() = true;
      if (match.exists && bins.Take(tiling, place, match)) match = {};
    }
    work(tiling.sites, place, match);
  } else {
    if (!bins.IsInUse()) return;
    const int bits = tiling.head_bits;
#pragma unroll 1
    for (uint32_t block = blockIdx.x; block < bins.blocks; block += gridDim.x) {
      const uint32_t bin = block << bits | (threadIdx.x & ((1 << bits) - 1));
      const int own_end = min(bins.counts[bin], bins.capacity) << bits;
      const int end = __reduce_max_sync(kWholeWarp, own_end);
#pragma unroll 1
      for (int first = 0; first < end; first += tiling.sites) {
        Place place{bins.tiles.planes.first_example};
        Match match{};
        if (threadIdx.x < tiling.sites && first + threadIdx.x < own_end) {
          const uint32_t site = bins.Entry(block, first + threadIdx.x);
          place = tiling.PlaceOf(site & (tiling.sites - 1), site >> (__ffs(tiling.sites) - 1));
          match = FindMatch(problem, place);
        }
        work(min(end - first, tiling.sites), place, match);
        __syncthreads();
      }
    }
  }
}

// Calls `launch.operator()<kFromBins>(blocks)` for a pass's launches.
template <typename Launcher>
cudaError_t LaunchPass(const Tiling& tiling, const Bins& bins, cudaStream_t stream,
                       Launcher launch) {
  if (bins.capacity == 0) return launch.template operator()<false>(tiling.Blocks());
  DeviceLimits device;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(device));
  JAX_OPS_CUDA_TRY(cudaMemsetAsync(bins.counts, 0, (bins.Count() + 1) * sizeof(uint32_t), stream));
  JAX_OPS_CUDA_TRY(launch.template operator()<false>(tiling.Blocks()));
  return launch.template operator()<true>(
      std::min<uint32_t>(bins.blocks, 2 * kResident * device.multiprocessors));
}

}  // namespace jax_ops::match_attention
