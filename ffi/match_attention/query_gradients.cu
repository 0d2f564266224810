// The queries' side of the backward pass. A block recomputes the weights of its sites, writes their
// query and position gradients, and leaves in the ledger what the keys need.

#include <algorithm>

#include "match_attention/bins.cuh"
#include "match_attention/dispatch.cuh"
#include "match_attention/ledger.cuh"
#include "match_attention/softmax.cuh"
#include "match_attention/window.cuh"

namespace jax_ops::match_attention {
namespace {

// Of shared memory, which L1 loses.
constexpr int kTileBytes = 12 * 1024;

// What the backward pass adds to a Site.
template <typename T>
struct alignas(16) Entry {
  const Chunk<T>* cotangent;
  int slot;  // kNoSlot if the site has no window.
  int turn;  // The window's column whose key column is a multiple of the window's width.
};

template <typename T, Similarity kSimilarity, bool kDefault>
__device__ __forceinline__ void PullBack(const Problem& problem, const Tiling& tiling,
                                         const Cotangents& cotangents, const Gradients& gradients,
                                         const Ledger& ledger, int count, const Place& place,
                                         const Match& match) {
  const Window<kDefault> window(problem);
  Site<T>* sites = DynamicShared<Site<T>>();
  auto* entries = reinterpret_cast<Entry<T>*>(sites + tiling.sites);
  // At first these hold the scores, and the weights' gradients.
  float* weights = reinterpret_cast<float*>(entries + tiling.sites);
  float* score_gradients = weights + tiling.sites * window.stride;
  const unsigned chunks = tiling.chunks.value;
  const int own_row = threadIdx.x * window.stride;
  const bool through_weights = cotangents.weights.data != nullptr;

  int slot = kNoSlot;
  if (threadIdx.x < tiling.sites) {
    const int64_t queries = problem.query_pixels() * problem.heads;
    if (through_weights && match.exists) {
      const auto* from = VectorOf<FourWeights<T>>(cotangents.weights, problem.batch, place.example,
                                                  queries, match.own, window.size / 4);
#pragma unroll 4
      for (int four = 0; four < window.size / 4; ++four) {
        StoreRow(FourWeights<T>::Load(from + four).Widen(), score_gradients + own_row, four);
      }
    }
    sites[threadIdx.x] = Site<T>::Of(problem, place.example, match);
    entries[threadIdx.x].cotangent = VectorOf<Chunk<T>>(cotangents.result, problem.batch,
                                                        place.example, queries, match.own, chunks);
    slot = ledger.Enter(problem, place, match);
  }
  if (!__syncthreads_or(match.exists)) return;

  const auto query = [&](int site, unsigned chunk) {
    return Chunk<T>::Load(sites[site].query + chunk);
  };
  const auto cotangent = [&](int site, unsigned chunk) {
    return Chunk<T>::Load(entries[site].cotangent + chunk);
  };
  Compare<Similarity::kDot>(tiling, count, window, sites, &Site<T>::values, cotangent, 1.f,
                            /*overwrite=*/!through_weights, score_gradients);
  Compare<kSimilarity>(tiling, count, window, sites, &Site<T>::keys, query,
                       ScoreFactor<kSimilarity>(problem), /*overwrite=*/true, weights);
  __syncthreads();

  if (threadIdx.x < count) {
    float2 slope;
    WithWidth(window, [&]<int kWidth>() {
      slope = SoftmaxBackward<kWidth>(weights + own_row, score_gradients + own_row, window,
                                      match.x.fraction, match.y.fraction, problem.scale);
      entries[threadIdx.x].turn = kWidth - 1 - (match.x.first + kWidth - 1u) % kWidth;
    });
    entries[threadIdx.x].slot = slot;
    const bool has_slot = slot != kNoSlot;
    if (has_slot) ledger.queries[slot] = match.own;
    if (match.exists) {
      reinterpret_cast<float2*>(gradients.position)[sites[threadIdx.x].index] = {
          has_slot && !match.x.clamped ? slope.x : 0, has_slot && !match.y.clamped ? slope.y : 0};
    }
  }
  __syncthreads();

  const auto pairs_in_row = SmallDivisor::Of(window.width / 2);
  ForEachInBlock(count, SmallDivisor::Of(window.size / 2), [&](unsigned site, unsigned pair) {
    const Entry<T> entry = entries[site];
    if (entry.slot == kNoSlot) return;
    const int row = pairs_in_row.Divide(pair), column = 2 * pair - row * window.width;
    const auto factors = [&](int turned) {
      const int at = site * window.stride + row * window.width + turned -
                     (turned < window.width ? 0 : window.width);
      return Factors{weights[at], score_gradients[at]};
    };
    const Factors first = factors(column + entry.turn), second = factors(column + entry.turn + 1);
    Factors* to = ledger.factors + (int64_t{row} * ledger.slots + entry.slot) * window.width;
    *reinterpret_cast<float4*>(to + column) = {first.weight, first.score_gradient, second.weight,
                                               second.score_gradient};
  });

  ForEachInBlock(count, tiling.chunks, [&](unsigned site, unsigned chunk) {
    const int64_t index = sites[site].index;
    if (index < 0) return;
    typename Chunk<T>::Wide total{};
    if (entries[site].slot != kNoSlot) {
      const Chunk<T> own = query(site, chunk);
      total =
          Blend(tiling, window, sites[site].keys + chunk, score_gradients + site * window.stride,
                [&](Chunk<T> key) { return Slope<kSimilarity>(own, key); });
    }
    Chunk<T>::Round(total).Store(static_cast<Chunk<T>*>(gradients.query) + index * chunks + chunk);
  });
}

template <typename T, Similarity kSimilarity, bool kDefault, bool kFromBins>
__global__ void __launch_bounds__(kThreads, kResident)
    QueryKernel(const __grid_constant__ Problem problem, const __grid_constant__ Tiling tiling,
                const __grid_constant__ Bins bins, const Cotangents cotangents,
                const Gradients gradients, const Ledger ledger) {
  ForEachRound<kFromBins>(problem, tiling, bins, [&](const auto&... sites) {
    PullBack<T, kSimilarity, kDefault>(problem, tiling, cotangents, gradients, ledger, sites...);
  });
}

}  // namespace

cudaError_t QueryGradients(const Problem& problem, const Cotangents& cotangents,
                           const Gradients& gradients, const Ledger& ledger, cudaStream_t stream) {
  if (ledger.slots == 0) return cudaSuccess;
  return Dispatch(problem, [&]<typename T, Similarity kSimilarity>() {
    const int site_bytes =
        sizeof(Site<T>) + sizeof(Entry<T>) + 2 * Window<false>(problem).stride * sizeof(float);
    const int sites = std::min(kTileBytes / site_bytes, MostSites<T>(problem));
    const Tiling tiling = MakeTiling<T>(problem, ledger.planes, sites);
    const Bins bins = Bins::In(ledger.bin_words, problem, tiling);
    return LaunchPass(tiling, bins, stream, [&]<bool kFromBins>(unsigned blocks) {
      return Launch(HasDefaultWindow(problem) ? QueryKernel<T, kSimilarity, true, kFromBins>
                                              : QueryKernel<T, kSimilarity, false, kFromBins>,
                    {blocks, kThreads, size_t{1} * tiling.sites * site_bytes}, stream, problem,
                    tiling, bins, cotangents, gradients, ledger);
    });
  });
}

}  // namespace jax_ops::match_attention
