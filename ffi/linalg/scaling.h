// Every solver works on its matrix scaled to entries near 1, where no sum of squares overflows.

#pragma once

#include <cmath>
#include <limits>

#include "linalg/scalar.h"

namespace jax_ops::linalg {

// The larger of the parts' magnitudes. NaN counts as infinite, so that a running maximum keeps it.
template <typename T>
JAX_OPS_PORTABLE RealOf<T> Magnitude(T x) {
  if constexpr (kIsComplex<T>) {
    return std::fmax(Magnitude(x.re), Magnitude(x.im));
  } else {
    return x == x ? std::abs(x) : kInfinity<T>;
  }
}

// The power of two that brings a matrix's largest magnitude near 1. Scaling by it is exact.
template <typename Real>
class Scaling {
 public:
  JAX_OPS_PORTABLE explicit Scaling(Real largest) : finite_(largest < kInfinity<Real>) {
    constexpr int kMost = std::numeric_limits<Real>::max_exponent - 2;
    int exponent = 0;
    if (finite_) std::frexp(largest, &exponent);
    exponent = exponent < -kMost ? -kMost : exponent > kMost ? kMost : exponent;
    down_ = std::ldexp(Real(1), -exponent);
    up_ = std::ldexp(Real(1), exponent);
  }

  JAX_OPS_PORTABLE bool finite() const { return finite_; }

  // A matrix that is not finite is solved as zero, so no solver ever meets a NaN.
  template <typename T>
  JAX_OPS_PORTABLE T Apply(T entry) const {
    return finite_ ? entry * down_ : T(0);
  }

  template <typename T>
  JAX_OPS_PORTABLE T Undo(T result) const {
    return result * up_;
  }

 private:
  bool finite_;
  Real down_, up_;
};

}  // namespace jax_ops::linalg
