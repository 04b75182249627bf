// The threads that share one task on a GPU. The only place that knows the width of a warp.
#pragma once

#include "common/view.h"

namespace corex {

#ifdef COREX_ILUVATAR
constexpr int kWarpSize = 64;
constexpr bool kWarpOrdersMemory = false;  // __syncwarp gives wrong results there
#else
constexpr int kWarpSize = 32;
constexpr bool kWarpOrdersMemory = true;
#endif
constexpr int kMaxTeamWidth = 256;

// Part of a warp, a warp, or a whole block. Every lane gets the result of a reduction.
struct GpuTeam {
  int lane, width;  // the width is a power of two
  float* scratch;
  bool whole_warp_joins = false;  // every team of the warp reduces together, which is quicker

  __device__ float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }

  __device__ float max(float value) const {
    return reduce(value, [](float a, float b) { return fmaxf(a, b); });
  }

  __device__ int32_t max(int32_t value) const {
#if COREX_NVIDIA_ARCH >= 800
    if (width == kWarpSize) return __reduce_max_sync(members(), value);
#endif
    return reduce(value, [](int32_t a, int32_t b) { return larger(a, b); });
  }

  // Orders the team's reads and writes, in scratch and in global memory. Needs `Tasks::syncs`.
  __device__ void sync() const {
#ifndef COREX_ILUVATAR
    if (width <= kWarpSize) return __syncwarp(members());
#endif
    __syncthreads();
  }

  __device__ float dot(const Row& a, const Row& b) const {
    float total = 0;
    for (int64_t i = lane * kPack; i < a.size; i += width * kPack) {
      const Pack left = a.load(i), right = b.load(i);
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) total += left.at[j] * right.at[j];
    }
    return sum(total);
  }

 private:
  __device__ unsigned members() const {
    // No mask of 32 bits can name the lanes of a wider warp.
    if (kWarpSize > 32 || width >= kWarpSize || whole_warp_joins) return ~0u;
    return ((1u << width) - 1) << (threadIdx.x % kWarpSize - lane);
  }

  template <typename T, typename Combine>
  __device__ T reduce(T value, Combine combine) const {
    const auto exchange = [&](unsigned mask, int lanes) {
      COREX_UNROLL
      for (int gap = kWarpSize / 2; gap > 0; gap /= 2) {
        if (gap < lanes) value = combine(value, __shfl_xor_sync(mask, value, gap, kWarpSize));
      }
    };
    // A constant mask spares each shuffle a check.
    if (width >= kWarpSize) {
      exchange(~0u, kWarpSize);
    } else {
      exchange(members(), width);
    }
    if (width <= kWarpSize) return value;
    __shared__ T of_warp[kMaxTeamWidth / kWarpSize];
    __syncthreads();
    if (lane % kWarpSize == 0) of_warp[lane / kWarpSize] = value;
    __syncthreads();
    value = of_warp[0];
    COREX_UNROLL
    for (int warp = 1; warp < kMaxTeamWidth / kWarpSize; ++warp) {
      if (warp * kWarpSize < width) value = combine(value, of_warp[warp]);
    }
    return value;
  }
};

__device__ __forceinline__ GpuTeam this_warp(float* scratch = nullptr) {
  return {static_cast<int>(threadIdx.x % kWarpSize), kWarpSize, scratch};
}

}  // namespace corex
