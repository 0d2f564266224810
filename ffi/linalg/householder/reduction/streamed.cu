// The leg for a matrix that is too large for the chip. All blocks work on one matrix.
//
// Writing the matrix at every step would double the traffic, so updates are left pending for a
// panel of steps. A step only reads the tiles, and corrects what it finds by the pending vectors:
// the true matrix is A - U W^H - W U^H.

#include <cooperative_groups.h>

#include "linalg/householder/panels.h"
#include "linalg/householder/reduction/launch.cuh"
#include "linalg/householder/reduction/tile.cuh"
#include "linalg/scaling.h"

namespace jax_ops::linalg::reduction {
namespace {

constexpr int kPanelSteps = 32;
constexpr int kThreads = kMaxWarps * kWarpSize;

// A block multiplies a square patch of tiles at a time, and a warp one row of it.
constexpr int kPatchLines = kMaxWarps;

template <typename T>
constexpr int kPatchSide = kPatchLines * kTileSide<T>;

// The arrays in the workspace. Vectors are whole patches long.
template <typename T>
struct Pending {
  int stride;
  T* vectors;  // u and w of each step in turn
  T* parts;    // Of A x: an entry has one from each patch in its row and column.
  T* dots;     // Of each of `vectors`, and then of x itself, with x.
  T* forms;    // Each block's part of x^H A x.

  static int Length(int n) {
    const int stride = RoundUp(n, kPatchSide<T>);
    return (2 * kPanelSteps + stride / kPatchSide<T>)*stride + 2 * kPanelSteps + kMaxTeamBlocks;
  }

  __device__ explicit Pending(const Reduction<T>& job)
      : stride(RoundUp(job.n, kPatchSide<T>)),
        vectors(job.work.streaming),
        parts(vectors + 2 * kPanelSteps * stride),
        dots(parts + stride / kPatchSide<T> * stride),
        forms(dots + 2 * kPanelSteps) {}

  __device__ T* Vector(int index) const { return vectors + index * stride; }
};

template <typename T>
struct alignas(16) PanelMemory {
  T row_sums[kPatchSide<T>];
  T column_sums[kMaxWarps][kPatchSide<T>];
  // What each pending vector is multiplied by to correct A x, and column `last`.
  T in_product[2 * kPanelSteps], in_column[2 * kPanelSteps];
  T products[kMaxWarps][kWarpSize], columns[kMaxWarps][kWarpSize];
  T warp_sums[kMaxWarps][3];
};

template <typename T>
class Panel {
 public:
  using Real = RealOf<T>;

  __device__ explicit Panel(const Reduction<T>& job)
      : job_(job), pending_(job), saved_(job.work, 0), shared_(*DynamicShared<PanelMemory<T>>()) {}

  __device__ void Reduce(int size, int final_size) {
    const auto grid = cooperative_groups::this_grid();
    for (last_ = size - 1; last_ >= final_size; --last_, count_ += 2) {
      if (count_ > 0) grid.sync();
      Multiply();
      grid.sync();
      Reflect();
    }
  }

 private:
  static constexpr int kSide = kTileSide<T>, kRun = kRunLength<T>, kPatch = kPatchSide<T>;

  __device__ T& X(unsigned i) const { return saved_.vectors[i / kRun].x[i % kRun]; }
  __device__ int Patches() const { return last_ / kPatch + 1; }

  // Every thread gets the sums.
  template <int kCount>
  __device__ void SumOverBlock(T (&terms)[kCount]) const {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const T sum = SumOverLanes(terms[i]);
      if (Lane() == 0) shared_.warp_sums[warp_][i] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      terms[i] = SumOverLanes<kMaxWarps>(shared_.warp_sums[Lane() % kMaxWarps][i]);
  }

  // Patches are dealt from the first block up, and the dot products from the last down.
  __device__ void Multiply() const {
    for (int index = gridDim.x - 1 - blockIdx.x; index <= count_; index += gridDim.x) Dot(index);
    // Every other step goes backwards, and so starts with the patches that are still in L2.
    const int patches = TileCount(Patches()), rounds = CeilDiv(patches, int(gridDim.x));
    T form[1] = {};
    for (int round = 0; round < rounds; ++round) {
      const int patch = (last_ % 2 ? rounds - 1 - round : round) * gridDim.x + blockIdx.x;
      if (patch >= patches) continue;
      const int row = TriangleRow(patch);
      form[0] += MultiplyPatch(row, patch - TileCount(row));
    }
    SumOverBlock(form);
    if (threadIdx.x == 0) pending_.forms[blockIdx.x] = form[0];
  }

  __device__ void Dot(int index) const {
    Run<T> sums{};
#pragma unroll 4
    for (int run = threadIdx.x; run * kRun < last_; run += kThreads) {
      const Run<T> x = saved_.vectors[run].x;
      const Run<T> y = index < count_ ? PackAt<kRun>(pending_.Vector(index) + run * kRun) : x;
      sums = Run<T>::Of([&](int c) { return MultiplyAdd(Conj(y[c]), x[c], sums[c]); });
    }
    T sum[1] = {sums.Dot(Run<T>::Of([](int) { return T(1); }))};
    SumOverBlock(sum);
    if (threadIdx.x == 0) pending_.dots[index] = sum[0];
  }

