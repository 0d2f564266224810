// Householder reduction to tridiagonal form, from the last row up, with the matrix on chip.
//
// Each step makes one pass over the tiles. It applies the previous reflector and multiplies by the
// next row's raw tail x, so the reflector's norm need not be known yet: with u = scale x + e,
// A u = scale A x + A e, where A e is the following row. One reduction then yields all the scalars.

#include <map>

#include "common/launch.cuh"
#include "eigh/reduction/cluster_link.cuh"
#include "eigh/reduction/mailbox.cuh"
#include "eigh/reduction/plan.h"
#include "eigh/reduction/tile.cuh"
#include "eigh/scalar.h"
#include "eigh/stages.h"

namespace jax_ops::eigh {
namespace reduction {

// The link of a block that has a matrix to itself.
struct Alone {
  static constexpr Link kLink = Link::kNone;

  __device__ Alone(const Workspace&, const Leg&, const SharedLayout&, int) {}
  __device__ void Close() const {}
};

// One block. Tile t belongs to the block of rank t % team, and that block's tiles are dealt out to
// its warps: the first to registers, later ones, which die sooner, to shared and global memory.
template <typename TeamLink>
class Block {
 public:
  __device__ Block(const Workspace& work, const Leg& leg, const SharedLayout& layout)
      : work_(work),
        leg_(leg),
        layout_(layout),
        rank_(kTeam ? blockIdx.x % leg.team : 0),
        link_(work, leg, layout, rank_) {}

  __device__ void Run() {
    PlaceTiles();
    if (threadIdx.x < kMaxWarps) Scalars().warp_sums[threadIdx.x] = {};
    for (matrix_ = blockIdx.x / Team(); matrix_ < work_.batch; matrix_ += leg_.teams) Reduce();
    link_.Close();
  }

 private:
  static constexpr bool kTeam = TeamLink::kLink != Link::kNone;

  __device__ void Reduce() {
    LoadTiles();
    LoadVectors();
    __syncthreads();
    kept_ = Panels{work_.n}.RowOffset(leg_.size);
    for (int last = leg_.size - 1; last >= leg_.final_size;) {
      const int bottom = last & -kTileSide, tiles = OwnTiles(last + 1),
                above_last = OwnTiles(bottom);
      for (; last >= bottom; --last) {
        if constexpr (kTeam) link_.BeginStep((last >> 2) + 1);
        PassOverTiles(tiles, above_last, last);
        __syncthreads();
        GatherProduct(last);
        __syncthreads();
        Reflect(last);
        __syncthreads();
      }
    }
    KeepResults(leg_.final_size);
    if (leg_.final_size > 0) HandOver();
    __syncthreads();
  }

  __device__ StepScalars& Scalars() const { return *Shared<StepScalars>(0); }
  __device__ VectorQuads* Vectors() const { return Shared<VectorQuads>(layout_.vectors); }
  __device__ Quad<float>* NextRow() const { return Shared<Quad<float>>(layout_.row); }

  __device__ int Team() const { return kTeam ? leg_.team : 1; }

  // How many of this block's tiles a leading submatrix has.
  __device__ int OwnTiles(int size) const {
    return CeilDiv(TileCount(CeilDiv(size, kTileSide)) - rank_, Team());
  }

  __device__ float* GlobalTile(int own) const {
    return work_.spare[matrix_] + (own * Team() + rank_) * kTileEntries;
  }

  // Gives the partial sums of each 32 entries of A x adjacent slots, so they add up in a fixed
  // order. A tile's last column sums are zero, so its slots need no care once it is dead.
  __device__ void PlaceTiles() const {
    int* first_sums = Shared<int>(layout_.first_sums);
    const auto for_each_own_tile = [&](int line, auto visit) {
      for (int other = 0; other < leg_.TileRows(); ++other) {
        const int tile = TileCount(max(line, other)) + min(line, other);
        if (tile % Team() == rank_) visit(Shared<TilePlace>(layout_.places)[tile / Team()], other);
      }
    };
    for (int line = threadIdx.x; line < leg_.TileRows(); line += blockDim.x) {
      int length = 0;
      for_each_own_tile(line, [&](TilePlace&, int) { length += kTileQuads; });
      first_sums[line + 1] = length;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      first_sums[0] = 0;
      for (int line = 0; line < leg_.TileRows(); ++line) first_sums[line + 1] += first_sums[line];
    }
    __syncthreads();
    for (int line = threadIdx.x; line < leg_.TileRows(); line += blockDim.x) {
      int slot = 4 * first_sums[line];
      for_each_own_tile(line, [&](TilePlace& place, int other) {
        if (other <= line) place.top = line * kTileQuads, place.row_sums = slot;
        if (other >= line) place.left = line * kTileQuads, place.column_sums = slot;
        slot += kTileSide;
      });
    }
  }

