// A block works on a tile of *sites*, each one head of one query pixel. Neighbouring pixels mostly
// match neighbouring keys, so a tile that is about square finds most of its keys in L1.

#pragma once

#include <algorithm>
#include <bit>
#include <climits>
#include <cstdint>

#include "common/warp.cuh"
#include "match_attention/chunk.cuh"
#include "match_attention/problem.h"

namespace jax_ops::match_attention {

inline constexpr int kThreads = 128;
inline constexpr int kMaxWindowSize = (2 * kMaxRadius + 2) * (2 * kMaxRadius + 2);

// Quicker than common/divisor.cuh. The dividend times the divisor must be below 2^31.
struct SmallDivisor {
  uint32_t value, inverse;

  JAX_OPS_PORTABLE static constexpr SmallDivisor Of(uint32_t value) {
    return {value, CeilDiv(1u << 31, value)};
  }
  __device__ uint32_t Divide(uint32_t dividend) const { return __umulhi(2 * dividend, inverse); }
};

// Shares the calls `visit(row, column)` of a rows x columns range among the block's threads.
template <typename Visit>
__device__ void ForEachInBlock(unsigned rows, SmallDivisor columns, Visit visit) {
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < rows * columns.value; i += blockDim.x) {
    const unsigned row = columns.Divide(i);
    visit(row, i - row * columns.value);
  }
}

// Some heads of some examples.
struct Planes {
  int first_example, examples, first_head, heads;

  int64_t count() const { return int64_t{examples} * heads; }
  __device__ int IndexOf(int example, int head) const {
    return (example - first_example) * heads + head - first_head;
  }
};

struct Place {
  int example, head, x, y;
};

// Shares a grid of pixels among blocks. Sites in a tile, and tiles, count heads first, then x,
// then y.
struct Tiles {
  Planes planes;
  int sites;
  int head_bits, x_bits, y_bits;  // Logarithms of a tile's sides.
  uint32_t across, down;

  // Takes enough adjacent heads that eight lanes read a whole cache line, and so use every bank
  // once. `sites` is rounded down to a power of two.
  static Tiles Over(const Planes& planes, int height, int width, unsigned sites, int lanes) {
    Tiles tiles{.planes = planes,
                .sites = static_cast<int>(std::bit_floor(sites)),
                .head_bits = std::countr_zero(static_cast<unsigned>(planes.heads | 8 / lanes))};
    for (int bit = tiles.head_bits; 1 << bit < tiles.sites; ++bit) {
      const bool covers_width = 1 << tiles.x_bits >= width;
      const bool covers_height = 1 << tiles.y_bits >= height;
      const bool taller = !covers_height && (covers_width || tiles.y_bits < tiles.x_bits);
      ++(taller ? tiles.y_bits : tiles.x_bits);
    }
    tiles.across = CeilDiv(width, 1 << tiles.x_bits);
    tiles.down = CeilDiv(height, 1 << tiles.y_bits);
    return tiles;
  }

  // Too many blocks make a grid that the runtime refuses.
  unsigned Blocks() const {
    return std::min<int64_t>((planes.count() >> head_bits) * across * down, UINT_MAX);
  }

  // A site of a block's tile, which may overhang the grid.
  __device__ Place PlaceOf(int site, uint32_t block = blockIdx.x) const {
    const uint32_t head_groups = planes.heads >> head_bits;
    const uint32_t tile = block / head_groups, row = tile / across;
    const auto join = [&](uint32_t outer, int shift, int bits) -> int {
      return outer << bits | (site >> shift & ((1 << bits) - 1));
    };
    return {planes.first_example + static_cast<int>(row / down),
            planes.first_head + join(block % head_groups, 0, head_bits),
            join(tile % across, head_bits, x_bits), join(row % down, head_bits + x_bits, y_bits)};
  }

  __device__ uint32_t BlockOf(const Place& place) const {
    const uint32_t row = (place.example - planes.first_example) * down + (place.y >> y_bits);
    return ((row * across + (place.x >> x_bits)) * planes.heads + place.head - planes.first_head) >>
           head_bits;
  }
};

// Tiles of queries, and what a launcher works out about their windows.
struct Tiling : Tiles {
  SmallDivisor chunks;            // In a feature vector.
  int lanes;                      // That score one site together: 2, 4 or 8.
  int64_t steps[kMaxWindowSize];  // Bytes from a window's first key to each of its keys.
};

