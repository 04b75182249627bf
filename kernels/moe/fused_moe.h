// The whole MoE block. Few tokens take three launches on the tuned path: the norm, router and
// shared gate and up projections; routing and the experts' gate and up; down and the ordered sum.
#pragma once

#include "linear/grouped_gemm.h"
#include "linear/linear.h"
#include "moe/experts.h"

namespace corex {

struct FusedMoeArgs {
  View x, out;    // (T, H)
  Weight router;  // (E, H)
  Weight w13, w2;
  Weight shared_gate, shared_w13, shared_w2;  // (1, H), (2S, H), (H, S); all three or none
  int64_t top_k;
  bool renormalize, static_weights;
  InputNorm norm{};
  View upcoming{};          // the next projection's weight, optional
  View padding{};           // as in TopkSoftmaxArgs
  int first_expert = 0;     // the router's row for w13[0]
  bool invariant = false;   // the weights alone choose the kernels
  bool fp8_inputs = false;  // the experts' inputs may be rounded to FP8, to meet FP8 weights
  InputNorm next_norm{};    // optional: applied to `out`, in place

  // The grouped GEMM's operands, but for the routing. `scratch(rows, size)` gives activations.
  template <typename Scratch>
  GroupedGemmArgs products(const View& input, Scratch scratch) const {
    const int64_t tokens = x.size[0], hidden = x.size[1];
    const View activated = scratch(tokens * top_k, w2.columns());
    GroupedGemmArgs gemm{{{input, w13, activated}}, {}, true, {}, top_k};
    gemm.second.grouped = {activated, w2, scratch(tokens * top_k, hidden)};
    gemm.fp8_inputs = fp8_inputs && !invariant;
    if (shared_w2) {
      const View shared = scratch(tokens, shared_w2.columns());
      gemm.first.plain = {input, shared_w13.as_stack(), shared};
      gemm.second.plain = {shared, shared_w2.as_stack(), scratch(tokens, hidden)};
    }
    return gemm;
  }
};

// Returns false, having launched nothing, for few tokens or what the grouped GEMM cannot take.
bool grouped_moe(const FusedMoeArgs& args, const Cuda& device);
inline bool grouped_moe(const FusedMoeArgs&, const Cpu&) { return false; }

template <typename Device>
void fused_moe(const FusedMoeArgs& a, const Device& device) {
  if (grouped_moe(a, device)) return;
  Host& host = device.host;
  const DType type = a.x.dtype;
  const int64_t tokens = a.x.size[0], hidden = a.x.size[1];

  const View logits = host.scratch(DType::f32, {tokens, a.router.rows()});
  LinearArgs front{a.x, {{a.router, logits}}, 1, a.static_weights, a.norm};
  front.is_urgent = true;
  front.invariant = a.invariant;
  if (a.norm.weight) front.normed = host.scratch(type, {tokens, hidden});
  SharedExpertDown shared;
  if (a.shared_w2) {
    // The shared expert needs no routing, so its weights load while the router is waited for.
    shared = {host.scratch(type, {tokens, a.shared_w2.columns()}), a.shared_w2,
              host.scratch(DType::f32, {tokens, 1})};
    front.projections[front.count++] = {a.shared_gate, shared.gate};
    front.projections[front.count++] = {a.shared_w13, shared.activated, true};
  }
  linear(front, device);

  const View ids = host.scratch(DType::i32, {tokens, a.top_k});
  const View weights = host.scratch(DType::f32, {tokens, a.top_k});
  const View activated = host.scratch(type, {tokens, a.top_k, a.w2.columns()});
  const View input = a.norm.weight ? front.normed : a.x;
  ExpertsUpArgs up{input, a.w13, ids, activated, true, a.static_weights, logits, weights};
  up.renormalize = a.renormalize;
  up.upcoming[0] = a.shared_w2.values;
  up.upcoming[1] = a.upcoming;
  up.padding = a.padding;
  up.first_expert = a.first_expert;
  up.invariant = a.invariant;
  experts_up(up, device);
  experts_down({activated, a.w2, ids, weights, a.out, a.static_weights, shared, a.invariant},
               device);
  if (a.next_norm.weight) rms_norm(a.next_norm.args(a.out, a.out), device);
}

}  // namespace corex
