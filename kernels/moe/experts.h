// Direct-routed experts: each route reads its expert's weights where they lie, with no sorting or
// copying of tokens. A negative id marks a route to skip. An id of E or more cannot be reported
// from a GPU without waiting for it, so there it makes the route's result NaN.
#pragma once

#include "common/weight.h"
#include "moe/reduce.h"
#include "moe/topk_softmax.h"

namespace corex {

struct ExpertsUpArgs {
  View x;      // (T, H)
  Weight w13;  // (E, 2I, H), gate rows then up rows
  View ids;    // (T, K)
  View out;    // contiguous (T, K, 2I); gated: (T, K, I). Zero for a skipped route
  bool gated;  // out = silu(gate) · up
  bool static_weights;
  // With logits (T, at least E), the routing is done here: contiguous `ids` and `weights` are
  // outputs.
  View logits{}, weights{};
  bool renormalize = false;
  View upcoming[2]{};      // matrices that later kernels read, to fetch while memory would be idle
  View padding{};          // as in TopkSoftmaxArgs
  int first_expert = 0;    // the logits' column for w13[0]
  bool invariant = false;  // as in LinearArgs

  OwnExperts own() const { return {first_expert, static_cast<int>(w13.matrices())}; }
};

struct SharedExpertDown {
  View activated{};  // (T, S). Absent: no shared expert
  Weight w2{};       // (H, S)
  View gate{};       // (T, 1), before the sigmoid
};

// out = the serial_float sum of the routes' rounded products + sigmoid(gate) · the shared one.
struct ExpertsDownArgs {
  View activated;     // (T, K, I)
  Weight w2;          // (E, H, I)
  View ids, weights;  // (T, K)
  View out;           // (T, H), contiguous
  bool static_weights;
  SharedExpertDown shared{};
  bool invariant = false;
};

void experts_up(const ExpertsUpArgs& args, const Cpu& device);
void experts_up(const ExpertsUpArgs& args, const Cuda& device);
void experts_down(const ExpertsDownArgs& args, const Cpu& device);
void experts_down(const ExpertsDownArgs& args, const Cuda& device);

// The CPU's vector kernels. They return false for what they cannot take.
bool experts_up_in_vectors(const ExpertsUpArgs& args, const Cpu& device);
bool experts_down_in_vectors(const ExpertsDownArgs& args, const Cpu& device);
inline bool experts_up_in_vectors(const ExpertsUpArgs&, const Cuda&) { return false; }
inline bool experts_down_in_vectors(const ExpertsDownArgs&, const Cuda&) { return false; }

// What stands for the result of a route whose id is no expert's.
COREX_INLINE float result_without_expert(int64_t id) { return id < 0 ? 0.0f : not_a_number(); }

COREX_INLINE float route_term(float product, float weight, DType type) {
  return weighted_term(round_to(product, type), weight, type);
}

}  // namespace corex
