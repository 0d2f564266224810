// The implicit QL method on a lane group's band. Every lane follows the scalar recurrence and
// rotates its own columns. The groups of a warp start each sweep together.

#pragma once

#include <cstdint>

#include "linalg/lane_group.cuh"

namespace jax_ops::linalg::tridiagonal {

// Makes the draft the band, less the off-diagonal entries that no longer matter. Returns a bit for
// each that does.
template <typename T, int kLanes>
__device__ uint64_t FindCouplings(const LaneGroup<T, kLanes>& group, int n) {
  using Real = RealOf<T>;
  __syncwarp();
  BandRow<Real> rows[4];
  Real next_diagonals[4];
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const int i = r * kLanes + group.lane;
    rows[r] = group.Draft(min(i, n - 1));
    next_diagonals[r] = group.Draft(min(i + 1, n - 1)).diagonal;
  }
  uint64_t couplings = 0;
  __syncwarp();
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const int i = r * kLanes + group.lane;
    const auto [diagonal, off] = rows[r];
    const bool matters = i + 1 < n && IsCoupled(diagonal, off, next_diagonals[r]);
    if (i < n) group.Band(i) = group.Draft(i) = {diagonal, matters ? off : Real(0)};
    const uint32_t votes = __ballot_sync(kWholeWarp, matters) >> group.index * kLanes;
    couplings |= uint64_t{votes & ((1u << kLanes) - 1)} << r * kLanes;
  }
  __syncwarp();
  return couplings;
}

// The eigenvalue of the leading 2 x 2 block that is nearer its first entry.
template <typename Real>
__device__ Real WilkinsonShift(BandRow<Real> top, Real next_diagonal) {
  const Real half_gap = Real(0.5) * (next_diagonal - top.diagonal);
  const Real square = half_gap * half_gap + top.off * top.off;
  return top.diagonal -
         top.off * top.off *
             Reciprocal(half_gap + std::copysign(square * InverseSqrt(square), half_gap));
}

// Chases one bulge from row `last` up to row `first`. The new band is drafted beside the old one,
// so the loop needs no barrier.
template <bool kVectors, typename T, int kLanes>
__device__ void Sweep(const LaneGroup<T, kLanes>& group, int first, int last) {
  using Real = RealOf<T>;
  Real below = group.Band(last).diagonal;
  Real g = below - WilkinsonShift(group.Band(first), group.Band(first + 1).diagonal);
  Real sine = 1, cosine = 1;
  LaneGroup<T, kLanes> here = group;
  here.MoveDown(last - 1);
  int left = last - first;
  Quad<T> carried = group.Row(last), upper;
  const auto find_rotation = [&](BandRow<Real> row) {
    upper = here.Row(0);
    const Real bulge = sine * row.off, b = cosine * row.off;
    g += std::copysign(Traits<Real>::kNudge, g);
    const Real square = fma(g, g, bulge * bulge), inverse_radius = InverseSqrt(square);
    const Real r = fma(b + b, g, (row.diagonal - below) * bulge) * inverse_radius;
    sine = bulge * inverse_radius, cosine = g * inverse_radius;
    const BandRow<Real> done{fma(sine, r, below), square * inverse_radius};
    if (group.lane == 0) here.Draft(1) = done;
    below = fma(-sine, r, row.diagonal);
    g = fma(cosine, r, -b);
    --left;
    here.MoveDown(-1);
  };
  const auto rotate_rows = [&] {
    if constexpr (kVectors) {
      here.SetRow(2, Quad<T>::Of([&](int c) { return sine * upper[c] + cosine * carried[c]; }));
      carried = Quad<T>::Of([&](int c) { return cosine * upper[c] - sine * carried[c]; });
    }
  };
  // Finding a rotation is a chain of waits, which the previous one's work on the rows fills.
  const auto step = [&] {
    const BandRow<Real> row = here.Band(0);
    rotate_rows();
    find_rotation(row);
  };
  find_rotation(here.Band(0));
  // The compiler's own unrolling would take odd steps first, while the other groups wait.
#pragma unroll 1
  while (left > 0) {
    step();
    if (left == 0) break;
    step();
  }
  rotate_rows();
  if (group.lane == 0) group.Draft(first) = {below, g}, group.Draft(last).off = 0;
  if constexpr (kVectors) group.SetRow(first, carried);
}

// Takes the draft, leaves its eigenvalues on the band's diagonal, unsorted, and applies the
// rotations to the matrix's rows. Returns whether it converged. `n` may differ between the groups.
template <bool kVectors, typename T, int kLanes>
__device__ bool Diagonalize(const LaneGroup<T, kLanes>& group, int n, int most_iterations) {
  const int most_sweeps = min(30 * 4 * kLanes, most_iterations);
  for (int sweep = 0;; ++sweep) {
    const uint64_t couplings = FindCouplings(group, n);
    if (sweep == most_sweeps || !__any_sync(kWholeWarp, couplings != 0)) return couplings == 0;
    if (couplings == 0) continue;
    const int first = __ffsll(couplings) - 1;
    Sweep<kVectors>(group, first, first + __ffsll(~(couplings >> first)) - 1);
  }
}

}  // namespace jax_ops::linalg::tridiagonal
