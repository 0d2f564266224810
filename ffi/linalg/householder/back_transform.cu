// Applies the reflectors a panel at a time.
//
// On rows, a panel V's reflectors act as I - V^H T V, where the inverse of T is the upper triangle
// of V V^H with its diagonal halved. So the rows E become E + (E V^H) (-T V).

#include "linalg/householder/back_transform.h"

#include "common/quad.cuh"
#include "linalg/householder/strips.h"
#include "linalg/product.cuh"

namespace jax_ops::linalg::householder {
namespace back_transform {

// One panel's matrices.
template <typename T>
struct Panel {
  int rows, width;
  MatrixView<T> reflectors;   // V
  MatrixView<T> weighted;     // -T V
  MatrixView<T> square;       // V V^H, then -T
  MatrixView<T> projections;  // E V^H, which overwrites the squares
  MatrixView<T> vectors;      // E

  __device__ Panel(const BackTransform<T>& job, int index) {
    const Panels<T> panels{job.n};
    const int matrix = blockIdx.z, side = panels.GramSide();
    T* squares = job.scratch[matrix] + panels.Entries();
    rows = panels.Rows(index), width = panels.Width(index);
    reflectors = {job.reflectors[matrix] + panels.Offset(index), width};
    weighted = {job.scratch[matrix] + panels.Offset(index), width};
    square = {squares + index * side * side, side};
    projections = {squares, side};
    vectors = {job.vectors[matrix], RowStride(job.n)};
  }
};

template <typename T>
struct Gram : PlainProduct<T, true, false> {
  // A graded matrix's reflectors overlap strongly, and their errors here cost orthogonality.
  static constexpr bool kNeedsShortSums = true;

  __device__ explicit Gram(const BackTransform<T>& job) : Gram(Panel<T>(job, blockIdx.y)) {}
  __device__ explicit Gram(const Panel<T>& p)
      : Gram::PlainProduct(p.rows, p.rows, p.width, p.reflectors, p.reflectors, p.square) {}
};

template <typename T>
struct Weigh : PlainProduct<T, false, false> {
  __device__ explicit Weigh(const BackTransform<T>& job) : Weigh(Panel<T>(job, blockIdx.y)) {}
  __device__ explicit Weigh(const Panel<T>& p)
      : Weigh::PlainProduct(p.rows, p.width, p.rows, p.square, p.reflectors, p.weighted) {}
};

template <typename T>
struct Turn {
  BackTransform<T> job;
  int panel;
  int parts, span;  // The depth of the projections is split into `parts` of `span` columns.

