// How a Hermitian matrix lies in memory while it is reduced.
//
// The lower triangle is cut into square tiles, numbered row by row, so the tiles of a leading
// submatrix come first. Tiles on the diagonal are stored whole. A *line* is the indices of one row
// of tiles, and a *run* an eighth of a line.

#pragma once

#include "linalg/scalar.h"

namespace jax_ops::linalg::reduction {

inline constexpr int kLineRuns = 8;

template <typename T>
inline constexpr int kTileSide = Traits<T>::kTileSide;
template <typename T>
inline constexpr int kTileEntries = kTileSide<T> * kTileSide<T>;
template <typename T>
inline constexpr int kRunLength = kTileSide<T> / kLineRuns;

JAX_OPS_PORTABLE constexpr int TileCount(int lines) { return lines * (lines + 1) / 2; }

// The row of a triangle that holds its `index`-th entry.
JAX_OPS_PORTABLE int TriangleRow(int index) {
  const int row = (std::sqrt(8.0f * index + 2) - 1) / 2;
  return row - (TileCount(row) > index);
}

// A lane holds one run of a tile's rows, in two runs of its columns. Lanes 1 apart read the same
// rows and lanes 2 apart the same columns, which halves the cost of wide shared-memory loads. Lanes
// 16 apart hold their columns in opposite order, so they swap column sums without a select.
struct TileShare {
  int row;
  int columns[2];

  JAX_OPS_PORTABLE explicit TileShare(int lane) : row((lane >> 1 & 1) | (lane >> 2 & 6)) {
    columns[0] = 2 * ((lane & 1) | (lane >> 1 & 2)) + (lane >> 4);
    columns[1] = columns[0] ^ 1;
  }
};

// Where entry (i, j) is among the tiles. A lane's entries go row by row, and its k-th chunk of 16
// bytes is the tile's (32 k + lane)-th.
template <typename T>
JAX_OPS_PORTABLE int EntryOffset(unsigned i, unsigned j) {
  constexpr int kRun = kRunLength<T>, kChunk = 16 / sizeof(T);
  const int row = i / kRun % kLineRuns, column = j / kRun % kLineRuns;
  const int lane = (column >> 1 & 1) | (row & 1) << 1 | (column & 4) | (row >> 1) << 3;
  const int own = (2 * (i % kRun) + ((column ^ lane >> 4) & 1)) * kRun + j % kRun;
  return (TileCount(i / kTileSide<T>) + j / kTileSide<T>)*kTileEntries<T> +
         (own / kChunk * 32 + lane) * kChunk + own % kChunk;
}

}  // namespace jax_ops::linalg::reduction
