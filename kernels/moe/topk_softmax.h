// Routing: an fp32 softmax over all experts, then the K largest in descending order, ties to the
// lowest id. Rows of graph padding may hold anything, so NaN counts as the smallest logit and
// infinities as the extreme finite ones: ids are always distinct and weights finite.
#pragma once

#include <float.h>

#include "common/device.h"

namespace corex {

// The experts that one rank holds. Ids count from the first, and the other experts get -1.
struct OwnExperts {
  int first = 0, count = INT32_MAX;

  COREX_INLINE int id_of(int expert) const {
    return static_cast<unsigned>(expert - first) < static_cast<unsigned>(count) ? expert - first
                                                                                : -1;
  }
  COREX_INLINE OwnExperts unless(bool is_padding) const { return {first, is_padding ? 0 : count}; }
};

struct TopkSoftmaxArgs {
  View logits;        // (T, E)
  View weights, ids;  // (T, K), contiguous fp32 and int32
  bool renormalize;
  View padding{};  // (T), boolean, optional: these tokens get the id -1
  OwnExperts own{};
};

void topk_softmax(const TopkSoftmaxArgs& args, const Cpu& device);
void topk_softmax(const TopkSoftmaxArgs& args, const Cuda& device);

// The tuned kernel. Returns false, having launched nothing, for arguments that it cannot take.
bool topk_softmax_in_warps(const TopkSoftmaxArgs& args, const Cuda& device);
inline bool topk_softmax_in_warps(const TopkSoftmaxArgs&, const Cpu&) { return false; }

// Floats from zero up sort like their bits. This turns the others round, and is its own inverse.
COREX_INLINE int32_t ordered_bits(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

// One token. A lane holds the logits of packs lane, lane + width, and so on, `count` of them, at
// scores[0], scores[stride], ...; they are overwritten. Registers serve if `count` is a constant.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <typename Team>
COREX_INLINE void route_token(const Team& team, Pack* scores, int count, int stride, int experts,
                              int top_k, bool renormalize, OwnExperts own_experts, int32_t* ids,
                              float* weights) {
  constexpr float kTaken = -1.0f;
  const auto each = [&](auto visit) {
    for (int i = 0; i < count; ++i) {
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) {
        visit((team.lane + i * team.width) * kPack + j, scores[i * stride].at[j]);
      }
    }
  };

  // As a tree, which is quicker than a chain when nothing else runs.
  const auto largest = [&](auto value) {
    int32_t top = INT32_MIN;
    for (int i = 0; i < count; ++i) {
      const int first = (team.lane + i * team.width) * kPack;
      const auto at = [&](int j) { return value(first + j, scores[i * stride].at[j]); };
      const auto pair = [&](int j) { return larger<int32_t>(at(j), at(j + 1)); };
      top = larger(top, larger(larger(pair(0), pair(2)), larger(pair(4), pair(6))));
    }
    return team.max(top);
  };

  float total = 0, chosen = 0, own = 0;
  each([&](int id, float& score) {
    score = id < experts ? fminf(fmaxf(score, -FLT_MAX), FLT_MAX) : -FLT_MAX;
  });
  const float top = from_bits(
      ordered_bits(largest([&](int, float score) { return ordered_bits(to_bits(score)); })));
  each([&](int id, float& score) {
    score = id < experts ? exponential(score - top) : kTaken;
    total += fmaxf(score, 0.0f);
  });

  COREX_NO_UNROLL
  for (int slot = 0; slot < top_k; ++slot) {
    const float best = from_bits(largest([](int, float score) { return to_bits(score); }));
    const int lowest =
        -largest([&](int id, float score) { return score == best ? -id : INT32_MIN; });
    each([&](int id, float& score) { score = id == lowest ? kTaken : score; });
    chosen += best;
    if ((slot & (team.width - 1)) == team.lane) {
      ids[slot] = own_experts.id_of(lowest);
      weights[slot] = best;
      if (slot == team.lane) own = best;
    }
  }
  const float divisor = renormalize ? chosen : team.sum(total);
  if (team.lane < top_k) weights[team.lane] = own / divisor;
  COREX_NO_UNROLL
  for (int slot = team.lane + team.width; slot < top_k; slot += team.width)
    weights[slot] /= divisor;
}

}  // namespace corex
