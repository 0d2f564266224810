// A warpgroup takes a strip of 64 vectors through all the reflectors.
//
// A *line* is 64 reflectors V. They turn the rows E into E + Y V, with Y = (E V^T) S, where -S is
// the inverse of the upper triangle of V V^T with its diagonal halved. One sweep along E applies
// two lines and projects on the next two, so E is read and written once for every 128 reflectors.
// The second line of a pair sees what the first has done through Y_0 V_0 V_1^T. The last sweep
// finds the vectors' peaks, and the strip is then written out while it is still in L2.

#include "linalg/householder/strips.h"

#include "common/warpgroup.cuh"
#include "linalg/peak.h"

namespace jax_ops::linalg::householder::strips {
namespace back_transform {

using warpgroup::kSide, warpgroup::kThreads, warpgroup::Tile;

constexpr int kStages = 8;

// The tiles in the scratch: V's lower triangle, and then for each pair S_0, V_1 V_0^T and S_1.
struct Layout {
  int lines;

  JAX_OPS_PORTABLE explicit Layout(int n) : lines(CeilDiv(n, kSide)) {}

  JAX_OPS_PORTABLE int Reflectors(int line, int column) const {
    return line * (line + 1) / 2 + column;
  }
  JAX_OPS_PORTABLE int Weights(int line) const {
    return Reflectors(lines, 0) + 3 * (line / 2) + line % 2 * 2;
  }
  JAX_OPS_PORTABLE int Overlap(int second_line) const { return Weights(second_line) - 1; }
  JAX_OPS_PORTABLE int Count() const { return Weights(lines - 1) + 1; }
};

struct PackMemory {
  static constexpr int kStride = kSide + 4;

  Tile tiles[2][2];  // By the parity of the column, and by line.
  float grams[2][kSide * kStride], taus[2][kSide];
};

#if JAX_OPS_HAS_WARPGROUPS

using warpgroup::AddProduct, warpgroup::Halves, warpgroup::Square;
using Ring = warpgroup::Ring<kStages>;

// A thread solves for one row of S. A zero reflector gets a zero in it.
__device__ __forceinline__ void WriteWeights(const float* gram, const float* taus, int row,
                                             Tile& to) {
  Quad<float> y[kSide / 4];
#pragma unroll
  for (int j = 0; j < kSide; ++j) y[j / 4][j % 4] = j == row;
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    const float solved = y[i / 4][i % 4] *= -taus[i];
#pragma unroll
    for (int quad = i / 4; quad < kSide / 4; ++quad) {
      const Quad<float> products = QuadAt(gram + i * PackMemory::kStride + 4 * quad);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (4 * quad + c > i) y[quad][c] = fmaf(solved, products[c], y[quad][c]);
      }
    }
  }
#pragma unroll
  for (int quad = 0; quad < kSide / 4; quad += 2) to.Set(row, 4 * quad, y[quad], y[quad + 1]);
}

// A block has a pair of lines, the longest first, and each of its warpgroups one.
__device__ __forceinline__ void PackPair(const BackTransform<float>& job) {
  PackMemory& shared = *DynamicShared<PackMemory>();
  const Layout layout(job.n);
  const int own = WarpIndex() / 4, line = 2 * (gridDim.x - 1 - blockIdx.x) + own;
  const int last_column = min(line | 1, layout.lines - 1);
  const bool exists = line < layout.lines;
  Tile* tiles = reinterpret_cast<Tile*>(job.scratch[blockIdx.y]);

  int rows[2];
  const float* reflectors[2];
  for (int half = 0; half < 2; ++half) {
    const int row = line * kSide + Square::Row(half);
    rows[half] = row < job.n ? row : -1;
    reflectors[half] =
        job.reflectors[blockIdx.y] + Panels<float>{job.n}.RowOffset(max(rows[half], 0));
  }
  Square next, gram{}, overlap{};
  const auto fetch = [&](int column) {
    next.Load([&](int half, int offset) {
      offset += column * kSide;
      return offset <= rows[half] ? QuadAt(reflectors[half] + offset) : Quad<float>{};
    });
  };
  fetch(0);
  Halves halves;
  for (int column = 0; column <= last_column; ++column) {
    Tile(&pair)[2] = shared.tiles[column % 2];
    halves.Split(next);
    fetch(column + 1);
    halves.Store(pair[own]);
    if (exists && column <= line) halves.Store(tiles[layout.Reflectors(line, column)]);
    warpgroup::PublishTiles();
    __syncthreads();
    AddProduct<true>(gram, halves, pair[own]);
    if (own == 1) AddProduct<true>(overlap, halves, pair[0]);
  }
  if (own == 1 && exists) {
    halves.Split(overlap);
    halves.Store(tiles[layout.Overlap(line)]);
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int row = Square::Row(i / 2 % 2), column = Square::Column(i);
    const float x = shared.grams[own][row * PackMemory::kStride + column] = gram.entries[i];
    if (row == column) shared.taus[own][row] = x > 0 ? 2 / x : 0;
  }
  __syncthreads();
  // The two warpgroups use different schedulers.
  if (const int row = threadIdx.x % kThreads - own * kSide; exists && row >= 0 && row < kSide)
    WriteWeights(shared.grams[own], shared.taus[own], row, tiles[layout.Weights(line)]);
}

