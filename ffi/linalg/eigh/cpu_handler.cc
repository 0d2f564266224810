// The tiny solver on XLA's CPU threads.

#include <algorithm>
#include <cstdint>

#include "linalg/eigh/handlers.h"
#include "linalg/eigh/jacobi.h"

namespace jax_ops::linalg::eigh {
namespace {

// Less work than this is not worth waking a thread for.
constexpr int64_t kEntriesPerTask = 8192;

template <typename T>
void SolveSerially(const Problem<T>& problem) {
  DispatchSize<1, Traits<T>::kTinyLimit>(problem.n, [&]<int N>() {
    for (int64_t index = 0; index < problem.batch; ++index) {
      const Problem<T> one = problem.Slice(index, 1);
      if (one.vectors) {
        Jacobi<T, N, true>().Solve(one.a, one.triangle, one.most_iterations, one.values,
                                   one.vectors);
      } else {
        Jacobi<T, N, false>().Solve(one.a, one.triangle, one.most_iterations, one.values, nullptr);
      }
    }
  });
}

ffi::Future Handle(ffi::ThreadPool pool, ffi::AnyBuffer a, ffi::Result<ffi::AnyBuffer> values,
                   ffi::Result<ffi::AnyBuffer> vectors, int32_t triangle, int32_t first_wanted) {
  const int64_t tasks = std::clamp<int64_t>(a.element_count() / kEntriesPerTask, 1,
                                            std::max<int64_t>(pool.num_threads(), 1));
  // Each task on the pool counts once, and this thread counts the rest.
  ffi::CountDownPromise done(tasks);
  ffi::Future future(done);
  int64_t scheduled = 0;
  const auto solve = [&](const auto& problem) {
    const int64_t share = CeilDiv(problem.batch, tasks);
    for (int64_t first = share; first < problem.batch; first += share, ++scheduled) {
      pool.Schedule([done, part = problem.Slice(first, share)]() mutable {
        SolveSerially(part);
        done.CountDown();
      });
    }
    SolveSerially(problem.Slice(0, share));
    return ffi::Error::Success();
  };
  const ffi::Error error =
      WithProblem</*kTinyOnly=*/true>(a, *values, *vectors, triangle, first_wanted, solve);
  done.CountDown(tasks - scheduled, error);
  return future;
}

}  // namespace
}  // namespace jax_ops::linalg::eigh

XLA_FFI_DEFINE_HANDLER_SYMBOL(EighCpu, jax_ops::linalg::eigh::Handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Attr<int32_t>("triangle")
                                  .Attr<int32_t>("first"));
