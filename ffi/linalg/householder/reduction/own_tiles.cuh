// A block's tiles. They are dealt out to its warps: the first to registers, later ones, which die
// sooner, to shared and global memory.

#pragma once

#include "linalg/householder/reduction/shared_memory.cuh"
#include "linalg/householder/reduction/tile.cuh"
#include "linalg/scaling.h"

namespace jax_ops::linalg::reduction {

template <typename T, typename Share>
class OwnTiles {
 public:
  using Real = RealOf<T>;

  __device__ OwnTiles(const Leg& leg, SharedMemory<T> shared, Share share, int warp)
      : leg_(leg), shared_(shared), share_(share), warp_(warp) {}

  // Gives the partial sums of each line of A x adjacent slots, so they add up in a fixed order. A
  // tile's last column sums are zero, so its slots need no care once it is dead.
  __device__ void Place() const {
    const int lines = share_.Lines(leg_.lines);
    const auto for_each_own_tile = [&](int line, auto visit) {
      for (int other = 0; other < lines; ++other) {
        const int own = share_.TileAt(max(line, other), min(line, other));
        if (own >= 0) visit(Places()[own], other);
      }
    };
    for (int line = threadIdx.x; line < lines; line += blockDim.x) {
      int length = 0;
      for_each_own_tile(line, [&](TilePlace&, int) { length += kLineRuns; });
      FirstSums()[line + 1] = length;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      FirstSums()[0] = 0;
      for (int line = 0; line < lines; ++line) FirstSums()[line + 1] += FirstSums()[line];
    }
    __syncthreads();
    for (int line = threadIdx.x; line < lines; line += blockDim.x) {
      const int vectors = line * kLineRuns * sizeof(VectorRuns<T>);
      int slot = shared_.layout.partial_sums + FirstSums()[line] * sizeof(Run<T>);
      for_each_own_tile(line, [&](TilePlace& place, int other) {
        if (other <= line) place.top = vectors, place.row_sums = slot;
        if (other >= line) place.left = vectors, place.column_sums = slot;
        slot += kLineRuns * sizeof(Run<T>);
      });
    }
  }

  __device__ void Load(T* matrix, const Scaling<Real>& scaling) {
    const auto load = [&](int own, Tile<T>& tile) {
      tile.Load(Home(matrix, own), Lane());
      tile.Map([&](T entry) { return scaling.Apply(entry); });
    };
    const int count = share_.Tiles(leg_.lines);
    ForEachHeld(count, load);
    ForEachShared<false, true>(count, load);
    ForEachGlobal<false, true>(matrix, count, load);
  }

  // Puts back what the leg leaves.
  __device__ void Store(T* matrix) {
    const auto store = [&](int own, Tile<T>& tile) { tile.Store(Home(matrix, own), Lane()); };
    const int count = share_.Tiles(leg_.final_size / kTileSide<T>);
    ForEachHeld(count, store);
    ForEachShared<true, false>(count, store);
  }

  // Updates the first `count` tiles and multiplies them by x. Those from `above_last` on hold row
  // `last`, whose runs go to `take(run, entries)`.
  template <typename Take>
  __device__ void Pass(T* matrix, int count, int above_last, int last, Take take) {
    const TileShare lanes(Lane());
    const auto extract = [&](int own, const Tile<T>& tile, const TilePlace& place) {
      if (own < above_last || lanes.row != unsigned(last) / kRunLength<T> % kLineRuns) return;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        take(place.left / unsigned{sizeof(VectorRuns<T>)} + lanes.columns[half],
             tile.Row(half, last));
    };
    const auto pass_stored = [&](int own, Tile<T>& tile) {
      const TilePlace place = Places()[own];
      KeepSums(UpdateAndMultiply(tile, place), place);
      extract(own, tile, place);
    };

    // Tiles in registers are bound by arithmetic and the others by shared memory, so half of the
    // warps start with each kind.
    const bool shared_first = 2 * warp_ >= leg_.warps;
    if (shared_first) ForEachShared<true, true>(count, pass_stored);
    if (warp_ < count) {
      // A tile's shuffles are put off, to overlap with the next tile's arithmetic.
      TilePlace next = Places()[warp_], place;
      TileProduct<T> product;
      ForEachHeld(count, [&](int own, Tile<T>& tile) {
        const TileProduct<T> fresh = UpdateAndMultiply(tile, next);
        const TilePlace after = Places()[own + leg_.warps];
        if (&tile != held_) KeepSums(product, place);
        product = fresh, place = next, next = after;
        extract(own, tile, place);
      });
      KeepSums(product, place);
    }
    if (!shared_first) ForEachShared<true, true>(count, pass_stored);
    ForEachGlobal<true, true>(matrix, count, pass_stored);
  }

