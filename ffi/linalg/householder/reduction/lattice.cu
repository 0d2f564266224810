// The link of a team whose blocks each know two classes of lines. A line of A x then has only as
// many parts as there are classes, so a block reads them all, and a step takes one trip through
// global memory however large the team. Its scalars travel beside them, as a part from each block.
//
// Two sets of slots alternate, as in the mailbox. A message is all data but for the last bit of its
// first real, which tells it from the one of two steps before. The matrix only shrinks, so every
// slot in use was written then.

#include "common/relaxed.cuh"
#include "linalg/householder/reduction/block.cuh"

namespace jax_ops::linalg::reduction {
namespace {

template <typename T>
class Lattice {
 public:
  using Real = RealOf<T>;
  using Share = Crossed;

  // A set of slots: a part of A x for each class, the row, and then the scalars.
  JAX_OPS_PORTABLE static int SetMessages(int classes, int lines) {
    return (classes + 1) * lines * kLineMessages + kScalarMessages * kMaxTeam;
  }

  __device__ Lattice(std::byte* mail, const Leg& leg, SharedMemory<T> shared)
      : leg_(leg),
        shared_(shared),
        share_(blockIdx.x % leg.team, leg.classes),
        sets_(reinterpret_cast<Message*>(mail) +
              blockIdx.x / leg.team * 2 * SetMessages(leg.classes, leg.lines)) {}

  __device__ Crossed share() const { return share_; }
  __device__ void BeginStep(int) { ++step_; }
  __device__ void Close() const {}

  __device__ void TakeRow(int own, const Run<T>& entries, int last) const {
    const int run = share_.Run(own), last_run = unsigned(last) / kRunLength<T>;
    if (run <= last_run) PostRun(leg_.classes, run, entries);
    // It goes with the scalars, where it keeps its last bit.
    if (run == last_run) shared_.Scalars().corner = Re(entries.Select(last));
  }

  __device__ void Gather(Block<T, Lattice>& block, int last) const {
    block.SumForms(last, [&](unsigned own) {
      const Run<T> part = block.OwnProduct(own);
      const bool is_high = own / kLineRuns % 2;
      PostRun(is_high == share_.is_diagonal ? share_.high : share_.low, share_.Run(own), part);
      return part;
    });
    block.KeepPrevious(last);
    __syncthreads();
    if (block.warp() == leg_.warps - 1) PostScalars(last);
    ReceiveVectors(block.warp(), last);
    ReceiveScalars(leg_.warps - 1 - block.warp());
  }

  __device__ StepSums<T> Sums(int) const {
    const Real* x = shared_.Scalars().totals;
    return {x[0], x[2], x[1], FromParts<T>(x[3], x[5]), FromParts<T>(x[4], x[6])};
  }

 private:
  using Reals = Chunk<Real>;

  static constexpr int kRunMessages = sizeof(Run<T>) / sizeof(Message);
  static constexpr int kLineMessages = kLineRuns * kRunMessages;
  static constexpr int kScalarMessages = CeilDiv(3 + 2 * kParts<T>, Reals::kLength);
  static constexpr int kMaxTeam = kMaxClasses * kMaxClasses / 2;

  __device__ uint64_t Mark() const { return step_ >> 1 & 1; }

  __device__ Message* Slot(int slot) const {
    return sets_ +
           (step_ % 2 * SetMessages(leg_.classes, leg_.lines) + slot * leg_.lines * kLineMessages);
  }
  __device__ Message* ScalarSlot(int index) const {
    return Slot(leg_.classes + 1) + index * kMaxTeam;
  }

  // The first real is rounded to even, which leaves its errors no bias.
  __device__ void Post(Message* to, Reals x) const {
    const auto bits = Reinterpret<typename Traits<Real>::Bits>(x[0]);
    x[0] = Reinterpret<Real>((bits + (bits >> 1 & 1)) >> 1 << 1);
    Message message = Reinterpret<Message>(x);
    message.first |= Mark();
    StoreRelaxed(to, message);
  }

  __device__ void PostRun(int slot, int run, const Run<T>& x) const {
    struct Chunks {
      Reals each[kRunMessages];
    };
    const auto chunks = Reinterpret<Chunks>(x);
#pragma unroll
    for (int i = 0; i < kRunMessages; ++i)
      Post(Slot(slot) + run * kRunMessages + i, chunks.each[i]);
  }

  // In the order that Sums reads them.
  __device__ void PostScalars(int last) const {
    const StepScalars<T>& own = shared_.Scalars();
    const auto [form, square] = SumOfWarps(own.warp_sums);
    const int line = unsigned(last) / kTileSide<T>, last_class = line % leg_.classes;
    const bool knows_last = last_class == share_.low || last_class == share_.high;
    const bool has_corner = knows_last && share_.is_diagonal;
    const T product = knows_last ? own.last_product : T(0);
    const T pivot = has_corner ? own.pivots[last & 1] : T(0);
    const Real x[8] = {form,
                       has_corner ? own.corner : 0,
                       share_.is_diagonal ? square : 0,
                       Re(product),
                       Re(pivot),
                       Im(product),
                       Im(pivot)};
    if (Lane() != 0) return;
#pragma unroll
    for (int i = 0; i < kScalarMessages; ++i) {
      Post(ScalarSlot(i) + blockIdx.x % leg_.team,
           Reals::Of([&](int c) { return x[i * Reals::kLength + c]; }));
    }
  }

