// Hands XLA's buffers and stream to Jacobi's method.

#include "common/call.h"
#include "linalg/handlers.h"
#include "linalg/svd/jacobi.h"

namespace jax_ops::linalg::svd {
namespace {

// Empty `images` and `vectors` ask for the singular values alone.
ffi::Error Handle(cudaStream_t stream, ffi::AnyBuffer a, ffi::Result<ffi::AnyBuffer> values,
                  ffi::Result<ffi::AnyBuffer> images, ffi::Result<ffi::AnyBuffer> vectors) {
  const int n = Extent(a, 1);
  const int64_t batch = FoldLeadingAxes(a, 2);
  const int64_t entries = vectors->element_count() > 0 ? batch * n * n : 0;
  return WithScalar("svd", a, [&]<typename T>() {
    if (Extent(a, 2) != n || n == 0 || n > Traits<T>::kJacobiLimit)
      return BadOperand("svd", "a", "has the wrong shape");
    JAX_OPS_RETURN_IF_ERROR(CheckBuffer("svd", "values", *values, kRealDtype<T>, batch * n));
    JAX_OPS_RETURN_IF_ERROR(CheckBuffer("svd", "images", *images, a.element_type(), entries));
    JAX_OPS_RETURN_IF_ERROR(CheckBuffer("svd", "vectors", *vectors, a.element_type(), entries));
    if (batch == 0) return ffi::Error::Success();
    const Jacobi<T> jacobi{static_cast<const T*>(a.untyped_data()),
                           static_cast<RealOf<T>*>(values->untyped_data()),
                           static_cast<T*>(images->untyped_data()),
                           entries ? static_cast<T*>(vectors->untyped_data()) : nullptr,
                           batch,
                           n,
                           MostIterations()};
    return FromCuda("svd", jacobi.Run(stream));
  });
}

}  // namespace
}  // namespace jax_ops::linalg::svd

XLA_FFI_DEFINE_HANDLER_SYMBOL(SvdCuda, jax_ops::linalg::svd::Handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>(),
                              {xla::ffi::Traits::kCmdBufferCompatible});
