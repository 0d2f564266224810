// Products of float32 accuracy on Hopper's warpgroups, 64 x 64 x 64 at a time, from the halves that
// split_product.cuh describes. Only sm_90a has them: elsewhere a kernel must compile to nothing.

#pragma once

#include <cstdint>
#include <type_traits>

#include "common/launch.cuh"
#include "common/mma.cuh"
#include "common/quad.cuh"
#include "common/remembered.h"
#include "common/split_product.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define JAX_OPS_HAS_WARPGROUPS 1
#else
#define JAX_OPS_HAS_WARPGROUPS 0
#endif

namespace jax_ops::warpgroup {

inline constexpr int kThreads = 128, kSide = 64;

// A kernel's launch bound, which tells the host whether the code that was loaded is empty.
constexpr int Bound(int threads) { return JAX_OPS_HAS_WARPGROUPS ? threads : kWarpSize; }

template <typename Kernel>
bool IsAvailable(Kernel kernel, const DeviceLimits& device) {
  const auto has_code = [&] {
    cudaFuncAttributes loaded;
    return cudaFuncGetAttributes(&loaded, kernel) == cudaSuccess &&
           loaded.maxThreadsPerBlock > kWarpSize;
  };
  return device.largest_cluster > 1 && Remembered(has_code, reinterpret_cast<uintptr_t>(kernel));
}

using product::kLift;

// A warpgroup's square of floats. Each thread has parts of two rows.
struct Square {
  float entries[32];

  __device__ static int Row(int half) {
    return threadIdx.x % kThreads / kWarpSize * 16 + 8 * half + Line();
  }
  __device__ static int Column(int entry) { return entry / 4 * 8 + Lane() % 4 * 2 + entry % 2; }

  // Four adjacent columns in memory, which the square holds apart. That permutes each 16 columns,
  // so a product's other operand must have been loaded in the same way.
  __device__ static int QuadColumn(int quad) { return 16 * quad + Lane() % 4 * 4; }
  __device__ __forceinline__ Quad<float> GetQuad(int half, int quad) const {
    return Quad<float>::Of([&](int c) { return entries[8 * quad + 2 * half + c / 2 * 4 + c % 2]; });
  }

  __device__ __forceinline__ void SetQuad(int half, int quad, const Quad<float>& x) {
#pragma unroll
    for (int c = 0; c < 4; ++c) entries[8 * quad + 2 * half + c / 2 * 4 + c % 2] = x[c];
  }

  // The row in memory to load for that same permutation of the rows.
  __device__ static int RowAsColumn(int half) {
    return (Row(0) & -16) + Line() / 2 * 4 + 2 * half + Line() % 2;
  }

  // `fetch(half, column)` gives a quad of the thread's row.
  template <typename Fetch>
  __device__ __forceinline__ void Load(Fetch fetch) {
#pragma unroll
    for (int i = 0; i < 8; ++i) SetQuad(i / 4, i % 4, fetch(i / 4, QuadColumn(i % 4)));
  }
};

// A right operand in memory: the high halves and then the low ones, in blocks of 8 x 8.
struct alignas(16) Tile {
  uint32_t pairs[2][kSide / 8][kSide / 8][32];

  // Eight entries of a row.
  __device__ __forceinline__ void Set(int row, int first_column, Quad<float> x, Quad<float> y) {
    x = x * kLift, y = y * kLift;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      *reinterpret_cast<uint4*>(pairs[part][row / 8][first_column / 8] + row % 8 * 4) = {
          TakeHalves(x[0], x[1]), TakeHalves(x[2], x[3]), TakeHalves(y[0], y[1]),
          TakeHalves(y[2], y[3])};
    }
  }
};

// A left operand, in registers.
struct Halves {
  uint32_t pairs[2][16];

  __device__ __forceinline__ void SplitLifted(const Square& square) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      float x = square.entries[2 * i], y = square.entries[2 * i + 1];
      pairs[0][i] = TakeHalves(x, y), pairs[1][i] = RoundPair<__half>(x, y);
    }
  }

  __device__ __forceinline__ void Split(Square square) {
#pragma unroll
    for (float& x : square.entries) x *= kLift;
    SplitLifted(square);
  }

  __device__ __forceinline__ void Store(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < 32; ++i)
      tile.pairs[i / 16][Square::Row(i % 2) / 8][i % 16 / 2][Lane()] = pairs[i / 16][i % 16];
  }
};

#if JAX_OPS_HAS_WARPGROUPS

