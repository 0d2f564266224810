// Messages between the blocks of a cluster, through their shared memory. They need Hopper: on older
// cards these functions compile to nothing, and ResidentClusters is 0.

#pragma once

#include <cstdint>

#include "common/pack.cuh"
#include "common/warp.cuh"

#if __CUDA_ARCH__ >= 900
#define JAX_OPS_CLUSTER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define JAX_OPS_CLUSTER_ASM(...)
#endif

namespace jax_ops::cluster {

__device__ __forceinline__ uint32_t Address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

__device__ __forceinline__ void Synchronize() {
  JAX_OPS_CLUSTER_ASM("barrier.cluster.arrive; barrier.cluster.wait;" :: : "memory");
}

// Where `own` is in the block of `rank`. Without clusters, that is this block.
template <typename T>
__device__ __forceinline__ T* InBlock(int rank, T* own) {
  JAX_OPS_CLUSTER_ASM("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
  return own;
}

// A counter of arriving bytes. Its phases each end when the expected bytes have come.
__device__ __forceinline__ void Initialize(uint64_t* counter) {
  JAX_OPS_CLUSTER_ASM(
      "mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
          Address(counter)) : "memory");
}

// One thread calls this once for each phase. Bytes may come before it does.
__device__ __forceinline__ void Expect(uint64_t* counter, int bytes) {
  JAX_OPS_CLUSTER_ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(Address(counter)),
                      "r"(bytes) : "memory");
}

__device__ __forceinline__ void Await(uint64_t* counter, int phase_parity) {
  JAX_OPS_CLUSTER_ASM(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra "
      "again;}" ::"r"(Address(counter)),
      "r"(phase_parity) : "memory");
}

// Writes `x` where `to` is in the block of `rank`, and counts it on that block's `counter`.
template <typename T, int N>
__device__ __forceinline__ void Send(int rank, Pack<T, N>* to, const Pack<T, N>& x,
                                     uint64_t* counter) {
  struct Chunks {
    uint4 each[sizeof(x) / 16];
  };
  [[maybe_unused]] const Chunks chunks = Reinterpret<Chunks>(x);
#pragma unroll
  for (int i = 0; i < sizeof(x) / 16; ++i) {
    JAX_OPS_CLUSTER_ASM(
        "{.reg .b32 to, counter; mapa.shared::cluster.u32 to, %1, %0;"
        " mapa.shared::cluster.u32 counter, %2, %0;"
        " st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [to], {%3, %4, %5, %6}, [counter];}" ::"r"(rank),
        "r"(Address(to) + 16 * i), "r"(Address(counter)), "r"(chunks.each[i].x),
        "r"(chunks.each[i].y), "r"(chunks.each[i].z), "r"(chunks.each[i].w) : "memory");
  }
}

}  // namespace jax_ops::cluster
