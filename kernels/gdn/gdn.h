// A GDN layer between its projections: the convolution, the delta rule with q and k scaled to
// length one, and the gated norm. The first and the last are optional.
#pragma once

#include "gdn/causal_conv.h"
#include "gdn/ring.h"
#include "norm/rms_norm.h"

namespace corex {

struct GdnArgs {
  View qkv;             // (T, C), as [all q | all k | all v]
  View b, a;            // (T, Hv)
  View a_log, dt_bias;  // (Hv)
  View state;           // (slots, Hv, Dv, Dk)
  View out;             // (T, Hv, Dv)
  Sequences sequences;
  int64_t key_heads;
  bool static_weights = false;  // no kernel in flight writes the weights, slots or states
  View conv_weight{}, conv_state{};
  View gate{}, norm_weight{};  // (T, Hv, Dv), (Dv)
  float eps = 0;
  Ring ring{};       // optional, for the whole layer on a token and its drafts
  Ring unsettled{};  // optional, for prompts: the states first take its entries

  SettleArgs settling() const { return {state, unsettled, sequences, sequences.checkpoint_slots}; }

  // As the tuned kernels need it.
  bool has_dense_heads() const {
    return out.has_aligned_rows() && (out.size[1] == 1 || out.stride[1] == out.size[2]);
  }

  View query() const { return heads_at(0, key_heads, state.size[3]); }
  View key() const { return heads_at(key_heads * state.size[3], key_heads, state.size[3]); }
  View value() const {
    return heads_at(2 * key_heads * state.size[3], state.size[1], state.size[2]);
  }
  View heads_at(int64_t channel, int64_t count, int64_t size) const {
    return qkv.narrow(1, channel, count * size).split(1, count, size);
  }
};

// One token a sequence and heads of 128, in one launch. Returns false, having launched nothing,
// for arguments that it cannot take.
bool gdn_decode_head128(const GdnArgs& args, const Cuda& device);
inline bool gdn_decode_head128(const GdnArgs&, const Cpu&) { return false; }

// Likewise for the whole layer on stepwise sequences of any length, and on single tokens of which
// some have no state.
bool gdn_steps_head128(const GdnArgs& args, const Cuda& device);
inline bool gdn_steps_head128(const GdnArgs&, const Cpu&) { return false; }

// Likewise with rings, on tensor cores at nearly the precision of fp32.
bool gdn_replay_head128(const GdnArgs& args, const Cuda& device);
inline bool gdn_replay_head128(const GdnArgs&, const Cpu&) { return false; }

// Likewise for sequences of any length in half precision, in chunks on tensor cores. Their factors
// have 16 bits, so this takes only the whole layer, whose output has no more. It also takes
// `unsettled`.
bool gdn_prefill_head128(const GdnArgs& args, const Cuda& device);
inline bool gdn_prefill_head128(const GdnArgs&, const Cpu&) { return false; }

// Its part for the live sequences of one token. Leaves the convolution's state as it is.
void decode_single_tokens(const GdnArgs& args, const Cuda& device);

template <typename Device>
void gdn(const GdnArgs& a, const Device& device) {
  const int64_t tokens = a.qkv.size[0], heads = a.state.size[1];
  const int64_t value_size = a.state.size[2], key_size = a.state.size[3];
  if (tokens == 0) return;
  if (a.unsettled) {
    if (gdn_prefill_head128(a, device)) return;
    settle_rings(a.settling(), device);
    GdnArgs rest = a;
    rest.unsettled = {};
    return gdn(rest, device);
  }
  if (a.ring ? gdn_replay_head128(a, device)
             : gdn_decode_head128(a, device) || gdn_steps_head128(a, device) ||
                   gdn_prefill_head128(a, device))
    return;
  Host& host = device.host;
  if (a.conv_weight) {
    GdnArgs rest = a;
    rest.qkv = host.scratch(a.qkv.dtype, {tokens, a.qkv.size[1]});
    rest.conv_weight = {};
    causal_conv({a.qkv, rest.qkv, a.conv_weight, a.conv_state, a.sequences}, device);
    return gdn(rest, device);
  }

  const View beta = host.scratch(DType::f32, {tokens, heads});
  const View decay = host.scratch(DType::f32, {tokens, heads});
  gdn_gates({a.b, a.a, a.a_log, a.dt_bias, beta, decay, false}, device);

  const View query = host.scratch(DType::f32, {tokens, a.key_heads, key_size});
  const View key = host.scratch(DType::f32, {tokens, a.key_heads, key_size});
  gdn_qk_map({a.query(), a.key(), query, key, true}, device);

  // Before the norm the output can exceed the range of fp16.
  const View core = a.gate ? host.scratch(DType::f32, {tokens, heads, value_size}) : a.out;
  const RecurrenceArgs recurrence{query, key, a.value(), core, beta, decay, a.state, a.sequences};
  if (a.ring) {
    settle_rings({a.state, a.ring, a.sequences, {}, true}, device);
    recur_in_rings(recurrence, a.ring, a.key(), device);
  } else {
    gdn_recurrence(recurrence, device);
  }
  if (a.gate) rms_norm({core, a.out, a.norm_weight, 0.0f, a.eps, {}, {}, a.gate}, device);
  fill_idle_tokens(a.out, a.sequences, device);
}

}  // namespace corex
