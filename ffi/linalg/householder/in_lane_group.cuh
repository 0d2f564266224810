// Householder reduction of a lane group's matrix. Every lane touches its own columns alone.

#pragma once

#include "linalg/householder/reflector.h"
#include "linalg/lane_group.cuh"

namespace jax_ops::linalg::householder {

// The sum of u_j times row j, for a u that is zero from column `rows` on.
template <typename T, int kLanes>
__device__ Quad<T> CombineRows(const LaneGroup<T, kLanes>& group, int rows, const Quad<T>& u) {
  Quad<T> sum{};
  for (int j = 0; j < rows; j += 4) {
#pragma unroll
    for (int c = 0; c < 4; ++c) sum.AddMultiple(group.Broadcast(u[c], j / 4), group.Row(j + c));
  }
  return sum;
}

// Calls `update(row, from_lane, c)` on the first `rows` rows, rounded up to four. Row j comes with
// the place of element j in a vector.
template <typename T, int kLanes, typename Update>
__device__ void UpdateRows(const LaneGroup<T, kLanes>& group, int rows, Update update) {
  for (int j = 0; j < rows; j += 4) {
    Quad<T> held[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) held[c] = group.Row(j + c);
#pragma unroll
    for (int c = 0; c < 4; ++c) update(held[c], j / 4, c);
#pragma unroll
    for (int c = 0; c < 4; ++c) group.SetRow(j + c, held[c]);
  }
}

// Drafts the real band of A, whose columns are the group's rows. Row k is left holding the
// reflector that cleared it, with tau on the diagonal. Returns the phases that made the band real.
template <typename T, int kLanes>
__device__ Quad<T> Tridiagonalize(const LaneGroup<T, kLanes>& group, int n) {
  using Real = RealOf<T>;
  Real off = 0;
  T phase = T(1);
  Quad<T> phases = Quad<T>::Of([&](int) { return phase; });
  for (int k = n - 1;; --k) {
    const Quad<T> row = group.Row(k);
    const Real diagonal = Re(group.Element(row, k));
    if (group.lane == 0) group.Draft(k) = {diagonal, off};
    if (k == 0) return phases;

    const Quad<T> tail = group.Before(k - 1, row);
    const Reflector<T> reflector(group.Element(row, k - 1), group.Dot(tail, tail));
    if constexpr (kIsComplex<T>) {
      const Polar<T> beta(reflector.beta);
      off = beta.length, phase = Polar<T>(phase * beta.phase).phase;
      phases = Quad<T>::Of([&](int c) { return group.Column(c) == k - 1 ? phase : phases[c]; });
    } else {
      off = reflector.beta;
    }
    Quad<T> u = group.UnitRow(k - 1);
    u.AddMultiple(reflector.scale, tail);
    const Quad<T> product = group.Before(k, CombineRows(group, k, u));
    Quad<T> w = Quad<T>::Of([&](int c) { return product[c] * reflector.tau; });
    w.AddMultiple(Real(-0.5) * reflector.tau * group.Dot(u, w), u);
    UpdateRows(group, k, [&](Quad<T>& target, int from_lane, int c) {
      target.AddMultiple(-Conj(group.Broadcast(u[c], from_lane)), w);
      target.AddMultiple(-Conj(group.Broadcast(w[c], from_lane)), u);
    });
    u.AddMultiple(reflector.tau, group.UnitRow(k));
    group.SetRow(k, u);
  }
}

// Replaces the reflectors by the rows of the Q for which A = Q T Q^H.
template <typename T, int kLanes>
__device__ void MultiplyReflectors(const LaneGroup<T, kLanes>& group, int n,
                                   const Quad<T>& phases) {
  const auto start_row = [&](int k) {
    group.SetRow(k, Quad<T>::Of([&](int c) { return group.Column(c) == k ? phases[c] : T(0); }));
  };
  start_row(0);
  for (int k = 1; k < n; ++k) {
    const Quad<T> stored = group.Row(k), u = group.Before(k, stored);
    start_row(k);
    const RealOf<T> tau = Re(group.Element(stored, k));
    const Quad<T> sum = CombineRows(group, k, Quad<T>::Of([&](int c) { return Conj(u[c]); }));
    const auto change = Quad<T>::Of([&](int c) { return sum[c] * -tau; });
    UpdateRows(group, k, [&](Quad<T>& target, int from_lane, int c) {
      target.AddMultiple(group.Broadcast(u[c], from_lane), change);
    });
  }
}

}  // namespace jax_ops::linalg::householder
