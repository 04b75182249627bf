// Routing: an fp32 softmax over all experts, then the K largest in descending order, ties to the
// lowest id. Rows of graph padding may hold anything, so NaN counts as the smallest logit and
// infinities as the extreme finite ones: ids are always distinct and weights finite.
#pragma once

#include <float.h>

#include "common/device.h"

namespace corex {

struct TopkSoftmaxArgs {
  View logits;        // (T, E)
  View weights, ids;  // (T, K), contiguous fp32 and int32
  bool renormalize;
};

void topk_softmax(const TopkSoftmaxArgs& args, const Cpu& device);
void topk_softmax(const TopkSoftmaxArgs& args, const Cuda& device);

// One token. The team's scratch holds E floats, and each lane touches only its own packs of them.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Team>
COREX_INLINE void route_token(const Team& team, const Row& logits, int top_k, bool renormalize,
                              int32_t* ids, float* weights) {
  constexpr float kTaken = -1.0f;
  Pack* scores = reinterpret_cast<Pack*>(team.scratch);
  const int experts = logits.size, packs = (experts + kPack - 1) / kPack;

  float top = -FLT_MAX;
  for (int i = team.lane; i < packs; i += team.width) {
    Pack pack = logits.load(i * kPack);
    COREX_UNROLL
    for (int j = 0; j < kPack; ++j) {
      pack.at[j] = fminf(fmaxf(pack.at[j], -FLT_MAX), FLT_MAX);
      if (i * kPack + j < experts) top = fmaxf(top, pack.at[j]);
    }
    scores[i] = pack;
  }
  top = team.max(top);

  float total = 0;
  for (int i = team.lane; i < packs; i += team.width) {
    Pack pack = scores[i];
    COREX_UNROLL
    for (int j = 0; j < kPack; ++j) {
      pack.at[j] = i * kPack + j < experts ? expf(pack.at[j] - top) : kTaken;
      total += fmaxf(pack.at[j], 0.0f);
    }
    scores[i] = pack;
  }

  float chosen = 0;
  for (int slot = 0; slot < top_k; ++slot) {
    float best = kTaken;
    int best_id = -1;
    for (int i = team.lane; i < packs; i += team.width) {
      const Pack pack = scores[i];
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) {
        if (pack.at[j] > best) best_id = i * kPack + j;
        best = fmaxf(best, pack.at[j]);
      }
    }
    // Floats from zero up sort like their bits.
    const uint32_t key = best_id < 0 ? 0 : to_bits(best) + 1, top_key = team.max(key);
    const int id = ~team.max(key == top_key ? ~static_cast<uint32_t>(best_id) : 0u);
    if (id == best_id) team.scratch[id] = kTaken;
    chosen += from_bits(top_key - 1);
    if ((slot & (team.width - 1)) == team.lane) {
      ids[slot] = id;
      weights[slot] = from_bits(top_key - 1);
    }
  }
  const float divisor = renormalize ? chosen : team.sum(total);
  for (int slot = team.lane; slot < top_k; slot += team.width) weights[slot] /= divisor;
}

}  // namespace corex
