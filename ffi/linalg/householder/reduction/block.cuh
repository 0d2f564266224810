// One block's steps through a leg, with the matrix on chip. Each step makes one pass over the
// tiles, which applies the previous reflector and multiplies by the next.
//
// A `TeamLink` has the block's `Share` of the matrix, and these parts of a step:
//   BeginStep(last)               before the pass
//   TakeRow(run, entries, last)   in it, with each run of row `last` that the block holds
//   Gather(block, last)           after it: fills in w and LastRow, and calls KeepPrevious
//   Sums(last)                    after a barrier

#pragma once

#include "linalg/householder/panels.h"
#include "linalg/householder/reduction/launch.cuh"
#include "linalg/householder/reduction/own_tiles.cuh"

namespace jax_ops::linalg::reduction {

// What the links share in which every block comes to hold all of A x.
template <typename T>
class WholeVectors {
 public:
  using Share = Dealt;

  __device__ StepSums<T> Sums(int last) const {
    const StepScalars<T>& scalars = shared_.Scalars();
    const auto [form, square] = SumOfWarps(scalars.warp_sums);
    return {form, square, Re(reinterpret_cast<const T*>(shared_.LastRow())[last]),
            scalars.last_product, scalars.pivots[last & 1]};
  }

 protected:
  __device__ explicit WholeVectors(SharedMemory<T> shared) : shared_(shared) {}

  __device__ static int Runs(int last) { return unsigned(last) / kRunLength<T> + 1; }

  const SharedMemory<T> shared_;
};

template <typename T, typename TeamLink>
class Block {
 public:
  using Real = RealOf<T>;

  __device__ Block(const Reduction<T>& job, const Leg& leg, const SharedLayout& layout)
      : job_(job),
        leg_(leg),
        shared_{layout},
        link_(job.work.mail, leg, shared_),
        share_(link_.share()),
        tiles_(leg, shared_, share_, warp_) {}

  __device__ void Reduce() {
    if (threadIdx.x < kMaxWarps) Scalars().warp_sums[threadIdx.x] = {};
    tiles_.Place();
    tiles_.Load(job_.tiles[matrix_], Scaling<Real>(IsFirstLeg() ? *job_.largest[matrix_] : 0));
    LoadVectors();
    __syncthreads();
    for (int line = leg_.lines - 1, last = leg_.size - 1; last >= leg_.final_size; --line) {
      const int tiles = share_.Tiles(line + 1), above = share_.Tiles(line);
      for (const int bottom = line * kSide; last >= bottom; --last) {
        link_.BeginStep(last);
        tiles_.Pass(job_.tiles[matrix_], tiles, above, last,
                    [&](int run, const Run<T>& entries) { link_.TakeRow(run, entries, last); });
        __syncthreads();
        link_.Gather(*this, last);
        __syncthreads();
        Reflect(last);
        __syncthreads();
      }
    }
    KeepResults(leg_.final_size);
    if (leg_.final_size > 0) HandOver();
    link_.Close();
  }

  __device__ int warp() const { return warp_; }
  __device__ Run<T> OwnProduct(int run) const { return tiles_.Product(run); }

  // Leaves each warp's part of x^H x and x^H y in the scalars, with entry `last` of y, where
  // `product(run)` gives y.
  template <typename Product>
  __device__ void SumForms(int last, Product product) const {
    const int last_run = unsigned(last) / kRun;
    if (share_.Run(warp_ * kWarpSize) > last_run) {
      if (Lane() == 0) Scalars().warp_sums[warp_] = {};
      return;
    }
    Forms<Real> forms{};
#pragma unroll 1
    for (int q = threadIdx.x; share_.Run(q) <= last_run; q += blockDim.x) {
      const Run<T> x = Vectors()[q].x, y = product(q);
      if (share_.Run(q) == last_run) Scalars().last_product = y.Select(last);
#pragma unroll
      for (int c = 0; c < kRun; ++c) forms += {Inner(x[c], y[c]), Square(x[c])};
    }
    __syncwarp();
    forms = SumOverLanes(forms);
    if (Lane() == 0) Scalars().warp_sums[warp_] = forms;
  }

  // A link calls it where it fills the team's wait.
  __device__ void KeepPrevious(int last) {
    if (last + 1 < leg_.size) KeepResults(last + 1);
  }

 private:
  static constexpr int kSide = kTileSide<T>, kRun = kRunLength<T>;

  __device__ StepScalars<T>& Scalars() const { return shared_.Scalars(); }
  __device__ VectorRuns<T>* Vectors() const { return shared_.Vectors(); }
  __device__ bool IsFirstLeg() const { return leg_.size == job_.n; }

  // The first leg starts with a step that eliminates nothing and only fetches the last row.
  __device__ void LoadVectors() const {
    const Handover<T> saved(job_.work, matrix_);
    for (int q = threadIdx.x; share_.Run(q) < leg_.lines * kLineRuns; q += blockDim.x) {
      VectorRuns<T> runs{};
      if (!IsFirstLeg()) {
        const VectorRuns<T>& from = saved.vectors[share_.Run(q)];
        runs.u = from.u, runs.w = from.w, runs.x = from.x;
      }
      Vectors()[q] = runs;
    }
    const int parity = (leg_.size - 1) & 1;
    if (threadIdx.x == 0) Scalars().pivots[parity] = IsFirstLeg() ? T(0) : saved.pivots[parity];
  }

