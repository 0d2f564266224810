// Tensor-core products of float32 accuracy, from the nearest TF32 numbers and the rest.
//
// A lane is `4 * line + slot`. Of a[16, 8] it holds rows line and line + 8 of column slot, then of
// column slot + 4. Of b[8, 8] it holds rows slot and slot + 4 of column line. Of their product it
// holds columns 2 * slot and 2 * slot + 1 of row line, then of row line + 8. The kernels assign
// cells and channels to these rows and columns in whatever order lets a lane move whole quads.

#pragma once

#include <cstdint>

#include "common/warp.cuh"
#include "pyramid/access.cuh"

namespace jax_ops::pyramid {

// A warp works on this many cells, channels and ranks at a time.
inline constexpr int kTileCells = 32, kTileChannels = 32, kTileRanks = 8;

__device__ inline int Slot() { return threadIdx.x % 4; }

// `low` pairs each entry with its rest in bfloat16, crosswise in a left and a right factor, so that
// one product yields both cross terms.
template <int kEntries>
struct Fragment {
  uint32_t high[kEntries], low[kEntries];

  Fragment() = default;
  __device__ explicit Fragment(const float (&entries)[kEntries]) {
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      const float nearest = NearestTf32(entries[i]), rest = entries[i] - nearest;
      high[i] = __float_as_uint(nearest);
      low[i] = kEntries == 4 ? RoundPair<__nv_bfloat16>(rest, entries[i])
                             : RoundPair<__nv_bfloat16>(entries[i], rest);
    }
  }
};
using Left = Fragment<4>;
using Right = Fragment<2>;

// Tensor cores truncate as they add, so long sums of these products belong in ordinary registers.
__device__ inline void AddProduct(float (&sum)[4], const Left& a, const Right& b) {
  MultiplyFragments<__nv_bfloat16>(sum, a.low, b.low[0], b.low[1]);
  MultiplyFragments<float>(sum, a.high, b.high[0], b.high[1]);
}

}  // namespace jax_ops::pyramid