  // Returns this thread's terms of x^H A x.
  __device__ Real MultiplyPatch(int patch_row, int patch_column) const {
    const int line = patch_row * kPatchLines + warp_, first = patch_column * kPatchLines;
    const int tiles = line * kSide <= last_ ? min(line + 1 - first, kPatchLines) : 0;
    MultiplyRow(line, first, tiles);
    __syncthreads();
    Real form = 0;
    if (const int i = threadIdx.x; i < kPatch) {
      const auto keep = [&](int patch, int other, T part) {
        if (patch * kPatch + i > last_) return;
        pending_.parts[other * pending_.stride + patch * kPatch + i] = part;
        form += Inner(X(patch * kPatch + i), part);
      };
      T sum = patch_row == patch_column ? shared_.row_sums[i] : T(0);
#pragma unroll
      for (int warp = 0; warp < kMaxWarps; ++warp) sum += shared_.column_sums[warp][i];
      keep(patch_column, patch_row, sum);
      if (patch_row != patch_column) keep(patch_row, patch_column, shared_.row_sums[i]);
    }
    __syncthreads();
    return form;
  }

  // Leaves the sums of this warp's `tiles` of a line, from column `first`, in shared memory.
  __device__ void MultiplyRow(int line, int first, int tiles) const {
    constexpr int kAtOnce = 4096 / (kTileEntries<T> * sizeof(T)), kLineBytes = kSide * sizeof(T);
    const TileShare lanes(Lane());
    const T* row = job_.tiles.first + (TileCount(line) + first) * kTileEntries<T>;
    const VectorRuns<T>* vectors = saved_.vectors + first * kLineRuns;
    const Run<T> row_x = tiles > 0 ? saved_.vectors[line * kLineRuns + lanes.row].x : Run<T>{};
    TileProduct<T> product{};
#pragma unroll 1
    for (int start = 0; start < kPatchLines; start += kAtOnce) {
      Tile<T> held[kAtOnce] = {};
      Run<T> x[kAtOnce][2] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (start + i >= tiles) continue;
        held[i].Load(row + (start + i) * kTileEntries<T>, Lane());
#pragma unroll
        for (int half = 0; half < 2; ++half)
          x[i][half] = vectors[(start + i) * kLineRuns + lanes.columns[half]].x;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        product.columns[0] = product.columns[1] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) held[i].Multiply(half, row_x, x[i][half], product);
        auto sum = product.SumColumns();
        if (first + start + i == line) sum.value = 0;
        sum.Store(shared_.column_sums[warp_], lanes.columns[0], (start + i) * kLineBytes, Lane());
      }
    }
    product.SumRows().Store(shared_.row_sums, lanes.row, warp_ * kLineBytes, Lane());
  }

  // Every block finds the scalars for itself.
  __device__ StepSums<T> Sums() const {
    const int i = threadIdx.x;
    const Real square = Re(pending_.dots[count_]);
    const T pivot = saved_.pivots[last_ & 1];
    T sums[3] = {};
    auto& [form, corner, last_product] = sums;
    for (int block = i; block < gridDim.x; block += kThreads) form += pending_.forms[block];
    if (i < Patches()) last_product = pending_.parts[i * pending_.stride + last_];
    if (i == 0) corner = job_.tiles.first[EntryOffset<T>(last_, last_)];
    if (i < count_) {
      // A u is corrected by its w, and a w by its u.
      const T in_product = -pending_.dots[i ^ 1], in_column = -Conj(pending_.Vector(i ^ 1)[last_]);
      const T entry = pending_.Vector(i)[last_];
      shared_.in_product[i] = in_product, shared_.in_column[i] = in_column;
      form += Inner(pending_.dots[i], in_product);
      corner += entry * in_column;
      last_product += entry * in_product;
    }
    SumOverBlock(sums);
    return {Re(form), square, Re(corner), last_product, pivot};
  }

  // A block takes 32 entries at a time, and its warps share their terms.
  __device__ void Reflect() const {
    if (blockIdx.x * kWarpSize > last_) return;
    const Step<T> step(Sums());
    for (int first = blockIdx.x * kWarpSize; first <= last_; first += gridDim.x * kWarpSize) {
      const int i = min(first + Lane(), last_);
      T product(0), column(0);
      if (warp_ == 0) column = Conj(job_.tiles.first[EntryOffset<T>(last_, i)]);
      const T x = warp_ == 0 ? X(i) : T(0);
#pragma unroll 8
      for (int part = warp_; part < Patches(); part += kMaxWarps)
        product += pending_.parts[part * pending_.stride + i];
#pragma unroll 8
      for (int index = warp_; index < count_; index += kMaxWarps) {
        const T entry = pending_.Vector(index)[i];
        product = MultiplyAdd(entry, shared_.in_product[index], product);
        column = MultiplyAdd(entry, shared_.in_column[index], column);
      }
      shared_.products[warp_][Lane()] = product, shared_.columns[warp_][Lane()] = column;
      __syncthreads();
      if (warp_ == 0) {
#pragma unroll
        for (int warp = 1; warp < kMaxWarps; ++warp)
          product += shared_.products[warp][Lane()], column += shared_.columns[warp][Lane()];
        Keep(first + Lane(), step, step.At(i == last_, x, product, column));
      }
      __syncthreads();
    }
  }

