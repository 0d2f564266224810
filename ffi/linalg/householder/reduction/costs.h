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
  kTermCount
};

using Terms = std::array<float, kTermCount>;

// Nanoseconds for each term. `python -m benchmarks eigh-fit` measures them and prints these lines.
template <typename T>
inline constexpr Terms kCosts{};

template <>
inline constexpr Terms kCosts<float>{700, 119,  127, 19,   137,  14,  0,   178, 20,
                                     235, 478,  6,   731,  780,  108, 900, 1,   300,
                                     2,   8000, 190, 4000, 2000, 170, 230};
template <>
inline constexpr Terms kCosts<double>{900, 100,  100, 19,   80,   14,  0,   178, 20,
                                      235, 478,  6,   731,  780,  108, 900, 1,   300,
                                      2,   8000, 95,  4000, 2000, 170, 120};
template <>
inline constexpr Terms kCosts<Complex64>{800, 100,  100, 19,   80,   14,  0,   178, 20,
                                         235, 478,  6,   731,  780,  108, 900, 1,   300,
                                         2,   8000, 95,  4000, 2000, 170, 120};
template <>
inline constexpr Terms kCosts<Complex128>{1100, 170,  140, 40,   137,  28,  0,   178, 20,
                                          400,  478,  6,   1300, 780,  200, 900, 1,   300,
                                          4,    8000, 190, 4000, 2000, 170, 230};

}  // namespace jax_ops::linalg::reduction
