// Householder's reflection.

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

}  // namespace jax_ops::linalg::householder
