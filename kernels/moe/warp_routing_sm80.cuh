// topk_softmax.h by one warp, from a dense row of fp32 logits, in as few instructions as may be.
#pragma once

#include "common/plan.h"
#include "common/team.cuh"
#include "moe/topk_softmax.h"

namespace corex {

#if __CUDA_ARCH__ >= 800

template <int kPacks>
__device__ __forceinline__ void load_scores(const float* logits, int experts,
                                            Pack (&scores)[kPacks]) {
  COREX_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    const int first = (this_warp().lane + i * kWarpSize) * kPack;
    scores[i] = first < experts ? *reinterpret_cast<const Pack*>(logits + first) : Pack{};
  }
}

// Ranks the logits with their ids in place of their lowest bits, which takes one reduction a slot.
// Gives lane s the expert of slot s, for `slots` of them. Returns false if the lost bits, a tie or
// the softmax's rounding could change the order.
template <int kPacks>
__device__ __forceinline__ bool rank_roughly(const Pack (&scores)[kPacks], int experts, int slots,
                                             int& expert) {
  const int lane = this_warp().lane;
  uint32_t keys[kPacks * kPack];
  COREX_UNROLL
  for (int i = 0; i < kPacks * kPack; ++i) {
    const int id = (lane + i / kPack * kWarpSize) * kPack + i % kPack;
    const uint32_t bits = ordered_bits(to_bits(scores[i / kPack].at[i % kPack])) ^ INT32_MIN;
    keys[i] = id - i % kPack < experts ? (bits & ~(kMaxRoutedExperts - 1u)) | id : 0;
  }
  uint32_t last = 0, first = 0, own = 0, next = 0;
  COREX_NO_UNROLL
  for (int slot = 0; slot <= slots; ++slot) {
    // The keys below the last one wrap round, and come out largest.
    uint32_t gaps[2] = {};
    COREX_UNROLL
    for (int i = 0; i < kPacks * kPack; ++i) gaps[i % 2] = larger(gaps[i % 2], keys[i] - last);
    last += __reduce_max_sync(~0u, larger(gaps[0], gaps[1]));
    if (slot == 0) first = last;
    if (slot == lane) own = last;
    if (slot == lane + 1) next = last;
  }
  expert = own % kMaxRoutedExperts;
  const auto logit_of = [](uint32_t key) { return from_bits(ordered_bits(key ^ INT32_MIN)); };
  const float logit = logit_of(own), depth = logit_of(first) - logit;
  // Each of two logits has lost 2^-14 of itself. At a depth of 87 the exponential is zero.
  const float doubt = 1.3e-4f * fabsf(logit) + 1e-6f * (4 + depth);
  return __all_sync(~0u, lane >= slots || (logit - logit_of(next) > doubt && depth < 64));
}

__device__ __forceinline__ bool rank_roughly(const float* logits, int experts, int slots,
                                             int& expert) {
  if (slots > kWarpSize) return false;
  Pack few[1], many[2];
  if (experts <= kWarpSize * kPack)
    return load_scores(logits, experts, few), rank_roughly(few, experts, slots, expert);
  return load_scores(logits, experts, many), rank_roughly(many, experts, slots, expert);
}

// Writes the token's `top_k` ids and weights.
__device__ __forceinline__ void route_exactly(const float* logits, int experts, int top_k,
                                              bool renormalize, OwnExperts own, int32_t* ids,
                                              float* weights) {
  Pack scores[2];
  load_scores(logits, experts, scores);
  route_token(this_warp(), scores, 2, 1, experts, top_k, renormalize, own, ids, weights);
}

// The same bits, from lane s's expert of slot s and its logit.
__device__ __forceinline__ void store_ranked(int expert, float logit, int top_k, OwnExperts own,
                                             int32_t* ids, float* weights) {
  const int lane = this_warp().lane;
  const float score = exponential(logit - __shfl_sync(~0u, logit, 0));
  float total = 0;
  COREX_NO_UNROLL
  for (int first = 0; first < top_k; first += 8) {
    COREX_UNROLL
    for (int slot = first; slot < first + 8; ++slot)
      total += __shfl_sync(~0u, lane < top_k ? score : 0, slot);
  }
  if (lane < top_k) ids[lane] = own.id_of(expert), weights[lane] = score / total;
}

// Sooner where the rough ranking holds.
__device__ __forceinline__ void route_in_warp(const float* logits, int experts, int top_k,
                                              bool renormalize, OwnExperts own, int32_t* ids,
                                              float* weights) {
  int expert;
  if (renormalize && rank_roughly(logits, experts, top_k, expert))
    return store_ranked(expert, this_warp().lane < top_k ? logits[expert] : 0, top_k, own, ids,
                        weights);
  route_exactly(logits, experts, top_k, renormalize, own, ids, weights);
}

// For logits that the lanes hold, a pack each, and no more routes than lanes.
__device__ __forceinline__ void route_in_warp(const Pack& logits, int experts, int top_k,
                                              bool renormalize, OwnExperts own, int32_t* ids,
                                              float* weights) {
  Pack scores[] = {logits};
  int expert;
  if (!renormalize || !rank_roughly(scores, experts, top_k, expert))
    return route_token(this_warp(), scores, 1, 1, experts, top_k, renormalize, own, ids, weights);
  float logit = 0;
  COREX_UNROLL
  for (int j = 0; j < kPack; ++j) {
    const float held = __shfl_sync(~0u, logits.at[j], expert / kPack);
    logit = j == expert % kPack ? held : logit;
  }
  store_ranked(expert, logit, top_k, own, ids, weights);
}

#endif

}  // namespace corex
