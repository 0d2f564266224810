// The link of a team that is no cluster: it adds up a vector through global memory.
//
// Every float travels in one 64-bit word with the number of the step that wrote it, so a reader
// polls the data itself and needs neither a fence nor a barrier. Two sets of slots alternate: no
// block gets two steps ahead, since each step needs every block's contribution.

#pragma once

#include <cstddef>
#include <cstdint>

#include "common/quad.cuh"
#include "common/warp.cuh"
#include "eigh/reduction/shared_memory.cuh"
#include "eigh/workspace.h"

namespace jax_ops::eigh::reduction {

// Two adjacent words of global memory that other blocks use meanwhile. Each word is atomic.
__device__ __forceinline__ void StoreRelaxed(uint64_t* to, uint64_t first, uint64_t second) {
  asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(first), "l"(second));
}

__device__ __forceinline__ void LoadRelaxed(const uint64_t* from, uint64_t& first,
                                            uint64_t& second) {
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
               : "=l"(first), "=l"(second)
               : "l"(from));
}

// Up to this size every block reads all contributions. In a larger team each block adds up a slice
// and posts the totals, which takes a second trip but less traffic.
inline constexpr int kMaxDirectTeam = 4;

class Mailbox {
 public:
  static constexpr Link kLink = Link::kMailbox;

  JAX_OPS_PORTABLE static size_t Words(int team, int size) {
    return size_t{2} * (team + 2) * RoundUp(size, 4);
  }
  static size_t MostBytes(int size) {
    return kMaxTeamBlocks / 2 * Words(2, size) * sizeof(uint64_t);
  }

  // The mail must be zero.
  __device__ Mailbox(const Workspace& work, const Leg& leg, const SharedLayout&, int rank)
      : words_(work.mail + blockIdx.x / leg.team * Words(leg.team, leg.size)),
        team_(leg.team),
        size_(RoundUp(leg.size, 4)),
        rank_(rank) {}

  __device__ void BeginStep(int) { ++step_; }
  __device__ void SendRow(int quad, const Quad<float>& x) const { Post(kRowSlot, quad, x); }
  __device__ void SendPart(int quad, const Quad<float>& x) const { Post(rank_, quad, x); }
  __device__ void Close() const {}

  __device__ Quad<float> Receive(int quad, Quad<float>& row) const {
    const Letter early = Peek(kRowSlot, quad);
    const Quad<float> total = team_ > kMaxDirectTeam
                                  ? Await(kTotalSlot, quad, Peek(kTotalSlot, quad))
                                  : AwaitSum(quad, 0, 1);
    row = Await(kRowSlot, quad, early);
    return total;
  }

  // Adds up this block's slice of the first `quads`, and posts the totals.
  __device__ void Relay(int warp, int quads) const {
    if (team_ <= kMaxDirectTeam) return;
    const int share = CeilDiv(quads, team_);
    const int begin = rank_ * share, end = min(begin + share, quads);
    // Spare lanes split the ranks between them.
    int per_warp = kWarpSize;
    const int warps = blockDim.x / kWarpSize, lane = Lane();
    while (per_warp > 1 && per_warp / 2 * warps >= share) per_warp /= 2;
    const int shift = __ffs(per_warp) - 1;
    for (int first = begin + warp * per_warp; first < end; first += warps * per_warp) {
      const int quad = first + (lane & (per_warp - 1));
      Quad<float> sum{};
      if (quad < end) sum = AwaitSum(quad, lane >> shift, kWarpSize >> shift);
      __syncwarp();
      for (int distance = per_warp; distance < kWarpSize; distance *= 2) {
        sum +=
            Quad<float>::Of([&](int c) { return __shfl_xor_sync(kWholeWarp, sum[c], distance); });
      }
      if (quad < end && lane < per_warp) Post(kTotalSlot, quad, sum);
    }
  }

 private:
  // Beside a slot for each block's part, which has the block's rank.
  static constexpr int kRowSlot = -1, kTotalSlot = -2;

  __device__ void Post(int slot, int quad, const Quad<float>& x) const {
    const auto word = [&](int c) { return uint64_t{step_} << 32 | __float_as_uint(x[c]); };
    StoreRelaxed(At(slot, quad), word(0), word(1));
    StoreRelaxed(At(slot, quad) + size_ / 2, word(2), word(3));
  }

  struct Letter {
    uint64_t words[4];
  };

  // Starts a read that `Await` completes, so that several can be under way.
  __device__ Letter Peek(int slot, int quad) const {
    Letter letter;
    LoadRelaxed(At(slot, quad), letter.words[0], letter.words[1]);
    LoadRelaxed(At(slot, quad) + size_ / 2, letter.words[2], letter.words[3]);
    return letter;
  }

  __device__ Quad<float> Await(int slot, int quad, Letter letter) const {
    while (!IsCurrent(letter)) letter = Peek(slot, quad);
    return Contents(letter);
  }

  // The sum of the contributions of the ranks `first`, `first + spacing` and so on.
  __device__ Quad<float> AwaitSum(int quad, int first, int spacing) const {
    Quad<float> sum{};
    for (; first < team_; first += kMaxDirectTeam * spacing) {
      const uint64_t zero = uint64_t{step_} << 32;
      Letter letters[kMaxDirectTeam];
      bool arrived;
      do {
#pragma unroll
        for (int j = 0; j < kMaxDirectTeam; ++j) {
          letters[j] = {zero, zero, zero, zero};
          if (first + j * spacing < team_) letters[j] = Peek(first + j * spacing, quad);
        }
        arrived = true;
#pragma unroll
        for (const Letter& letter : letters) arrived &= IsCurrent(letter);
      } while (!arrived);
#pragma unroll
      for (const Letter& letter : letters) sum += Contents(letter);
    }
    return sum;
  }

  // A slot holds the first halves of its quads, then the second, so a warp writes whole sectors.
  __device__ uint64_t* At(int slot, int quad) const {
    return words_ + ((2 * (slot + 2) + step_ % 2) * size_ + 2 * quad);
  }

  __device__ bool IsCurrent(const Letter& letter) const {
    bool current = true;
#pragma unroll
    for (const uint64_t word : letter.words) current &= static_cast<uint32_t>(word >> 32) == step_;
    return current;
  }

  __device__ static Quad<float> Contents(const Letter& letter) {
    return Quad<float>::Of(
        [&](int c) { return __uint_as_float(static_cast<uint32_t>(letter.words[c])); });
  }

  uint64_t* const words_;
  const int team_, size_, rank_;
  uint32_t step_ = 0;
};

}  // namespace jax_ops::eigh::reduction
