#pragma once

#include "common/view.h"

namespace corex {

// Among each four lanes of a warp: lane a's word b becomes lane b's word a.
__device__ __forceinline__ Words exchanged_in_quad(Words words) {
  COREX_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int gap = 1 + i / 2;
    const bool is_high = threadIdx.x & gap;
    uint32_t &low = words.at[i % 2 * (3 - gap)], &high = words.at[i % 2 * (3 - gap) + gap];
    const uint32_t got = __shfl_xor_sync(~0u, is_high ? low : high, gap);
    low = is_high ? got : low, high = is_high ? high : got;
  }
  return words;
}

}  // namespace corex
