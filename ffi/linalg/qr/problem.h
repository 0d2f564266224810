// The parameters of one QR call.

#pragma once

#include <algorithm>
#include <cstdint>

#include "linalg/scalar.h"

namespace jax_ops::linalg::qr {

inline constexpr int kLongestSide = 1 << 22;
inline constexpr int64_t kMostReals = int64_t{1} << 32;  // In A or Q, with m rounded up to quads.

struct Shape {
  int m, n;
  int q_columns;  // 0 for R alone, else Rank() or m.

  // The number of reflectors.
  JAX_OPS_PORTABLE int Rank() const { return std::min(m, n); }
  JAX_OPS_PORTABLE int RRows() const { return std::max(Rank(), q_columns); }

  // Q takes the place of A, so this many columns hold either.
  JAX_OPS_PORTABLE int Columns() const { return std::max(n, q_columns); }
};

template <typename T>
struct Problem : Shape {
  const T* a;  // [batch, m, n]
  T* q;        // [batch, m, q_columns]
  T* r;        // [batch, RRows(), n]
  int64_t batch;

  JAX_OPS_PORTABLE Problem Slice(int64_t start, int64_t length) const {
    Problem part = *this;
    part.a += start * m * n, part.q += start * m * q_columns, part.r += start * RRows() * n;
    part.batch = length < batch - start ? length : batch - start;
    return part;
  }
};

}  // namespace jax_ops::linalg::qr