// The lanes that score a site: as many as have a chunk each, up to a cache line's worth.
template <typename T>
int LanesPerSite(const Problem& problem) {
  const int chunks = problem.depth / Chunk<T>::kSize;
  return chunks >= 8 && chunks % 8 == 0 ? 8 : chunks > 2 ? 4 : 2;
}

// A few chunks for each thread: larger tiles push each other's keys out of L1.
template <typename T>
int MostSites(const Problem& problem) {
  return 4 * kThreads * Chunk<T>::kSize / problem.depth;
}

template <typename T>
Tiling MakeTiling(const Problem& problem, const Planes& planes, int sites) {
  sites = std::clamp(sites, kWarpSize, kThreads);
  const int lanes = LanesPerSite<T>(problem);
  Tiling tiling{Tiles::Over(planes, problem.query_height, problem.query_width, sites, lanes),
                SmallDivisor::Of(problem.depth / Chunk<T>::kSize), lanes};
  for (int key = 0; key < problem.window_size(); ++key) {
    const int64_t row = key / problem.window_width(), column = key % problem.window_width();
    tiling.steps[key] =
        (row * problem.key_width + column) * problem.heads * problem.depth * int64_t{sizeof(T)};
  }
  return tiling;
}

// Vector `index` of an example, in an operand that has `size` vectors of `length` in each.
template <typename T>
__device__ const T* VectorOf(const Operand& operand, const Batch& batch, uint32_t example,
                             int64_t size, int64_t index, uint32_t length) {
  if (operand.is_partly_shared) example = batch.Project(example, operand.axes);
  if (operand.axes == 0) example = 0;
  return static_cast<const T*>(operand.data) + (example * size + index) * length;
}

// Where a position falls along one axis of the key grid.
struct Cell {
  int first;       // The window's first column or row.
  float fraction;  // NaN for a NaN position.
  bool clamped;
};

__device__ inline Cell CellOf(float position, int radius, int size) {
  const float inside = fminf(fmaxf(position, radius), size - 1 - radius);
  const int corner = min(static_cast<int>(inside), size - 2 - radius);
  return {corner - radius, isnan(position) ? position : inside - corner, inside != position};
}

struct Match {
  // Indices of feature vectors within an example. Where the tile overhangs the query grid, a site
  // does not exist: it works on the example's first query and window, and stores nothing.
  bool exists;
  int64_t own, window;
  Cell x, y;

  __device__ bool HasWindow() const { return exists && !isnan(x.fraction + y.fraction); }
};

// Reads the position of a site.
__device__ inline Match FindMatch(const Problem& problem, const Place& place) {
  const auto [example, head, x, y] = place;
  if (x >= problem.query_width || y >= problem.query_height) return {};

  const int64_t own = (int64_t{y} * problem.query_width + x) * problem.heads + head;
  const float2 position = __ldg(VectorOf<float2>(problem.position, problem.batch, example,
                                                 problem.query_pixels() * problem.heads, own, 1));
  const Cell column = CellOf(position.x, problem.radius_x, problem.key_width);
  const Cell row = CellOf(position.y, problem.radius_y, problem.key_height);
  const int64_t corner = int64_t{row.first} * problem.key_width + column.first;
  return {true, own, corner * problem.heads + head, column, row};
}

// A site's addresses, which one thread works out for all the lanes that need them.
template <typename T>
struct alignas(16) Site {
  const Chunk<T>* query;
  const Chunk<T>* keys;
  const Chunk<T>* values;
  int64_t index;  // In results and gradients, or -1 if the site does not exist.

  __device__ static Site Of(const Problem& problem, uint32_t example, const Match& match) {
    const uint32_t chunks = problem.depth / Chunk<T>::kSize;
    const int64_t queries = problem.query_pixels() * problem.heads;
    const int64_t keys = problem.key_pixels() * problem.heads;
    const auto at = [&](const Operand& operand, int64_t size, int64_t index) {
      return VectorOf<Chunk<T>>(operand, problem.batch, example, size, index, chunks);
    };
    return {at(problem.query, queries, match.own), at(problem.key, keys, match.window),
            at(problem.value, keys, match.window),
            match.exists ? example * queries + match.own : -1};
  }
};

}  // namespace jax_ops::match_attention
