// All of an attention layer between its projections. With `only_decodes` each token's slot is its
// place in its sequence, and no other sequence reads it.
#pragma once

#include "attention/paged_attention.h"
#include "attention/qk_norm_rope.h"
#include "kv_cache/tokens.h"
#include "linear/gate.h"

namespace corex {

struct GatedAttentionArgs {
  QkNormRopeArgs rope;           // without its outputs
  PagedAttentionArgs attention;  // without its query and lse
  View value, gate;              // (T, Hkv, D), (T, Hq, D)
  View slots;                    // (T). Unless `only_decodes`, it may end before the padding
};

// In the attention's own launches. Returns false, having launched nothing, for other arguments.
bool gate_on_tensor_cores(const GatedAttentionArgs& args, const Cuda& device);
inline bool gate_on_tensor_cores(const GatedAttentionArgs&, const Cpu&) { return false; }

template <typename Device>
void gated_attention(GatedAttentionArgs a, const Device& device) {
  auto& [rope, attention, value, gate, slots] = a;
  Host& host = device.host;
  attention.lse = host.scratch(DType::f32, {gate.size[0], gate.size[1]});
  if (gate_on_tensor_cores(a, device)) return;

  const auto like = [&](const View& v) {
    return host.scratch(v.dtype, {v.size[0], v.size[1], v.size[2]});
  };
  attention.query = rope.query_out = like(rope.query);
  rope.key_out = like(rope.key);
  qk_norm_rope(rope, device);
  const auto with_slots = [count = slots.size[0]](const View& v) { return v.narrow(0, 0, count); };
  write_kv({with_slots(rope.key_out), with_slots(value), attention.key_cache, attention.value_cache,
            slots},
           device);
  PagedAttentionArgs with_gate = attention;
  with_gate.gate = gate;
  if (attend_on_tensor_cores(with_gate, device)) return;
  attention.out = like(attention.out);
  paged_attention(attention, device);
  apply_gate({attention.out, gate, with_gate.out, Activation::sigmoid}, device);
}

}  // namespace corex