  // These call `visit(own, tile)` on this warp's part of the block's first `count` tiles.
  template <typename Visit>
  __device__ void ForEachHeldTile(int count, Visit visit) {
    int own = warp_;
#pragma unroll
    for (Tile& tile : held_) {
      if (own >= count) return;
      visit(own, tile);
      own += leg_.warps;
    }
  }

  template <bool kRead, bool kWrite, typename Visit>
  __device__ void VisitStored(int own, float* home, Visit visit) const {
    Tile tile;
    if (kRead) tile.Load(home, Lane());
    visit(own, tile);
    if (kWrite) tile.Store(home, Lane());
  }

  template <bool kRead, bool kWrite, typename Visit>
  __device__ void ForEachSharedTile(int count, Visit visit) const {
    const int first = leg_.warps * kRegisterTiles;
#pragma unroll 1
    for (int slot = warp_; slot < min(count - first, leg_.shared_tiles); slot += leg_.warps) {
      VisitStored<kRead, kWrite>(first + slot, Shared<float>(layout_.tiles) + slot * kTileEntries,
                                 visit);
    }
  }

  template <bool kRead, bool kWrite, typename Visit>
  __device__ void ForEachGlobalTile(int count, Visit visit) const {
#pragma unroll 1
    for (int own = leg_.warps * kRegisterTiles + leg_.shared_tiles + warp_; own < count;
         own += leg_.warps) {
      VisitStored<kRead, kWrite>(own, GlobalTile(own), visit);
    }
  }

  __device__ bool IsFirstLeg() const { return leg_.size == work_.n; }

  __device__ void LoadTiles() {
    const Scaling<float> scaling(IsFirstLeg() ? *work_.largest[matrix_] : 0.0f);
    const auto load = [&](int own, Tile& tile) {
      tile.Load(GlobalTile(own), Lane());
      tile.Map([&](float entry) { return scaling.Apply(entry); });
    };
    const int count = OwnTiles(leg_.size);
    ForEachHeldTile(count, load);
    ForEachSharedTile<false, true>(count, load);
    ForEachGlobalTile<false, true>(count, load);
  }

  __device__ float& SavedPivot() const { return work_.handover[matrix_][3 * work_.stride]; }
  __device__ VectorQuads* SavedVectors() const {
    return reinterpret_cast<VectorQuads*>(work_.handover[matrix_]);
  }

  // The first leg starts with a step that eliminates nothing and only fetches the last row.
  __device__ void LoadVectors() const {
    for (int q = threadIdx.x; q < leg_.TileRows() * kTileQuads; q += blockDim.x) {
      Vectors()[q] = IsFirstLeg() ? VectorQuads{} : SavedVectors()[q];
    }
    if (threadIdx.x == 0) Pivot(leg_.size - 1) = IsFirstLeg() ? 0 : SavedPivot();
  }

  __device__ void HandOver() {
    const auto store = [&](int own, Tile& tile) { tile.Store(GlobalTile(own), Lane()); };
    ForEachHeldTile(OwnTiles(leg_.final_size), store);
    ForEachSharedTile<true, false>(OwnTiles(leg_.final_size), store);
    if (rank_ != 0) return;
    for (int q = threadIdx.x; q < leg_.final_size / 4; q += blockDim.x)
      SavedVectors()[q] = Vectors()[q];
    if (threadIdx.x == 0) SavedPivot() = Pivot(leg_.final_size - 1);
  }

  // Entry (last + 1, last). Two slots, since a step writes the next while it reads its own.
  __device__ float& Pivot(int last) const { return Scalars().pivots[last & 1]; }

