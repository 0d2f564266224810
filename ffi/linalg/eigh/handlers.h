// eigh's FFI handlers, and the buffer checks that they share.

#pragma once

#include <complex>
#include <cstdint>
#include <limits>
#include <string>

#include "common/buffers.h"
#include "common/override.h"
#include "linalg/eigh/problem.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(EighCpu);
XLA_FFI_DECLARE_HANDLER_SYMBOL(EighCuda);

namespace jax_ops::linalg::eigh {

// No known matrix fails to converge, so tests bring that about with this.
inline Override<int> iteration_ceiling;

template <typename Native>
using ScalarOf = std::conditional_t<std::is_floating_point_v<Native>, Native,
                                    Complex<decltype(std::real(Native()))>>;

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

  const auto typed = [&]<typename Native>() {
    using T = ScalarOf<Native>;
    constexpr ffi::DataType kReal = sizeof(RealOf<T>) == 4 ? ffi::F32 : ffi::F64;
    JAX_OPS_RETURN_IF_ERROR(CheckBuffer("eigh", "values", values, kReal, batch * count));
    JAX_OPS_RETURN_IF_ERROR(CheckBuffer("eigh", "vectors", vectors, a.element_type(),
                                        with_vectors ? batch * n * count : 0));
    if (const int limit = kTinyOnly ? Traits<T>::kTinyLimit : Traits<T>::kLimit; n > limit) {
      return BadOperand("eigh", "a", "has more than " + std::to_string(limit) + " rows");
    }
    if (first < 0 || first + count > n || (count < n && n <= Traits<T>::kSmallLimit)) {
      return BadOperand("eigh", "values", "is no subset that the kernels can find");
    }
    if (batch * count == 0) return ffi::Error::Success();
    return solve(Problem<T>{
        static_cast<const T*>(a.untyped_data()), static_cast<RealOf<T>*>(values.untyped_data()),
        with_vectors ? static_cast<T*>(vectors.untyped_data()) : nullptr, batch,
        static_cast<int>(n), first, static_cast<int>(count), static_cast<Triangle>(triangle),
        iteration_ceiling.Get().value_or(std::numeric_limits<int>::max())});
  };
  return DispatchDtype<ffi::F32, ffi::F64, ffi::C64, ffi::C128>("eigh", "a", a, typed);
}

}  // namespace jax_ops::linalg::eigh
