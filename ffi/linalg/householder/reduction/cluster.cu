// The link of a team that is a cluster. Each block adds up one slice of the vector in its inbox,
// and sends the totals and the row's entries straight to their places in all blocks.
//
// A block gets a total only after it has sent its own part, so it is done with the old contents.

#include "common/cluster.cuh"

#include "linalg/householder/reduction/block.cuh"

namespace jax_ops::linalg::reduction {
namespace {

template <typename T>
class Cluster : public WholeVectors<T> {
 public:
  __device__ Cluster(std::byte*, const Leg& leg, SharedMemory<T> shared)
      : WholeVectors<T>(shared), leg_(leg), rank_(blockIdx.x % leg.team) {
    if (threadIdx.x == 0) cluster::Initialize(Parts()), cluster::Initialize(Totals());
    cluster::Synchronize();
  }

  __device__ Dealt share() const { return {rank_, leg_.team}; }

  __device__ void BeginStep(int last) {
    parity_ ^= 1;
    if (threadIdx.x != blockDim.x - 1) return;
    cluster::Expect(Parts(), OwnRuns(Runs(last)) * (leg_.team + 1) * sizeof(Run<T>));
    cluster::Expect(Totals(), 2 * Runs(last) * sizeof(Run<T>));
  }

  __device__ void TakeRow(int run, const Run<T>& entries, int last) const {
    if (run < Runs(last)) Send(leg_.team, run, entries);
  }

  __device__ void Gather(Block<T, Cluster>& block, int last) const {
#pragma unroll 1
    for (int run = threadIdx.x; run < Runs(last); run += blockDim.x)
      Send(rank_, run, block.OwnProduct(run));
    block.KeepPrevious(last);
    Relay(block.warp(), Runs(last));
    block.SumForms(last, [&](int run) { return shared_.Vectors()[run].w; });
  }

  // No block may leave while its messages are under way.
  __device__ void Close() const { cluster::Synchronize(); }

 private:
  using WholeVectors<T>::shared_, WholeVectors<T>::Runs;

  __device__ uint64_t* Parts() const { return &shared_.Scalars().arrivals[0]; }
  __device__ uint64_t* Totals() const { return &shared_.Scalars().arrivals[1]; }

  __device__ int Slice() const { return shared_.layout.slice; }
  __device__ int Slices(int runs) const { return runs * shared_.layout.inverse_slice >> 20; }
  __device__ int OwnRuns(int runs) const { return min(max(runs - rank_ * Slice(), 0), Slice()); }

  // Two inboxes alternate, since a block may start a step while another still relays the last.
  __device__ Run<T>* Inbox(int slot) const {
    return shared_.template At<Run<T>>(shared_.layout.inbox) +
           (parity_ * (leg_.team + 1) + slot) * Slice();
  }

  __device__ void Send(int slot, int run, const Run<T>& x) const {
    const int owner = Slices(run);
    cluster::Send(owner, Inbox(slot) + (run - owner * Slice()), x, Parts());
  }

  // A thread for each run of the slice and each block that it goes to. Warps wait whole, since a
  // split one is slow to rejoin.
  __device__ void Relay(int warp, int runs) const {
    const int jobs = leg_.team * Slice(), own_runs = OwnRuns(runs);
    if (warp * kWarpSize >= jobs) return;
    cluster::Await(Parts(), parity_);
#pragma unroll 1
    for (int job = threadIdx.x; job < jobs; job += blockDim.x) {
      const int to = Slices(job), i = job - to * Slice(), run = rank_ * Slice() + i;
      if (i >= own_runs) continue;
      const Run<T> row = Inbox(leg_.team)[i], total = SumRuns(Inbox(0), i, jobs, Slice());
      cluster::Send(to, &shared_.Vectors()[run].w, total, Totals());
      cluster::Send(to, shared_.LastRow() + run, row, Totals());
    }
    __syncwarp();
    cluster::Await(Totals(), parity_);
  }

  const Leg& leg_;
  const int rank_;
  int parity_ = 1;
};

}  // namespace

template <typename T>
cudaError_t ClusterLegs<T>::Run(const Reduction<T>& job, const Leg& leg, cudaStream_t stream) {
  return LaunchTeams<Cluster<T>>(job, leg, stream);
}

template <typename T>
int ClusterLegs<T>::Resident(int team, int warps) {
  const Grid grid{.blocks = dim3(team), .threads = warps * kWarpSize, .cluster = team};
  return ResidentClusters(RunLeg<T, Cluster<T>>, grid);
}

#define JAX_OPS_INSTANTIATE(T) template struct ClusterLegs<T>;
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::reduction
