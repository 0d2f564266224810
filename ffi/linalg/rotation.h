// The plane rotation of Jacobi's method.

#pragma once

#include <cmath>

#include "linalg/scalar.h"

namespace jax_ops::linalg {

// Makes [[first, conj(off)], [off, second]] diagonal: first loses `shift`, and second gains it.
template <typename T>
struct Rotation {
  using Real = RealOf<T>;

  Real shift = 0, cosine = 1;
  T sine = T(0);

  Rotation() = default;

  JAX_OPS_PORTABLE Rotation(Real first, T off, Real second) {
    const Real half_gap = Real(0.5) * (second - first);
    const Real square = half_gap * half_gap + Square(off);
    const Real radius = square * InverseSqrt(square);
    const T tangent = off * Reciprocal(half_gap + std::copysign(radius, half_gap));
    shift = Inner(tangent, off);
    cosine = InverseSqrt(Real(1) + Square(tangent));
    sine = tangent * cosine;
  }

  // Turns two entries of a row.
  JAX_OPS_PORTABLE void Turn(T& x, T& y) const {
    const T turned = cosine * x - sine * y;
    y = Conj(sine) * x + cosine * y;
    x = turned;
  }
};

}  // namespace jax_ops::linalg
