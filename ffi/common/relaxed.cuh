// Sixteen bytes of global memory that other blocks use meanwhile. Each access is atomic, and orders
// no other.

#pragma once

#include <cstdint>

namespace jax_ops {

struct alignas(16) Message {
  uint64_t first, second;
};

__device__ __forceinline__ void StoreRelaxed(Message* to, const Message& x) {
  asm volatile(
      "{.reg .b128 x; mov.b128 x, {%1, %2}; st.relaxed.gpu.global.b128 [%0], x;}" ::"l"(to),
      "l"(x.first), "l"(x.second));
}

__device__ __forceinline__ Message LoadRelaxed(const Message* from) {
  Message x;
  asm volatile("{.reg .b128 x; ld.relaxed.gpu.global.b128 x, [%2]; mov.b128 {%0, %1}, x;}"
               : "=l"(x.first), "=l"(x.second)
               : "l"(from));
  return x;
}

}  // namespace jax_ops