// The order of a strip's work, which the thread that copies tiles follows too. A sweep applies the
// lines before `first`, and projects on those from it.
template <typename Worker>
__device__ __forceinline__ void Walk(const Layout& layout, Worker& worker) {
  const auto meets = [&](int line, int column) { return column <= line && line < layout.lines; };
  // Sweeps go back and forth, so that each starts on what is still in L2.
  const auto sweep = [&](int first, auto move_on) {
    const int columns = min(first + 2, layout.lines);
    const bool goes_back = first % 4 != 0;
    const int next_start = goes_back ? 0 : min(first + 4, layout.lines) - 1;
    for (int left = columns - 1; left >= 0; --left) {
      const int column = goes_back ? left : columns - 1 - left;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (meets(first - 2 + i, column)) worker.Apply(i, layout.Reflectors(first - 2 + i, column));
      }
      move_on(column, left == 0 ? next_start : goes_back ? column - 1 : column + 1);
    }
  };
  int first = 0;
  for (; first < layout.lines; first += 2) {
    sweep(first, [&](int column, int next) {
      worker.MoveOn(column, /*has_changed=*/column < first, next);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (meets(first + i, column)) worker.Project(i, layout.Reflectors(first + i, column));
      }
    });
    worker.Weigh(0, layout.Weights(first));
    if (first + 1 < layout.lines) {
      worker.Correct(layout.Overlap(first + 1));
      worker.Weigh(1, layout.Weights(first + 1));
    }
  }
  sweep(first, [&](int column, int next) { worker.Finish(column, next); });
}

struct Copier {
  Ring& ring;
  const Tile* tiles;
  unsigned turn = 0;

  __device__ void Correct(int tile) { ring.Fill(turn++, tiles + tile); }
  __device__ void Apply(int, int tile) { Correct(tile); }
  __device__ void Project(int, int tile) { Correct(tile); }
  __device__ void Weigh(int, int tile) { Correct(tile); }
  __device__ void MoveOn(int, bool, int) {}
  __device__ void Finish(int, int) {}
};

class Strip {
 public:
  __device__ __forceinline__ Strip(const BackTransform<float>& job, const Columns& columns,
                                   Ring& ring)
      : job_(job), columns_(columns), ring_(ring) {
    for (int half = 0; half < 2; ++half) {
      const int place = Place(half);
      rows_[half] = place >= job.count ? -1
                    : columns.order    ? columns.order[blockIdx.y][place]
                                       : place;
    }
    Fetch(0);
  }

  __device__ __forceinline__ void Apply(int line, int) { Add<false>(vectors_, multiples_[line]); }
  __device__ __forceinline__ void Project(int line, int) { Add<true>(projections_[line], halves_); }
  __device__ __forceinline__ void Correct(int) { Add<true>(projections_[1], multiples_[0]); }

  __device__ __forceinline__ void Weigh(int line, int) {
    halves_.Split(projections_[line]);
    projections_[line] = {};
    Add<false>(projections_[line], halves_);
    multiples_[line].Split(projections_[line]);
    projections_[line] = {};
  }

  __device__ __forceinline__ void MoveOn(int column, bool has_changed, int next_column) {
    if (has_changed) Keep(column);
    halves_.Split(vectors_);
    Fetch(next_column);
  }

  __device__ __forceinline__ void Finish(int column, int next_column) {
    Keep(column);
    Peak<float> here[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int half = i / 16, quad = i / 4 % 4;
      here[half].Offer(vectors_.GetQuad(half, quad)[i % 4],
                       column * kSide + Square::QuadColumn(quad) + i % 4);
    }
    Fetch(next_column);
    peaks_[0].Merge(here[0]), peaks_[1].Merge(here[1]);
  }

  // A thread reads only what it wrote itself.
  __device__ __forceinline__ void WriteColumns() {
    constexpr int kQuadsAtOnce = 16;
    float signs[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Peak<float>& peak = peaks_[half];
      peak.Merge(FromPartner(peak, 1)), peak.Merge(FromPartner(peak, 2));
      const float value = columns_.values[blockIdx.y][min(Place(half), job_.count - 1)];
      signs[half] = peak.Orient(!isnan(value)).factor;
    }
    float* to = columns_.matrices[blockIdx.y] + Place(0);
#pragma unroll 1
    for (int first = Square::QuadColumn(0); first < job_.n; first += 16 * kQuadsAtOnce) {
      Quad<float> quads[2 * kQuadsAtOnce];
#pragma unroll
      for (int i = 0; i < 2 * kQuadsAtOnce; ++i) quads[i] = Get(i % 2, first + i / 2 * 16);
#pragma unroll
      for (int i = 0; i < 8 * kQuadsAtOnce; ++i) {
        const int half = i % 2, c = i / 2 % 4, offset = first + i / 8 * 16 + c;
        if (IsInside(half, offset))
          to[offset * job_.count + 8 * half] = signs[half] * quads[i / 8 * 2 + half][c];
      }
    }
  }

