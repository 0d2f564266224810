// The views that stages take of their arrays, and how a workspace is carved into them.

#pragma once

#include <cstddef>
#include <cstdint>

#include "common/portable.h"

namespace jax_ops::linalg {

// An array for each matrix.
template <typename T>
struct Batched {
  T* first = nullptr;
  int64_t stride = 0;

  JAX_OPS_PORTABLE T* operator[](int matrix) const { return first + matrix * stride; }
  JAX_OPS_PORTABLE Batched From(int64_t offset) const { return {first + offset, stride}; }

  // The same memory as an array of a type that is no larger.
  template <typename Part>
  JAX_OPS_PORTABLE Batched<Part> As() const {
    return {reinterpret_cast<Part*>(first), stride * int64_t{sizeof(T) / sizeof(Part)}};
  }
};

// The length of the rows in which stages keep n entries: whole quads.
JAX_OPS_PORTABLE constexpr int RowStride(int n) { return RoundUp(n, 4); }

// What a stage says of a matrix. It leaves a status alone unless it fails.
enum class Status : int32_t { kSolved, kNotConverged };

// Hands out the parts of the one buffer that XLA provides. With a null buffer it only measures.
class Arena {
 public:
  explicit Arena(std::byte* buffer, int batch) : buffer_(buffer), batch_(batch) {}

  int batch() const { return batch_; }
  size_t bytes() const { return bytes_; }

  template <typename T>
  T* Take(int64_t length) {
    std::byte* start = buffer_ ? buffer_ + bytes_ : nullptr;
    bytes_ += RoundUp(length * sizeof(T), 256);
    return reinterpret_cast<T*>(start);
  }

  // Gives each of `arrays` `length` entries for every matrix.
  template <typename... T>
  void Carve(int64_t length, Batched<T>&... arrays) {
    ((arrays = {Take<T>(batch_ * length), length}), ...);
  }

 private:
  std::byte* buffer_;
  int batch_;
  size_t bytes_ = 0;
};

}  // namespace jax_ops::linalg
