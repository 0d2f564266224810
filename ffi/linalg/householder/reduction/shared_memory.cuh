// What a block of the reduction keeps in shared memory.

#pragma once

#include <cstddef>
#include <cstdint>

#include "common/launch.cuh"
#include "linalg/householder/reduction/leg.h"
#include "linalg/householder/reduction/step.cuh"

namespace jax_ops::linalg::reduction {

// Offsets in shared memory, to which a lane need only add its own.
struct alignas(16) TilePlace {
  int top, left;              // Of the vectors for the tile's rows and columns.
  int row_sums, column_sums;  // Of its two parts of A x.
};

template <typename Real>
struct alignas(2 * sizeof(Real)) Forms {
  Real form, square;

  __device__ void operator+=(const Forms& other) { form += other.form, square += other.square; }
};

template <typename Real>
__device__ Forms<Real> SumOfWarps(const Forms<Real> (&s)[kMaxWarps]) {
  static_assert(kMaxWarps == 8);
  const auto sum = [](Forms<Real> x, Forms<Real> y) { return x += y, x; };
  return sum(sum(sum(s[0], s[1]), sum(s[2], s[3])), sum(sum(s[4], s[5]), sum(s[6], s[7])));
}

template <typename T>
struct alignas(16) StepScalars {
  using Real = RealOf<T>;

  Forms<Real> warp_sums[kMaxWarps];
  Real totals[8];  // A lattice's StepSums.
  T pivots[2];     // As in the Handover.
  T last_product;
  T upper;  // With `diagonal`, the results of the previous step.
  Real diagonal;
  Real corner;
  uint64_t arrivals[2];  // A cluster's barriers.
};

template <typename T>
inline constexpr Format kFormat{kTileSide<T>,           Traits<T>::kRegisterTiles,
                                sizeof(Run<T>),         sizeof(VectorRuns<T>),
                                sizeof(StepScalars<T>), std::is_same_v<T, float>};

template <typename T>
struct SharedMemory {
  static constexpr int kVectors = sizeof(StepScalars<T>);

  const SharedLayout& layout;

  template <typename Item>
  __device__ static Item* At(int offset) {
    return reinterpret_cast<Item*>(DynamicShared<std::byte>() + offset);
  }

  __device__ StepScalars<T>& Scalars() const { return *At<StepScalars<T>>(0); }
  // Between the pass and the reflection, w holds A x.
  __device__ VectorRuns<T>* Vectors() const { return At<VectorRuns<T>>(kVectors); }
  __device__ Run<T>* LastRow() const { return At<Run<T>>(layout.row); }
};

// The sum of every `spacing`-th run in [begin, end), with four loads under way at a time.
template <typename Run>
__device__ Run SumRuns(const Run* runs, int begin, int end, int spacing) {
  Run sum{};
#pragma unroll 1
  for (int i = begin; i < end; i += 4 * spacing) {
    Run loaded[4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j == 0 || i + j * spacing < end) loaded[j] = runs[i + j * spacing];
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) sum += loaded[j];
  }
  return sum;
}

}  // namespace jax_ops::linalg::reduction
