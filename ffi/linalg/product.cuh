// Complex products as real ones.
//
// Read as reals, the left operand and the result are twice as wide. The right one also becomes
// twice as tall: each of its rows is followed by that row times i. Transposed, that is its adjoint.

#pragma once

#include "common/product.cuh"
#include "linalg/scalar.h"

namespace jax_ops::linalg {

template <typename Real>
struct RowsAndTheirTurns {
  MatrixView<Real> rows;

  struct Fetched {
    Chunk<Real> parts;
    bool is_turned;
  };

  __device__ Fetched Fetch(int row, int column) const {
    return {rows.Fetch(row >> 1, column), (row & 1) != 0};
  }

  __device__ static Chunk<Real> Entries(const Fetched& x) {
    return Chunk<Real>::Of([&](int c) {
      return !x.is_turned ? x.parts[c] : c % 2 ? x.parts[c ^ 1] : -x.parts[c ^ 1];
    });
  }
};

template <typename T>
using RightOperand =
    std::conditional_t<kIsComplex<T>, RowsAndTheirTurns<RealOf<T>>, MatrixView<RealOf<T>>>;

template <typename T>
__device__ MatrixView<RealOf<T>> AsReals(MatrixView<T> view) {
  return {reinterpret_cast<RealOf<T>*>(view.first), kParts<T> * view.stride};
}

// A Product of plain matrices of T: left right, or left right^H if kRightTransposed.
template <typename T, bool RightTransposed, bool Accumulates>
struct PlainProduct {
  using View = MatrixView<RealOf<T>>;
  static constexpr bool kRightTransposed = RightTransposed, kAccumulates = Accumulates;
  static constexpr bool kNeedsShortSums = false;

  int rows, columns, depth;
  View left;
  RightOperand<T> right;
  View result;

  __device__ PlainProduct(int rows, int columns, int depth, MatrixView<T> left, MatrixView<T> right,
                          MatrixView<T> result)
      : rows(rows),
        columns(kParts<T> * columns),
        depth(kParts<T> * depth),
        left(AsReals(left)),
        right{AsReals(right)},
        result(AsReals(result)) {}
};

}  // namespace jax_ops::linalg
