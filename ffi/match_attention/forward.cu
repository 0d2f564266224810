// The forward pass. A block scores its sites' windows, turns the scores into weights
// in shared memory, and blends the values.

#include <algorithm>

#include "match_attention/bins.cuh"
#include "match_attention/dispatch.cuh"
#include "match_attention/softmax.cuh"
#include "match_attention/window.cuh"

namespace jax_ops::match_attention {
namespace {

template <typename T, Similarity kSimilarity, bool kDefault>
__device__ __forceinline__ void Attend(const Problem& problem, const Tiling& tiling,
                                       const Results& results, int count, const Place& place,
                                       const Match& match) {
  const Window<kDefault> window(problem);
  Site<T>* sites = DynamicShared<Site<T>>();
  float* table = reinterpret_cast<float*>(sites + tiling.sites);

  if (threadIdx.x < tiling.sites) sites[threadIdx.x] = Site<T>::Of(problem, place.example, match);
  if (!__syncthreads_or(match.exists)) return;

  const auto query = [&](int site, unsigned chunk) {
    return Chunk<T>::Load(sites[site].query + chunk);
  };
  Compare<kSimilarity>(tiling, count, window, sites, &Site<T>::keys, query,
                       ScoreFactor<kSimilarity>(problem),
                       /*overwrite=*/true, table);
  __syncthreads();

  if (threadIdx.x < count) {
    WithWidth(window, [&]<int kWidth>() {
      Softmax<kWidth>(table + threadIdx.x * window.stride, window, match.x.fraction,
                      match.y.fraction);
    });
  }
  __syncthreads();

  ForEachInBlock(count, tiling.chunks, [&](unsigned site, unsigned chunk) {
    const int64_t index = sites[site].index;
    if (index < 0) return;
    const auto sum = Blend(tiling, window, sites[site].values + chunk, table + site * window.stride,
                           [](Chunk<T> x) { return x.Widen(); });
    Chunk<T>::Round(sum).Store(static_cast<Chunk<T>*>(results.result) +
                               index * tiling.chunks.value + chunk);
  });

  if (results.weights == nullptr) return;
  const auto fours = SmallDivisor::Of(window.size / 4);
  ForEachInBlock(count, fours, [&](unsigned site, unsigned four) {
    const int64_t index = sites[site].index;
    if (index < 0) return;
    const Floats<4> w = LoadRow<4>(table + site * window.stride, four);
    static_cast<FourWeights<T>*>(results.weights)[index * fours.value + four] =
        FourWeights<T>::Round(w);
  });
}

template <typename T, Similarity kSimilarity, bool kDefault, bool kFromBins>
__global__ void __launch_bounds__(kThreads, kResident)
    ForwardKernel(const __grid_constant__ Problem problem, const __grid_constant__ Tiling tiling,
                  const __grid_constant__ Bins bins, const Results results) {
  ForEachRound<kFromBins>(problem, tiling, bins, [&](const auto&... sites) {
    Attend<T, kSimilarity, kDefault>(problem, tiling, results, sites...);
  });
}

template <typename T, Similarity kSimilarity>
cudaError_t LaunchForward(const Problem& problem, const Planes& planes, const Results& results,
                          uint32_t* bin_words, cudaStream_t stream) {
  const Tiling tiling = MakeTiling<T>(problem, planes, MostSites<T>(problem));
  const Bins bins = bin_words ? Bins::In(bin_words, problem, tiling) : Bins{};
  const size_t site_bytes = sizeof(Site<T>) + Window<false>(problem).stride * sizeof(float);
  return LaunchPass(tiling, bins, stream, [&]<bool kFromBins>(unsigned blocks) {
    return Launch(HasDefaultWindow(problem) ? ForwardKernel<T, kSimilarity, true, kFromBins>
                                            : ForwardKernel<T, kSimilarity, false, kFromBins>,
                  {blocks, kThreads, tiling.sites * site_bytes}, stream, problem, tiling, bins,
                  results);
  });
}

}  // namespace

cudaError_t Forward(const Problem& problem, const Results& results, const Workspace& workspace,
                    cudaStream_t stream) {
  if (problem.query_pixels() == 0) return cudaSuccess;
  const int64_t at_once = workspace.indices ? workspace.planes / problem.heads : problem.batch.size;
  for (int64_t first = 0; first < problem.batch.size; first += at_once) {
    const Planes planes{static_cast<int>(first),
                        static_cast<int>(std::min(at_once, problem.batch.size - first)), 0,
                        problem.heads};
    JAX_OPS_CUDA_TRY(Dispatch(problem, [&]<typename T, Similarity kSimilarity>() {
      return LaunchForward<T, kSimilarity>(problem, planes, results, workspace.indices, stream);
    }));
  }
  return cudaSuccess;
}

}  // namespace jax_ops::match_attention