  __device__ void Keep(int i, const Step<T>& step, typename Step<T>::Entries entries) const {
    if (i / kRun > last_ / kRun) return;
    if (i > last_) entries = {};
    pending_.Vector(count_)[i] = entries.u, pending_.Vector(count_ + 1)[i] = entries.w;
    X(i) = i < last_ - 1 ? entries.next : T(0);
    if (i == last_ - 1) saved_.pivots[i & 1] = entries.next;
    if (i == 0)
      job_.diagonal.first[last_] = step.diagonal(), job_.upper.first[last_] = step.upper();
    if (job_.reflectors.first)
      job_.reflectors.first[householder::Panels<T>{job_.n}.RowOffset(last_) + i] = entries.u;
  }

  const Reduction<T>& job_;
  const Pending<T> pending_;
  const Handover<T> saved_;
  PanelMemory<T>& shared_;
  const int warp_ = WarpIndex();
  int last_;
  int count_ = 0;  // Of pending vectors.
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    ReducePanel(const __grid_constant__ Reduction<T> job, int size, int final_size) {
  Panel<T>(job).Reduce(size, final_size);
}

// Applies the pending steps to the first `lines`, or before the first panel scales them. A warp
// has a tile, and a block a column of a patch.
template <typename T>
__global__ void __launch_bounds__(kThreads, 2) UpdateTiles(Reduction<T> job, int lines, int steps) {
  const int patch_row = TriangleRow(blockIdx.y);
  const int line = patch_row * kPatchLines + WarpIndex();
  const int column = (blockIdx.y - TileCount(patch_row)) * kPatchLines + blockIdx.x;
  if (line >= lines || column > line) return;

  T* home = job.tiles.first + (TileCount(line) + column) * kTileEntries<T>;
  Tile<T> tile;
  tile.Load(home, Lane());
  if (steps == 0) {
    const Scaling<RealOf<T>> scaling(*job.largest.first);
    tile.Map([&](T entry) { return scaling.Apply(entry); });
  }
  const Pending<T> pending(job);
  const TileShare lanes(Lane());
#pragma unroll 4
  for (int step = 0; step < steps; ++step) {
    const auto* u = reinterpret_cast<const Run<T>*>(pending.Vector(2 * step));
    const auto* w = reinterpret_cast<const Run<T>*>(pending.Vector(2 * step + 1));
    const int row = line * kLineRuns + lanes.row;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int run = column * kLineRuns + lanes.columns[half];
      tile.Update(half, u[row], w[row], u[run], w[run]);
    }
  }
  tile.Store(home, Lane());
}

template <typename T>
cudaError_t ReduceOne(const Reduction<T>& job, const Leg& leg, cudaStream_t stream) {
  const auto update = [&](int size, int steps) {
    const int lines = CeilDiv(size, kTileSide<T>);
    const dim3 blocks(kPatchLines, TileCount(CeilDiv(lines, kPatchLines)));
    return Launch(UpdateTiles<T>, {blocks, kThreads}, stream, job, lines, steps);
  };
  JAX_OPS_CUDA_TRY(update(leg.size, 0));
  const Grid grid{dim3(leg.team), kThreads, sizeof(PanelMemory<T>), /*cooperative=*/true};
  for (int size = leg.size; size > leg.final_size;) {
    const int final_size = std::max((size - 1) & -kPanelSteps, leg.final_size);
    JAX_OPS_CUDA_TRY(Launch(ReducePanel<T>, grid, stream, job, size, final_size));
    if (final_size > 0) JAX_OPS_CUDA_TRY(update(final_size, size - final_size));
    size = final_size;
  }
  return cudaSuccess;
}

}  // namespace

// x and the pivot live in the handover, whose u and w stay zero.
template <typename T>
cudaError_t StreamedLegs<T>::Run(const Reduction<T>& job, const Leg& leg, cudaStream_t stream) {
  const Batched<T>& handover = job.work.handover;
  JAX_OPS_CUDA_TRY(
      cudaMemsetAsync(handover.first, 0, job.batch * handover.stride * sizeof(T), stream));
  for (int matrix = 0; matrix < job.batch; ++matrix)
    JAX_OPS_CUDA_TRY(ReduceOne(Part(job, matrix, 1), leg, stream));
  return cudaSuccess;
}

template <typename T>
int StreamedLegs<T>::WorkspaceLength(int n) {
  return Pending<T>::Length(n);
}

#define JAX_OPS_INSTANTIATE(T) template struct StreamedLegs<T>;
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::reduction
