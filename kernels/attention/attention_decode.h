// All of an attention layer between its projections, for one token a sequence. On the tuned path
// the norm's launch also fills the caches, and the attention applies the gate.
#pragma once

#include "attention/paged_attention.h"
#include "attention/qk_norm_rope.h"
#include "kv_cache/tokens.h"
#include "linear/gate.h"

namespace corex {

struct AttentionDecodeArgs {
  QkNormRopeArgs rope;           // without its outputs
  PagedAttentionArgs attention;  // without its query and lse
  View value, gate;              // (T, Hkv, D), (T, Hq, D)
  View slots;                    // (T)
};

template <typename Device>
void attention_decode(AttentionDecodeArgs a, const Device& device) {
  auto& [rope, attention, value, gate, slots] = a;
  Host& host = device.host;
  const auto like = [&](const View& v) {
    return host.scratch(v.dtype, {v.size[0], v.size[1], v.size[2]});
  };
  attention.query = rope.query_out = like(rope.query);
  attention.lse = host.scratch(DType::f32, {gate.size[0], gate.size[1]});

  const View keys = attention.key_cache.whole_heads(), values = attention.value_cache.whole_heads();
  if (keys && values && keys.dtype == rope.key.dtype) {
    rope.slots = slots, rope.value = value, rope.key_cache = keys, rope.value_cache = values;
    qk_norm_rope(rope, device);
  } else {
    rope.key_out = like(rope.key);
    qk_norm_rope(rope, device);
    write_kv({rope.key_out, value, attention.key_cache, attention.value_cache, slots}, device);
  }

  PagedAttentionArgs with_gate = attention;
  with_gate.gate = gate;
  if (attend_on_tensor_cores(with_gate, device)) return;
  paged_attention(attention, device);
  apply_gate({attention.out, gate, attention.out, Activation::sigmoid}, device);
}

}  // namespace corex
