// 64 vectors of halves in shared memory, and their way there and back.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "common/async_copy.cuh"
#include "common/warpgroup.cuh"
#include "kv_cache/problem.h"

namespace jax_ops::kv_cache::blocked {

using warpgroup::kSide;
using warpgroup::Square;
static_assert(kSide == kBlockSide);

inline constexpr int kGroupThreads = warpgroup::kThreads;

// Panels of 64 dims, in the tensor cores' 128-byte swizzle. Dims past the problem's are zero.
template <int kDim>
struct Tile {
  static constexpr int kPanels = kDim / kSide;
  uint4 chunks[kPanels][kSide][8];

  // A chunk is eight dims.
  __device__ uint4& At(int row, int chunk) { return chunks[chunk / 8][row][(chunk ^ row) & 7]; }
};

// Keys and values, or queries and cotangents.
template <int kDim>
struct TilePair {
  Tile<kDim> first, second;
};

template <typename Shared>
__device__ __forceinline__ Shared& AlignedShared() {
  // The swizzle goes by address, and repeats after this many bytes.
  extern __shared__ __align__(1024) std::byte aligned_shared[];
  return *reinterpret_cast<Shared*>(aligned_shared);
}

// Vectors in global memory.
template <typename Byte>
struct Vectors {
  static constexpr uint32_t kNone = ~0u;

  Byte* first;
  uint32_t stride;

  __device__ Vectors Every(uint32_t step) const { return {first, stride * step}; }
  __device__ Byte* At(uint32_t index, int chunk) const {
    return first + 16 * chunk + uint64_t{index} * stride;
  }
};
using Inputs = Vectors<const char>;
using Outputs = Vectors<char>;

// Deals a tile's rows out to eights of lanes, and calls `visit(row, first chunk)`.
template <int kThreads, typename Visit>
__device__ __forceinline__ void ForOwnRows(Visit visit) {
  const int thread = threadIdx.x % kThreads;
#pragma unroll
  for (int row = 0; row < kSide; row += kThreads / 8) visit(row + thread / 8, thread % 8);
}

template <int kDim>
__device__ __forceinline__ void StartRowCopy(Tile<kDim>& to, int row, int chunk, Inputs from,
                                             uint32_t index, int dim) {
#pragma unroll
  for (int panel = 0; panel < Tile<kDim>::kPanels; ++panel, chunk += 8) {
    StartCopy(&to.At(row, chunk), from.At(index, chunk), index != from.kNone && 8 * chunk < dim);
  }
}

// `locate(row)` gives a vector's index, or `kNone` for zeros.
template <int kThreads, int kDim, typename Locate>
__device__ __forceinline__ void StartPairCopy(TilePair<kDim>& to, Inputs first, Inputs second,
                                              int dim, Locate locate) {
  ForOwnRows<kThreads>([&](int row, int chunk) {
    const uint32_t index = locate(row);
    StartRowCopy(to.first, row, chunk, first, index, dim);
    StartRowCopy(to.second, row, chunk, second, index, dim);
  });
}

// The same for 64 adjacent vectors that fill the tiles, in half the instructions.
template <int kThreads, int kDim>
__device__ __forceinline__ void StartWholePairCopy(TilePair<kDim>& to, Inputs first, Inputs second,
                                                   uint32_t start) {
  const int thread = threadIdx.x % kThreads, row = thread / 8, chunk = thread % 8;
  const auto copy = [&](Tile<kDim>& tile, Inputs vectors) {
    const char* from = vectors.At(start + row, chunk);
    uint4* place = &tile.At(row, chunk);
#pragma unroll
    for (int i = 0; i < 8 * kSide;
         i += kThreads, from += uint64_t{vectors.stride} * (kThreads / 8)) {
#pragma unroll
      for (int panel = 0; panel < Tile<kDim>::kPanels; ++panel)
        StartCopy(place + 8 * kSide * panel + i, from + 2 * kSide * panel);
    }
  };
  copy(to.first, first), copy(to.second, second);
}

// Writes a warpgroup's sums in whole lines, by way of the warp's own rows of `scratch`.
template <typename T, int kDim, typename Locate>
__device__ __forceinline__ void Store(const Square (&sums)[kDim / kSide], Tile<kDim>& scratch,
                                      Outputs to, int dim, Locate locate) {
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kDim / 4; ++i) {
    const float* pair = sums[i / 16].entries + 2 * (i % 16);
    reinterpret_cast<uint32_t*>(&scratch.At(Square::Row(i % 2), i / 2))[Lane() % 4] =
        RoundPair<T>(pair[0], pair[1]);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = (Square::Row(0) & -16) + 4 * i + Lane() / 8;
    const uint32_t index = locate(row);
#pragma unroll
    for (int panel = 0; panel < Tile<kDim>::kPanels; ++panel) {
      const int chunk = 8 * panel + Lane() % 8;
      if (index != to.kNone && 8 * chunk < dim)
        *reinterpret_cast<uint4*>(to.At(index, chunk)) = scratch.At(row, chunk);
    }
  }
}

