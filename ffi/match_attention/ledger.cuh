// What the backward pass's queries leave for its keys, and the stages that write and read it.
//
// Queries are sorted into *slots* by their window's first key, its *corner*. The corners of one row
// have adjacent slots, so a key finds its queries in one run of slots for each row of the window.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "match_attention/problem.h"
#include "match_attention/tile.cuh"

namespace jax_ops::match_attention {

// What a query's cotangent, and the slope of its score, are multiplied by for one key.
struct alignas(8) Factors {
  float weight, score_gradient;
};

// Positions beyond a border all clamp to it, so a key can have any number of queries. Those with
// too many for one thread wait for a small block or a large one.
enum Crowd { kSmallCrowd, kLargeCrowd };

struct Counters {
  uint32_t slots, crowded[2];
};

struct Ledger {
  Planes planes;
  uint32_t slots, keys;
  // [window row][slot][key column % window width]: a key's place does not depend on the corner.
  Factors* factors;
  uint32_t* queries;  // [slot]: the query's vector within its example.
  uint32_t* crowded;  // Indices of `bounds`: small crowds from the front, large from the back.
  // [plane][y][x]: where the slots of corner x begin, and those of corner x - 1 end. Until the
  // queries have taken their slots, it is the next free slot of corner x - 1.
  uint32_t* bounds;
  Counters* counters;

  static Ledger In(const Workspace& workspace, const Problem& problem, const Planes& planes) {
    Ledger ledger{.planes = planes,
                  .slots = static_cast<uint32_t>(planes.count() * problem.query_pixels()),
                  .keys = static_cast<uint32_t>(planes.count() * problem.key_pixels()),
                  .factors = reinterpret_cast<Factors*>(workspace.factors),
                  .queries = workspace.indices};
    ledger.crowded = ledger.queries + ledger.slots;
    ledger.bounds = ledger.crowded + ledger.keys;
    ledger.counters = reinterpret_cast<Counters*>(ledger.bounds + ledger.keys);
    return ledger;
  }

  __device__ uint32_t IndexOf(const Problem& problem, const Place& key) const {
    const int row = planes.IndexOf(key.example, key.head) * problem.key_height + key.y;
    return row * problem.key_width + key.x;
  }

  __device__ Place KeyAt(const Problem& problem, int index) const {
    const int row = index / problem.key_width, plane = row / problem.key_height;
    return {planes.first_example + plane / planes.heads, planes.first_head + plane % planes.heads,
            index % problem.key_width, row % problem.key_height};
  }

  __device__ uint32_t& Crowded(Crowd crowd, uint32_t i) const {
    return crowded[crowd == kSmallCrowd ? i : keys - 1 - i];
  }

  // Adds 1 to the bound that ends a query's corner, and returns what it was.
  __device__ uint32_t Enter(const Problem& problem, const Place& query, const Match& match) const {
    const Place after{query.example, query.head, match.x.first + 1, match.y.first};
    return atomicAdd(bounds + IndexOf(problem, after), 1);
  }
};

// Counts the queries of each corner, and sets slots aside for them.
cudaError_t ReserveSlots(const Problem& problem, const Ledger& ledger, cudaStream_t stream);

// Writes the query and position gradients, and fills the slots.
cudaError_t QueryGradients(const Problem& problem, const Cotangents& cotangents,
                           const Gradients& gradients, const Ledger& ledger, cudaStream_t stream);

// Writes the key and value gradients.
cudaError_t KeyGradients(const Problem& problem, const Cotangents& cotangents,
                         const Gradients& gradients, const Ledger& ledger, cudaStream_t stream);

}  // namespace jax_ops::match_attention