  // These tiles' part of a run of A x, once every warp has passed.
  __device__ Run<T> Product(unsigned run) const {
    const int* first_sums = FirstSums() + run / kLineRuns;
    const auto* sums = shared_.template At<Run<T>>(shared_.layout.partial_sums) + run % kLineRuns;
    return SumRuns(sums, first_sums[0], first_sums[1], kLineRuns);
  }

 private:
  static constexpr int kHeld = Traits<T>::kRegisterTiles;

  __device__ TilePlace* Places() const {
    return shared_.template At<TilePlace>(shared_.layout.places);
  }
  __device__ int* FirstSums() const { return shared_.template At<int>(shared_.layout.first_sums); }

  __device__ T* Home(T* matrix, int own) const {
    return matrix + share_.Tile(own) * kTileEntries<T>;
  }

  __device__ TileProduct<T> UpdateAndMultiply(Tile<T>& tile, const TilePlace& place) const {
    const TileShare lanes(Lane());
    const VectorRuns<T>& rows = *Advance(shared_.Vectors() + lanes.row, place.top);
    const Run<T> row_u = rows.u, row_w = rows.w, row_x = rows.x;
    TileProduct<T> product{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const VectorRuns<T>& columns = *Advance(shared_.Vectors() + lanes.columns[half], place.left);
      tile.Update(half, row_u, row_w, columns.u, columns.w);
      tile.Multiply(half, row_x, columns.x, product);
    }
    return product;
  }

  // A diagonal tile has no column sums.
  __device__ void KeepSums(const TileProduct<T>& product, const TilePlace& place) const {
    const TileShare lanes(Lane());
    void* sums = DynamicShared<std::byte>();
    const auto columns = product.SumColumns();
    product.SumRows().Store(sums, lanes.row, place.row_sums, Lane());
    if (place.top != place.left) columns.Store(sums, lanes.columns[0], place.column_sums, Lane());
  }

  // These call `visit(own, tile)` on this warp's part of the block's first `count` tiles.
  template <typename Visit>
  __device__ void ForEachHeld(int count, Visit visit) {
    int own = warp_;
#pragma unroll
    for (Tile<T>& tile : held_) {
      if (own >= count) return;
      visit(own, tile);
      own += leg_.warps;
    }
  }

  template <bool kRead, bool kWrite, typename Visit>
  __device__ void VisitStored(int own, T* home, Visit visit) const {
    Tile<T> tile;
    if (kRead) tile.Load(home, Lane());
    visit(own, tile);
    if (kWrite) tile.Store(home, Lane());
  }

  template <bool kRead, bool kWrite, typename Visit>
  __device__ void ForEachShared(int count, Visit visit) const {
    const int first = leg_.warps * kHeld;
    T* tiles = shared_.template At<T>(shared_.layout.tiles);
#pragma unroll 1
    for (int slot = warp_; slot < min(count - first, leg_.shared_tiles); slot += leg_.warps)
      VisitStored<kRead, kWrite>(first + slot, tiles + slot * kTileEntries<T>, visit);
  }

  template <bool kRead, bool kWrite, typename Visit>
  __device__ void ForEachGlobal(T* matrix, int count, Visit visit) const {
#pragma unroll 1
    for (int own = leg_.warps * kHeld + leg_.shared_tiles + warp_; own < count; own += leg_.warps)
      VisitStored<kRead, kWrite>(own, Home(matrix, own), visit);
  }

  const Leg& leg_;
  const SharedMemory<T> shared_;
  const Share share_;
  const int warp_;
  Tile<T> held_[kHeld];
};

}  // namespace jax_ops::linalg::reduction
