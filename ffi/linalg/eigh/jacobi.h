// The tiny solver: cyclic Jacobi on one matrix held in registers. The CPU and the GPU share it.

#pragma once

#include <cmath>

#include "linalg/eigh/problem.h"
#include "linalg/peak.h"
#include "linalg/rotation.h"
#include "linalg/scaling.h"

namespace jax_ops::linalg::eigh {

// Every loop has constant bounds and is unrolled, which keeps the arrays in registers.
template <typename T, int N, bool kVectors>
class Jacobi {
 public:
  using Real = RealOf<T>;

  // Reads all of `a` before it writes, so the results may overwrite it.
  JAX_OPS_PORTABLE void Solve(const T* a, Triangle triangle, int most_iterations, Real* values,
                              T* vectors) {
    const Scaling<Real> scaling = Load(a, triangle);
    bool converged = IsDiagonal();
#pragma unroll 1
    for (int sweep = 0; sweep < kMaxSweeps && sweep < most_iterations && !converged; ++sweep) {
      Sweep();
      converged = IsDiagonal();
    }
    const bool solved = converged && scaling.finite();
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const int rank = Rank(j);
      values[rank] = solved ? scaling.Undo(Diagonal(j)) : kNaN<Real>;
      if constexpr (kVectors) StoreVector(j, solved, vectors + rank);
    }
  }

 private:
  static constexpr int kMaxSweeps = 30;

  JAX_OPS_PORTABLE Real Diagonal(int i) const { return Re(a_[i][i]); }
  JAX_OPS_PORTABLE T Get(int i, int j) const { return i > j ? a_[i][j] : Conj(a_[j][i]); }
  JAX_OPS_PORTABLE void Set(int i, int j, T x) { i > j ? a_[i][j] = x : a_[j][i] = Conj(x); }

  JAX_OPS_PORTABLE Scaling<Real> Load(const T* a, Triangle triangle) {
    Real largest = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        a_[i][j] = LowerEntry(a[i * N + j], a[j * N + i], i == j, triangle);
        const Real magnitude = Magnitude(a_[i][j]);
        largest = magnitude > largest ? magnitude : largest;
      }
    }
    const Scaling<Real> scaling(largest);
#pragma unroll
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if (j <= i) a_[i][j] = scaling.Apply(a_[i][j]);
        v_[i][j] = T(i == j);
      }
    }
    return scaling;
  }

  // Judged against its own diagonal entries, so small eigenvalues of graded matrices survive.
  JAX_OPS_PORTABLE bool Matters(int p, int q) const {
    constexpr Real kRelative = kEps<Real> * kEps<Real> / 4;
    return Square(a_[q][p]) >
           kRelative * std::abs(Diagonal(p) * Diagonal(q)) + kNegligibleSquare<Real>;
  }

  JAX_OPS_PORTABLE bool IsDiagonal() const {
    bool diagonal = true;
#pragma unroll
    for (int q = 1; q < N; ++q) {
#pragma unroll
      for (int p = 0; p < q; ++p) diagonal &= !Matters(p, q);
    }
    return diagonal;
  }

  JAX_OPS_PORTABLE void Sweep() {
#pragma unroll
    for (int p = 0; p < N; ++p) {
#pragma unroll
      for (int q = p + 1; q < N; ++q) {
        if (Matters(p, q)) Rotate(p, q);
      }
    }
  }

  JAX_OPS_PORTABLE void Rotate(int p, int q) {
    const Rotation<T> rotation(Diagonal(p), a_[q][p], Diagonal(q));
    a_[p][p] = Diagonal(p) - rotation.shift;
    a_[q][q] = Diagonal(q) + rotation.shift;
    a_[q][p] = T(0);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (k != p && k != q) {
        T x = Get(k, p), y = Get(k, q);
        rotation.Turn(x, y);
        Set(k, p, x), Set(k, q, y);
      }
      if constexpr (kVectors) rotation.Turn(v_[k][p], v_[k][q]);
    }
  }

  JAX_OPS_PORTABLE int Rank(int j) const {
    int rank = 0;
#pragma unroll
    for (int k = 0; k < N; ++k)
      rank += k < j ? Diagonal(k) <= Diagonal(j) : Diagonal(k) < Diagonal(j);
    return rank;
  }

  JAX_OPS_PORTABLE void StoreVector(int j, bool solved, T* column) {
    Real square = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) square += Square(v_[i][j]);
    const Real inverse_norm = InverseSqrt(square);
    Peak<T> peak;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      v_[i][j] = v_[i][j] * inverse_norm;
      peak.Offer(v_[i][j], i);
    }
    const Orientation<T> orientation = peak.Orient(solved);
#pragma unroll
    for (int i = 0; i < N; ++i) column[i * N] = orientation.Apply(v_[i][j], i);
  }

  T a_[N][N];  // Only the lower triangle is used.
  T v_[N][N];
};

}  // namespace jax_ops::linalg::eigh
