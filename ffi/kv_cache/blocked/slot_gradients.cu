// The gradients of the keys and values. A block has 64 slots and goes over the queries that see
// them. That repeats two of the queries' products, and in return every sum has a fixed order.

#include "common/quick_math.cuh"
#include "kv_cache/blocked/products.cuh"
#include "kv_cache/blocked/scores.cuh"

namespace jax_ops::kv_cache::blocked {
namespace {

struct alignas(16) Figures {
  Softmaxes softmaxes;
  float overlaps[kSide];
};

constexpr int kStages = 2;

template <int kDim>
struct Shared {
  TilePair<kDim> own;              // Keys and values.
  TilePair<kDim> stages[kStages];  // Queries and cotangents.
  Figures figures[kStages];
};

// The figure of each entry's column.
__device__ __forceinline__ float2 OfColumns(const float* figures, int pair) {
  return *reinterpret_cast<const float2*>(figures + Square::Column(2 * pair));
}

// Both types of half have the same zero.
__device__ __forceinline__ uint32_t WhereNonzero(uint32_t pair) {
  return __hneu2_mask(Reinterpret<__half2_raw>(pair), __half2_raw{});
}

template <typename V>
__global__ void __launch_bounds__(kGroupThreads, V::kIsNarrow ? 3 : 2)
    SumOverQueries(const __grid_constant__ Plan p, const __grid_constant__ Backward b) {
  using T = V::Type;
  constexpr int kDim = V::kDim;
  auto& shared = AlignedShared<Shared<kDim>>();
  TilePair<kDim>& own = shared.own;
  const Head head(p);
  const int start = head.block * kSide;
  const auto locate = [&, table = head.Table()](int row) {
    const int slot = start + row;
    return slot < head.length ? head.StoredSlot(slot, __ldg(table + slot)) : Inputs::kNone;
  };
  StartPairCopy<kGroupThreads>(own, head.Slots(kKey), head.Slots(kValue), p.dim, locate);
  const bool is_visible[2] = {locate(Square::Row(0)) != Inputs::kNone,
                              locate(Square::Row(1)) != Inputs::kNone};
  AwaitCopies();
  Quarantine<T, kGroupThreads>(own, 0);
  Range reach = head.QueriesThatSee({start, start + kSide - 1});
  if (!__syncthreads_or(is_visible[0] || is_visible[1]) || reach.last < reach.first)
    reach = {0, -1};
  reach.first &= -kSide;
  const int slots[2] = {start + Square::Row(0), start + Square::Row(1)};
  const Range of_rows[2] = {head.QueriesThatSee({slots[0], slots[0]}),
                            head.QueriesThatSee({slots[1], slots[1]})};

  Square key_sums[kDim / kSide] = {}, value_sums[kDim / kSide] = {};

  const Inputs queries = head.Queries(p.operands[kQuery]), cotangents = head.Queries(b.cotangent);
  // Each of the first threads copies four figures of every tile.
  constexpr int kSavedChunks = sizeof(Softmaxes) / 16;
  const bool copies_saved = threadIdx.x < kSavedChunks;
  const float* own_figures = copies_saved ? head.Saved(b.softmaxes)->peak + 4 * threadIdx.x
                                          : b.overlaps + uint64_t{head.ordinal} * p.tiles * kSide +
                                                4 * (threadIdx.x - kSavedChunks);
  const auto copy = [&](int i, int stage) {
    const int first = reach.first + i * kSide;
    if (p.group == 1 && p.dim == kDim && first + kSide <= p.queries) {
      StartWholePairCopy<kGroupThreads>(shared.stages[stage], queries.Every(p.heads),
                                        cotangents.Every(p.heads), first);
    } else {
      StartPairCopy<kGroupThreads>(shared.stages[stage], queries, cotangents, p.dim,
                                   [&](int row) { return head.QueryVector(first + row); });
    }
    if (threadIdx.x < sizeof(Figures) / 16) {
      StartCopy(reinterpret_cast<uint4*>(shared.figures + stage) + threadIdx.x,
                own_figures + (copies_saved ? 2 * first : first));
    }
  };
  Stream<kStages>(reach.Tiles(), copy, [&](int i, int stage) {
    const int first = reach.first + i * kSide;
    TilePair<kDim>& tiles = shared.stages[stage];
    const Figures& figures = shared.figures[stage];
    Square square;
    Multiply([&] { StartDots<T>(square, own.first, tiles.first); }, square);
    if constexpr (V::kHasTerms) {
      ApplyTerms<T>(p, head, square,
                    [&](int j) { return ScorePlace{first + Square::Column(j), slots[j / 2 % 2]}; });
    }
    KeepRanges(square, of_rows, first);
    Weights weights;
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const float2 peak = OfColumns(figures.softmaxes.peak, j);
      const float2 log_total = OfColumns(figures.softmaxes.log_total, j);
      weights.Pair(j) =
          RoundPair<T>(Exp2(fmaf(square.entries[2 * j] - peak.x, p.factor, -log_total.x)),
                       Exp2(fmaf(square.entries[2 * j + 1] - peak.y, p.factor, -log_total.y)));
    }
    const auto start_both = [&] {
      StartDots<T>(square, own.second, tiles.second);
      StartWeightedSums<T>(value_sums, weights, tiles.second);
    };
    Multiply(start_both, square, value_sums, weights);
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const float2 weight = WidenPair<T>(weights.Pair(j)), overlap = OfColumns(figures.overlaps, j);
      const uint32_t slopes = RoundPair<T>(weight.x * (square.entries[2 * j] - overlap.x),
                                           weight.y * (square.entries[2 * j + 1] - overlap.y));
      // The product with an unseen value may have overflowed.
      weights.Pair(j) = slopes & WhereNonzero(weights.Pair(j));
    }
    Multiply([&] { StartWeightedSums<T>(key_sums, weights, tiles.first); }, key_sums, weights);
  });
  __syncthreads();

  // Hidden slots went through the loop unmasked, which touched only their own rows.
#pragma unroll
  for (int i = 0; i < kDim / 2; ++i) {
    float &of_key = key_sums[i / 32].entries[i % 32],
          &of_value = value_sums[i / 32].entries[i % 32];
    of_key = is_visible[i / 2 % 2] ? of_key * p.scale : 0;
    of_value = is_visible[i / 2 % 2] ? of_value : 0;
  }
  const auto place = [&](int row) {
    return start + row < p.capacity ? start + row : Outputs::kNone;
  };
  Store<T>(key_sums, own.first, head.SlotResults(b.key_gradient), p.dim, place);
  Store<T>(value_sums, own.second, head.SlotResults(b.value_gradient), p.dim, place);
}

}  // namespace
}  // namespace jax_ops::kv_cache::blocked

cudaError_t jax_ops::kv_cache::PullBackToSlots(const Problem& p, const Backward& b,
                                               cudaStream_t stream) {
  using namespace blocked;
  const Plan plan(p, CeilDiv(p.capacity, kSide));
  return WithVariant(p, [&]<typename V>(V) {
    const Grid grid{plan.blocks(), kGroupThreads, sizeof(Shared<V::kDim>)};
    return Launch(SumOverQueries<V>, grid, stream, plan, b);
  });
}
