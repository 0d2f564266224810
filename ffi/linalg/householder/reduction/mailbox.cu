// The link of a team that deals out its tiles and is no cluster: it adds up a vector through global
// memory.
//
// Every message carries the number of the step that wrote it, so a reader polls the data itself and
// needs neither a fence nor a barrier. Two sets of slots alternate: no block gets two steps ahead,
// since each step needs every block's contribution.

#include "common/relaxed.cuh"
#include "linalg/householder/reduction/block.cuh"

namespace jax_ops::linalg::reduction {
namespace {

template <typename T>
class Mailbox : public WholeVectors<T> {
 public:
  JAX_OPS_PORTABLE static size_t Messages(int team, int lines) {
    return size_t{2} * (team + 2) * kPieces * lines * kLineRuns;
  }

  __device__ Mailbox(std::byte* mail, const Leg& leg, SharedMemory<T> shared)
      : WholeVectors<T>(shared),
        messages_(reinterpret_cast<Message*>(mail) +
                  blockIdx.x / leg.team * Messages(leg.team, leg.lines)),
        team_(leg.team),
        runs_(leg.lines * kLineRuns),
        rank_(blockIdx.x % leg.team) {}

  __device__ Dealt share() const { return {rank_, team_}; }
  __device__ void BeginStep(int) { ++step_; }
  __device__ void Close() const {}

  __device__ void TakeRow(int run, const Run<T>& entries, int last) const {
    if (run < Runs(last)) Post(kRowSlot, run, entries);
  }

  __device__ void Gather(Block<T, Mailbox>& block, int last) const {
#pragma unroll 1
    for (int run = threadIdx.x; run < Runs(last); run += blockDim.x)
      Post(rank_, run, block.OwnProduct(run));
    block.KeepPrevious(last);
    if (team_ > kMaxDirectTeam) Relay(block.warp(), Runs(last));
    block.SumForms(last, [&](int run) {
      const Letter early = Peek(kRowSlot, run);
      const Run<T> total = team_ > kMaxDirectTeam ? Await(kTotalSlot, run, Peek(kTotalSlot, run))
                                                  : AwaitSum(run, 0, 1);
      shared_.LastRow()[run] = Await(kRowSlot, run, early);
      shared_.Vectors()[run].w = total;
      return total;
    });
  }

 private:
  using WholeVectors<T>::shared_, WholeVectors<T>::Runs;

  // Beside a slot for each block's part, which has the block's rank.
  static constexpr int kRowSlot = -1, kTotalSlot = -2;

  // A message has eight bytes of a run, and then the step.
  static constexpr int kPieces = sizeof(Run<T>) / 8;

  struct Pieces {
    uint64_t each[kPieces];
  };

  struct Letter {
    Message messages[kPieces];
  };

  // A slot holds the first pieces of its runs, then the second, so a warp writes whole sectors.
  __device__ Message* At(int slot, int run, int piece) const {
    return messages_ + (((2 * (slot + 2) + step_ % 2) * kPieces + piece) * runs_ + run);
  }

  __device__ void Post(int slot, int run, const Run<T>& x) const {
    const auto pieces = Reinterpret<Pieces>(x);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) StoreRelaxed(At(slot, run, i), {pieces.each[i], step_});
  }

  // Starts a read that `Await` completes, so that several can be under way.
  __device__ Letter Peek(int slot, int run) const {
    Letter letter;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) letter.messages[i] = LoadRelaxed(At(slot, run, i));
    return letter;
  }

  __device__ bool IsCurrent(const Letter& letter) const {
    bool current = true;
#pragma unroll
    for (const Message& message : letter.messages)
      current &= static_cast<uint32_t>(message.second) == step_;
    return current;
  }

  __device__ static Run<T> Contents(const Letter& letter) {
    Pieces pieces;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces.each[i] = letter.messages[i].first;
    return Reinterpret<Run<T>>(pieces);
  }

  __device__ Run<T> Await(int slot, int run, Letter letter) const {
    while (!IsCurrent(letter)) letter = Peek(slot, run);
    return Contents(letter);
  }

  // The sum of the contributions of the ranks `first`, `first + spacing` and so on.
  __device__ Run<T> AwaitSum(int run, int first, int spacing) const {
    Run<T> sum{};
    for (; first < team_; first += kMaxDirectTeam * spacing) {
      Letter letters[kMaxDirectTeam];
      bool arrived;
      do {
#pragma unroll
        for (int j = 0; j < kMaxDirectTeam; ++j) {
#pragma unroll
          for (Message& message : letters[j].messages) message = {0, step_};
          if (first + j * spacing < team_) letters[j] = Peek(first + j * spacing, run);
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

  // Adds up this block's slice of the first `runs`, and posts the totals.
  __device__ void Relay(int warp, int runs) const {
    const int slice = CeilDiv(runs, team_);
    const int begin = rank_ * slice, end = min(begin + slice, runs);
    // Spare lanes split the ranks between them.
    int per_warp = kWarpSize;
    const int warps = blockDim.x / kWarpSize, lane = Lane();
    while (per_warp > 1 && per_warp / 2 * warps >= slice) per_warp /= 2;
    const int shift = __ffs(per_warp) - 1;
    for (int first = begin + warp * per_warp; first < end; first += warps * per_warp) {
      const int run = first + (lane & (per_warp - 1));
      Run<T> sum{};
      if (run < end) sum = AwaitSum(run, lane >> shift, kWarpSize >> shift);
      __syncwarp();
      for (int distance = per_warp; distance < kWarpSize; distance *= 2)
        sum += FromPartner(sum, distance);
      if (run < end && lane < per_warp) Post(kTotalSlot, run, sum);
    }
  }

  Message* const messages_;
  const int team_, runs_, rank_;
  uint32_t step_ = 0;
};

}  // namespace

template <typename T>
cudaError_t MailboxLegs<T>::Run(const Reduction<T>& job, const Leg& leg, cudaStream_t stream) {
  const size_t bytes = Mailbox<T>::Messages(leg.team, leg.lines) * sizeof(Message);
  return LaunchInRounds<Mailbox<T>>(job, leg, bytes, stream);
}

template <typename T>
size_t MailboxLegs<T>::MostMailBytes(int n) {
  const int lines = std::min(CeilDiv(n, kTileSide<T>), +kMaxDealtLines);
  return kMaxTeamBlocks / 2 * Mailbox<T>::Messages(2, lines) * sizeof(Message);
}

#define JAX_OPS_INSTANTIATE(T) template struct MailboxLegs<T>;
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::reduction
