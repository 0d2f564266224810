// The queries' gradient. Like the forward pass, it sweeps again if a slot was not finite.

#include "common/quick_math.cuh"
#include "kv_cache/blocked/sweep.cuh"

namespace jax_ops::kv_cache::blocked {
namespace {

template <typename V, int kGroups, int kStages>
struct Shared {
  TilePair<V::kDim> own[kGroups];  // Queries and cotangents.
  Sweep<V, kGroups, kStages>::Shared sweep;
};

// A lane's quarter of an output.
template <int kDim>
struct Quarter {
  uint4 chunks[kDim / 32];

  __device__ __forceinline__ void Load(Inputs outputs, uint32_t index, int dim) {
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) {
      const int chunk = 4 * i + Lane() % 4;
      const bool exists = index != outputs.kNone && 8 * chunk < dim;
      chunks[i] =
          exists ? __ldg(reinterpret_cast<const uint4*>(outputs.At(index, chunk))) : uint4{};
    }
  }

  // The whole output's product with a row of `tile`.
  template <typename T>
  __device__ __forceinline__ float Dot(Tile<kDim>& tile, int row) const {
    float sum = 0;
    const auto add = [&](uint32_t a, uint32_t b) {
      const float2 x = WidenPair<T>(a), y = WidenPair<T>(b);
      sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
    };
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) {
      const uint4 a = chunks[i], b = tile.At(row, 4 * i + Lane() % 4);
      add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w);
    }
    return SumOverLanes<4>(sum);
  }
};

template <typename V, int kGroups, int kStages, int kResident>
__global__ void __launch_bounds__(kGroups* kGroupThreads, kResident)
    SumOverSlots(const __grid_constant__ Plan p, const __grid_constant__ Backward b) {
  using T = V::Type;
  constexpr int kDim = V::kDim;
  auto& shared = AlignedShared<Shared<V, kGroups, kStages>>();
  TilePair<kDim>& own = shared.own[GroupIndex()];
  const Head head(p);
  Sweep<V, kGroups, kStages> sweep(p, head);
  StartPairCopy<kGroupThreads>(own, head.Queries(p.operands[kQuery]), head.Queries(b.cotangent),
                               p.dim, sweep.QueryVectors());
  const Softmaxes& saved = head.Saved(b.softmaxes)[min(sweep.tile, p.tiles - 1)];
  Quarter<kDim> outputs[2];
  float peak[2], log_total[2], overlap[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    outputs[half].Load(head.Queries(b.out), head.QueryVector(sweep.Query(half)), p.dim);
    peak[half] = saved.peak[Square::Row(half)];
    log_total[half] = saved.log_total[Square::Row(half)];
  }
  sweep.Prepare(shared.sweep);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    overlap[half] = outputs[half].template Dot<T>(own.second, Square::Row(half));
    if (sweep.HasQueries() && Lane() % 4 == 0)
      b.overlaps[uint64_t{head.ordinal} * p.tiles * kSide + sweep.Query(half)] = overlap[half];
  }

  Square sums[kDim / kSide];
#pragma unroll 1
  for (bool is_careful = false;; is_careful = true) {
#pragma unroll
    for (Square& square : sums) square = {};
    sweep.Run(shared.sweep, is_careful, 0, [&](int start, TilePair<kDim>& slots) {
      Square scores, pulls;
      Multiply([&] { StartDots<T>(scores, own.first, slots.first); }, scores);
      sweep.TurnIntoScores(scores, start);
      const auto weigh_meanwhile = [&] {
        StartDots<T>(pulls, own.second, slots.second);
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          const int half = i / 2 % 2;
          scores.entries[i] =
              Exp2(fmaf(scores.entries[i] - peak[half], p.factor, -log_total[half]));
        }
      };
      Multiply(weigh_meanwhile, pulls);
      if (is_careful) {
        // The product with an unseen value may have overflowed.
#pragma unroll
        for (int i = 0; i < 32; ++i)
          pulls.entries[i] = scores.entries[i] == 0 ? 0 : pulls.entries[i];
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) scores.entries[i] *= pulls.entries[i] - overlap[i / 2 % 2];
      Weights slopes = Rounded<T>(scores);
      Multiply([&] { StartWeightedSums<T>(sums, slopes, slots.first); }, sums, slopes);
    });
    if (!__syncthreads_or(ZeroIfFinite(sums) != 0) || is_careful) break;
  }
#pragma unroll
  for (int i = 0; i < kDim / 2; ++i) sums[i / 32].entries[i % 32] *= p.scale;
  Store<T>(sums, own.first, head.QueryResults(b.query_gradient), p.dim, sweep.QueryVectors());
}

}  // namespace
}  // namespace jax_ops::kv_cache::blocked

cudaError_t jax_ops::kv_cache::PullBackToQueries(const Problem& p, const Backward& b,
                                                 cudaStream_t stream) {
  using namespace blocked;
  return WithVariant(p, [&]<typename V>(V) {
    // Terms and wide heads need more registers, and wide heads must fit the smallest card's memory.
    constexpr int kGroups = V::kIsNarrow && !V::kHasTerms ? 2 : 1, kStages = V::kIsNarrow ? 3 : 2;
    constexpr int kResident = V::kIsNarrow && V::kHasTerms ? 3 : 2;
    const Plan plan(p, CeilDiv(QueriesOfHead(p), kGroups * kSide));
    const Grid grid{plan.blocks(), kGroups * kGroupThreads, sizeof(Shared<V, kGroups, kStages>)};
    return Launch(SumOverSlots<V, kGroups, kStages, kResident>, grid, stream, plan, b);
  });
}