// Each thread that has written a tile in shared memory calls this before the barrier.
__device__ __forceinline__ void PublishTiles() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// From one of a tile's blocks to the next, in units of 16 bytes.
template <bool kAlongRows>
inline constexpr uint32_t kBlockStride = kAlongRows ? 8 : 64;

#define JAX_OPS_EIGHT(mode, i)                                                                \
  mode(d[i]), mode(d[i + 1]), mode(d[i + 2]), mode(d[i + 3]), mode(d[i + 4]), mode(d[i + 5]), \
      mode(d[i + 6]), mode(d[i + 7])
#define JAX_OPS_WGMMA(mode, type, rest, ...)                                                   \
  asm volatile(                                                                                \
      "{.reg .pred adds; setp.ne.b32 adds, %32, 0; .reg .b64 left, right;"                     \
      " mov.b64 right, {%34, %33}; mov.b64 left, {%35, %33};"                                  \
      " wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                             \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18," \
      " %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " rest ";}"          \
      : JAX_OPS_EIGHT(mode, 0), JAX_OPS_EIGHT(mode, 8), JAX_OPS_EIGHT(mode, 16),               \
        JAX_OPS_EIGHT(mode, 24)                                                                \
      : "n"(int{kAdds}), "n"(kHighWord), "r"(right), __VA_ARGS__)
#define JAX_OPS_STEP(...)                                                    \
  constexpr bool kIsHalf = std::is_same_v<T, __half>;                        \
  if constexpr (kAdds && kIsHalf) JAX_OPS_WGMMA("+f", "f16", __VA_ARGS__);   \
  if constexpr (!kAdds && kIsHalf) JAX_OPS_WGMMA("=f", "f16", __VA_ARGS__);  \
  if constexpr (kAdds && !kIsHalf) JAX_OPS_WGMMA("+f", "bf16", __VA_ARGS__); \
  if constexpr (!kAdds && !kIsHalf) JAX_OPS_WGMMA("=f", "bf16", __VA_ARGS__)

// `right` is a descriptor's low word: the address, and the stride along the depth. The high one has
// the other stride and the swizzle.
//
// Before CUDA 13.3, ptxas can overwrite the registers of a left operand that a loop uses again.
template <typename T, bool kTransposed, bool kAdds, uint32_t kHighWord>
__device__ __forceinline__ void StartStep(float (&d)[32], const uint32_t* left, uint32_t right) {
  JAX_OPS_STEP("{%35, %36, %37, %38}, right, adds, 1, 1, %39", "r"(left[0]), "r"(left[1]),
               "r"(left[2]), "r"(left[3]), "n"(int{!kTransposed}));
}

// The same for left right^T, with both in shared memory.
template <typename T, bool kAdds, uint32_t kHighWord>
__device__ __forceinline__ void StartSharedStep(float (&d)[32], uint32_t left, uint32_t right) {
  JAX_OPS_STEP("left, right, adds, 1, 1, 0, 0", "r"(left));
}

#define JAX_OPS_SLICES(shape, rest, sums, ...)                                                    \
  asm volatile(                                                                                   \
      "{.reg .pred adds; setp.eq.b32 adds, 0, 0; .reg .b64 right;"                                \
      " mov.b64 right, {%4, %5}; wgmma.mma_async.sync.aligned.m64n" shape " {" sums               \
      "}, {%0, %1, %2, %3}, right, adds, 1, 1" rest ";}"                                          \
      : "+r"(left[0]), "+r"(left[1]), "+r"(left[2]), "+r"(left[3]), "+r"(right), "+r"(high_word), \
        __VA_ARGS__)
#define JAX_OPS_EITHER_TYPE(columns, ...)                            \
  if constexpr (std::is_same_v<T, float>) {                          \
    JAX_OPS_SLICES(columns "k8.f32.tf32.tf32", "", __VA_ARGS__);     \
  } else {                                                           \
    JAX_OPS_SLICES(columns "k16.f32.bf16.bf16", ", 0", __VA_ARGS__); \
  }
#define JAX_OPS_SIXTEEN(i) JAX_OPS_EIGHT("+f", i), JAX_OPS_EIGHT("+f", i + 8)
#define JAX_OPS_ONE "%6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21"
#define JAX_OPS_TWO \
  JAX_OPS_ONE ", %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37"
#define JAX_OPS_THREE \
  JAX_OPS_TWO ", %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53"

