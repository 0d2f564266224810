// The rule that fixes a vector's phase: its largest component, the first on ties, is positive.

#pragma once

#include <cmath>

#include "linalg/scalar.h"

namespace jax_ops::linalg {

// Turns the components of a unit vector so that they follow the rule.
template <typename T>
struct Orientation {
  T factor;
  int place;
  RealOf<T> height;

  JAX_OPS_PORTABLE T Apply(T component, int index) const {
    return kIsComplex<T> && index == place ? T(height) : component * factor;
  }
};

template <typename T>
class Peak {
 public:
  using Real = RealOf<T>;

  // Components must come in their order.
  JAX_OPS_PORTABLE void Offer(T component, int index) {
    const Real size = Size(component), best = Size(value_);
    runner_up_ = std::fmax(runner_up_, std::fmin(size, best));
    if (size > best) value_ = component, place_ = index;
  }

  // Takes in the search of other components.
  JAX_OPS_PORTABLE void Merge(const Peak& other) {
    const Real size = Size(other.value_), best = Size(value_);
    runner_up_ = std::fmax(std::fmax(runner_up_, other.runner_up_), std::fmin(size, best));
    if (size > best || (size == best && other.place_ < place_))
      value_ = other.value_, place_ = other.place_;
  }

  // Unless `solved`, every component becomes NaN.
  JAX_OPS_PORTABLE Orientation<T> Orient(bool solved) const {
    const Polar<T> polar(value_);
    // Turning a complex vector rounds its magnitudes, so the peak keeps a lead that outlasts that.
    const Real height = std::fmax(polar.length, std::sqrt(runner_up_) * (1 + 4 * kEps<Real>));
    return {solved ? Conj(polar.phase) : T(kNaN<Real>), place_, solved ? height : kNaN<Real>};
  }

 private:
  JAX_OPS_PORTABLE static Real Size(T x) { return kIsComplex<T> ? Square(x) : std::abs(Re(x)); }

  T value_ = T(0);
  int place_ = 0;
  Real runner_up_ = 0;
};

}  // namespace jax_ops::linalg
