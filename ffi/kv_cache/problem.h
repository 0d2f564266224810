// One call of the decoding attention kernel, free of XLA's types.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>

#include "common/batch.h"

namespace jax_ops::kv_cache {

inline constexpr int kLargestDim = 256;
inline constexpr int kMostBatchAxes = 6;
// The most query vectors in a call, slots in a source, and elements in a slot. Sums of a few such
// counts fit 32 bits, and their products are taken in 64.
inline constexpr int64_t kLargestCount = 1 << 29;

// A source has `beams` rows of the cache. They have a stored row each, or share one.
enum Role {
  kQuery,   // [beams, rows, heads, dim]
  kKey,     // [stored, capacity, kv_heads, dim]
  kValue,   // Like the key.
  kTable,   // [beams, capacity] int32: 2 * the stored row that holds the slot + visible
  kLength,  // [] int32
  kValid,   // [beams] bool
  kBias,    // [beams, heads, rows, capacity] float32, or null
  kMask,    // [beams, heads, rows, capacity] bool, or null
  kOperands
};

// An operand, and the bytes between its sources along each batch axis: 0 where they share it.
struct Strided {
  const void* data;
  uint64_t strides[kMostBatchAxes];
};

// The elements along each axis of a bias or a mask: 0 where it is broadcast.
struct ScoreStrides {
  uint64_t beam, head, row;
  uint32_t slot;
};

struct Problem {
  Strided operands[kOperands];
  ScoreStrides bias, mask;
  void* out;  // [sources, beams, rows, heads, dim]

  Dtype query_dtype, cache_dtype;  // The same, or else the query's is float32.
  int batch_rank;
  int batch_sizes[kMostBatchAxes];  // Innermost first.
  int sources;                      // Their product.
  int beams, stored, rows, heads, kv_heads, dim, capacity;
  float scale;
  int left, right;  // How far a row sees behind and ahead of its own slot.
};

// The workspace lets a batch that would not fill the device be split over its slots. This much
// serves 256 multiprocessors, and any other size is safe.
constexpr int WorkspaceFloats(int dim) { return 256 * 8 * (dim + 4); }

cudaError_t Attend(const Problem& problem, std::span<float> workspace, cudaStream_t stream);

}  // namespace jax_ops::kv_cache
