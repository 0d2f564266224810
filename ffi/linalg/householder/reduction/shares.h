// The two ways in which a team's blocks divide a matrix. A block numbers the lines that it knows
// and the tiles that it owns in ascending order, so those of a leading submatrix come first.

#pragma once

#include "linalg/householder/reduction/tiles.h"

namespace jax_ops::linalg::reduction {

// Tiles are dealt out in turn, and every block knows every line.
struct Dealt {
  int rank, team;

  JAX_OPS_PORTABLE int Lines(int lines) const { return lines; }
  JAX_OPS_PORTABLE int Tiles(int lines) const { return CeilDiv(TileCount(lines) - rank, team); }

  // The matrix's numbers for the block's own.
  JAX_OPS_PORTABLE int Line(int own) const { return own; }
  JAX_OPS_PORTABLE int Run(int own) const { return own; }
  JAX_OPS_PORTABLE int Tile(int own) const { return own * team + rank; }

  // The block's number for the tile where two of its lines meet, or -1 if it is another's.
  JAX_OPS_PORTABLE int TileAt(int row, int column) const {
    const int tile = TileCount(row) + column;
    return tile % team == rank ? tile / team : -1;
  }

  // The blocks that know the same lines and take turns to write out their vectors, and this one's
  // turn: -1 if it has none.
  JAX_OPS_PORTABLE int Writers() const { return team; }
  JAX_OPS_PORTABLE int Turn() const { return rank; }
};

// Lines fall into an even number of classes, by their remainder, and a block knows only two. It
// owns the tiles where the two meet or, if it is one of the first, those where each meets itself.
struct Crossed {
  int classes, team, low, high;
  bool is_diagonal;

  JAX_OPS_PORTABLE static int Team(int classes) { return classes * classes / 2; }

  JAX_OPS_PORTABLE Crossed(int rank, int classes)
      : classes(classes), team(Team(classes)), is_diagonal(2 * rank < classes) {
    const int pair = is_diagonal ? TileCount(2 * rank + 1) - 1 : rank - classes / 2;
    high = TriangleRow(pair) + 1, low = pair - TileCount(high - 1);
  }

  JAX_OPS_PORTABLE int Lines(int lines) const {
    return CeilDiv(lines - low, classes) + CeilDiv(lines - high, classes);
  }
  JAX_OPS_PORTABLE int Tiles(int lines) const { return TilesAbove(Lines(lines)); }

  JAX_OPS_PORTABLE int Line(int own) const { return (own >> 1) * classes + (own & 1 ? high : low); }
  JAX_OPS_PORTABLE int Run(unsigned own) const {
    return Line(own / kLineRuns) * kLineRuns + own % kLineRuns;
  }
  JAX_OPS_PORTABLE int Tile(int own) const {
    // The inverse of TilesAbove. The square root is of no square, so its rounding is harmless.
    const float four = 4 * own + 3;
    const int row = static_cast<int>(four * InverseSqrt(four)) - is_diagonal;
    const int column = 2 * (own - TilesAbove(row)) + ((row ^ !is_diagonal) & 1);
    return TileCount(Line(row)) + Line(column);
  }

  JAX_OPS_PORTABLE int TileAt(int row, int column) const {
    return ((row ^ column) & 1) != is_diagonal ? TilesAbove(row) + column / 2 : -1;
  }

  JAX_OPS_PORTABLE int Writers() const { return 1; }
  JAX_OPS_PORTABLE int Turn() const { return is_diagonal ? 0 : -1; }

 private:
  JAX_OPS_PORTABLE int TilesAbove(int own) const {
    return (own + is_diagonal) * (own + is_diagonal) / 4;
  }
};

}  // namespace jax_ops::linalg::reduction
