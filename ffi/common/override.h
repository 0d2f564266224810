// A value that tests and tuning scripts set from Python, and that launchers read on XLA's threads.

#pragma once

#include <mutex>
#include <optional>
#include <utility>

namespace jax_ops {

template <typename T>
class Override {
 public:
  void Set(std::optional<T> value) {
    const std::lock_guard lock(mutex_);
    value_ = std::move(value);
  }

  std::optional<T> Get() const {
    const std::lock_guard lock(mutex_);
    return value_;
  }

 private:
  mutable std::mutex mutex_;
  std::optional<T> value_;
};

}  // namespace jax_ops
