// Decides which slots a task's queries see, and copies just those through the cache's table.

#pragma once

#include <cmath>
#include <cstdint>

#include "common/async_copy.cuh"
#include "common/warp.cuh"
#include "kv_cache/lookup.cuh"
#include "kv_cache/products.cuh"
#include "kv_cache/task.cuh"

namespace jax_ops::kv_cache {

// What to add to a lane's four scores: the bias, or -inf where the query does not see the slot.
struct Addends {
  float of[4];
  bool disputed;  // Whether the tile has a slot that only some of the queries see.
};

template <typename T, int kDim>
class Reader {
 public:
  __device__ Reader(const Problem& p, const Task& task, int length)
      : p_(p), key_(LanesPart(task.Head<T>(kKey))), value_(LanesPart(task.Head<T>(kValue))) {
    length = min(max(length, 0), p.capacity);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = length - p.rows + task.query(ScoreColumn(i)).row;
      first_[i] = own - p.left;
      last_[i] = min(length - 1, own + p.right);
    }
  }

  // The tiles that some query's window reaches.
  __device__ int first_tile() const {
    return max(__reduce_min_sync(kWholeWarp, min(first_[0], first_[1])), 0) / kSlots;
  }
  __device__ int end_tile() const {
    return CeilDiv(max(__reduce_max_sync(kWholeWarp, max(last_[0], last_[1])) + 1, 0), kSlots);
  }

  // Starts copying a tile. Slots that no query sees become zeros.
  __device__ Addends Copy(int tile, const Entries& entries, Tile<T, kDim>& to) const {
    Addends addends;
    bool seen[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int slot = ScoreSlot(tile, j);
      const bool allowed = (entries.table[j] & entries.allowed[j] & 1) & (first_[j % 2] <= slot) &
                           (slot <= last_[j % 2]);
      addends.of[j] = allowed ? entries.bias[j] : -INFINITY;
      seen[j] = addends.of[j] != -INFINITY;
    }
    bool disputed = false;
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      const bool needed = __ballot_sync(kWholeWarp, seen[j] | seen[j + 1]) & 0xfu << (lane_ & ~3);
      disputed |= needed & !(seen[j] & seen[j + 1]);
      // A task's queries agree on the stored row: they are of one beam, or there is only one row.
      const int stored = min(static_cast<uint32_t>(entries.table[j]) / 2, p_.stored - 1u);
      CopyEight(4 * j, needed ? stored * p_.capacity + ScoreSlot(tile, j) : -1, to);
    }
    addends.disputed = __any_sync(kWholeWarp, disputed);
    return addends;
  }

  // A weight of zero does not hide a value that is not finite. So this clears such a slot, and
  // spoils the scores of the queries that do see it.
  __device__ void Quarantine(Tile<T, kDim>& tile, Addends& addends) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      T* value = tile.value[8 * half + lane_ / 4];
      float zero = 0;
#pragma unroll 4
      for (int d = lane_ % 4; d < kDim; d += 4) zero += 0 * static_cast<float>(value[d]);
      if (SumOverLanes<4>(zero) == 0) continue;
#pragma unroll 1
      for (int d = lane_ % 4; d < kDim; d += 4) value[d] = T(0.f);
#pragma unroll
      for (int j = 2 * half; j < 2 * half + 2; ++j) {
        if (addends.of[j] != -INFINITY) addends.of[j] = NAN;
      }
    }
    __syncwarp();
  }

 private:
  static constexpr int kChunk = Tile<T, kDim>::kChunk;

  static __device__ const char* LanesPart(const T* head) {
    return reinterpret_cast<const char*>(head + threadIdx.x % 8 * kChunk);
  }

  // Lanes 4 g say which of the source's slots goes to row `first` + g, or -1 for zeros.
  // Eight lanes copy 128 adjacent bytes.
  __device__ void CopyEight(int first, int slot, Tile<T, kDim>& to) const {
    const uint32_t slot_bytes = p_.kv_heads * p_.dim * sizeof(T);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int g = 4 * i + lane_ / 8, mine = __shfl_sync(kWholeWarp, slot, 4 * g);
      const uint64_t offset = uint64_t{static_cast<uint32_t>(max(mine, 0))} * slot_bytes;
#pragma unroll
      for (int line = 0; line < kDim; line += 8 * kChunk) {
        const int d = line + lane_ % 8 * kChunk;
        const bool wanted = (mine >= 0) & (d < p_.dim);
        StartCopy(&to.key[first + g][d], key_ + offset + line * sizeof(T), wanted);
        StartCopy(&to.value[first + g][d], value_ + offset + line * sizeof(T), wanted);
      }
    }
  }

  const Problem& p_;
  const int lane_ = Lane();
  const char *key_, *value_;
  int first_[2], last_[2];  // The windows of the lane's two queries.
};

}  // namespace jax_ops::kv_cache