// d += left right^T for one to three slices of 32 columns, in TF32 or bfloat16. The fixed operands
// pose as outputs, which gives them the first numbers.
template <typename T, uint32_t kHighWord, int kSums>
__device__ __forceinline__ void StartSlices(float (&d)[kSums], uint32_t (&left)[4],
                                            uint32_t right) {
  uint32_t high_word = kHighWord;
  if constexpr (kSums == 16) {
    JAX_OPS_EITHER_TYPE("32", JAX_OPS_ONE, JAX_OPS_SIXTEEN(0))
  } else if constexpr (kSums == 32) {
    JAX_OPS_EITHER_TYPE("64", JAX_OPS_TWO, JAX_OPS_SIXTEEN(0), JAX_OPS_SIXTEEN(16))
  } else {
    JAX_OPS_EITHER_TYPE("96", JAX_OPS_THREE, JAX_OPS_SIXTEEN(0), JAX_OPS_SIXTEEN(16),
                        JAX_OPS_SIXTEEN(32))
  }
}

#undef JAX_OPS_THREE
#undef JAX_OPS_TWO
#undef JAX_OPS_ONE
#undef JAX_OPS_SIXTEEN
#undef JAX_OPS_EITHER_TYPE
#undef JAX_OPS_SLICES
#undef JAX_OPS_STEP
#undef JAX_OPS_WGMMA
#undef JAX_OPS_EIGHT

__device__ __forceinline__ void BeginSteps() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void AwaitSteps() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving work on these registers past here.
__device__ __forceinline__ void Hold(Halves& left) {
#pragma unroll
  for (int i = 0; i < 32; ++i) asm volatile("" : "+r"(left.pairs[i / 16][i % 16])::"memory");
}

// total += left right, or left right^T, with `right` in shared memory. It waits at once: past a
// branch, ptxas reuses the registers of a left operand that the tensor cores are still reading.
template <bool kTransposed>
__device__ __forceinline__ void AddProduct(Square& total, Halves& left, const Tile& right) {
  constexpr uint32_t kDeeper = kBlockStride<kTransposed>, kAcross = kBlockStride<!kTransposed>;
  constexpr int kLowHalves = sizeof(right.pairs[0]) / 16;
  // The shuffle moves it to a uniform register, where the instruction wants it.
  const uint32_t first =
      FromLane(uint32_t(__cvta_generic_to_shared(&right)) / 16 | kDeeper << 16, 0);
  float sums[32];
  Hold(left);
  BeginSteps();
  // The tensor cores truncate as they add, so the small terms go first.
  StartStep<__half, kTransposed, false, kAcross>(sums, left.pairs[1], first);
#pragma unroll
  for (int i = 1; i < 12; ++i) {
    const int term = i / 4, step = i % 4;
    StartStep<__half, kTransposed, true, kAcross>(
        sums, left.pairs[term == 0] + 4 * step,
        first + 2 * kDeeper * step + (term == 1) * kLowHalves);
  }
  AwaitSteps();
  Hold(left);
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    asm volatile("" : "+f"(sums[i])::"memory");
    total.entries[i] = fmaf(sums[i], 1 / (kLift * kLift), total.entries[i]);
  }
}

// Tiles that one thread copies to shared memory, ahead of the warps that use them in turn.
template <int kStages>
struct Ring {
  Tile tiles[kStages];
  uint64_t filled[kStages], emptied[kStages];

  // One thread calls this, before a barrier.
  __device__ void Initialize(int using_warps) {
    for (int i = 0; i < kStages; ++i) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.init.shared.b64 [%1], %2;" ::"r"(
                       Address(filled + i)),
                   "r"(Address(emptied + i)), "r"(using_warps)
                   : "memory");
    }
    PublishTiles();
  }

  __device__ __forceinline__ void Fill(unsigned turn, const Tile* from) {
    const int stage = turn % kStages;
    Await(emptied + stage, ~(turn / kStages) & 1);
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;"
        " cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, "
        "[%0];" ::"r"(Address(filled + stage)),
        "r"(Address(tiles + stage)), "l"(from), "n"(int{sizeof(Tile)})
        : "memory");
  }

  // total += left tile, or left tile^T.
  template <bool kTransposed>
  __device__ __forceinline__ void AddProduct(unsigned turn, Square& total, Halves& left) {
    const int stage = turn % kStages;
    Await(filled + stage, turn / kStages & 1);
    warpgroup::AddProduct<kTransposed>(total, left, tiles[stage]);
    if (Lane() == 0)
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(Address(emptied + stage))
                   : "memory");
  }

 private:
  __device__ static uint32_t Address(const void* x) { return __cvta_generic_to_shared(x); }

  __device__ __forceinline__ static void Await(uint64_t* barrier, int parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        " @!done bra again;}" ::"r"(Address(barrier)),
        "r"(parity)
        : "memory");
  }
};

#endif

}  // namespace jax_ops::warpgroup
