// A matrix in shared memory that a few adjacent lanes work on, each holding four columns.

#pragma once

#include <cstddef>

#include "common/launch.cuh"
#include "common/quad.cuh"
#include "linalg/scalar.h"

namespace jax_ops::linalg {

// Row i of a tridiagonal matrix: its entries (i, i) and (i, i + 1).
template <typename Real>
struct alignas(2 * sizeof(Real)) BandRow {
  Real diagonal, off;
};

// A block is one warp. A row of all its matrices is the first chunk of every lane's quad, then the
// second and so on, so a lane keeps to its own banks whichever row its group is at.
template <typename T, int kLanes>
class LaneGroup {
 public:
  using Real = RealOf<T>;
  static constexpr int kGroups = kWarpSize / kLanes;
  static constexpr int kColumns = 4 * kLanes;

  // Nothing is padded, which just lets Hopper give each scheduler three warps of 32 x 32 floats.
  static size_t SharedBytes(int n) {
    return 2 * kBandRows * sizeof(BandRow<Real>) + RoundUp(n, 4) * kStride * sizeof(T);
  }

  __device__ explicit LaneGroup(int n)
      : lane(threadIdx.x % kLanes),
        index(threadIdx.x / kLanes),
        band_(DynamicShared<BandRow<Real>>() + (index & -kBandStride) * kColumns +
              index % kBandStride),
        entries_(reinterpret_cast<T*>(DynamicShared<BandRow<Real>>() + 2 * kBandRows)) {}

  // Renumbers the rows of the matrix and of the band, so that row `count` becomes row 0.
  __device__ void MoveDown(int count) { band_ += count * kBandStride, entries_ += count * kStride; }

  __device__ T& EntryOfGroup(int group, int i, unsigned j) const {
    return entries_[i * kStride + (j % 4 / kLength * kWarpSize + group * kLanes + j / 4) * kLength +
                    j % kLength];
  }
  __device__ T& Entry(int i, int j) const { return EntryOfGroup(index, i, j); }
  __device__ BandRow<Real>& Band(int i) const { return band_[i * kBandStride]; }
  __device__ BandRow<Real>& Draft(int i) const { return band_[i * kBandStride + kBandRows]; }

  // This lane's part of a row, and the column of its `c`-th value.
  __device__ Quad<T> Row(int i) const { return QuadOf(threadIdx.x, i); }
  __device__ Quad<T> RowOfLane(int i, int other) const { return QuadOf(index * kLanes + other, i); }
  __device__ int Column(int c) const { return 4 * lane + c; }

  __device__ void SetRow(int i, const Quad<T>& row) const {
#pragma unroll
    for (int part = 0; part < 4 / kLength; ++part)
      ChunkOf(threadIdx.x, i, part) = Chunk<T>::Of([&](int c) { return row[part * kLength + c]; });
  }

  __device__ Quad<T> UnitRow(int j) const {
    return Quad<T>::Of([&](int c) { return T(Column(c) == j); });
  }

  __device__ Quad<T> Before(int j, const Quad<T>& row) const {
    return Quad<T>::Of([&](int c) { return Column(c) < j ? row[c] : T(0); });
  }

  __device__ T Broadcast(T x, int from_lane) const { return FromLane<kLanes>(x, from_lane); }
  __device__ T Element(const Quad<T>& row, int j) const { return Broadcast(row.Select(j), j / 4); }

  // The real part of x^H y.
  __device__ Real Dot(const Quad<T>& x, const Quad<T>& y) const {
    Real sum = 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) sum += Inner(x[c], y[c]);
    return SumOverLanes<kLanes>(sum);
  }

  // Makes each entry `combine(entry, its mirror, row - column)`. Two lanes trade squares of 4 x 4.
  template <typename Combine>
  __device__ void Mirror(int n, Combine combine) const {
    __syncwarp();
#pragma unroll 1
    for (int distance = 0; distance < kLanes; ++distance) {
      const int partner = lane ^ distance;
      const bool exists = 4 * max(lane, partner) < n;
      Quad<T> mirrored[4];
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (exists) mirrored[c] = RowOfLane(Column(c), partner);
      }
      __syncwarp();
#pragma unroll
      for (int r = 0; r < 4 && exists; ++r) {
        const int i = 4 * partner + r;
        const Quad<T> own = Row(i);
        SetRow(i,
               Quad<T>::Of([&](int c) { return combine(own[c], mirrored[c][r], i - Column(c)); }));
      }
    }
    __syncwarp();
  }

  __device__ void Transpose(int n) const {
    Mirror(n, [](T, T mirrored, int) { return mirrored; });
  }

  const int lane, index;

 private:
  static constexpr int kLength = kChunkLength<T>;
  static constexpr int kStride = kGroups * kColumns, kBandRows = kGroups * kColumns;
  // The bands of half a warp's groups are interleaved, so a row for each lane covers the banks.
  static constexpr int kBandStride = kGroups / 2;

  __device__ Chunk<T>& ChunkOf(int thread, int i, int part) const {
    return ChunkAt(entries_ + i * kStride + (part * kWarpSize + thread) * kLength);
  }

  __device__ Quad<T> QuadOf(int thread, int i) const {
    Chunk<T> chunks[4 / kLength];
#pragma unroll
    for (int part = 0; part < 4 / kLength; ++part) chunks[part] = ChunkOf(thread, i, part);
    return Quad<T>::Of([&](int c) { return chunks[c / kLength][c % kLength]; });
  }

  BandRow<Real>* band_;
  T* entries_;
};

}  // namespace jax_ops::linalg