  __device__ void HandOver() {
    tiles_.Store(job_.tiles[matrix_]);
    if (share_.Turn() != 0) return;
    const Handover<T> saved(job_.work, matrix_);
    const int runs = leg_.final_size / kRun, parity = (leg_.final_size - 1) & 1;
    for (int q = threadIdx.x; share_.Run(q) < runs; q += blockDim.x) {
      saved.vectors[share_.Run(q)] = Vectors()[q];
      if (share_.Run(q) == runs - 1) saved.pivots[parity] = Scalars().pivots[parity];
    }
  }

  // Turns x into the reflector u and A x into w, and updates the last column into the next x.
  __device__ void Reflect(int last) const {
    if (kRun * share_.Run(threadIdx.x) > last) return;
    // These are asked for first, to arrive while the scalars are worked out.
    int q = threadIdx.x;
    Run<T> x = Vectors()[q].x, product = Vectors()[q].w, row = shared_.LastRow()[q];
    const Step<T> step(link_.Sums(last));
    if (q == 0) Scalars().diagonal = step.diagonal(), Scalars().upper = step.upper();
#pragma unroll 1
    while (true) {
      const int to_last = last - kRun * share_.Run(q);
      Run<T> u, w, next;
#pragma unroll
      for (int c = 0; c < kRun; ++c) {
        const auto entries = step.At(c == to_last, x[c], product[c], Conj(row[c]));
        u[c] = entries.u, w[c] = entries.w, next[c] = entries.next;
      }
      Vectors()[q].u = u, Vectors()[q].w = w;
      Vectors()[q].x = Run<T>::Of([&](int c) { return c < to_last - 1 ? next[c] : T(0); });
      if (unsigned(to_last - 1) < kRun) Scalars().pivots[~last & 1] = next.Select(last - 1);
      q += blockDim.x;
      if (kRun * share_.Run(q) > last) return;
      x = Vectors()[q].x, product = Vectors()[q].w, row = shared_.LastRow()[q];
    }
  }

  // Writes out what the step for row `last` found. The last warps of the writers share the work.
  __device__ void KeepResults(int last) {
    kept_ -= householder::Panels<T>{job_.n}.WidthOfRow(last);
    const int first = ((leg_.warps - 1 - warp_) * share_.Writers() + share_.Turn()) * kWarpSize;
    if (share_.Turn() < 0 || kRun * share_.Run(first) > last) return;
    if (share_.Run(first + Lane()) == 0) {
      job_.diagonal[matrix_][last] = Scalars().diagonal;
      job_.upper[matrix_][last] = Scalars().upper;
    }
    if (!job_.reflectors.first) return;
    T* kept = job_.reflectors[matrix_] + kept_;
#pragma unroll 1
    for (int q = first + Lane(); kRun * share_.Run(q) <= last; q += share_.Writers() * blockDim.x)
      PackAt<kRun>(kept + kRun * share_.Run(q)) = Vectors()[q].u;
  }

  const Reduction<T>& job_;
  const Leg& leg_;
  const SharedMemory<T> shared_;
  const int warp_ = WarpIndex();
  TeamLink link_;
  const typename TeamLink::Share share_;
  OwnTiles<T, typename TeamLink::Share> tiles_;
  const int matrix_ = blockIdx.x / share_.team;
  int kept_ =
      householder::Panels<T>{job_.n}.RowOffset(leg_.size);  // The latest reflector's offset.
};

template <typename T, typename TeamLink>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    RunLeg(const __grid_constant__ Reduction<T> job, const __grid_constant__ Leg leg,
           const __grid_constant__ SharedLayout layout) {
  Block<T, TeamLink>(job, leg, layout).Reduce();
}

// A team for each matrix.
template <typename TeamLink, typename T>
cudaError_t LaunchTeams(const Reduction<T>& job, const Leg& leg, cudaStream_t stream) {
  const SharedLayout layout(leg, kFormat<T>);
  Grid grid{dim3(job.batch * leg.team), leg.warps * kWarpSize, static_cast<size_t>(layout.bytes)};
  grid.cooperative = leg.UsesMail();
  if (leg.link == Link::kCluster) grid.cluster = leg.team;
  return Launch(RunLeg<T, TeamLink>, grid, stream, job, leg, layout);
}

// Teams that use the mail must all run at once, and find it zero.
template <typename TeamLink, typename T>
cudaError_t LaunchInRounds(const Reduction<T>& job, const Leg& leg, size_t team_mail_bytes,
                           cudaStream_t stream) {
  for (int first = 0; first < job.batch; first += leg.teams) {
    const Reduction<T> part = Part(job, first, leg.teams);
    JAX_OPS_CUDA_TRY(cudaMemsetAsync(job.work.mail, 0, part.batch * team_mail_bytes, stream));
    JAX_OPS_CUDA_TRY(LaunchTeams<TeamLink>(part, leg, stream));
  }
  return cudaSuccess;
}

}  // namespace jax_ops::linalg::reduction