  __device__ MatrixView<T> PartialSums(int part) const {
    const int side = Panels<T>{job.n}.GramSide();
    return {job.partial_sums.data() + (blockIdx.z * parts + part) * job.count * side, side};
  }
};

template <typename T>
struct Project : PlainProduct<T, true, false> {
  __device__ explicit Project(const Turn<T>& turn)
      : Project(turn, Panel<T>(turn.job, turn.panel), blockIdx.y * turn.span) {}
  __device__ Project(const Turn<T>& turn, const Panel<T>& p, int first)
      : Project::PlainProduct(turn.job.count, p.rows, min(p.width - first, turn.span),
                              p.vectors.From(first), p.reflectors.From(first),
                              turn.parts > 1 ? turn.PartialSums(blockIdx.y) : p.projections) {}
};

constexpr int kAddThreads = 128;

template <typename T>
__global__ void __launch_bounds__(kAddThreads) AddProjections(Turn<T> turn) {
  const Panel<T> panel(turn.job, turn.panel);
  const int side = panel.projections.stride;
  const int index = (blockIdx.x * kAddThreads + threadIdx.x) * kChunkLength<T>;
  if (index >= turn.job.count * side || index % side >= panel.rows) return;
  Chunk<T> sum{};
#pragma unroll 4
  for (int part = 0; part < turn.parts; ++part) sum += turn.PartialSums(part).Fetch(0, index);
  ChunkAt(panel.projections.first + index) = sum;
}

template <typename T>
struct Update : PlainProduct<T, false, true> {
  __device__ explicit Update(const Turn<T>& turn)
      : Update(turn.job.count, Panel<T>(turn.job, turn.panel)) {}
  __device__ Update(int count, const Panel<T>& p)
      : Update::PlainProduct(count, p.width, p.rows, p.projections, p.weighted, p.vectors) {}
};

constexpr int kClearThreads = 256;

// Writes the zeros at the end of each reflector.
template <typename T>
__global__ void __launch_bounds__(kClearThreads) ClearCorners(BackTransform<T> job) {
  constexpr int kRowThreads = Panels<T>::kMostRows / kChunkLength<T>;
  const Panel<T> panel(job, blockIdx.y);
  const int first_row = Panels<T>{job.n}.FirstRow(blockIdx.y);
  const int column = first_row + threadIdx.x % kRowThreads * kChunkLength<T>;
  for (int i = threadIdx.x / kRowThreads; i < panel.rows; i += kClearThreads / kRowThreads) {
    if (column > first_row + i && column < panel.width)
      ChunkAt(panel.reflectors.At(i, column)) = {};
  }
}

constexpr int kStrip = 8;

// Replaces V V^H by -T. A thread solves for one column, a strip of rows at a time. In shared memory
// T grows above the diagonal while V V^H is read below it. A zero reflector gets a zero in T.
template <typename T>
__global__ void __launch_bounds__(Panels<T>::kMostRows, 3) InvertGram(BackTransform<T> job) {
  using Real = RealOf<T>;
  const Panel<T> panel(job, blockIdx.y);
  const int rows = panel.rows, side = RoundUp(rows, kStrip), column = threadIdx.x;
  Real* taus = DynamicShared<Real>();
  const MatrixView<T> both{reinterpret_cast<T*>(taus + side), side};
  for (int j = Lane() * kChunkLength<T>; j < side; j += kWarpSize * kChunkLength<T>) {
    const int warps = blockDim.x / kWarpSize;
    for (int top = threadIdx.x / kWarpSize * kStrip; top < side; top += warps * kStrip) {
      Chunk<T> strip[kStrip] = {};
#pragma unroll
      for (int r = 0; r < kStrip; ++r) {
        if (top + r < rows && j <= top + r) strip[r] = panel.square.Fetch(top + r, j);
      }
#pragma unroll
      for (int r = 0; r < kStrip; ++r) ChunkAt(both.At(top + r, j)) = strip[r];
    }
  }
  __syncthreads();
  if (column < side) {
    const Real square = Re(*both.At(column, column));
    taus[column] = square > 0 ? 2 / square : 0;
  }
  __syncthreads();

  // Below the diagonal lie the conjugates of the triangle, so this solves for the conjugate of T.
  const int warp_end = min(WarpIndex() * kWarpSize + kWarpSize, side);
  if (column >= RoundUp(rows, 4)) return;
  for (int top = side - kStrip; top >= 0; top -= kStrip) {
    Quad<T> sums[2] = {};
    T solved[kStrip] = {};
    for (int below = top + kStrip; below < warp_end; below += kStrip) {
#pragma unroll
      for (int r = 0; r < kStrip; ++r) {
        const T known = below + r <= column ? *both.At(below + r, column) : T(0);
        sums[0].AddMultiple(known, Quad<T>(QuadAt(both.At(below + r, top))));
        sums[1].AddMultiple(known, Quad<T>(QuadAt(both.At(below + r, top + 4))));
      }
    }
    if (top < warp_end) {
#pragma unroll
      for (int r = kStrip - 1; r >= 0; --r) {
        solved[r] = taus[top + r] * (T(top + r == column) - sums[r / 4][r % 4]);
#pragma unroll
        for (int above = 0; above < r; ++above) {
          T& sum = sums[above / 4][above % 4];
          sum = MultiplyAdd(solved[r], *both.At(top + r, top + above), sum);
        }
      }
    }
#pragma unroll
    for (int r = 0; r < kStrip; ++r) {
      if (top + r <= column) *both.At(top + r, column) = solved[r];
      if (top + r < rows) *panel.square.At(top + r, column) = -Conj(solved[r]);
    }
  }
}

// A block's time follows the depth, so few blocks share theirs out.
template <typename T>
Turn<T> PlanTurn(const BackTransform<T>& job, int panel, const DeviceLimits& device) {
  constexpr int kLeastSpan = 256 / kParts<T>, kMostParts = 16, kResident = 3;
  const Panels<T> panels{job.n};
  const int width = panels.Width(panel), side = panels.GramSide();
  const int64_t blocks =
      int64_t{job.batch} * CeilDiv(job.count, 64) * CeilDiv(kParts<T> * side, 64);
  const int64_t room = job.partial_sums.size() / job.batch / job.count / side;
  const int most = std::min<int64_t>(
      {kResident * device.multiprocessors / blocks, room, width / kLeastSpan, kMostParts});
  const int span = RoundUp(CeilDiv(width, std::max(most, 1)), 32);
  return {job, panel, CeilDiv(width, span), span};
}

}  // namespace back_transform

template <typename T>
int BackTransform<T>::ScratchLength(int n) {
  const Panels<T> panels{n};
  const int own = panels.Entries() + panels.Count() * panels.GramSide() * panels.GramSide();
  return std::is_same_v<T, float> ? std::max(own, strips::ScratchLength(n)) : own;
}

template <typename T>
cudaError_t BackTransform<T>::Run(cudaStream_t stream) const {
  using namespace back_transform;
  DeviceLimits device;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(device));
  const Panels<T> panels{n};
  const int all = panels.Count(), side = RoundUp(panels.GramSide(), kStrip);
  JAX_OPS_CUDA_TRY(Launch(ClearCorners<T>, {dim3(1, all, batch), kClearThreads}, stream, *this));
  JAX_OPS_CUDA_TRY(LaunchProducts<Gram<T>>(*this, side, kParts<T> * side, all, batch, stream));
  const Grid invert{dim3(1, all, batch), RoundUp(side, kWarpSize),
                    side * (sizeof(RealOf<T>) + side * sizeof(T))};
  JAX_OPS_CUDA_TRY(Launch(InvertGram<T>, invert, stream, *this));
  JAX_OPS_CUDA_TRY(
      LaunchProducts<Weigh<T>>(*this, side, kParts<T> * RowStride(n), all, batch, stream));
  for (int panel = 0; panel < all; ++panel) {
    const Turn<T> turn = PlanTurn(*this, panel, device);
    const int rows = kParts<T> * panels.Rows(panel), width = kParts<T> * panels.Width(panel);
    JAX_OPS_CUDA_TRY(LaunchProducts<Project<T>>(turn, count, rows, turn.parts, batch, stream));
    if (turn.parts > 1) {
      const int chunks = count * panels.GramSide() / kChunkLength<T>;
      const Grid add{dim3(CeilDiv(chunks, kAddThreads), 1, batch), kAddThreads};
      JAX_OPS_CUDA_TRY(Launch(AddProjections<T>, add, stream, turn));
    }
    JAX_OPS_CUDA_TRY(LaunchProducts<Update<T>>(turn, count, width, 1, batch, stream));
  }
  return cudaSuccess;
}

#define JAX_OPS_INSTANTIATE(T) template struct BackTransform<T>;
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::householder
