#include "linalg/householder/reduction/plan.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

namespace jax_ops::linalg::reduction {
namespace {

constexpr int kReservedSharedBytes = 1024;  // By the driver, for each block.
constexpr int kLanes = 32;

bool ArrangeWoven(const Planner& planner, Leg& leg) {
  const Weave weave = leg.AsWeave();
  const Device& device = planner.device;
  const int bytes = weave.SharedBytes(leg.size);
  if (weave.Bands(leg.size) > weave.MostBands() || bytes > device.shared_per_block) return false;
  leg.resident = std::min({weave.MostResident(weave.KernelBands(leg.size)),
                           device.shared_per_multiprocessor / (bytes + kReservedSharedBytes),
                           CeilDiv(planner.batch, device.multiprocessors)});
  const int teams =
      leg.team == 1 ? leg.resident * device.multiprocessors : device.clusters[0][leg.team];
  if (teams == 0) return false;
  leg.rounds = CeilDiv(planner.batch, teams);
  leg.teams = CeilDiv(planner.batch, leg.rounds);
  return true;
}

// Of a thread, when `size` rows are left.
float WovenEntries(const Leg& leg, float size) {
  const Weave weave = leg.AsWeave();
  const float rows = size / weave.side + 0.5f;
  return weave.Layers() * rows * (rows + 1) / 2;
}

// Fills in what follows from the leg's shape, and says whether it fits.
bool Arrange(const Planner& planner, Leg& leg) {
  if (leg.link == Link::kWoven) return ArrangeWoven(planner, leg);
  const auto& [format, costs, device, batch] = planner;
  const int most = kMaxWarps / leg.warps;
  leg.resident = std::min(most, CeilDiv(batch * leg.team, device.multiprocessors));
  int teams = leg.resident * device.multiprocessors;
  if (leg.UsesMail()) teams = std::min(teams, kMaxTeamBlocks) / leg.team;
  if (leg.link == Link::kCluster) leg.resident = most, teams = device.clusters[most - 1][leg.team];
  const int room =
      std::min(device.shared_per_block,
               device.shared_per_multiprocessor / leg.resident - kReservedSharedBytes) -
      SharedLayout(leg, format).bytes;
  if (room < 0 || teams == 0) return false;
  leg.shared_tiles = std::clamp(leg.BlockTiles(leg.lines) - leg.warps * format.register_tiles, 0,
                                room / format.TileBytes());
  leg.rounds = CeilDiv(batch, teams);
  leg.teams = CeilDiv(batch, leg.rounds);
  return true;
}

// To eliminate the rows of one line from every matrix, when `left` lines are left.
Terms LineTerms(const Planner& planner, const Leg& leg, int left) {
  const Format& format = planner.format;
  Terms terms{};
  const int steps =
      leg.rounds * std::min(format.tile_side, leg.size - (left - 1) * format.tile_side);
  const auto add = [&](Term term, float count) { terms[term] += steps * count; };
  if (leg.link == Link::kStreamed) {
    add(kStreamedStep, 1);
    add(kStreamedTiles, static_cast<float>(TileCount(left)) / planner.device.multiprocessors);
    return terms;
  }
  if (leg.link == Link::kWoven) {
    const Weave weave = leg.AsWeave();
    const float held = WovenEntries(leg, weave.HeldBands() * weave.BandRows());
    const float entries = WovenEntries(leg, (left - 0.5f) * format.tile_side);
    const float busy = static_cast<float>(leg.resident * leg.warps) / kMaxWarps;
    add(kWovenStep, 1), add(kWovenBusyStep, busy);
    add(kWovenEntries, entries), add(kWovenBusyEntries, busy * entries);
    add(kWovenBusyStored, busy * std::max(entries - held, 0.0f));
    add(kWovenClusterStep, leg.team > 1), add(kWovenRelayStep, weave.Relays());
    add(kWovenLayeredRows, weave.Layers() > 1 ? float(left) * format.tile_side / weave.side : 0);
    return terms;
  }
  const int tiles = leg.BlockTiles(left), lines = leg.BlockLines(left);
  const int stored = std::max(tiles - leg.warps * format.register_tiles, 0);
  const int runs_per_thread = CeilDiv(lines * kLineRuns, leg.warps * kLanes);
  add(kStep, 1);
  add(kTilesPerWarp, CeilDiv(tiles, leg.warps));
  add(kStoredTilesPerWarp, CeilDiv(stored, leg.warps));
  add(kBusyTiles, leg.resident * tiles);
  add(kBusyGlobalTiles, leg.resident * std::max(stored - leg.shared_tiles, 0));
  add(kBusyLines, leg.resident * lines);
  add(kRunsPerThread, runs_per_thread);
  if (leg.link == Link::kCluster) {
    add(kClusterStep, 1), add(kClusterTeam, leg.team), add(kClusterRunsPerThread, runs_per_thread);
  } else if (leg.link == Link::kMailbox) {
    add(kMailboxStep, 1), add(kMailboxBusyTeam, leg.resident * leg.team);
    add(kMailboxRunsPerThread, runs_per_thread);
    if (leg.team > kMaxDirectTeam) add(kRelayStep, 1), add(kRelayRunsPerThread, runs_per_thread);
  } else if (leg.link == Link::kLattice) {
    add(kLatticeStep, 1), add(kLatticeBusyTeam, leg.resident * leg.team);
    add(kLatticeTrips, CeilDiv(lines * kLineRuns * format.run_bytes / 16, leg.warps * kLanes / 2));
    add(kLatticeBusyMessages, leg.resident * lines * leg.classes);
  }
  return terms;
}

// To launch a leg and to move its tiles out and in.
Terms StartTerms(const Leg& leg) {
  Terms terms{};
  if (leg.link == Link::kStreamed) return terms;
  terms[kLaunch] = leg.UsesMail() ? leg.rounds : 1;
  if (leg.link == Link::kWoven) {
    terms[kWovenRound] = leg.rounds;
    terms[kWovenRoundEntries] = leg.rounds * WovenEntries(leg, leg.size);
    return terms;
  }
  terms[kRound] = leg.rounds;
  terms[kRoundLines] = leg.rounds * leg.BlockLines(leg.lines);
  terms[kRoundBusyTiles] = leg.rounds * leg.resident * leg.BlockTiles(leg.lines);
  return terms;
}

float Time(const Planner& planner, const Terms& terms) {
  return std::inner_product(terms.begin(), terms.end(), planner.costs.begin(), 0.0f);
}

// The kernels' own durations, to which the costs are fitted, leave out the pause between launches.
float StartTime(const Planner& planner, const Leg& leg) {
  const Terms terms = StartTerms(leg);
  return Time(planner, terms) + terms[kLaunch] * (leg.team > 1 ? 5000 : 2000);
}

// Of the legs with the same link and warps, the one that is fastest for the first rows. Woven ones
// are few, and all stay.
std::vector<Leg> Contenders(const Planner& planner, int size) {
  std::map<std::tuple<Link, int, int>, std::pair<float, Leg>> fastest;
  for (const Leg& leg : planner.Legs(size)) {
    // The costs take it that the tiles in global memory are few enough to stay in L2.
    const int on_chip = leg.warps * planner.format.register_tiles + leg.shared_tiles;
    const bool has_tiles = leg.link != Link::kStreamed && leg.link != Link::kWoven;
    if (has_tiles && 2 * leg.BlockTiles(leg.lines) > 3 * on_chip) continue;
    const float time = Time(planner, LineTerms(planner, leg, leg.lines));
    const int team = leg.link == Link::kWoven ? leg.team : 0;
    auto& best = fastest.try_emplace({leg.link, leg.warps, team}, time, leg).first->second;
    if (time < best.first) best = {time, leg};
  }
  std::vector<Leg> legs;
  for (const auto& [kind, best] : fastest) legs.push_back(best.second);
  return legs;
}

}  // namespace

std::vector<Leg> Planner::Legs(int size) const {
  const int lines = CeilDiv(size, format.tile_side);
  std::vector<Leg> legs;
  const auto offer = [&](Link link, int team, int warps, int classes = 0) {
    Leg leg{link, team, warps, size, 0, lines, classes};
    const bool suits = classes ? classes <= lines && lines <= kMaxLatticeLines
                               : team <= TileCount(lines) && lines <= kMaxDealtLines;
    if (suits && Arrange(*this, leg)) legs.push_back(leg);
  };
  for (int warps = 1; warps <= kMaxWarps; warps *= 2) offer(Link::kAlone, 1, warps);
  if (format.can_weave) {
    offer(Link::kWoven, 1, 2);
    for (const int team : {1, 2, 4, 8}) offer(Link::kWoven, team, kMaxWarps);
  }
  for (int resident = 1; resident <= 2; ++resident) {
    const int warps = kMaxWarps / resident;
    for (int team = 2; team <= kMaxCluster; ++team) offer(Link::kCluster, team, warps);
    // Of the team sizes that give the same number of teams, only the largest.
    const int blocks = std::min(resident * device.multiprocessors, kMaxTeamBlocks);
    for (int team = blocks; team > 1; team = blocks / (blocks / team + 1))
      offer(Link::kMailbox, team, warps);
    for (int classes = 2; classes <= kMaxClasses; classes += 2)
      offer(Link::kLattice, Crossed::Team(classes), warps, classes);
  }
  const int blocks = std::min(2 * device.multiprocessors, kMaxTeamBlocks);
  legs.push_back({Link::kStreamed, blocks, kMaxWarps, size, 0, lines, 0, 1, batch, 2});
  return legs;
}

Terms Planner::TermsOf(const Leg& leg) const {
  Terms sum = StartTerms(leg);
  for (int left = leg.lines; left * format.tile_side > leg.final_size; --left)
    std::ranges::transform(sum, LineTerms(*this, leg, left), sum.begin(), std::plus());
  return sum;
}

std::vector<Leg> Planner::Plan(int n) const {
  // For each count of lines, the first leg of the fastest way from there to the end.
  const int side = format.tile_side, lines = CeilDiv(n, side);
  std::vector<Leg> first_leg(lines + 1);
  std::vector<float> times(lines + 1, std::numeric_limits<float>::infinity());
  times[0] = 0;
  for (int from = 1; from <= lines; ++from) {
    for (Leg leg : Contenders(*this, std::min(from * side, n))) {
      if (leg.link == Link::kStreamed && from < lines) continue;
      float spent = StartTime(*this, leg);
      for (int to = from - 1; to >= 0 && spent < times[from]; --to) {
        spent += Time(*this, LineTerms(*this, leg, to + 1));
        leg.final_size = to * side;
        if (spent + times[to] < times[from]) times[from] = spent + times[to], first_leg[from] = leg;
      }
    }
  }
  std::vector<Leg> legs;
  for (int left = lines; left > 0; left = legs.back().final_size / side)
    legs.push_back(first_leg[left]);
  return legs;
}

std::optional<std::vector<Leg>> Planner::Adopt(const std::vector<Leg>& legs, int n) const {
  std::vector<Leg> adopted;
  for (const Leg& wanted : legs) {
    const int end = wanted.final_size;
    if (wanted.size != n || end < 0 || end >= n || end % format.tile_side) return std::nullopt;
    if (wanted.link == Link::kStreamed && !adopted.empty()) return std::nullopt;
    const std::vector<Leg> possible = Legs(n);
    const auto same = std::ranges::find_if(possible, [&](const Leg& leg) {
      return leg.link == wanted.link && leg.team == wanted.team && leg.warps == wanted.warps;
    });
    if (same == possible.end()) return std::nullopt;
    adopted.push_back(*same);
    n = adopted.back().final_size = end;
  }
  return n == 0 ? std::optional(adopted) : std::nullopt;
}

}  // namespace jax_ops::linalg::reduction
