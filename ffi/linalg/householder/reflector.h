// Householder's reflections.

#pragma once

#include "linalg/scalar.h"

namespace jax_ops::linalg::householder {

// I - tau u u^H, which maps (tail, pivot) to (0, beta), with u = (tail * scale, 1). A real tau
// keeps it Hermitian, at the price of a complex beta.
template <typename T>
struct Reflector {
  using Real = RealOf<T>;

  T beta, scale;
  Real tau;

  JAX_OPS_PORTABLE Reflector(T pivot, Real tail_square) {
    const Polar<T> polar(pivot);
    // A complex pivot that counts as zero must do so throughout, or the reflection is not unitary.
    const Real square = (kIsComplex<T> && polar.length == 0 ? 0 : Square(pivot)) + tail_square;
    const Real inverse_norm = InverseSqrt(square), norm = square * inverse_norm;
    const bool needed = tail_square > kNegligibleSquare<Real>;
    beta = needed ? polar.phase * -norm : pivot;
    const T inverse_gap = Conj(polar.phase) * Reciprocal(polar.length + norm);
    scale = needed ? inverse_gap : T(0);
    tau = needed ? Real(1) + polar.length * inverse_norm : Real(0);
  }
};

// LAPACK's I - tau u u^H, whose adjoint maps (pivot, tail) to (beta, 0), with u = (1, tail *
// scale). A complex tau makes beta real.
template <typename T>
struct RealingReflector {
  using Real = RealOf<T>;

  T tau, scale;
  Real beta;

  RealingReflector() = default;

  JAX_OPS_PORTABLE RealingReflector(T pivot, Real tail_square) {
    const Real square = Square(pivot) + tail_square;
    const Real inverse_beta = -std::copysign(InverseSqrt(square), Re(pivot));
    const bool needed = square > kNegligibleSquare<Real> && (tail_square > 0 || Im(pivot) != 0);
    beta = needed ? square * inverse_beta : Re(pivot);
    tau = needed ? T(1) - pivot * inverse_beta : T(0);
    const Real inverse_size = Reciprocal(kIsComplex<T> ? Square(tau) : Re(tau));
    scale = needed ? (kIsComplex<T> ? Conj(tau) : T(1)) * (-inverse_beta * inverse_size) : T(0);
  }

  // u^H x, from x's entry beside the pivot and tail^H (the rest of x).
  JAX_OPS_PORTABLE T Project(T head, T tail_product) const {
    return MultiplyAdd(Conj(scale), tail_product, head);
  }
};

}  // namespace jax_ops::linalg::householder
