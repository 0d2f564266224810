// Turns a square of dot products into scores, which are -inf where a query does not see a slot.

#pragma once

#include <cmath>
#include <cstdint>

#include "kv_cache/blocked/head.cuh"

namespace jax_ops::kv_cache::blocked {

struct ScorePlace {
  int query, slot;
};

// Applies the scale, the bias and the mask. `place(entry)` gives a `ScorePlace`.
template <typename T, typename Place>
__device__ __forceinline__ void ApplyTerms(const Plan& p, const Head& head, Square& scores,
                                           Place place) {
  const auto apply = [&]<typename Term>(Role role, const ScoreStrides& strides, auto combine) {
    const Term* terms = head.Of<Term>(p.operands[role]);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const auto [query, slot] = place(i);
      const Term* row = terms + head.Offset(strides, query);
      combine(scores.entries[i], __ldg(row + min(slot, p.capacity - 1) * strides.slot));
    }
  };
  const auto add = [&](float& score, float bias) {
    score = bias == -INFINITY ? bias : fmaf(score, p.scale, bias);
  };
  if (!p.operands[kBias].data) {
#pragma unroll
    for (float& score : scores.entries) score *= p.scale;
  } else if (p.bias_dtype == Dtype::kFloat32) {
    apply.template operator()<float>(kBias, p.bias, add);
  } else {
    apply.template operator()<T>(kBias, p.bias, add);
  }
  if (p.operands[kMask].data) {
    apply.template operator()<uint8_t>(kMask, p.mask, [](float& score, uint8_t is_allowed) {
      if (!is_allowed) score = -INFINITY;
    });
  }
}

// Keeps the columns in the ranges of the thread's two rows. The first column is `start`.
__device__ __forceinline__ void KeepRanges(Square& scores, const Range (&ranges)[2], int start) {
  // The later row's range is never the earlier one.
  if (ranges[1].first > start || ranges[0].last < start + kSide - 1) {
    const int own = start + Square::Column(0);
    const Range near[2] = {{ranges[0].first - own, ranges[0].last - own},
                           {ranges[1].first - own, ranges[1].last - own}};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (!near[i / 2 % 2].Has(i / 4 * 8 + i % 2)) scores.entries[i] = -INFINITY;
    }
  }
  __syncwarp();
}

}  // namespace jax_ops::kv_cache::blocked