  // In the three parts of a step, `last` is the last row of the matrix that the reflector acts on.
  __device__ void PassOverTiles(int count, int above_last, int last) {
    const TilePlace* places = Shared<TilePlace>(layout_.places);
    float* partial_sums = Shared<float>(layout_.partial_sums);
    const auto extract = [&](int own, const Tile& tile, const TilePlace& place) {
      if (own < above_last) return;
      tile.Extract(place, last, Lane(), [&](int q, const Quad<float>& entries) {
        if constexpr (!kTeam) {
          NextRow()[q] = entries;
        } else if (4 * q <= last) {
          link_.SendRow(q, entries);
        }
      });
    };
    const auto pass_stored = [&](int own, Tile& tile) {
      const TilePlace place = places[own];
      tile.UpdateAndMultiply(place, Vectors(), Lane()).Store(place, partial_sums, Lane());
      extract(own, tile, place);
    };

    // Tiles in registers are bound by arithmetic and the others by shared memory, so half of the
    // warps start with each kind.
    const bool shared_first = 2 * warp_ >= leg_.warps;
    if (shared_first) ForEachSharedTile<true, true>(count, pass_stored);
    if (warp_ < count) {
      // A tile's shuffles are put off, to overlap with the next tile's arithmetic.
      TilePlace next = places[warp_], place;
      TileProduct product;
      ForEachHeldTile(count, [&](int own, Tile& tile) {
        const TileProduct fresh = tile.UpdateAndMultiply(next, Vectors(), Lane());
        const TilePlace after = places[own + leg_.warps];
        if (&tile != held_) product.Store(place, partial_sums, Lane());
        product = fresh, place = next, next = after;
        extract(own, tile, place);
      });
      product.Store(place, partial_sums, Lane());
    }
    if (!shared_first) ForEachSharedTile<true, true>(count, pass_stored);
    ForEachGlobalTile<true, true>(count, pass_stored);
  }

  __device__ Quad<float> OwnProduct(unsigned q) const {
    const int* first_sums = Shared<int>(layout_.first_sums) + q / kTileQuads;
    const auto* sums = Shared<Quad<float>>(layout_.partial_sums) + q % kTileQuads;
    return SumQuads(sums, first_sums[0], first_sums[1], kTileQuads);
  }

  // Leaves A x in w, and each warp's part of x^T x and x^T A x in the scalars.
  __device__ void GatherProduct(int last) {
    const int last_quad = last >> 2;
    if constexpr (kTeam) {
#pragma unroll 1
      for (int q = threadIdx.x; q <= last_quad; q += blockDim.x) link_.SendPart(q, OwnProduct(q));
    }
    // Here it fills a team's wait, or else falls to warps that are idle.
    if (last + 1 < leg_.size) KeepResults(last + 1);
    if constexpr (kTeam) link_.Relay(warp_, last_quad + 1);
    if (warp_ * kWarpSize > last_quad) {
      if (Lane() == 0) Scalars().warp_sums[warp_] = {};
      return;
    }
    float square = 0, form = 0;
#pragma unroll 1
    for (int q = threadIdx.x; q <= last_quad; q += blockDim.x) {
      const Quad<float> x = Vectors()[q].x;
      Quad<float> product;
      if constexpr (kTeam) {
        product = link_.Receive(q, NextRow()[q]);
      } else {
        product = OwnProduct(q);
      }
      if (TeamLink::kLink != Link::kCluster) Vectors()[q].w = product;
      if (q == last_quad) Scalars().last_product = product.Select(last);
      square = x.Dot(x, square);
      form = x.Dot(product, form);
    }
    __syncwarp();
    const float2 sums{SumOverLanes(square), SumOverLanes(form)};
    if (Lane() == 0) Scalars().warp_sums[warp_] = sums;
  }

  // Turns x into the reflector u and A x into w, and updates the following row into the next x.
  __device__ void Reflect(int last) const {
    if (4 * threadIdx.x > last) return;
    const auto total = [&](auto part) {
      const float2* s = Scalars().warp_sums;
      return ((s[0].*part + s[1].*part) + (s[2].*part + s[3].*part)) +
             ((s[4].*part + s[5].*part) + (s[6].*part + s[7].*part));
    };
    static_assert(kMaxWarps == 8);
    const float square = total(&float2::x), form = total(&float2::y);
    const Reflector<float> reflector(Pivot(last), square);
    const float tau = reflector.tau, scale = reflector.scale,
                corner = Shared<float>(layout_.row)[last];
    const float last_product = scale * Scalars().last_product;
    const float along_u = -0.5f * tau * tau * (scale * form * scale + 2 * last_product + corner);
    const float last_w = tau * (last_product + corner) + along_u;

#pragma unroll 1
    for (int q = threadIdx.x; 4 * q <= last; q += blockDim.x) {
      const int to_last = last - 4 * q;
      const Quad<float> x = Vectors()[q].x, product = Vectors()[q].w, row = NextRow()[q];
      const auto u =
          Quad<float>::Of([&](int c) { return c == to_last && tau != 0 ? 1 : scale * x[c]; });
      const auto w = Quad<float>::Of(
          [&](int c) { return tau * (scale * product[c] + row[c]) + along_u * u[c]; });
      const auto next = Quad<float>::Of([&](int c) { return row[c] - last_w * u[c] - w[c]; });
      Vectors()[q] = {u, w, Quad<float>::Of([&](int c) { return c < to_last - 1 ? next[c] : 0; })};
      if (q == (last - 1) >> 2) Pivot(last - 1) = next.Select(last - 1);
    }
    if (threadIdx.x == 0)
      Scalars().diagonal = corner - 2 * last_w, Scalars().off_diagonal = reflector.beta;
  }

