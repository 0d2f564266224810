// Answers about the current device that are slow to find.

#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <map>
#include <tuple>

namespace jax_ops {

// `ask()`, which each thread calls once for a device and a `key`. Every lambda has its own memory.
template <typename Ask, typename... Key>
auto Remembered(Ask ask, const Key&... key) {
  constexpr size_t kMostAnswers = 4096;
  thread_local std::map<std::tuple<int, Key...>, decltype(ask())> known;
  int device;
  if (cudaGetDevice(&device) != cudaSuccess) return ask();
  if (const auto found = known.find({device, key...}); found != known.end()) return found->second;
  if (known.size() == kMostAnswers) known.clear();
  return known[{device, key...}] = ask();
}

}  // namespace jax_ops
