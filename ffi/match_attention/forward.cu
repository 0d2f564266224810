// The forward pass in one launch. A block scores its tile's windows, turns the scores into weights
// in shared memory, and blends the values.

#include "common/launch.cuh"
#include "match_attention/dispatch.cuh"
#include "match_attention/softmax.cuh"
#include "match_attention/window.cuh"

namespace jax_ops::match_attention {
namespace {

template <typename T, Similarity kSimilarity, bool kDefault>
__global__ void __launch_bounds__(kThreads, 8)
    ForwardKernel(const __grid_constant__ Problem problem, const __grid_constant__ Tiling tiling,
                  const Results results) {
  const Window<kDefault> window(problem);
  Site<T>* sites = DynamicShared<Site<T>>();
  float* table = reinterpret_cast<float*>(sites + tiling.sites);

  const bool has_site = threadIdx.x < tiling.sites;
  Match match;
  if (has_site) {
    const Place place = tiling.PlaceOf(threadIdx.x);
    match = FindMatch(problem, place);
    sites[threadIdx.x] = Site<T>::Of(problem, place.example, match);
  }
  __syncthreads();

  const auto query = [&](int site, unsigned chunk) {
    return Chunk<T>::Load(sites[site].query + chunk);
  };
  Compare<kSimilarity>(tiling, window, sites, &Site<T>::keys, query,
                       ScoreFactor<kSimilarity>(problem),
                       /*overwrite=*/true, table);
  __syncthreads();

  if (has_site) {
    WithWidth(window, [&]<int kWidth>() {
      Softmax<kWidth>(table + threadIdx.x * window.stride, window, match.x.fraction,
                      match.y.fraction);
    });
  }
  __syncthreads();

  ForEachInBlock(tiling.sites, tiling.chunks, [&](unsigned site, unsigned chunk) {
    const int64_t index = sites[site].index;
    if (index < 0) return;
    const auto sum = Blend(tiling, window, sites[site].values + chunk, table + site * window.stride,
                           [](Chunk<T> x) { return x.Widen(); });
    Chunk<T>::Round(sum).Store(static_cast<Chunk<T>*>(results.result) +
                               index * tiling.chunks.value + chunk);
  });

  if (results.weights == nullptr) return;
  const auto fours = Divisor::Of(window.size / 4);
  ForEachInBlock(tiling.sites, fours, [&](unsigned site, unsigned four) {
    const int64_t index = sites[site].index;
    if (index < 0) return;
    const Floats<4> w = LoadRow<4>(table + site * window.stride, four);
    static_cast<FourWeights<T>*>(results.weights)[index * fours.value + four] =
        FourWeights<T>::Round(w);
  });
}

template <typename T, Similarity kSimilarity>
cudaError_t LaunchForward(const Problem& problem, const Results& results, cudaStream_t stream) {
  const Planes all{0, static_cast<int>(problem.batch.size), 0, problem.heads};
  const Tiling tiling = MakeTiling<T>(problem, all, MostSites<T>(problem));
  const Grid grid{tiling.Blocks(), kThreads,
                  tiling.sites * (sizeof(Site<T>) + Window<false>(problem).stride * sizeof(float))};
  const bool is_default = problem.window_width() == 4 && problem.window_height() == 4;
  return Launch(
      is_default ? ForwardKernel<T, kSimilarity, true> : ForwardKernel<T, kSimilarity, false>, grid,
      stream, problem, tiling, results);
}

}  // namespace

cudaError_t Forward(const Problem& problem, const Results& results, cudaStream_t stream) {
  if (problem.query_pixels() == 0) return cudaSuccess;
  return Dispatch(problem, [&]<typename T, Similarity kSimilarity>() {
    return LaunchForward<T, kSimilarity>(problem, results, stream);
  });
}

}  // namespace jax_ops::match_attention