template <typename T>
__device__ __forceinline__ float2 WidenPair(uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

inline constexpr uint32_t kNanPair = 0x7fff7fff;

// Only an exponent of all ones carries into the sign.
template <typename T>
__device__ __forceinline__ bool IsFinite(uint4 chunk) {
  constexpr uint32_t kSigns = 0x80008000;
  constexpr uint32_t kExponents = std::is_same_v<T, __half> ? 0x7c007c00 : 0x7f807f80;
  const auto carried = [](uint32_t pair) { return (pair & kExponents) + (kSigns - kExponents); };
  return !((carried(chunk.x) | carried(chunk.y) | carried(chunk.z) | carried(chunk.w)) & kSigns);
}

// A weight of zero does not hide a number that is not finite. So where a slot has one, this clears
// its value and fills its key with `key_fill`.
template <typename T, int kThreads, int kDim>
__device__ __forceinline__ void Quarantine(TilePair<kDim>& slots, uint32_t key_fill) {
  ForOwnRows<kThreads>([&](int row, int first) {
    bool is_finite = true;
#pragma unroll 1
    for (int chunk = first; chunk < kDim / 8; chunk += 8) {
      is_finite &=
          IsFinite<T>(slots.first.At(row, chunk)) && IsFinite<T>(slots.second.At(row, chunk));
    }
    if (!(__ballot_sync(kWholeWarp, !is_finite) >> (Lane() & 24) & 0xff)) return;
#pragma unroll 1
    for (int chunk = first; chunk < kDim / 8; chunk += 8) {
      slots.first.At(row, chunk) = {key_fill, key_fill, key_fill, key_fill};
      slots.second.At(row, chunk) = {};
    }
  });
}

// A barrier after which the tensor cores see what the block wrote to its tiles.
__device__ __forceinline__ void ShareTiles() {
#if JAX_OPS_HAS_WARPGROUPS
  warpgroup::PublishTiles();
#endif
  __syncthreads();
}

// Calls `copy(i, stage)` for each i below `count`, and `use(i, stage)` once those copies are in.
template <int kStages, typename Copy, typename Use>
__device__ __forceinline__ void Stream(int count, Copy copy, Use use) {
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) {
    if (i < count) copy(i, i);
    CloseCopyGroup();
  }
#pragma unroll 1
  for (int i = 0, stage = 0, spare = kStages - 1; i < count; ++i) {
    AwaitCopyGroups<kStages - 2>();
    ShareTiles();
    if (i + kStages - 1 < count) copy(i + kStages - 1, spare);
    CloseCopyGroup();
    use(i, stage);
    spare = stage, stage = stage + 1 < kStages ? stage + 1 : 0;
  }
}

}  // namespace jax_ops::kv_cache::blocked
