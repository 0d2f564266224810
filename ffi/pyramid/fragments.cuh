// How a warp holds the factors of its tensor-core products.
//
// A lane is `4 * line + slot`. Of a[16, 8] it holds rows line and line + 8 of column slot, then of
// column slot + 4. Of b[8, 8] it holds rows slot and slot + 4 of column line. Of their product it
// holds columns 2 * slot and 2 * slot + 1 of row line, then of row line + 8. The kernels assign
// cells and channels to these rows and columns in whatever order lets a lane move whole quads.

#pragma once

#include "common/tf32.cuh"
#include "common/warp.cuh"
#include "pyramid/access.cuh"

namespace jax_ops::pyramid {

// A warp works on this many channels and ranks of a cell at a time.
inline constexpr int kTileChannels = 32, kTileRanks = 8;

__device__ inline int Slot() { return threadIdx.x % 4; }

// A lane holds two rows of ranks, eight apart. Banks of a low rank have kernels with one.
template <typename Base, int kRowCount>
struct WithRows : Base {
  static constexpr int kRows = kRowCount, kRanks = kRowCount * kTileRanks;
};

// Calls `worker` with the step's Format, and the rows for `rank`.
template <typename Worker>
cudaError_t WithFormatForRank(const Step& step, int rank, Worker worker) {
  return WithFormat(step, [&]<typename F>(F) {
    if constexpr (F::kWhole) {
      if (rank <= kTileRanks) return worker(WithRows<F, 1>());
    }
    return worker(WithRows<F, 2>());
  });
}

template <typename F>
inline constexpr tf32::Rest kRest = F::kIsHalf ? tf32::Rest::kNone : tf32::Rest::kBfloat16;
template <typename F>
using Left = tf32::Left<kRest<F>>;
template <typename F>
using Right = tf32::Right<kRest<F>>;

}  // namespace jax_ops::pyramid