  // Waits for the messages at `address(j)` for which `is_wanted(j)`. The others are zero.
  template <int kCount, typename IsWanted, typename Address>
  __device__ void Await(Reals (&got)[kCount], IsWanted is_wanted, Address address) const {
    Message messages[kCount];
    const auto is_missing = [&](const Message& x) { return (x.first & 1) != Mark(); };
#pragma unroll
    for (int j = 0; j < kCount; ++j) messages[j] = {Mark() ^ is_wanted(j), 0};
    bool waiting;
    do {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        if (is_missing(messages[j])) messages[j] = LoadRelaxed(address(j));
      }
      waiting = false;
#pragma unroll
      for (const Message& message : messages) waiting |= is_missing(message);
    } while (__any_sync(kWholeWarp, waiting));
#pragma unroll
    for (int j = 0; j < kCount; ++j)
      got[j] = Reinterpret<Reals>(Message{messages[j].first >> 1 << 1, messages[j].second});
  }

  template <int kCount>
  __device__ static Reals Sum(const Reals* terms) {
    if constexpr (kCount == 1) {
      return *terms;
    } else {
      Reals sum = Sum<kCount / 2>(terms);
      sum += Sum<kCount / 2>(terms + kCount / 2);
      return sum;
    }
  }

  // Two lanes share a message's classes, and the lower one also gets the row.
  __device__ void ReceiveVectors(int warp, int last) const {
    constexpr int kHalfWarp = kWarpSize / 2, kMostParts = kMaxClasses / 2;
    const int last_run = unsigned(last) / kRunLength<T>, parts = leg_.classes / 2;
    const bool is_lower = Lane() < kHalfWarp;
#pragma unroll 1
    for (unsigned first = warp * kHalfWarp; share_.Run(first / kRunMessages) <= last_run;
         first += leg_.warps * kHalfWarp) {
      const unsigned index = first + Lane() % kHalfWarp, own = index / kRunMessages;
      const int run = share_.Run(own), piece = index % kRunMessages;
      const int offset = run * kRunMessages + piece;
      const bool is_live = run <= last_run;
      const Message *row = Slot(leg_.classes) + offset, *part = Slot(is_lower ? 0 : parts) + offset;
      Reals got[kMostParts + 1];
      Await(
          got, [&](int j) { return is_live && (j < kMostParts ? j < parts : is_lower); },
          [&](int j) { return j < kMostParts ? part + j * leg_.lines * kLineMessages : row; });
      Reals total = Sum<kMostParts>(got);
      total += FromPartner(total, kHalfWarp);
      if (!is_live || !is_lower) continue;
      reinterpret_cast<Reals*>(&shared_.Vectors()[own].w)[piece] = total;
      reinterpret_cast<Reals*>(shared_.LastRow())[index] = got[kMostParts];
    }
  }

  // A warp adds up one message of every block.
  __device__ void ReceiveScalars(int index) const {
    constexpr int kPerLane = kMaxTeam / kWarpSize;
    static_assert(kScalarMessages <= kMaxWarps / 2);
    if (index >= kScalarMessages) return;
    Reals got[kPerLane];
    Await(
        got, [&](int j) { return j * kWarpSize + Lane() < leg_.team; },
        [&](int j) { return ScalarSlot(index) + j * kWarpSize + Lane(); });
    const Reals total = SumOverLanes(Sum<kPerLane>(got));
    if (Lane() == 0) ChunkAt(shared_.Scalars().totals + index * Reals::kLength) = total;
  }

  const Leg& leg_;
  const SharedMemory<T> shared_;
  const Crossed share_;
  Message* const sets_;
  unsigned step_ = 1;  // So that each set's first messages differ from zero.
};

}  // namespace

template <typename T>
cudaError_t LatticeLegs<T>::Run(const Reduction<T>& job, const Leg& leg, cudaStream_t stream) {
  const size_t bytes = 2 * Lattice<T>::SetMessages(leg.classes, leg.lines) * sizeof(Message);
  return LaunchInRounds<Lattice<T>>(job, leg, bytes, stream);
}

// The smallest teams take the most.
template <typename T>
size_t LatticeLegs<T>::MostMailBytes(int n) {
  const int lines = std::min(CeilDiv(n, kTileSide<T>), +kMaxLatticeLines);
  return kMaxTeamBlocks / Crossed::Team(2) * 2 * Lattice<T>::SetMessages(2, lines) *
         sizeof(Message);
}

#define JAX_OPS_INSTANTIATE(T) template struct LatticeLegs<T>;
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::reduction
