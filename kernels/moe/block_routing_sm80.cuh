// topk_softmax.h for one token by a block with a thread to each expert. An expert is out once the
// best of `top_k` groups clearly beat it, which leaves one warp about a dozen to rank exactly.
#pragma once

#include "common/team.cuh"
#include "moe/topk_softmax.h"

namespace corex {

// In shared memory. The block syncs between the steps, which follow in order.
template <int kExperts, int kSlots>
class alignas(16) BlockRouting {
 public:
  __device__ void clear() {
    keys_[threadIdx.x] = 0;
    if (threadIdx.x == 0) candidates_ = 0;
  }

  // Returns the logit for the next step. Threads with no expert come too.
  __device__ float compare(float logit, bool is_expert) {
    logit = is_expert ? fminf(fmaxf(logit, -FLT_MAX), FLT_MAX) : -FLT_MAX;
    const int32_t bits = ordered_bits(to_bits(logit));
    const bool is_high = lane() >= kGroup;
    const int32_t low = this_warp().max(is_high ? INT32_MIN : bits);
    const int32_t high = this_warp().max(is_high ? bits : INT32_MIN);
    if (lane() % kGroup == 0)
      best_[threadIdx.x / kGroup] = from_bits(ordered_bits(is_high ? high : low));
    return logit;
  }

  __device__ void select(float logit, bool is_expert, int top_k, bool renormalize) {
    // Within the margin scores may round alike, and far beyond the depth they are all zero.
    constexpr float kMargin = 1e-3f, kDepth = 64;
    float best[kGroups], tops[4];
    COREX_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      best[i] = best_[i];
      tops[i % 4] = i < 4 ? best[i] : fmaxf(tops[i % 4], best[i]);
    }
    const float top = fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3]));
    const float bar = fmaxf(logit, top - kDepth) + kMargin;
    const float score = is_expert ? exponential(logit - top) : 0;
    float ahead[2] = {};
    COREX_UNROLL
    for (int i = 0; i < kGroups; ++i) ahead[i % 2] += best[i] > bar ? 1.0f : 0.0f;
    if (is_expert && ahead[0] + ahead[1] < top_k)
      keys_[atomicAdd(&candidates_, 1)] = uint64_t{to_bits(score)} << 32 | ~threadIdx.x;
    if (renormalize) return;
    const float total = this_warp().sum(score);
    if (lane() == 0) totals_[threadIdx.x / kWarpSize] = total;
  }

  // By one warp, which calls `take(slot, expert)` once for each slot.
  template <typename Take>
  __device__ void rank(int top_k, Take take) {
    constexpr int kAtOnce = 16;
    const int count = candidates_;
    if (lane() < kSlots) scores_[lane()] = 0;
    __syncwarp();
    COREX_NO_UNROLL
    for (int own = lane(); own < count; own += kWarpSize) {
      const uint64_t key = keys_[own];
      int ahead[2] = {};
      COREX_NO_UNROLL
      for (int first = 0; first < count; first += kAtOnce) {
        COREX_UNROLL
        for (int i = 0; i < kAtOnce; ++i) ahead[i % 2] += keys_[first + i] > key;
      }
      const int slot = ahead[0] + ahead[1];
      if (slot >= top_k) continue;
      take(slot, ~static_cast<uint32_t>(key));
      scores_[slot] = from_bits(key >> 32);
    }
    __syncwarp();
  }

  // In that warp, with no sync of the block.
  __device__ float weight(int slot, bool renormalize) const {
    float total = 0;
    if (renormalize) {
      for (const float score : scores_) total += score;
    } else {
      for (const float sum : totals_) total += sum;
    }
    return scores_[slot] / total;
  }

 private:
  static constexpr int kGroup = kWarpSize / 2, kGroups = kExperts / kGroup;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  uint64_t keys_[kExperts];  // the candidates' scores and ids, in any order, and then zeros
  float best_[kGroups], scores_[kSlots], totals_[kExperts / kWarpSize];
  int candidates_;
};

}  // namespace corex
