// Attention of many queries, 64 to a warpgroup, with a running softmax.
//
// A first sweep trusts the keys and values to be finite. If one was not, the block sweeps again and
// quarantines such slots, which leaves the bits of the queries that do not see them as they were.

#include <cfloat>

#include "common/quick_math.cuh"
#include "kv_cache/blocked/sweep.cuh"

namespace jax_ops::kv_cache::blocked {
namespace {

// Past this, rounding the peak's share of the exponent on its own would show in the weights.
constexpr float kLargestOffset = 1024;
// A row keeps its peak until a weight would pass 2^10, so most tiles need no maximum. A sum of half
// that raises the question, so that a row's bits never depend on whether another row raised it.
constexpr float kLargestExponent = 10, kLargeSum = 512;

template <typename T, int kDim>
struct RunningSoftmax {
  Square sums[kDim / kSide] = {};
  float peak[2] = {-FLT_MAX, -FLT_MAX};  // Finite, so that -inf has a weight of zero beside it.
  float total[2] = {};                   // Of the thread's own columns.
  bool has_far_peak = true;              // In the warp.

  // Makes the sums ready for the weights that it returns.
  __device__ __forceinline__ Weights Weigh(Square& scores, float factor) {
    Weights weights;
    float offset[2] = {peak[0] * factor, peak[1] * factor}, added[2];
    bool is_settled = false;
    if (!has_far_peak) {
      Exponentiate(scores, factor, offset, weights, added);
      is_settled = !__any_sync(kWholeWarp, added[0] > kLargeSum || added[1] > kLargeSum);
    }
    if (!is_settled) {
      RaisePeaks(scores, factor, offset);
      Exponentiate(scores, factor, offset, weights, added);
    }
    total[0] += added[0], total[1] += added[1];
    return weights;
  }

  static __device__ __forceinline__ void Exponentiate(const Square& scores, float factor,
                                                      const float (&offset)[2], Weights& weights,
                                                      float (&added)[2]) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float first = Exp2(fmaf(scores.entries[2 * i], factor, -offset[i % 2]));
      const float second = Exp2(fmaf(scores.entries[2 * i + 1], factor, -offset[i % 2]));
      weights.Pair(i) = RoundPair<T>(first, second);
      added[i % 2] = i < 2 ? first + second : added[i % 2] + (first + second);
    }
  }

  // Takes a far peak off the scores themselves.
  __device__ __forceinline__ void RaisePeaks(Square& scores, float factor, float (&offset)[2]) {
    float top[2] = {peak[0], peak[1]}, decay[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], scores.entries[i]);
    bool is_far[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = fmaxf(top[half], FromPartner(top[half], 1));
      top[half] = fmaxf(top[half], FromPartner(top[half], 2));
      const float rise = (top[half] - peak[half]) * factor;
      decay[half] = rise > kLargestExponent ? Exp2(-rise) : 1;
      peak[half] = rise > kLargestExponent ? top[half] : peak[half];
      total[half] = __fmul_rn(total[half], decay[half]);
      is_far[half] = fabsf(peak[half] * factor) > kLargestOffset;
      offset[half] = is_far[half] ? 0 : peak[half] * factor;
    }
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) sums[i / 32].entries[i % 32] *= decay[i / 2 % 2];
    has_far_peak = __any_sync(kWholeWarp, is_far[0] || is_far[1]);
    if (!has_far_peak) return;
#pragma unroll
    for (int i = 0; i < 32; ++i) scores.entries[i] -= is_far[i / 2 % 2] ? peak[i / 2 % 2] : 0;
  }

  __device__ __forceinline__ void Finish(bool is_valid, Softmaxes& saved) {
    float inverse[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float own = SumOverLanes<4>(total[half]), whole = is_valid ? own : NAN;
      inverse[half] = whole == 0 ? 0 : __fdividef(1, whole);
      if (Lane() % 4 == 0) {
        saved.peak[Square::Row(half)] = peak[half];
        saved.log_total[Square::Row(half)] = whole == 0 ? INFINITY : __log2f(whole);
      }
    }
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) sums[i / 32].entries[i % 32] *= inverse[i / 2 % 2];
  }
};

template <typename V, int kGroups, int kStages>
struct Shared {
  Tile<V::kDim> queries[kGroups];
  Sweep<V, kGroups, kStages>::Shared sweep;
};

template <typename V, int kGroups, int kStages, int kResident>
__global__ void __launch_bounds__(kGroups* kGroupThreads, kResident)
    AttendToTiles(const __grid_constant__ Plan p, Softmaxes* softmaxes) {
  using T = V::Type;
  constexpr int kDim = V::kDim;
  auto& shared = AlignedShared<Shared<V, kGroups, kStages>>();
  Tile<kDim>& own = shared.queries[GroupIndex()];
  const Head head(p);
  Sweep<V, kGroups, kStages> sweep(p, head);
  const Inputs queries = head.Queries(p.operands[kQuery]);
  ForOwnRows<kGroupThreads>([&](int row, int chunk) {
    StartRowCopy(own, row, chunk, queries, sweep.QueryVectors()(row), p.dim);
  });
  sweep.Prepare(shared.sweep);
  // An infinity could make every score -inf, and the result zero.
  ForOwnRows<kGroupThreads>([&](int row, int chunk) {
    for (; chunk < kDim / 8; chunk += 8) {
      if (!IsFinite<T>(own.At(row, chunk))) own.At(row, chunk).x = kNanPair;
    }
  });

  RunningSoftmax<T, kDim> softmax;
  const bool checks_keys = WarpIndex() % 4 == 0;
#pragma unroll 1
  for (bool is_careful = false;; is_careful = true) {
    softmax = {};
    float alarm = 0;
    sweep.Run(shared.sweep, is_careful, kNanPair, [&](int start, TilePair<kDim>& slots) {
      Square scores;
      Multiply([&] { StartDots<T>(scores, own, slots.first); }, scores);
      // A key that is not finite shows in its product with any one query.
      if (checks_keys) {
#pragma unroll
        for (int i = 0; i < 32; i += 4)
          alarm = fmaf(scores.entries[i] + scores.entries[i + 1], 0, alarm);
      }
      sweep.TurnIntoScores(scores, start);
      Weights weights = softmax.Weigh(scores, p.factor);
      Multiply([&] { StartWeightedSums<T>(softmax.sums, weights, slots.second); }, softmax.sums,
               weights);
    });
    if (!__syncthreads_or(alarm + ZeroIfFinite(softmax.sums) != 0) || is_careful) break;
  }
  if (!sweep.HasQueries()) return;
  softmax.Finish(head.IsValid(), softmaxes[head.ordinal * p.tiles + sweep.tile]);
  Store<T>(softmax.sums, own, head.QueryResults(p.out), p.dim, sweep.QueryVectors());
}

}  // namespace
}  // namespace jax_ops::kv_cache::blocked

cudaError_t jax_ops::kv_cache::AttendInBlocks(const Problem& p, Softmaxes* softmaxes,
                                              cudaStream_t stream) {
  using namespace blocked;
  return WithVariant(p, [&]<typename V>(V) {
    // Wide heads must fit the smallest card's shared memory.
    constexpr int kGroups = 2, kStages = V::kIsNarrow ? 4 : 2, kResident = V::kIsNarrow ? 2 : 1;
    const Plan plan(p, CeilDiv(QueriesOfHead(p), kGroups * kSide));
    const Grid grid{plan.blocks(), kGroups * kGroupThreads, sizeof(Shared<V, kGroups, kStages>)};
    return Launch(AttendToTiles<V, kGroups, kStages, kResident>, grid, stream, plan, softmaxes);
  });
}
