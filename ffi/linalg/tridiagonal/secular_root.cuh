// One root of the secular equation, found by one thread or by a whole warp.

#pragma once

#include "common/warp.cuh"
#include "linalg/tridiagonal/merge.cuh"

namespace jax_ops::linalg::tridiagonal {

template <typename Real>
struct SideSum {
  Real value = 0, slope = 0;

  __device__ void operator+=(const SideSum& other) { value += other.value, slope += other.slope; }
};

// The terms before `left_end` and from `right_begin` on, each side from its far end, so that the
// small terms are added first. `pole(j)` gives pole j.
template <int kLanes, typename Real, typename Poles>
__device__ void SumSides(Poles pole, int count, int left_end, int right_begin, const Root<Real>& x,
                         SideSum<Real>& left, SideSum<Real>& right) {
  const auto add = [&](SideSum<Real>& sum, Pole<Real> term) {
    const Real inverse = Reciprocal(x.DistanceTo(term.at)), value = term.weight * inverse;
    sum.value += value;
    sum.slope += value * inverse;
  };
  const int lane = threadIdx.x % kLanes;
  left = right = {};
#pragma unroll 8
  for (int j = lane; j < left_end; j += kLanes) add(left, pole(j));
#pragma unroll 8
  for (int j = count - 1 - lane; j >= right_begin; j -= kLanes) add(right, pole(j));
  left = SumOverLanes<kLanes>(left), right = SumOverLanes<kLanes>(right);
}

// The x in (0, gap) where c - near / x + far / (gap - x) is zero, given b = c gap + near + far.
// Written in b, no step cancels.
__device__ inline double TwoPoleRoot(double b, double near, double far, double gap) {
  const double root = sqrt((b - 2 * near) * (b - 2 * near) + 4 * near * far);
  return gap * (b > 0 ? 2 * near : b - root) / (b > 0 ? b + root : 2 * (b - near - far));
}

// Finds the root above pole `index`, and returns whether it converged.
//
// x is the distance from the nearer of the two poles around it, and the function is mirrored to
// rise with x. Each step solves a model with only those two poles that matches the value and the
// slope (Li, "Solving secular equations stably and efficiently").
template <int kLanes, typename Real, typename Poles>
__device__ bool FindRoot(Poles pole, int count, int index, int most_steps, Root<Real>& root) {
  Real near = pole(index).weight, far = 0, gap = 0;
  if (index + 1 < count) {
    far = pole(index + 1).weight;
    gap = pole(index + 1).at - pole(index).at;
  } else {
    // The last root is within the total weight of its pole. A weightless pole stands beyond it.
    for (int j = threadIdx.x % kLanes; j < count; j += kLanes) gap += Real(2.5) * pole(j).weight;
    gap = SumOverLanes<kLanes>(gap);
  }
  Real x = gap / 2, low = 0, high = x, direction = 1;
  root = {pole(index).at, x};
  bool fixed_weight = false;
  double previous = 0;
  for (int step = 0; step < most_steps; ++step) {
    SideSum<Real> left, right;
    SumSides<kLanes>(pole, count, index, index + 2, root, left, right);
    const double rest = 1.0 + left.value + right.value, beyond = double{gap} - x;
    // The function times x (gap - x), which has its sign and needs no division.
    const auto evaluate = [&] { return (direction * rest * x - near) * beyond + double{far} * x; };
    if (step == 0 && index + 1 < count && evaluate() < 0) {
      direction = -1, root.origin = pole(index + 1).at;
      far = near, near = pole(index + 1).weight;
    }
    const double value = evaluate();
    (value < 0 ? low : high) = x;

    // The slope of the poles behind the origin goes to the origin or, if that was slow, across.
    if (value * previous > 0 && fabs(value) > 0.1 * fabs(previous) * x * beyond)
      fixed_weight = !fixed_weight;
    previous = value * Reciprocal(static_cast<Real>(x * beyond));
    const double behind = fixed_weight ? 0 : direction > 0 ? left.slope : right.slope;
    const double ahead = fixed_weight    ? left.slope + right.slope
                         : direction > 0 ? right.slope
                                         : left.slope;
    const double model_near = near + behind * x * x;
    const double b = (direction * rest + behind * x) * gap + model_near + far - ahead * beyond * x;
    const Real next = TwoPoleRoot(b, model_near, far + ahead * beyond * beyond, gap);

    const bool converged = std::abs(next - x) <= Traits<Real>::kLastStep * x;
    const bool in_noise = fabs(value) <= kEps<Real> * (1 - left.value + right.value) * x * beyond;
    const bool bracketed = next > low && next < high;
    if (converged || bracketed) {
      x = next;
    } else if (!in_noise) {
      x = low > 0 ? std::sqrt(low) * std::sqrt(high) : high / 16;
    }
    root.offset = direction * x;
    if (converged || in_noise || high - low <= 2 * kEps<Real> * high) return true;
  }
  return false;
}

}  // namespace jax_ops::linalg::tridiagonal
