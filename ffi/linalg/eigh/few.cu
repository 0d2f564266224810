// The solver for a few small matrices: parallel Jacobi, a block for each. It does more work than
// the QL method, but in far fewer dependent steps.
//
// A round rotates every pair of adjacent indices at once, then moves the indices on as in a
// round-robin tournament. A sweep of rounds brings all pairs together and the indices home.

#include "common/launch.cuh"
#include "common/warp.cuh"
#include "linalg/eigh/stages.h"
#include "linalg/peak.h"
#include "linalg/rotation.h"
#include "linalg/scaling.h"

namespace jax_ops::linalg::eigh {
namespace {

constexpr int kPairs = kFewLimit / 2, kMaxSweeps = 60;

template <typename T>
struct Matrices {
  T a[kFewLimit][kFewLimit + 1];  // Only the lower triangle is used.
  T v[kFewLimit][kFewLimit + 1];

  __device__ RealOf<T> Diagonal(int i) const { return Re(a[i][i]); }
};

template <typename T>
struct BlockMemory {
  Matrices<T> buffers[2];
  RealOf<T> largest_of_warp[kPairs * kPairs / kWarpSize];
};

// Index 0 stays. The other even ones move up, and the odd ones come back down.
__device__ int NextPlace(int index, int size) {
  if (index < 2) return 2 * index;
  if (index % 2 == 1) return index - 2;
  return min(index + 2, size - 1);
}

// A thread's 2 x 2 piece of the matrices. An odd n is padded with zeros, which never rotate.
struct Piece {
  int size, row = threadIdx.x / kPairs * 2, column = threadIdx.x % kPairs * 2;

  __device__ bool InMatrix() const { return row < size && column < size; }
  __device__ bool InTriangle() const { return row < size && column <= row; }

