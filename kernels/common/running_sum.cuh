#pragma once

#include "common/team.cuh"

namespace corex {

// Called by a whole warp. The sum over this lane and those before it.
template <typename T>
__device__ __forceinline__ T running_sum(T value) {
  COREX_UNROLL
  for (int gap = 1; gap < kWarpSize; gap *= 2) {
    const T earlier = __shfl_up_sync(~0u, value, gap);
    if (threadIdx.x % kWarpSize >= gap) value += earlier;
  }
  return value;
}

}  // namespace corex
