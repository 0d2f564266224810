// A block's place: one key head of one beam, and some of its queries or slots.

#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "common/divisor.cuh"
#include "common/portable.h"
#include "kv_cache/blocked/tile.cuh"
#include "kv_cache/problem.h"

namespace jax_ops::kv_cache::blocked {

inline int QueriesOfHead(const Problem& p) { return p.heads / p.kv_heads * p.rows; }

// Without terms a score stays a bare dot product, and the scale joins the exponent's factor.
inline bool HasTerms(const Problem& p) {
  return p.operands[kBias].data || p.operands[kMask].data || !(p.scale > 0);
}

struct Plan : Problem {
  Plan(const Problem& p, int blocks_of_head)
      : Problem(p),
        group(heads / kv_heads),
        queries(QueriesOfHead(p)),
        tiles(CeilDiv(queries, kSide)),
        blocks_of_head(blocks_of_head),
        factor(std::numbers::log2e_v<float> * (HasTerms(p) ? 1 : scale)),
        by_block(blocks_of_head),
        by_kv_head(kv_heads),
        by_beam(beams),
        by_group(group) {
    for (int axis = 0; axis < batch_rank; ++axis) by_batch[axis] = Divisor(batch_sizes[axis]);
  }

  unsigned blocks() const { return int64_t{sources} * beams * kv_heads * blocks_of_head; }

  int group, queries, tiles, blocks_of_head;
  float factor;
  Divisor by_block, by_kv_head, by_beam, by_group, by_batch[kMostBatchAxes];
};

// Both ends are included.
struct Range {
  int first, last;

  __device__ Range operator&(Range other) const {
    return {max(first, other.first), min(last, other.last)};
  }
  __device__ bool Has(int x) const { return first <= x && x <= last; }
  __device__ bool MeetsTile(int start) const { return first < start + kSide && start <= last; }
  __device__ int Tiles() const { return last < first ? 0 : (last - first) / kSide + 1; }
};

class Head {
 public:
  __device__ explicit Head(const Plan& p) : p_(p) {
    uint32_t index = blockIdx.x;
    block = p.by_block.Split(index);
    ordinal = index;
    kv_head_ = p.by_kv_head.Split(index);
    beam_ = p.by_beam.Split(index);
    source_ = index;
    length = min(max(__ldg(Of<int>(p.operands[kLength])), 0), p.capacity);
  }

  // This source's part of an operand.
  template <typename T>
  __device__ const T* Of(const Strided& operand) const {
    const char* data = static_cast<const char*>(operand.data);
    uint32_t index = source_;
#pragma unroll 1
    for (int axis = 0; axis < p_.batch_rank; ++axis)
      data += p_.by_batch[axis].Split(index) * operand.strides[axis];
    return reinterpret_cast<const T*>(data);
  }

  __device__ bool IsValid() const { return Of<uint8_t>(p_.operands[kValid])[beam_]; }
  __device__ const int* Table() const {
    return Of<int>(p_.operands[kTable]) + uint64_t{beam_} * p_.capacity;
  }
  __device__ const Softmaxes* Saved(const Strided& softmaxes) const {
    return Of<Softmaxes>(softmaxes) + (beam_ * p_.kv_heads + kv_head_) * p_.tiles;
  }

  // These two take the index that `QueryVector` gives.
  __device__ Inputs Queries(const Strided& operand) const {
    return {Of<char>(operand) + QueryOffset(0), VectorBytes()};
  }
  __device__ Outputs QueryResults(void* data) const {
    return {static_cast<char*>(data) + QueryOffset(source_), VectorBytes()};
  }
  __device__ uint32_t QueryVector(int query) const {
    return query < p_.queries ? query + p_.by_group.Divide(query) * (p_.heads - p_.group)
                              : Inputs::kNone;
  }

  // Takes the index that `StoredSlot` gives.
  __device__ Inputs Slots(Role role) const {
    return {Of<char>(p_.operands[role]) + kv_head_ * VectorBytes(), p_.kv_heads * VectorBytes()};
  }
  __device__ uint32_t StoredSlot(int slot, int entry) const {
    const uint32_t stored = min(static_cast<uint32_t>(entry) / 2, p_.stored - 1u);
    return entry & 1 ? stored * p_.capacity + slot : Inputs::kNone;
  }
  __device__ Outputs SlotResults(void* data) const {
    const uint64_t slot = uint64_t{source_ * p_.beams + beam_} * p_.capacity;
    return {static_cast<char*>(data) + (slot * p_.kv_heads + kv_head_) * VectorBytes(),
            p_.kv_heads * VectorBytes()};
  }

  // The filled slots in the windows of some queries. Those past the last stand for it.
  __device__ Range SlotsSeenBy(Range queries) const {
    const int own = length - p_.rows;
    return Range{own + Row(queries.first) - p_.left, own + Row(queries.last) + p_.right} &
           Range{0, length - 1};
  }

  __device__ Range QueriesThatSee(Range slots) const {
    const int own = length - p_.rows;
    const auto first_query = [&](int row) { return min(max(row, 0), p_.rows) * p_.group; };
    return {first_query(slots.first - p_.right - own),
            first_query(slots.last + p_.left - own + 1) - 1};
  }

  // Of a query's row in a bias or a mask. Queries past the last stand for it.
  __device__ uint64_t Offset(const ScoreStrides& strides, int query) const {
    uint32_t row = min(query, p_.queries - 1);
    const uint32_t head = kv_head_ * p_.group + p_.by_group.Split(row);
    return beam_ * strides.beam + head * strides.head + row * strides.row;
  }

  uint32_t block, ordinal;  // The block's place in the head, and the head's in the call.
  int length;

 private:
  __device__ uint32_t VectorBytes() const { return 2 * p_.dim; }
  __device__ int Row(int query) const { return p_.by_group.Divide(min(query, p_.queries - 1)); }
  __device__ uint64_t QueryOffset(uint32_t source) const {
    const uint32_t vector = (source * p_.beams + beam_) * p_.rows * p_.heads + kv_head_ * p_.group;
    return uint64_t{vector} * VectorBytes();
  }

  const Plan& p_;
  uint32_t kv_head_, beam_, source_;
};

// The shuffle tells the compiler that branches on the result do not split the warp.
__device__ inline int GroupIndex() { return WarpIndex() / 4; }

// What a kernel is compiled for. Biases and masks would cost registers where there are none.
template <typename T, int kPaddedDim, bool kWithTerms>
struct Variant {
  using Type = T;
  static constexpr int kDim = kPaddedDim;
  static constexpr bool kHasTerms = kWithTerms, kIsNarrow = kDim == kSide;
};

// Calls `launch` with the problem's `Variant`.
template <typename Launcher>
cudaError_t WithVariant(const Problem& p, Launcher launch) {
  const auto with_terms = [&]<typename T, int kDim>(Variant<T, kDim, false> plain) {
    return HasTerms(p) ? launch(Variant<T, kDim, true>{}) : launch(plain);
  };
  return WithType<__half, __nv_bfloat16>(p.cache_dtype, [&]<typename T>() {
    return p.dim <= kSide ? with_terms(Variant<T, kSide, false>{})
                          : with_terms(Variant<T, kLargestBlockedDim, false>{});
  });
}

}  // namespace jax_ops::kv_cache::blocked