  // Calls `visit(i, j)` with the places within the piece.
  template <typename Visit>
  __device__ static void ForEach(Visit visit) {
    visit(0, 0), visit(0, 1), visit(1, 0), visit(1, 1);
  }
};

template <typename T>
__device__ Scaling<RealOf<T>> Load(const Problem<T>& problem, const Piece& piece, Matrices<T>& to) {
  RealOf<T>* largest_of_warp = DynamicShared<BlockMemory<T>>()->largest_of_warp;
  const int n = problem.n;
  T entries[2][2] = {};
  RealOf<T> largest = 0;
  piece.ForEach([&](int i, int j) {
    const int row = piece.row + i, column = piece.column + j;
    if (row >= n || column > row) return;
    entries[i][j] = LowerEntry(problem.a[row * n + column], problem.a[column * n + row],
                               row == column, problem.triangle);
    largest = max(largest, Magnitude(entries[i][j]));
  });
  largest = MaxOverLanes(largest);
  if (threadIdx.x % kWarpSize == 0) largest_of_warp[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  for (int w = 0; w < blockDim.x / kWarpSize; ++w) largest = max(largest, largest_of_warp[w]);

  const Scaling<RealOf<T>> scaling(largest);
  piece.ForEach([&](int i, int j) {
    to.a[piece.row + i][piece.column + j] = scaling.Apply(entries[i][j]);
    to.v[piece.row + i][piece.column + j] = T(piece.row + i == piece.column + j);
  });
  __syncthreads();
  return scaling;
}

template <typename T>
__device__ bool IsDiagonal(const Piece& piece, const Matrices<T>& m) {
  bool coupled = false;
  piece.ForEach([&](int i, int j) {
    const int row = piece.row + i, column = piece.column + j;
    if (row < piece.size && column < row) {
      coupled |= IsCoupled(m.Diagonal(row), m.a[row][column], m.Diagonal(column));
    }
  });
  return !__syncthreads_or(coupled);
}

template <typename T>
__device__ void Round(const Piece& piece, const Matrices<T>& from, Matrices<T>& to) {
  // Each lane finds the rotation of its columns. That of its rows is another lane's.
  const int p = min(piece.column, piece.size - 2);
  const RealOf<T> first = from.Diagonal(p), second = from.Diagonal(p + 1);
  const T off = from.a[p + 1][p];
  const bool coupled = IsCoupled(first, off, second);
  const Rotation<T> right = coupled ? Rotation<T>(first, off, second) : Rotation<T>();
  Rotation<T> left;
  left.cosine = FromLane(right.cosine, piece.row / 2);
  left.sine = Conj(FromLane(right.sine, piece.row / 2));

  const auto next = [&](int index) { return NextPlace(index, piece.size); };
  const auto turn_columns = [&](const auto& matrix, T(&x)[2][2]) {
    piece.ForEach([&](int i, int j) { x[i][j] = matrix[piece.row + i][piece.column + j]; });
    right.Turn(x[0][0], x[0][1]), right.Turn(x[1][0], x[1][1]);
  };
  T a[2][2], v[2][2];
  turn_columns(from.a, a);
  turn_columns(from.v, v);
  left.Turn(a[0][0], a[1][0]), left.Turn(a[0][1], a[1][1]);
  if (piece.row == piece.column) {
    a[0][0] = first - right.shift, a[1][1] = second + right.shift;
    a[1][0] = coupled ? T(0) : off, a[0][1] = Conj(a[1][0]);
  }
  piece.ForEach([&](int i, int j) {
    const int row = next(piece.row + i), column = next(piece.column + j);
    if (piece.InTriangle())
      to.a[max(row, column)][min(row, column)] = row < column ? Conj(a[i][j]) : a[i][j];
    if (piece.InMatrix()) to.v[piece.row + i][column] = v[i][j];
  });
  __syncthreads();
}

// Writes eigenpair j in its place, the vector with unit length and its phase.
template <typename T>
__device__ void Store(const Problem<T>& problem, const Matrices<T>& m, int j,
                      const Scaling<RealOf<T>>& scaling, bool solved) {
  const int n = problem.n;
  int rank = 0;
  RealOf<T> square = 0;
  for (int i = 0; i < n; ++i) {
    rank += i < j ? m.Diagonal(i) <= m.Diagonal(j) : m.Diagonal(i) < m.Diagonal(j);
    square += Square(m.v[i][j]);
  }
  problem.values[rank] = solved ? scaling.Undo(m.Diagonal(j)) : kNaN<RealOf<T>>;
  if (!problem.vectors) return;

  const RealOf<T> inverse_norm = InverseSqrt(square);
  Peak<T> peak;
  for (int i = 0; i < n; ++i) peak.Offer(m.v[i][j] * inverse_norm, i);
  const Orientation<T> orientation = peak.Orient(solved);
  for (int i = 0; i < n; ++i)
    problem.vectors[i * n + rank] = orientation.Apply(m.v[i][j] * inverse_norm, i);
}

template <typename T>
__global__ void __launch_bounds__(kPairs* kPairs) SolveByBlocks(Problem<T> whole) {
  const Problem<T> problem = whole.Slice(blockIdx.x, 1);
  const Piece piece{RoundUp(problem.n, 2)};
  Matrices<T>* current = DynamicShared<BlockMemory<T>>()->buffers;
  Matrices<T>* other = current + 1;

  const Scaling<RealOf<T>> scaling = Load(problem, piece, *current);
  bool converged = IsDiagonal(piece, *current);
  for (int sweep = 0; sweep < min(kMaxSweeps, problem.most_iterations) && !converged; ++sweep) {
    for (int round = 1; round < piece.size; ++round) {
      Round(piece, *current, *other);
      Matrices<T>* const written = other;
      other = current, current = written;
    }
    converged = IsDiagonal(piece, *current);
  }
  if (threadIdx.x < problem.n) {
    Store(problem, *current, threadIdx.x, scaling, converged && scaling.finite());
  }
}

}  // namespace

template <typename T>
cudaError_t SolveFew(const Problem<T>& problem, cudaStream_t stream) {
  const int threads = RoundUp(CeilDiv(problem.n, 2) * kPairs, kWarpSize);
  return Launch(SolveByBlocks<T>, {dim3(problem.batch), threads, sizeof(BlockMemory<T>)}, stream,
                problem);
}

#define JAX_OPS_INSTANTIATE(T) template cudaError_t SolveFew(const Problem<T>&, cudaStream_t);
JAX_OPS_FOR_EACH_SCALAR(JAX_OPS_INSTANTIATE)

}  // namespace jax_ops::linalg::eigh
