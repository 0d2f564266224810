// What differs between the four scalar types, and the arithmetic that is written once for all.

#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "common/portable.h"
#include "linalg/complex.h"

namespace jax_ops::linalg {

using Complex64 = Complex<float>;
using Complex128 = Complex<double>;

template <typename T>
struct Traits;

template <>
struct Traits<float> {
  using Real = float;
  static constexpr char kName[] = "float32";

  // The largest matrices for a thread, for a group of lanes, and for any kernel.
  static constexpr int kTinyLimit = 8, kSmallLimit = 48, kLimit = 16384;

  // The side of the tiles that a warp works on, and how many of them it holds in registers.
  static constexpr int kTileSide = 32, kRegisterTiles = 5;

  // The reflectors that are applied together, whose Gram matrix must fit in shared memory. Up to
  // the limit on n half as many are, which wastes less work and loses less orthogonality.
  static constexpr int kPanelRows = 128, kHalfPanelLimit = 0;

  // The largest matrix whose singular values Jacobi's method finds.
  static constexpr int kJacobiLimit = 64;

  // The rest is for real types alone.
  using Bits = uint32_t;

  // In a scaled matrix, sums of squares below this are dropped. They are far under the rounding
  // error, and what remains can be squared without underflow.
  static constexpr float kNegligibleSquare = 0x1p-90f;

  // Keeps a rotation's radius from underflowing, and is far below what counts as coupled.
  static constexpr float kNudge = 0x1p-50f;

  // After a quadratically convergent step of this relative length, less than an ulp is left.
  static constexpr float kLastStep = 0x1p-13f;

  // The largest leaf of divide and conquer.
  static constexpr int kLeafLimit = 32;
};

template <>
struct Traits<double> {
  using Real = double;
  static constexpr char kName[] = "float64";
  static constexpr int kTinyLimit = 8, kSmallLimit = 32, kLimit = 16384;
  static constexpr int kTileSide = 16, kRegisterTiles = 10;
  static constexpr int kPanelRows = 64, kHalfPanelLimit = 0;
  static constexpr int kJacobiLimit = 48;

  using Bits = uint64_t;
  static constexpr double kNegligibleSquare = 0x1p-400, kNudge = 0x1p-200, kLastStep = 0x1p-28;
  static constexpr int kLeafLimit = 16;
};

template <>
struct Traits<Complex64> {
  using Real = float;
  static constexpr char kName[] = "complex64";
  static constexpr int kTinyLimit = 4, kSmallLimit = 32, kLimit = 8192;
  static constexpr int kTileSide = 16, kRegisterTiles = 10;
  static constexpr int kPanelRows = 64, kHalfPanelLimit = 256;
  static constexpr int kJacobiLimit = 48;
};

template <>
struct Traits<Complex128> {
  using Real = double;
  static constexpr char kName[] = "complex128";
  static constexpr int kTinyLimit = 4, kSmallLimit = 32, kLimit = 8192;
  static constexpr int kTileSide = 16, kRegisterTiles = 4;
  static constexpr int kPanelRows = 64, kHalfPanelLimit = 256;
  static constexpr int kJacobiLimit = 32;
};

// For explicit instantiations, which only a macro can repeat.
#define JAX_OPS_FOR_EACH_REAL(X) X(float) X(double)
#define JAX_OPS_FOR_EACH_COMPLEX(X) X(Complex64) X(Complex128)
#define JAX_OPS_FOR_EACH_SCALAR(X) JAX_OPS_FOR_EACH_REAL(X) JAX_OPS_FOR_EACH_COMPLEX(X)

template <typename T>
using RealOf = typename Traits<T>::Real;

template <typename T>
inline constexpr bool kIsComplex = !std::is_same_v<T, RealOf<T>>;

// The reals in a scalar.
template <typename T>
inline constexpr int kParts = kIsComplex<T> ? 2 : 1;

template <typename Real>
inline constexpr Real kEps = std::numeric_limits<Real>::epsilon();
template <typename Real>
inline constexpr Real kNaN = std::numeric_limits<Real>::quiet_NaN();
template <typename Real>
inline constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
template <typename Real>
inline constexpr Real kNegligibleSquare = Traits<Real>::kNegligibleSquare;

template <typename T>
JAX_OPS_PORTABLE RealOf<T> Re(T x) {
  if constexpr (kIsComplex<T>) {
    return x.re;
  } else {
    return x;
  }
}

template <typename T>
JAX_OPS_PORTABLE RealOf<T> Im(T x) {
  if constexpr (kIsComplex<T>) {
    return x.im;
  } else {
    return 0;
  }
}

// A real type drops `im`.
template <typename T>
JAX_OPS_PORTABLE T FromParts(RealOf<T> re, RealOf<T> im) {
  if constexpr (kIsComplex<T>) {
    return {re, im};
  } else {
    return re;
  }
}

template <typename T>
JAX_OPS_PORTABLE T Conj(T x) {
  return FromParts<T>(Re(x), -Im(x));
}

// The real part of conj(x) y.
template <typename T>
JAX_OPS_PORTABLE RealOf<T> Inner(T x, T y) {
  if constexpr (kIsComplex<T>) {
    return x.re * y.re + x.im * y.im;
  } else {
    return x * y;
  }
}

template <typename T>
JAX_OPS_PORTABLE RealOf<T> Square(T x) {
  return Inner(x, x);
}

// Within an ulp or two on the device, for a normal x.
template <typename Real>
JAX_OPS_PORTABLE Real Reciprocal(Real x) {
#ifdef __CUDA_ARCH__
  Real y;
  if constexpr (sizeof(Real) == 4) {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
  } else {
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(y) : "d"(x));
    const double error = fma(-x, y, 1.0);
    return fma(y, fma(error, error, error), y);
  }
#else
  return Real(1) / x;
#endif
}

// Rounded almost correctly, for a normal x: a biased one would make rotations drift from
// orthogonality.
template <typename Real>
JAX_OPS_PORTABLE Real InverseSqrt(Real x) {
#ifdef __CUDA_ARCH__
  Real y;
  if constexpr (sizeof(Real) == 4) {
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return fmaf(0.5f * y, fmaf(-x * y, y, 1.0f), y);
  } else {
    asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(y) : "d"(x));
    const double error = fma(-x, y * y, 1.0);
    return fma(y * error, fma(error, 0.375, 0.5), y);
  }
#else
  return Real(1) / std::sqrt(x);
#endif
}

// An entry of a scaled matrix as phase * length. A negligible complex one counts as zero.
template <typename T>
struct Polar {
  T phase;
  RealOf<T> length;

  JAX_OPS_PORTABLE explicit Polar(T x) {
    if constexpr (kIsComplex<T>) {
      const RealOf<T> square = Square(x), inverse = InverseSqrt(square);
      const bool matters = square > kNegligibleSquare<RealOf<T>>;
      phase = matters ? x * inverse : T(1);
      length = matters ? square * inverse : 0;
    } else {
      phase = std::copysign(T(1), x), length = std::abs(x);
    }
  }
};

// Whether an off-diagonal entry of a scaled matrix matters beside its two diagonal entries.
template <typename T>
JAX_OPS_PORTABLE bool IsCoupled(RealOf<T> first, T off, RealOf<T> second) {
  constexpr RealOf<T> kRelative = kEps<RealOf<T>> * kEps<RealOf<T>> / 4;
  return Square(off) > kRelative * std::abs(first * second) + kRelative / 4096;
}

}  // namespace jax_ops::linalg
