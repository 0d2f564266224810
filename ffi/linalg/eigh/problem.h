// The parameters of one eigh call.

#pragma once

#include <cstdint>

#include "linalg/scalar.h"

namespace jax_ops::linalg::eigh {

// Which part of the input defines the Hermitian matrix.
enum class Triangle : int32_t { kBoth = 0, kLower = 1, kUpper = 2 };

template <typename T>
struct Problem {
  const T* a;         // [batch, n, n]
  RealOf<T>* values;  // [batch, count]
  T* vectors;         // [batch, n, count], eigenvectors in columns; null for eigenvalues alone
  int64_t batch;
  int n;
  int first, count;  // The eigenpairs wanted. Up to the traits' kSmallLimit, that must be all.
  Triangle triangle;
  int most_iterations;  // Lowers the limits of the iterative steps.

  JAX_OPS_PORTABLE Problem Slice(int64_t start, int64_t length) const {
    Problem part = *this;
    part.a += start * n * n, part.values += start * count;
    if (vectors) part.vectors += start * n * count;
    part.batch = length < batch - start ? length : batch - start;
    return part;
  }
};

// The entry on or below the diagonal that a mirrored pair of input entries stands for.
template <typename T>
JAX_OPS_PORTABLE T LowerEntry(T lower, T upper, bool is_diagonal, Triangle triangle) {
  using Real = RealOf<T>;
  const auto choose = [&](Real below, Real above) {
    if (triangle == Triangle::kUpper) return above;
    if (triangle == Triangle::kLower || below == above) return below;
    return Real(0.5) * below + Real(0.5) * above;
  };
  const bool ignores_im = is_diagonal && triangle != Triangle::kBoth;
  return FromParts<T>(choose(Re(lower), Re(upper)), ignores_im ? 0 : choose(Im(lower), -Im(upper)));
}

}  // namespace jax_ops::linalg::eigh
