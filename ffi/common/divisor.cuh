// Divides numbers below 2^31 by a multiplication.

#pragma once

#include <cstdint>

namespace jax_ops {

class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    factor_ = (((uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  __device__ uint32_t Divide(uint32_t x) const { return (__umulhi(x, factor_) + x) >> shift_; }

  // Divides `x` in place and returns the remainder.
  __device__ uint32_t Split(uint32_t& x) const {
    const uint32_t whole = x;
    x = Divide(whole);
    return whole - x * value_;
  }

 private:
  uint32_t value_ = 1, shift_ = 0, factor_ = 1;
};

}  // namespace jax_ops
