// One warp's work on one tile.

#pragma once

#include "common/quad.cuh"
#include "linalg/householder/reduction/step.cuh"

namespace jax_ops::linalg::reduction {

template <typename Item>
__device__ Item* Advance(Item* item, int bytes) {
  return reinterpret_cast<Item*>(reinterpret_cast<std::byte*>(item) + bytes);
}

// Sums a run over the four lanes that differ in two bits. Each of them is dealt one of its reals
// or, if it has only two, shares one with another lane.
template <typename T, int kLowBit, int kHighBit>
struct DealtSum {
  using Real = RealOf<T>;
  static constexpr int kReals = sizeof(Run<T>) / sizeof(Real);

  Real value;

  __device__ explicit DealtSum(const Run<T>& terms) {
    const auto reals = Reinterpret<Pack<Real, kReals>>(terms);
    if constexpr (kReals == 4) {
      value = SumAndDeal<kLowBit, kHighBit>(reals);
    } else {
      value = Trade(reals[0], reals[1], kHighBit);
      value += FromPartner(value, kLowBit);
    }
  }

  // To run number `run`, counted from `offset` bytes into `to`.
  __device__ void Store(void* to, int run, int offset, int lane) const {
    const bool high = lane & kHighBit, low = lane & kLowBit;
    Real* own = static_cast<Real*>(to) + run * kReals + (kReals == 4 ? 2 * high + low : high);
    if (kReals == 4 || !low) *Advance(own, offset) = value;
  }
};

// A lane's terms of a tile's two parts of A x.
template <typename T>
struct TileProduct {
  Run<T> rows, columns[2];

  // These add them over the warp.
  __device__ auto SumRows() const { return DealtSum<T, 1, 4>(rows); }
  __device__ auto SumColumns() const {
    Run<T> halved = FromPartner(columns[1], 16);
    halved += columns[0];
    return DealtSum<T, 2, 8>(halved);
  }
};

// A lane's share of a tile.
template <typename T>
struct Tile {
  static constexpr int kRows = kRunLength<T>, kLength = kChunkLength<T>;
  static constexpr int kChunks = 2 * kRows * kRows / kLength;

  Run<T> runs[kRows][2];

  __device__ T& Entry(int i) { return runs[i / (2 * kRows)][i / kRows % 2][i % kRows]; }

  __device__ void Load(const T* tile, int lane) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const Chunk<T> chunk = ChunkAt(tile + (i * kWarpSize + lane) * kLength);
#pragma unroll
      for (int c = 0; c < kLength; ++c) Entry(i * kLength + c) = chunk[c];
    }
  }

  __device__ void Store(T* tile, int lane) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      ChunkAt(tile + (i * kWarpSize + lane) * kLength) =
          Chunk<T>::Of([&](int c) { return Entry(i * kLength + c); });
    }
  }

  template <typename Change>
  __device__ void Map(Change change) {
#pragma unroll
    for (int i = 0; i < kChunks * kLength; ++i) Entry(i) = change(Entry(i));
  }

  // In one half of the lane's columns, subtracts u w^H + w u^H.
  __device__ void Update(int half, Run<T> row_u, Run<T> row_w, Run<T> u, Run<T> w) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      runs[r][half].AddMultiple(-row_u[r], Conjugate(w));
      runs[r][half].AddMultiple(-row_w[r], Conjugate(u));
    }
  }

  __device__ void Multiply(int half, Run<T> row_x, Run<T> x, TileProduct<T>& product) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      product.rows[r] = runs[r][half].Dot(x, product.rows[r]);
      product.columns[half].AddMultiple(row_x[r], Conjugate(runs[r][half]));
    }
  }

  // One half of the lane's row `row % kRows`.
  __device__ Run<T> Row(int half, int row) const {
    return Run<T>::Of(
        [&](int c) { return Run<T>::Of([&](int r) { return runs[r][half][c]; }).Select(row); });
  }

 private:
  __device__ static Run<T> Conjugate(const Run<T>& x) {
    return Run<T>::Of([&](int c) { return Conj(x[c]); });
  }
};

}  // namespace jax_ops::linalg::reduction
