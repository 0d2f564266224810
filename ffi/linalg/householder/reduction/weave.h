// How a woven leg lays a float32 matrix over a square of threads.
//
// Thread (p, q) has the entries (side i + p, side j + q) for i >= j, so all threads shrink alike.
// It takes them in *patches* of 4 x 4, and a *band* is a row of patches. The first bands are in
// registers, and the last, which die first, in shared memory.
//
// A cluster's square is cut into pieces of 16 x 16 threads. Where it has twice as many pieces as
// blocks, a block has two *layers*: the same piece of the square's upper half and of its lower.

#pragma once

#include <algorithm>

#include "linalg/householder/reduction/tiles.h"

namespace jax_ops::linalg::reduction {

struct Weave {
  int side;      // 8 or 16 for one block, 32 for two or four, and 64 for eight.
  int team = 1;  // Blocks.

  JAX_OPS_PORTABLE constexpr int PieceSide() const { return std::min(side, 16); }
  JAX_OPS_PORTABLE constexpr int Threads() const { return PieceSide() * PieceSide(); }
  JAX_OPS_PORTABLE constexpr int BlocksAcross() const { return side / PieceSide(); }
  JAX_OPS_PORTABLE constexpr int BlocksDown() const { return team / BlocksAcross(); }
  JAX_OPS_PORTABLE constexpr int Layers() const { return BlocksAcross() / BlocksDown(); }

  JAX_OPS_PORTABLE constexpr int BandRows() const { return 4 * side; }
  JAX_OPS_PORTABLE constexpr int Bands(int size) const { return CeilDiv(size, BandRows()); }
  JAX_OPS_PORTABLE constexpr int MostBands() const { return Layers() == 1 ? 6 : 4; }
  JAX_OPS_PORTABLE constexpr int HeldBands() const { return Layers() == 1 ? 4 : 3; }

  // A small matrix has a kernel of its own, which needs fewer registers.
  JAX_OPS_PORTABLE constexpr int KernelBands(int size) const {
    return side == 8 && Bands(size) <= 2 ? 2 : MostBands();
  }
  JAX_OPS_PORTABLE constexpr int MostResident(int bands) const {
    return bands == 2 ? 10 : 256 / Threads();
  }

  // The terms that a block's warps leave of one sum along a row, or along a column.
  JAX_OPS_PORTABLE constexpr int WarpTerms() const { return PieceSide() / 4; }
  // The terms that a team's blocks leave of one entry of A x.
  JAX_OPS_PORTABLE constexpr int BlockTerms() const { return BlocksAcross() + BlocksDown(); }
  // Whether each block adds up only a slice of those, which takes a second trip but less traffic.
  JAX_OPS_PORTABLE constexpr bool Relays() const { return team > 2; }

  // What comes before the patches in shared memory.
  JAX_OPS_PORTABLE constexpr int FixedBytes(int bands) const {
    const int length = bands * BandRows(), own_length = length / BlocksAcross();
    const int of_pass = 32 + 3 * length + ((Layers() + 1) * WarpTerms() + 1) * own_length;
    const int of_step =
        Relays() ? (BlockTerms() + 1) * length / team + 2 * length : (BlockTerms() + 1) * length;
    return sizeof(float) * (of_pass + (team == 1 ? 2 * length : 2 * (4 + 4 * team + of_step) + 4));
  }
  JAX_OPS_PORTABLE constexpr int SharedBytes(int size) const {
    const int patches = Layers() * std::max(TileCount(Bands(size)) - TileCount(HeldBands()), 0);
    return FixedBytes(KernelBands(size)) + patches * 16 * Threads() * sizeof(float);
  }
};

}  // namespace jax_ops::linalg::reduction
