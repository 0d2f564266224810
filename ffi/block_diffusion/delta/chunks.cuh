// commit's three stages, and what they pass on for each chunk.
//
// In a chunk that starts from the memory S, let d[i, j] be the product of g over rows j + 1 to i,
// and s[i] the product up to row i. Row i adds k[i] (x) delta[i] to the memory, where
//
//   delta = solve (v - s K S),   solve = d * (I + beta tril(K K^T, -1))^-1 beta,
//   o = s Q S + mix delta,       mix = d * tril(Q K^T),
//
// and * multiplies entry by entry. Only the products with S have to wait for earlier chunks.
//
// A zero above the diagonal would not hide a later row's NaN. So `solve` is kept finite, and a bad
// value shows only in v - s K S, from where the scan passes it to its own row and the later ones.

#pragma once

#include "block_diffusion/delta/rows.cuh"

namespace jax_ops::block_diffusion {

struct Coefficients {
  static constexpr int kStride = kChunkRows + 8;

  float solve[kChunkRows * kStride];
  float mix[kChunkRows * kStride];
  float from_start[kChunkRows];  // s
  float to_end[kChunkRows];      // The last row of d.
};

// The layout of one chunk of one example in the workspace, in floats. The rows are padded as shared
// memory wants them, so that they get there by a flat copy.
struct ChunkLayout {
  int key_heads, value_heads, padded_keys, padded_values;

  explicit ChunkLayout(const DeltaShape& shape)
      : key_heads(shape.key_heads),
        value_heads(shape.value_heads),
        padded_keys(shape.key_width <= 32    ? 32
                    : shape.key_width <= 128 ? 128
                                             : kKeyWidthLimit),
        padded_values(RoundUp(shape.value_width, 16)) {}

  __host__ __device__ int KeyStride() const { return padded_keys + 8; }

  // A key head has its unit keys, then its queries with norm 1 / sqrt(dk).
  __host__ __device__ int KeyHeadSize() const { return 2 * kChunkRows * KeyStride(); }

  // A value head has its coefficients, then v, which the scan replaces by o.
  __host__ __device__ int ValueHeadSize() const {
    return sizeof(Coefficients) / sizeof(float) + kChunkRows * padded_values;
  }

  __host__ __device__ int64_t Size() const {
    return int64_t{key_heads} * KeyHeadSize() + int64_t{value_heads} * ValueHeadSize();
  }
};

// The examples and chunks that the workspace holds at one time.
struct Segment {
  ChunkLayout layout;
  float* workspace;
  int64_t first_example, examples;
  int first_chunk, chunks;

  // `example` and `chunk` count from the segment's first.
  __device__ float* Keys(int64_t example, int chunk, int key_head) const {
    return workspace + (example * chunks + chunk) * layout.Size() +
           int64_t{key_head} * layout.KeyHeadSize();
  }

  __device__ Coefficients* CoefficientsOf(int64_t example, int chunk, int head) const {
    return reinterpret_cast<Coefficients*>(Keys(example, chunk, layout.key_heads) +
                                           int64_t{head} * layout.ValueHeadSize());
  }

  __device__ float* Values(int64_t example, int chunk, int head) const {
    return reinterpret_cast<float*>(CoefficientsOf(example, chunk, head) + 1);
  }
};

cudaError_t PrepareChunks(const CommitProblem& p, const Segment& segment, cudaStream_t stream);
cudaError_t ScanChunks(const CommitProblem& p, const Segment& segment, cudaStream_t stream);

// Writes y, and after the examples' `last` segment their rings, which nothing reads any more.
cudaError_t FinishChunks(const CommitProblem& p, const Segment& segment, bool last,
                         cudaStream_t stream);

}  // namespace jax_ops::block_diffusion
