// A warp's choice of the largest logits in one row.

#pragma once

#include "block_diffusion/device.cuh"
#include "block_diffusion/experts/problem.h"

namespace jax_ops::block_diffusion {

struct Choice {
  int expert;
  float logit;
};

// A row as integers in the order of its logits, since a warp reduces those in one instruction.
// Lane i keeps logit i of each run of 32 in shared memory, and the largest of run i in a register.
// So taking the largest logit looks at one run, however many there are.
class LogitRow {
 public:
  __host__ __device__ static int Bytes(int experts) {
    return RoundUp(experts, kAtOnce * kWarpSize) * sizeof(int);
  }

  static constexpr int kMostBytes = 32 << 10;  // For all of a block's warps.
  static int MostWarps(int experts) { return kMostBytes / Bytes(experts); }

  // Each warp of the block has `Bytes` of `shared`.
  template <typename T>
  __device__ LogitRow(const T* logits, int experts, int* shared)
      : keys_(shared + threadIdx.x / kWarpSize * (Bytes(experts) / sizeof(int)) + Lane()) {
    for (int first = 0; first * kWarpSize < experts; first += kAtOnce) {
      const int left = experts - first * kWarpSize - Lane();
      const T* own = logits + first * kWarpSize + Lane();
      T values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        values[i] = i * kWarpSize < left ? own[i * kWarpSize] : T(-INFINITY);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        // Adding zero makes -0 tie with 0, and any NaN the largest. Padding loses every tie.
        const int key = Reorder(__float_as_int(__fadd_rn(float(values[i]), 0)));
        keys_[(first + i) * kWarpSize] = key;
        SetHead(first + i, key);
      }
    }
  }

  // The sum of exp(logit - largest) over the logits that have not been taken.
  __device__ float SumOfRest(int experts, float largest) const {
    float sum = 0;
    for (int first = 0; first < experts; first += kAtOnce * kWarpSize) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        // What was taken reads as NaN.
        sum += fmaxf(__expf(__int_as_float(Reorder(keys_[first + i * kWarpSize])) - largest), 0);
      }
    }
    return SumOverLanes(sum);
  }

  // Removes the `count` largest, the lower index first on ties. Lane i < count gets the i-th.
  __device__ Choice TakeLargest(int count) {
    int own_expert = 0, own_key = Reorder(__float_as_int(-INFINITY));
#pragma unroll 1
    for (int rank = 0; rank < count; ++rank) {
      const int largest = __reduce_max_sync(kWholeWarp, head_);
      const int run = FirstLane(head_ == largest);
      int key = keys_[run * kWarpSize];
      const int lane = FirstLane(key == largest);
      if (lane == Lane()) keys_[run * kWarpSize] = key = kTaken;
      SetHead(run, key);
      if (rank == Lane()) own_expert = run * kWarpSize + lane, own_key = largest;
    }
    return {own_expert, __int_as_float(Reorder(own_key))};
  }

 private:
  static constexpr int kAtOnce = 8;
  static constexpr int kTaken = INT_MIN;
  static_assert(kExpertLimit <= kWarpSize * kWarpSize);

  // Its own inverse.
  __device__ static int Reorder(int bits) { return bits ^ (bits >> 31 & INT_MAX); }

  __device__ static int FirstLane(bool holds) {
    return __reduce_min_sync(kWholeWarp, holds ? Lane() : kWarpSize);
  }

  __device__ void SetHead(int run, int key) {
    const int largest = __reduce_max_sync(kWholeWarp, key);
    if (run == Lane()) head_ = largest;
  }

  int* keys_;
  int head_ = kTaken;
};

}  // namespace jax_ops::block_diffusion
