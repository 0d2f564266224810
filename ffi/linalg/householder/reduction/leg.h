// How a part of the reduction is laid over the device.
//
// A matrix stays on chip, spread over a team of blocks. As it shrinks, fewer or smaller blocks
// serve it better, so the work is cut into legs.

#pragma once

#include "linalg/householder/reduction/shares.h"
#include "linalg/householder/reduction/weave.h"

namespace jax_ops::linalg::reduction {

// The most warps in a block, which together take all of a multiprocessor's registers.
inline constexpr int kMaxWarps = 8;

// The most blocks that talk through global memory at one time.
inline constexpr int kMaxTeamBlocks = 288;

// The largest matrices for teams that deal out tiles and for lattices, in lines.
inline constexpr int kMaxDealtLines = 128, kMaxLatticeLines = 256;

inline constexpr int kMaxClasses = 16;

// Up to this size every block of a team reads all the others' mail. In a larger team each block
// adds up a slice and posts the totals, which takes a second trip but less traffic.
inline constexpr int kMaxDirectTeam = 4;

// How the blocks of a team add up their parts of a vector. Each has a file of its name. A streamed
// leg leaves the matrix in global memory, and can only be the first. A woven one is a block or
// a cluster with a layout of its own.
enum class Link { kAlone, kWoven, kCluster, kMailbox, kLattice, kStreamed };

struct Leg {
  Link link;
  int team, warps;       // Blocks for each matrix, and warps in each.
  int size, final_size;  // Of the matrix. All sizes after the first are whole tiles.

  // The rest follows from that, the batch and the device.
  int lines;
  int classes;        // Of a lattice.
  int teams, rounds;  // The teams that run at once, and how often the batch fills them.
  int resident;       // Blocks on each multiprocessor.
  int shared_tiles;   // For each block. Tiles that fit nowhere on chip stay in global memory.

  bool UsesMail() const { return link == Link::kMailbox || link == Link::kLattice; }
  Weave AsWeave() const {
    return {team > 4 ? 64 : team > 1 ? 32 : warps == kMaxWarps ? 16 : 8, team};
  }

  // The most that a block has of a matrix of `left` lines.
  int BlockLines(int left) const { return classes ? Crossed(0, classes).Lines(left) : left; }
  int BlockTiles(int left) const {
    return classes ? Crossed(0, classes).Tiles(left) : Dealt{0, team}.Tiles(left);
  }
};

// What the planning needs to know of a scalar type.
struct Format {
  int tile_side, register_tiles;
  int run_bytes, vector_runs_bytes, scalars_bytes;
  bool can_weave;

  int TileBytes() const { return tile_side * kLineRuns * run_bytes; }
};

// The offsets of a block's arrays in shared memory, in bytes. The StepScalars come first, and
// then the vectors.
struct SharedLayout {
  int row, inbox, partial_sums, places, first_sums, tiles, bytes;
  int slice;          // The runs of a vector that each block of a cluster adds up.
  int inverse_slice;  // In units of 2^-20.

  SharedLayout(const Leg& leg, const Format& format) {
    const int lines = leg.BlockLines(leg.lines), own_tiles = leg.BlockTiles(leg.lines);
    const int line_bytes = kLineRuns * format.run_bytes;
    slice = CeilDiv(CeilDiv(leg.size * kLineRuns, format.tile_side), leg.team);
    inverse_slice = CeilDiv(1 << 20, slice);
    row = format.scalars_bytes + lines * kLineRuns * format.vector_runs_bytes;
    inbox = row + lines * line_bytes;
    partial_sums =
        inbox + (leg.link == Link::kCluster ? 2 * (leg.team + 1) * slice * format.run_bytes : 0);
    places = partial_sums + 2 * own_tiles * line_bytes;
    first_sums = places + (own_tiles + kMaxWarps) * 16;
    tiles = first_sums + RoundUp(lines + 1, 4) * sizeof(int);
    bytes = tiles + leg.shared_tiles * format.TileBytes();
  }
};

}  // namespace jax_ops::linalg::reduction