 private:
  template <bool kTransposed>
  __device__ __forceinline__ void Add(Square& total, Halves& left) {
    ring_.AddProduct<kTransposed>(turn_++, total, left);
  }

  // Among the results. The block's first warpgroup has no strip.
  __device__ static int Place(int half) {
    const int strip = blockIdx.x * (blockDim.x / kThreads - 1) + threadIdx.x / kThreads - 1;
    return strip * kSide + Square::Row(half);
  }

  __device__ bool IsInside(int half, int offset) const {
    return rows_[half] >= 0 && offset < job_.n;
  }
  __device__ Quad<float>& At(int half, int offset) const {
    return QuadAt(job_.vectors[blockIdx.y] + (rows_[half] * RowStride(job_.n) + offset));
  }
  __device__ Quad<float> Get(int half, int offset) const {
    return IsInside(half, offset) ? At(half, offset) : Quad<float>{};
  }

  __device__ __forceinline__ void Fetch(int column) {
    vectors_.Load([&](int half, int offset) { return Get(half, column * kSide + offset); });
  }

  __device__ __forceinline__ void Keep(int column) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, offset = column * kSide + Square::QuadColumn(i % 4);
      if (IsInside(half, offset)) At(half, offset) = vectors_.GetQuad(half, i % 4);
    }
  }

  const BackTransform<float>& job_;
  const Columns& columns_;
  Ring& ring_;
  int rows_[2];  // Negative past the last vector.
  Peak<float> peaks_[2];
  unsigned turn_ = 0;
  Square vectors_, projections_[2] = {};
  Halves halves_, multiples_[2] = {};
};

// The first warpgroup only copies tiles, and gives its registers to the others.
__device__ __forceinline__ void Transform(const BackTransform<float>& job, const Columns& columns) {
  Ring& ring = *DynamicShared<Ring>();
  const int group = WarpIndex() / 4, strips = blockDim.x / kThreads - 1;
  if (threadIdx.x == 0) ring.Initialize(4 * strips);
  __syncthreads();
  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    Copier copier{ring, reinterpret_cast<const Tile*>(job.scratch[blockIdx.y])};
    if (threadIdx.x == 0) Walk(Layout(job.n), copier);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    Strip strip(job, columns, ring);
    Walk(Layout(job.n), strip);
    strip.WriteColumns();
  }
}

#else

__device__ void PackPair(const BackTransform<float>&) {}
__device__ void Transform(const BackTransform<float>&, const Columns&) {}

#endif

__global__ void __launch_bounds__(warpgroup::Bound(2 * kThreads), 1)
    PackReflectors(const __grid_constant__ BackTransform<float> job) {
  PackPair(job);
}

__global__ void __launch_bounds__(warpgroup::Bound(3 * kThreads), 1)
    TransformStrips(const __grid_constant__ BackTransform<float> job,
                    const __grid_constant__ Columns columns) {
  Transform(job, columns);
}

}  // namespace back_transform

using namespace back_transform;

int ScratchLength(int n) { return Layout(n).Count() * (sizeof(Tile) / sizeof(float)); }

// A small matrix is mostly padding. A strip takes a time that grows as n^2, however few the strips.
bool Suits(const BackTransform<float>& job, const DeviceLimits& device) {
  const bool has_enough_strips = job.n <= 2048 || int64_t{job.batch} * job.count >= 4096;
  return job.n > 3 * kSide / 2 && has_enough_strips &&
         warpgroup::IsAvailable(TransformStrips, device);
}

cudaError_t Run(const BackTransform<float>& job, const Columns& columns, const DeviceLimits& device,
                cudaStream_t stream) {
  const Grid pack{dim3(CeilDiv(job.n, 2 * kSide), job.batch), 2 * kThreads, sizeof(PackMemory)};
  JAX_OPS_CUDA_TRY(Launch(PackReflectors, pack, stream, job));
  const int strips = CeilDiv(job.count, kSide);
  const int per_block = strips == 1 || job.batch * strips <= device.multiprocessors ? 1 : 2;
  const Grid grid{dim3(CeilDiv(strips, per_block), job.batch), (1 + per_block) * kThreads,
                  kStages * (sizeof(Tile) + 2 * sizeof(uint64_t))};
  return Launch(TransformStrips, grid, stream, job, columns);
}

}  // namespace jax_ops::linalg::householder::strips
