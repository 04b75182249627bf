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

// One token. A lane holds the logits of packs lane, lane + width, and so on, `count` of them, at
// scores[0], scores[stride], ...; they are overwritten. Registers serve if `count` is a constant.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Team>
COREX_INLINE void route_token(const Team& team, Pack* scores, int count, int stride, int experts,
                              int top_k, bool renormalize, int32_t* ids, float* weights) {
  constexpr float kTaken = -1.0f;
  const auto each = [&](auto visit) {
    for (int i = 0; i < count; ++i) {
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) {
        visit((team.lane + i * team.width) * kPack + j, scores[i * stride].at[j]);
      }
    }
  };

  float top = -FLT_MAX, total = 0, chosen = 0;
  each([&](int id, float& score) {
    score = id < experts ? fminf(fmaxf(score, -FLT_MAX), FLT_MAX) : -FLT_MAX;
    top = fmaxf(top, score);
  });
  top = team.max(top);
  each([&](int id, float& score) {
    score = id < experts ? exponential(score - top) : kTaken;
    total += fmaxf(score, 0.0f);
  });

  // Floats from zero up sort like their bits, and kTaken's are a negative number.
  COREX_NO_UNROLL
  for (int slot = 0; slot < top_k; ++slot) {
    float best = kTaken;
    each([&](int, float score) { best = fmaxf(best, score); });
    best = from_bits(team.max(static_cast<int32_t>(to_bits(best))));
    int32_t lowest = INT32_MAX;
    each([&](int id, float score) { lowest = smaller(lowest, score == best ? id : INT32_MAX); });
    lowest = -team.max(-lowest);
    each([&](int id, float& score) { score = id == lowest ? kTaken : score; });
    chosen += best;
    if ((slot & (team.width - 1)) == team.lane) {
      ids[slot] = lowest;
      weights[slot] = best;
    }
  }
  const float divisor = renormalize ? chosen : team.sum(total);
  COREX_NO_UNROLL
  for (int slot = team.lane; slot < top_k; slot += team.width) weights[slot] /= divisor;
}

}  // namespace corex
