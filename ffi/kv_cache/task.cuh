// A task is up to eight queries that read the same keys: one key head of one stored row.
// The queries of a key head are all its query heads, of all rows, of all beams that share the row.

#pragma once

#include <cstdint>

#include "common/divisor.cuh"
#include "common/portable.h"
#include "kv_cache/problem.h"
#include "kv_cache/products.cuh"

namespace jax_ops::kv_cache {

// How tasks and their queries are numbered.
struct Numbering {
  explicit Numbering(const Problem& p)
      : group(p.heads / p.kv_heads),
        queries(p.beams / p.stored * p.rows * group),
        tasks(int64_t{p.sources} * p.stored * p.kv_heads * CeilDiv(queries, kQueries)),
        by_pass(CeilDiv(queries, kQueries)),
        by_kv_head(p.kv_heads),
        by_stored(p.stored),
        by_group(group),
        by_row(p.rows) {
    for (int axis = 0; axis < p.batch_rank; ++axis) by_batch[axis] = Divisor(p.batch_sizes[axis]);
  }

  int group, queries;
  int64_t tasks;
  Divisor by_pass, by_kv_head, by_stored, by_group, by_row, by_batch[kMostBatchAxes];
};

struct Query {
  uint32_t beam, row, head;
};

class Task {
 public:
  __device__ Task(const Problem& problem, const Numbering& numbering, uint32_t index)
      : p_(problem), numbering_(numbering) {
    first_ = numbering.by_pass.Split(index) * kQueries;
    kv_head_ = numbering.by_kv_head.Split(index);
    stored_ = numbering.by_stored.Split(index);
    source_ = index;
    const auto enter = [&](int axis) {
      const uint32_t at = numbering.by_batch[axis].Split(index);
#pragma unroll
      for (int i = 0; i < kOperands; ++i) operands_[i] += at * p_.operands[i].strides[axis];
    };
#pragma unroll
    for (int i = 0; i < kOperands; ++i)
      operands_[i] = static_cast<const char*>(p_.operands[i].data);
    enter(0);
#pragma unroll 1
    for (int axis = 1; axis < p_.batch_rank; ++axis) enter(axis);
  }

  __device__ int queries() const { return min(kQueries, numbering_.queries - first_); }

  // Columns past the last query repeat it, so that they need no masks of their own.
  __device__ Query query(int column) const {
    uint32_t index = min(first_ + column, numbering_.queries - 1);
    const uint32_t head = kv_head_ * numbering_.group + numbering_.by_group.Split(index);
    const uint32_t row = numbering_.by_row.Split(index);
    return {stored_ + index, row, head};
  }

  // This source's part of an operand.
  template <typename T>
  __device__ const T* Of(Role operand) const {
    return reinterpret_cast<const T*>(operands_[operand]);
  }

  // The first slot of this task's head, in the source's first stored row.
  template <typename T>
  __device__ const T* Head(Role cache) const {
    return Of<T>(cache) + kv_head_ * p_.dim;
  }

  template <typename Q>
  __device__ const Q* Input(Query q) const {
    return Of<Q>(kQuery) + Offset(0, q);
  }

  template <typename Q>
  __device__ Q* Output(Query q) const {
    return static_cast<Q*>(p_.out) + Offset(source_, q);
  }

 private:
  __device__ uint64_t Offset(uint32_t source, Query q) const {
    const uint32_t vector = ((source * p_.beams + q.beam) * p_.rows + q.row) * p_.heads + q.head;
    return uint64_t{vector} * static_cast<uint32_t>(p_.dim);
  }

  const Problem& p_;
  const Numbering& numbering_;
  int first_;
  uint32_t kv_head_, stored_, source_;
  const char* operands_[kOperands];
};

}  // namespace jax_ops::kv_cache
