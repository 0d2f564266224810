// The buffer checks that eigh's handlers share.

#pragma once

#include <cstdint>
#include <string>

#include "linalg/eigh/problem.h"
#include "linalg/handlers.h"

namespace jax_ops::linalg::eigh {

// Checks the buffers and calls `solve` with their Problem. The eigenpairs wanted are as many as
// `values` holds, from the `first`. An empty `vectors` asks for eigenvalues alone.
template <bool kTinyOnly, typename Solve>
ffi::Error WithProblem(const ffi::AnyBuffer& a, const ffi::AnyBuffer& values,
                       const ffi::AnyBuffer& vectors, int32_t triangle, int32_t first,
                       Solve&& solve) {
  const auto dims = a.dimensions();
  if (dims.size() < 2 || dims.back() != dims[dims.size() - 2]) {
    return BadOperand("eigh", "a", "must have the shape [..., n, n]");
  }
  if (triangle < 0 || triangle > static_cast<int32_t>(Triangle::kUpper)) {
    return BadOperand("eigh", "triangle", "must be 0, 1 or 2");
  }
  const int64_t n = dims.back(), batch = FoldLeadingAxes(a, 2);
  const int64_t count = values.dimensions().size() ? values.dimensions().back() : 1;
  const bool with_vectors = vectors.element_count() > 0;

  return WithScalar("eigh", a, [&]<typename T>() {
    JAX_OPS_RETURN_IF_ERROR(CheckBuffer("eigh", "values", values, kRealDtype<T>, batch * count));
    JAX_OPS_RETURN_IF_ERROR(CheckBuffer("eigh", "vectors", vectors, a.element_type(),
                                        with_vectors ? batch * n * count : 0));
    if (const int limit = kTinyOnly ? Traits<T>::kTinyLimit : Traits<T>::kLimit; n > limit) {
      return BadOperand("eigh", "a", "has more than " + std::to_string(limit) + " rows");
    }
    if (first < 0 || first + count > n || (count < n && n <= Traits<T>::kSmallLimit)) {
      return BadOperand("eigh", "values", "is no subset that the kernels can find");
    }
    if (batch * count == 0) return ffi::Error::Success();
    return solve(Problem<T>{static_cast<const T*>(a.untyped_data()),
                            static_cast<RealOf<T>*>(values.untyped_data()),
                            with_vectors ? static_cast<T*>(vectors.untyped_data()) : nullptr, batch,
                            static_cast<int>(n), first, static_cast<int>(count),
                            static_cast<Triangle>(triangle), MostIterations()});
  });
}

}  // namespace jax_ops::linalg::eigh
