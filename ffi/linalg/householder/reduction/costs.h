// The cost model of the reduction: a leg's time is a weighted sum of these terms.

#pragma once

#include <array>

#include "linalg/scalar.h"

namespace jax_ops::linalg::reduction {

enum Term {
  // For each step. `Busy` ones are multiplied by the blocks that share a multiprocessor.
  kStep,
  kTilesPerWarp,
  kStoredTilesPerWarp,
  kBusyTiles,
  kBusyGlobalTiles,
  kBusyLines,
  kRunsPerThread,
  kClusterStep,
  kClusterTeam,
  kClusterRunsPerThread,
  kMailboxStep,
  kMailboxBusyTeam,
  kMailboxRunsPerThread,
  kRelayStep,
  kRelayRunsPerThread,
  kLatticeStep,
  kLatticeBusyTeam,
  kLatticeTrips,
  kLatticeBusyMessages,
  kStreamedStep,
  kStreamedTiles,
  // For each leg.
  kLaunch,
  kRound,
  kRoundLines,
  kRoundBusyTiles,
  // For each step of a woven leg, and then each round. The entries are those of a thread.
  kWovenStep,
  kWovenBusyStep,
  kWovenEntries,
  kWovenBusyEntries,
  kWovenBusyStored,
  kWovenClusterStep,
  kWovenRelayStep,
  kWovenLayeredRows,
  kWovenRound,
  kWovenRoundEntries,
  kTermCount
};

using Terms = std::array<float, kTermCount>;

// Nanoseconds for each term on an H200, with a typical error of 4% a leg. The benchmark part
// eigh-fit measures them and prints these lines.
template <typename T>
inline constexpr Terms kCosts{};

template <>
inline constexpr Terms kCosts<float>{479,  137,  102,  27.2, 89.1, 0,   170,  335,   30.9,
                                     94,   821,  22.8, 456,  782,  0,   510,  0.688, 499,
                                     0,    8120, 140,  1960, 2060, 432, 0,    207,   168,
                                     4.17, 4.72, 3.29, 270,  203,  17,  2340, 66.6};
template <>
inline constexpr Terms kCosts<double>{751,  132,  51.6, 12,   85.5, 4.32, 0,   110,  26,
                                      289,  962,  14.4, 1030, 428,  0,    605, 1.02, 673,
                                      2.02, 7310, 67.8, 355,  2440, 414,  0};
template <>
inline constexpr Terms kCosts<Complex64>{579,   225,  28.3, 15.3, 61.2, 8.12, 0,   181,  25.7,
                                         204,   446,  13.9, 1160, 293,  0,    515, 1.35, 692,
                                         0.825, 7870, 70.8, 532,  3690, 219,  11};
template <>
inline constexpr Terms kCosts<Complex128>{266, 226,   89,   37.8, 89.7, 16.4, 700, 0,    59.6,
                                          292, 1580,  17.6, 602,  175,  191,  361, 7.39, 827,
                                          0,   10200, 162,  546,  1960, 514,  0};

}  // namespace jax_ops::linalg::reduction
