// The keys' side of the backward pass. A thread sums one chunk of a key's and a value's gradient
// over the queries that the ledger lists for them. Crowded keys get a block for each piece.

#include <algorithm>

#include "common/launch.cuh"
#include "match_attention/dispatch.cuh"
#include "match_attention/ledger.cuh"

namespace jax_ops::match_attention {
namespace {

constexpr int kKeyThreads = 256, kCrowdThreads = 128, kCrowdBlocks = 8;

// The queries that have a key in one row of their window. A key numbers its queries through all its
// runs: query i is in the first run with i < until, and has the slot i + offset.
struct alignas(16) Run {
  uint32_t until, offset;
  const Factors* factors;  // The key's, in slot 0.
};

// Lists a key's runs that are not empty, and returns the number of its queries.
__device__ uint32_t FindRuns(const Problem& problem, const Ledger& ledger, const Place& key,
                             Run* runs) {
  const uint32_t width = problem.window_width(), index = ledger.IndexOf(problem, key);
  uint32_t left = index - min(key.x, width - 1), right = index + (key.x + 1 < problem.key_width);
  const Factors* factors = ledger.factors + key.x % width;
  uint32_t count = 0;
#pragma unroll 4
  for (int row = 0; row < problem.window_height(); ++row) {
    const uint32_t begin = row <= key.y ? __ldg(ledger.bounds + left) : 0;
    const uint32_t end = row <= key.y ? __ldg(ledger.bounds + right) : 0;
    count += end - begin;
    if (end > begin) *runs++ = {count, end - count, factors};
    left -= problem.key_width, right -= problem.key_width;
    factors += uint64_t{ledger.slots} * width;
  }
  return count;
}

// A key's addresses, which one thread works out for all the lanes that need them.
template <typename T>
struct alignas(16) Key {
  const Chunk<T>* own;
  const Chunk<T>* queries;  // The example's.
  const Chunk<T>* cotangents;
  int64_t index;  // In the gradients, or -1 if this block is not to write them.
  uint32_t count;

  __device__ static Key At(const Problem& problem, const Operand& cotangent, const Ledger& ledger,
                           const Place& place, Run* runs) {
    const int queries = problem.query_height * problem.query_width * problem.heads;
    const int keys = problem.key_height * problem.key_width * problem.heads;
    const int own = (place.y * problem.key_width + place.x) * problem.heads + place.head;
    const auto at = [&](const Operand& operand, int size, int index) {
      return VectorOf<Chunk<T>>(operand, problem.batch, place.example, size, index,
                                problem.depth / Chunk<T>::kSize);
    };
    return {at(problem.key, keys, own), at(problem.query, queries, 0), at(cotangent, queries, 0),
            int64_t{place.example} * keys + own, FindRuns(problem, ledger, place, runs)};
  }
};

template <typename T>
struct Sums {
  typename Chunk<T>::Wide key, value;

  __device__ void Store(const Gradients& gradients, int64_t chunk) const {
    Chunk<T>::Round(key).Store(static_cast<Chunk<T>*>(gradients.key) + chunk);
    Chunk<T>::Round(value).Store(static_cast<Chunk<T>*>(gradients.value) + chunk);
  }