  // Writes out what the step for row `last` found. The last warps of all blocks share the work.
  __device__ void KeepResults(int last) {
    kept_ -= Panels{work_.n}.WidthOfRow(last);
    const int first = ((leg_.warps - 1 - warp_) * Team() + rank_) * kWarpSize;
    if (4 * first > last) return;
    if (first + Lane() == 0) {
      work_.diagonal[matrix_][last] = Scalars().diagonal;
      work_.off_diagonal[matrix_][last] = Scalars().off_diagonal;
    }
    if (!work_.reflectors.first) return;
    float* kept = work_.reflectors[matrix_] + kept_;
#pragma unroll 1
    for (int q = first + Lane(); 4 * q <= last; q += Team() * blockDim.x)
      QuadAt(kept + 4 * q) = Vectors()[q].u;
  }

  const Workspace& work_;
  const Leg& leg_;
  const SharedLayout& layout_;
  const int rank_, warp_ = WarpIndex();
  int matrix_;
  int kept_;  // The offset of the latest reflector written.
  TeamLink link_;
  Tile held_[kRegisterTiles];
};

template <typename TeamLink>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    RunLeg(const __grid_constant__ Workspace work, const __grid_constant__ Leg leg,
           const __grid_constant__ SharedLayout layout) {
  Block<TeamLink>(work, leg, layout).Run();
}

cudaError_t LaunchLeg(const Workspace& work, const Leg& leg, cudaStream_t stream) {
  const SharedLayout layout(leg);
  Grid grid{dim3(leg.teams * leg.team), leg.warps * kWarpSize, static_cast<size_t>(layout.bytes)};
  auto kernel = RunLeg<Alone>;
  if (leg.link == Link::kCluster) {
    kernel = RunLeg<ClusterLink>;
    grid.cluster = leg.team;
  } else if (leg.link == Link::kMailbox) {
    kernel = RunLeg<Mailbox>;
    grid.cooperative = true;
    const size_t bytes = leg.teams * Mailbox::Words(leg.team, leg.size) * sizeof(uint64_t);
    JAX_OPS_CUDA_TRY(cudaMemsetAsync(work.mail, 0, bytes, stream));
  }
  return Launch(kernel, grid, stream, work, leg, layout);
}

// Asking for the clusters is slow, so each thread remembers the answers.
cudaError_t DescribeDevice(Device& device) {
  thread_local std::map<int, Device> known;
  int index;
  JAX_OPS_CUDA_TRY(cudaGetDevice(&index));
  if (!known.contains(index)) {
    JAX_OPS_CUDA_TRY(ReadLimits(index, device));
    for (int resident = 1; resident <= 2; ++resident) {
      for (int size = 2; size <= kMaxCluster; ++size) {
        const Grid grid{
            .blocks = dim3(size), .threads = kMaxWarps / resident * kWarpSize, .cluster = size};
        device.clusters[resident - 1][size] = ResidentClusters(RunLeg<ClusterLink>, grid);
      }
    }
    known[index] = device;
  }
  device = known[index];
  return cudaSuccess;
}

}  // namespace reduction

cudaError_t Reduce(const Workspace& work, cudaStream_t stream) {
  reduction::Device device;
  JAX_OPS_CUDA_TRY(reduction::DescribeDevice(device));
  const std::vector<reduction::Leg> legs = reduction::Plan(work.batch, work.n, device);
  if (legs.empty()) return cudaErrorLaunchOutOfResources;
  for (const reduction::Leg& leg : legs) JAX_OPS_CUDA_TRY(reduction::LaunchLeg(work, leg, stream));
  return cudaSuccess;
}

}  // namespace jax_ops::eigh