  // Calls `visit(entry, its place in a total)`.
  template <typename Visit>
  __device__ void Beside(uint32_t* total, unsigned chunk, Visit visit) {
    float* own = reinterpret_cast<float*>(total + 1) + 2 * Chunk<T>::kSize * chunk;
#pragma unroll
    for (int i = 0; i < Chunk<T>::kSize; ++i)
      visit(key[i], own + 2 * i), visit(value[i], own + 2 * i + 1);
  }
};

// In bytes, the address is one instruction.
template <typename T>
__device__ const T* Skip(const T* from, uint32_t count, uint32_t bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(from) + uint64_t{count} * bytes);
}

// Sums over every `step`th of a key's queries, from `i` up to `end`. It is one loop over all the
// runs, because a warp's keys differ less in their totals than run by run.
template <Similarity kSimilarity, typename T>
__device__ Sums<T> SumOverQueries(const Problem& problem, const Ledger& ledger, const Key<T>& key,
                                  const Run* runs, unsigned chunk, uint32_t i, uint32_t end,
                                  uint32_t step) {
  struct Term {
    float2 factors;
    Chunk<T> query, cotangent;
  };
  const Chunk<T> own = Chunk<T>::Load(key.own + chunk);
  const Chunk<T>* queries = key.queries + chunk;
  const Chunk<T>* cotangents = key.cotangents + chunk;
  const uint32_t vector_bytes = problem.depth * sizeof(T);
  const uint32_t slot_bytes = problem.window_width() * sizeof(Factors);

  Run run{};
  const auto load = [&](uint32_t query) -> Term {
    if (query >= run.until) run = *runs++;
    while (step > 1 && query >= run.until) run = *runs++;
    const uint32_t slot = query + run.offset, vector = __ldg(ledger.queries + slot);
    return {__ldg(reinterpret_cast<const float2*>(Skip(run.factors, slot, slot_bytes))),
            Chunk<T>::Load(Skip(queries, vector, vector_bytes)),
            Chunk<T>::Load(Skip(cotangents, vector, vector_bytes))};
  };
  Sums<T> sums{};
  const auto add = [&](const Term& term) {
    const auto [weight, score_gradient] = term.factors;
    sums.key.AddMultiple(score_gradient, Slope<kSimilarity>(own, term.query));
    sums.value.AddMultiple(weight, term.cotangent.Widen());
  };
#pragma unroll 1
  for (; i + step < end; i += 2 * step) {
    const Term first = load(i), second = load(i + step);
    add(first);
    add(second);
  }
  if (i < end) add(load(i));
  return sums;
}

template <typename T, Similarity kSimilarity>
__global__ void __launch_bounds__(kKeyThreads, 4)
    KeyKernel(const __grid_constant__ Problem problem, const Tiles tiles, const SmallDivisor chunks,
              const Operand cotangent, const Gradients gradients, const Ledger ledger) {
  Key<T>* keys = DynamicShared<Key<T>>();
  Run* runs = reinterpret_cast<Run*>(keys + tiles.sites);
  // An odd stride spreads the keys' runs over the banks.
  const int stride = problem.window_height() + 1;

  if (threadIdx.x < tiles.sites) {
    const Place place = tiles.PlaceOf(threadIdx.x);
    Key<T> key{.index = -1};
    if (place.x < problem.key_width && place.y < problem.key_height) {
      key = Key<T>::At(problem, cotangent, ledger, place, runs + threadIdx.x * stride);
    }
    if (key.count >= kCrowdQueries) {
      ledger.PostPieces(problem, place, key.count);
      key.index = -1;
    }
    keys[threadIdx.x] = key;
  }
  __syncthreads();

  ForEachInBlock(tiles.sites, chunks, [&](unsigned site, unsigned chunk) {
    const Key<T>& key = keys[site];
    if (key.index < 0) return;
    SumOverQueries<kSimilarity>(problem, ledger, key, runs + site * stride, chunk, 0, key.count, 1)
        .Store(gradients, key.index * chunks.value + chunk);
  });
}

// The block's threads form teams with a thread for each chunk, which share a piece's queries.
template <typename T, Similarity kSimilarity>
__global__ void __launch_bounds__(kCrowdThreads, kCrowdBlocks)
    CrowdKernel(const __grid_constant__ Problem problem, const SmallDivisor chunks,
                const Operand cotangent, const Gradients gradients, const Ledger ledger) {
  Key<T>& key = *DynamicShared<Key<T>>();
  Run* runs = reinterpret_cast<Run*>(&key + 1);
  Sums<T>* parts = reinterpret_cast<Sums<T>*>(runs + problem.window_height());
  const unsigned teams = chunks.Divide(blockDim.x), team = chunks.Divide(threadIdx.x);
  const unsigned chunk = threadIdx.x - team * chunks.value;

  // Blocks take runs of pieces, so that neighbouring keys go through their queries side by side.
  const uint64_t pieces = ledger.counters->pieces;
  for (uint32_t turn = pieces * blockIdx.x / gridDim.x;
       turn < pieces * (blockIdx.x + 1) / gridDim.x; ++turn) {
    const Piece piece = ledger.pieces[turn];
    if (threadIdx.x == 0)
      key = Key<T>::At(problem, cotangent, ledger, ledger.KeyAt(problem, piece.key), runs);
    __syncthreads();
    Sums<T> sums{};
    if (team < teams) {
      sums =
          SumOverQueries<kSimilarity>(problem, ledger, key, runs, chunk, piece.first_query + team,
                                      min(piece.first_query + kPieceQueries, key.count), teams);
    }
    for (unsigned left = teams, kept; left > 1; left = kept) {
      kept = CeilDiv(left, 2);
      if (team >= kept && team < left) parts[threadIdx.x] = sums;
      __syncthreads();
      if (team + kept < left) {
        const Sums<T>& other = parts[threadIdx.x + kept * chunks.value];
        sums.key.AddMultiple(1, other.key);
        sums.value.AddMultiple(1, other.value);
      }
    }
    bool is_whole = key.count <= kPieceQueries;
    if (!is_whole) {
      uint32_t* total = ledger.Total(problem, piece.total);
      if (team == 0) sums.Beside(total, chunk, [](float x, float* sum) { atomicAdd(sum, x); });
      __threadfence();
      __syncthreads();
      const uint32_t others = (key.count - 1) / kPieceQueries;
      is_whole = __syncthreads_or(threadIdx.x == 0 && atomicAdd(total, 1) == others);
      __threadfence();
      if (is_whole && team == 0)
        sums.Beside(total, chunk, [](float& x, float* sum) { x = __ldcg(sum); });
    }
    if (is_whole && team == 0) sums.Store(gradients, key.index * chunks.value + chunk);
    __syncthreads();
  }
}

template <typename T, Similarity kSimilarity>
cudaError_t LaunchKeys(const Problem& problem, const Operand& cotangent, const Gradients& gradients,
                       const Ledger& ledger, cudaStream_t stream) {
  const auto chunks = SmallDivisor::Of(problem.depth / Chunk<T>::kSize);
  const int sites = std::min<int>(2 * kKeyThreads / chunks.value, kKeyThreads);
  const Tiles tiles = Tiles::Over(ledger.planes, problem.key_height, problem.key_width, sites,
                                  LanesPerSite<T>(problem));
  const size_t key_bytes = sizeof(Key<T>) + (problem.window_height() + 1) * sizeof(Run);
  JAX_OPS_CUDA_TRY(Launch(KeyKernel<T, kSimilarity>,
                          {tiles.Blocks(), kKeyThreads, tiles.sites * key_bytes}, stream, problem,
                          tiles, chunks, cotangent, gradients, ledger));

  DeviceLimits limits;
  JAX_OPS_CUDA_TRY(ReadCurrentLimits(limits));
  const Grid grid{dim3(kCrowdBlocks * limits.multiprocessors), kCrowdThreads,
                  key_bytes + kCrowdThreads * sizeof(Sums<T>)};
  return Launch(CrowdKernel<T, kSimilarity>, grid, stream, problem, chunks, cotangent, gradients,
                ledger);
}

}  // namespace

cudaError_t KeyGradients(const Problem& problem, const Cotangents& cotangents,
                         const Gradients& gradients, const Ledger& ledger, cudaStream_t stream) {
  return Dispatch(problem, [&]<typename T, Similarity kSimilarity>() {
    return LaunchKeys<T, kSimilarity>(problem, cotangents.result, gradients, ledger, stream);
  });
}

}  // namespace jax_ops::match_attention
