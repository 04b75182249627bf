#include "gdn/gdn.h"

#include <algorithm>
#include <unordered_set>

#include "bindings/call.h"

namespace corex {
namespace {

struct Checkpoints {
  OptionalTensor offsets, slots;
};

void check_sequence_values(const Call& call, const Sequences& s) {
  call.check_range("slots", s.slots, INT64_MIN, s.pool_size);
  call.check_range("starts", s.starts, 0, s.tokens + 1);
  call.check_range("checkpoint_slots", s.checkpoint_slots, INT64_MIN, s.pool_size);
  std::unordered_set<int64_t> seen;
  for (int64_t b = 0; b < s.count; ++b) {
    const Sequence sequence = s[b];
    call.require(sequence.first <= sequence.end, "starts falls from ", sequence.first, " to ",
                 sequence.end, "; expected ascending offsets");
    call.require(!sequence.is_live || seen.insert(sequence.slot).second, "slots holds ",
                 sequence.slot, " twice; expected a slot of its own for each sequence");
  }
  for (int64_t b = 0; b < s.count; ++b) {
    const Sequence sequence = s[b];
    if (sequence.checkpoint_offset == 0 || s.is_padding(sequence.slot)) continue;
    call.require(sequence.is_live, "checkpoint_offsets holds ", sequence.checkpoint_offset,
                 "; expected 0, or a positive multiple of ", kChunk,
                 " below the sequence's length of ", sequence.end - sequence.first);
    call.require(seen.insert(sequence.checkpoint_slot).second, "checkpoint_slots holds ",
                 sequence.checkpoint_slot,
                 ", which is in use; expected a slot of its own for each checkpoint");
  }
}

// The tokens have been checked as "T", and the state's first dimension as "slots".
Sequences check_sequences(Call& call, const OptionalTensor& slots, const OptionalTensor& starts,
                          const OptionalTensor& has_state, int64_t null_slot,
                          const Checkpoints& checkpoints = {}) {
  Sequences s{call["T"], call["T"], call["slots"]};
  s.starts = call.integers("starts", starts, "B+1");
  if (starts) s.count = call["B+1"] - 1;
  call.require(s.count >= 0, "starts is empty; expected one offset more than there are sequences");
  call.define("B", s.count);
  s.slots = call.integers("slots", slots, "B");
  s.has_state = call.booleans("has_state", has_state, "B");
  s.null_slot = null_slot;
  s.checkpoint_offsets = call.integers("checkpoint_offsets", checkpoints.offsets, "B");
  s.checkpoint_slots = call.integers("checkpoint_slots", checkpoints.slots, "B");
  call.require(checkpoints.offsets.has_value() == checkpoints.slots.has_value(),
               "one of checkpoint_offsets and checkpoint_slots is None; expected both or neither");
  call.require(slots || s.count == s.pool_size, "state holds ", s.pool_size,
               " sequences; expected ", s.count, ", since no slots are given");
  if (call.on_cpu()) check_sequence_values(call, s);
  return s;
}

// Makes each sequence a token and its drafts, "S" in all at most.
void check_accepted(Call& call, Sequences& s, const Tensor& accepted) {
  s.accepted = call.integers("accepted", accepted, "B");
  s.most_tokens = call["S"];
  call.check_range("accepted", s.accepted, INT64_MIN, s.most_tokens + 1);
  for (int64_t b = 0; call.on_cpu() && b < s.count; ++b) {
    const Sequence sequence = s[b];
    const int64_t length = sequence.end - sequence.first;
    call.require(s.is_padding(sequence.slot) || length <= s.most_tokens, "starts gives a sequence ",
                 length, " tokens; expected at most S=", s.most_tokens);
  }
}

// Such sequences, with a slot for each token.
Sequences check_drafts(Call& call, const Tensor& slots, const Tensor& starts,
                       const Tensor& accepted, int64_t null_slot) {
  const View table = call.integers("slots", slots, "B S");
  const int64_t most = call["S"];
  call.require(most >= 1, "slots has no columns; expected one more than the most drafts");
  call.define("B+1", call["B"] + 1);
  Sequences s{call["B"], call["T"], call["slots"], table, call.integers("starts", starts, "B+1")};
  s.slots.rank = 1;
  s.null_slot = null_slot;
  s.stepwise = true;
  s.draft_slots = table;
  call.check_range("slots", table, INT64_MIN, s.pool_size);
  check_accepted(call, s, accepted);
  if (!call.on_cpu()) return s;
  check_sequence_values(call, s);
  std::unordered_set<int64_t> seen;
  for (int64_t b = 0; b < s.count; ++b) {
    const Sequence sequence = s[b];
    if (s.is_padding(sequence.slot) || sequence.first == sequence.end) continue;
    call.require(sequence.is_live, "accepted holds ", sequence.kept_drafts + 1,
                 ", whose slot is padding; expected a token of the last step");
    for (int64_t t = 0; t < most; ++t) {
      const int64_t slot = table.row(b).integer(t);
      call.require(s.is_padding(slot) || seen.insert(slot).second, "slots holds ", slot,
                   " twice; expected a slot of its own for each token");
    }
  }
  return s;
}

// Checks both against the channels "C", and returns the state.
View check_conv_state(Call& call, const char* name, const Tensor& state, int64_t drafts = 0) {
  call.require(call["W"] >= 1, "the convolution's weight has no taps; expected at least one");
  call.define(drafts ? "W+S-2" : "W-1", call["W"] - 1 + drafts);
  return call.writable(name, call.floats(name, state, drafts ? "slots C W+S-2" : "slots C W-1"));
}

GdnArgs check_delta_rule(Call& call, const Tensor& qkv, const Tensor& b, const Tensor& a,
                         const Tensor& a_log, const Tensor& dt_bias, const Tensor& state) {
  GdnArgs args{};
  args.qkv = call.floats("qkv", qkv, "T C");
  args.state = call.writable("state", call.floats("state", state, "slots Hv Dv Dk"));
  args.b = call.floats("b", b, "T Hv");
  args.a = call.floats("a", a, "T Hv");
  args.a_log = call.floats("a_log", a_log, "Hv");
  args.dt_bias = call.floats("dt_bias", dt_bias, "Hv");
  const int64_t heads = call["Hv"], key_size = call["Dk"], keys = call["C"] - heads * call["Dv"];
  args.key_heads = key_size > 0 ? keys / (2 * key_size) : 0;
  call.require(heads > 0 && args.key_heads > 0 && keys == 2 * args.key_heads * key_size &&
                   heads % args.key_heads == 0,
               "qkv has ", call["C"], " channels; expected 2 * Hk * Dk + Hv * Dv, with Hv=", heads,
               ", Dv=", call["Dv"], ", Dk=", key_size, " and an Hk that divides Hv");
  call.check_scratch("the key head size", key_size);
  return args;
}

void check_conv_and_norm(Call& call, GdnArgs& args, const Tensor& conv_weight,
                         const Tensor& conv_state, const Tensor& gate, const Tensor& norm_weight,
                         double eps, int64_t drafts = 0) {
  args.conv_weight = call.floats("conv_weight", conv_weight, "C W");
  args.conv_state = check_conv_state(call, "conv_state", conv_state, drafts);
  args.gate = call.floats("gate", gate, "T Hv Dv");
  args.norm_weight = call.floats("norm_weight", norm_weight, "Dv");
  args.eps = eps;
}

// The state has been checked.
Ring check_ring(Call& call, const View& state, const Tensor& writes, const Tensor& keys,
                const Tensor& decays, const Tensor& counts) {
  call.require(state.dtype == DType::f32, "state is not float32; expected that beside a ring");
  const Ring ring{
      call.writable("writes", call.floats("writes", writes, "slots Hv L Dv", DType::f32)),
      call.writable("keys", call.floats("keys", keys, "slots Hv L Dk")),
      call.writable("decays", call.floats("decays", decays, "slots Hv L", DType::f32)),
      call.writable("counts", call.checked("counts", counts, "slots Hv S", {DType::i32}))};
  call.require(call["S"] >= 1 && call["S"] <= call["L"], "counts has ", call["S"],
               " columns; expected one more than the most drafts, and at most L=", call["L"]);
  call.check_scratch("the ring's scratch, in floats,", kRingPiece * call["L"]);
  return ring;
}

void check_counts(const Call& call, const Ring& ring, const Sequences& s) {
  for (int64_t b = 0; call.on_cpu() && b < s.count; ++b) {
    const Sequence sequence = s[b];
    for (int64_t head = 0; sequence.is_live && sequence.has_state && head < call["Hv"]; ++head) {
      const int count = ring.count(sequence.slot, head, sequence.kept_drafts);
      call.require(count == ring.held(sequence, head), "counts holds ", count,
                   "; expected 0 to L=", call["L"]);
    }
  }
}

Tensor run_gdn(Call& call, GdnArgs args, DType out_type) {
  const Call::Output out = call.output(out_type, {call["T"], call["Hv"], call["Dv"]});
  args.out = out.view;
  call.run([&](const auto& device) { gdn(args, device); });
  return out.tensor;
}

Tensor gdn_conv_op(Tensor x, Tensor weight, Tensor state, OptionalTensor slots,
                   OptionalTensor starts, OptionalTensor has_state, int64_t null_slot) {
  Call call("gdn_conv", x);
  CausalConvArgs args{};
  args.x = call.floats("x", x, "T C");
  args.weight = call.floats("weight", weight, "C W");
  args.state = check_conv_state(call, "state", state);
  args.sequences = check_sequences(call, slots, starts, has_state, null_slot);
  const Call::Output out = call.output(args.x.dtype, {call["T"], call["C"]});
  args.out = out.view;
  call.run([&](const auto& device) { causal_conv(args, device); });
  return out.tensor;
}

Tensor gdn_delta_rule_op(Tensor qkv, Tensor b, Tensor a, Tensor a_log, Tensor dt_bias, Tensor state,
                         OptionalTensor slots, OptionalTensor starts, OptionalTensor has_state,
                         int64_t null_slot) {
  Call call("gdn_delta_rule", qkv);
  GdnArgs args = check_delta_rule(call, qkv, b, a, a_log, dt_bias, state);
  args.sequences = check_sequences(call, slots, starts, has_state, null_slot);
  return run_gdn(call, args, DType::f32);
}

Tensor gdn_decode_op(Tensor qkv, Tensor gate, Tensor b, Tensor a, Tensor conv_weight, Tensor a_log,
                     Tensor dt_bias, Tensor norm_weight, double eps, Tensor conv_state,
                     Tensor state, OptionalTensor slots, int64_t null_slot, bool static_weights) {
  Call call("gdn_decode", qkv);
  GdnArgs args = check_delta_rule(call, qkv, b, a, a_log, dt_bias, state);
  check_conv_and_norm(call, args, conv_weight, conv_state, gate, norm_weight, eps);
  args.static_weights = static_weights;
  args.sequences = check_sequences(call, slots, std::nullopt, std::nullopt, null_slot);
  return run_gdn(call, args, args.gate.dtype);
}

Tensor gdn_verify_op(Tensor qkv, Tensor gate, Tensor b, Tensor a, Tensor conv_weight, Tensor a_log,
                     Tensor dt_bias, Tensor norm_weight, double eps, Tensor conv_state,
                     Tensor state, Tensor slots, Tensor starts, Tensor accepted, int64_t null_slot,
                     bool static_weights) {
  Call call("gdn_verify", qkv);
  GdnArgs args = check_delta_rule(call, qkv, b, a, a_log, dt_bias, state);
  args.sequences = check_drafts(call, slots, starts, accepted, null_slot);
  check_conv_and_norm(call, args, conv_weight, conv_state, gate, norm_weight, eps, call["S"] - 1);
  args.static_weights = static_weights;
  return run_gdn(call, args, args.gate.dtype);
}

Tensor gdn_replay_op(Tensor qkv, Tensor gate, Tensor b, Tensor a, Tensor conv_weight, Tensor a_log,
                     Tensor dt_bias, Tensor norm_weight, double eps, Tensor conv_state,
                     Tensor state, Tensor writes, Tensor keys, Tensor decays, Tensor counts,
                     Tensor slots, OptionalTensor starts, OptionalTensor accepted,
                     int64_t null_slot, bool static_weights) {
  Call call("gdn_replay", qkv);
  GdnArgs args = check_delta_rule(call, qkv, b, a, a_log, dt_bias, state);
  args.ring = check_ring(call, args.state, writes, keys, decays, counts);
  call.require(args.ring.keys.dtype == args.qkv.dtype,
               "keys and qkv differ in dtype; expected one");
  call.require(starts.has_value() == accepted.has_value(),
               "one of starts and accepted is None; expected both or neither");
  args.sequences = check_sequences(call, slots, starts, std::nullopt, null_slot);
  if (accepted) check_accepted(call, args.sequences, *accepted);
  check_counts(call, args.ring, args.sequences);
  check_conv_and_norm(call, args, conv_weight, conv_state, gate, norm_weight, eps,
                      args.sequences.most_tokens - 1);
  args.static_weights = static_weights;
  return run_gdn(call, args, args.gate.dtype);
}

void gdn_settle_op(Tensor state, Tensor writes, Tensor keys, Tensor decays, Tensor counts,
                   Tensor slots, OptionalTensor has_state, int64_t null_slot,
                   OptionalTensor checkpoint_slots) {
  Call call("gdn_settle", state);
  SettleArgs args{};
  args.state = call.writable("state", call.floats("state", state, "slots Hv Dv Dk"));
  args.ring = check_ring(call, args.state, writes, keys, decays, counts);
  call.define("T", call.integers("slots", slots, "B").size[0]);
  args.sequences = check_sequences(call, slots, std::nullopt, has_state, null_slot);
  args.checkpoint_slots = call.integers("checkpoint_slots", checkpoint_slots, "B");
  call.check_range("checkpoint_slots", args.checkpoint_slots, INT64_MIN, call["slots"]);
  check_counts(call, args.ring, args.sequences);
  call.run([&](const auto& device) { settle_rings(args, device); });
}

// The caller supplies the output, since a piecewise graph needs it at a fixed address.
void gdn_prefill_op(Tensor out, Tensor qkv, Tensor gate, Tensor b, Tensor a, Tensor conv_weight,
                    Tensor a_log, Tensor dt_bias, Tensor norm_weight, double eps, Tensor conv_state,
                    Tensor state, OptionalTensor slots, OptionalTensor starts,
                    OptionalTensor has_state, int64_t null_slot, OptionalTensor checkpoint_offsets,
                    OptionalTensor checkpoint_slots, bool invariant, OptionalTensor writes,
                    OptionalTensor keys, OptionalTensor decays, OptionalTensor counts) {
  Call call("gdn_prefill", qkv);
  GdnArgs args = check_delta_rule(call, qkv, b, a, a_log, dt_bias, state);
  check_conv_and_norm(call, args, conv_weight, conv_state, gate, norm_weight, eps);
  args.out = call.writable("out", call.floats("out", out, "T Hv Dv", args.gate.dtype));
  call.require(starts || !checkpoint_slots,
               "starts is None; expected it, since there are checkpoints");
  args.sequences = check_sequences(call, slots, starts, has_state, null_slot,
                                   {checkpoint_offsets, checkpoint_slots});
  args.sequences.stepwise = invariant;
  call.require(!writes == !counts && !keys == !counts && !decays == !counts,
               "some of writes, keys, decays and counts are None; expected all or none");
  if (counts) {
    args.unsettled = check_ring(call, args.state, *writes, *keys, *decays, *counts);
    check_counts(call, args.unsettled, args.sequences);
  }
  call.run([&](const auto& device) { gdn(args, device); });
}

// One of the two results in an output (2, ...).
View half_of(const View& both, int index) {
  View half = both;
  half.data += index * both.stride_bytes(0);
  --half.rank;
  std::copy_n(both.size + 1, half.rank, half.size);
  std::copy_n(both.stride + 1, half.rank, half.stride);
  return half;
}

Tensor gdn_gates_op(Tensor b, Tensor a, Tensor a_log, Tensor dt_bias, bool round_beta) {
  Call call("gdn_gates", b);
  GatesArgs args{};
  args.b = call.floats("b", b, "T Hv");
  args.a = call.floats("a", a, "T Hv");
  args.a_log = call.floats("a_log", a_log, "Hv");
  args.dt_bias = call.floats("dt_bias", dt_bias, "Hv");
  args.round_beta = round_beta;
  const Call::Output out = call.output(DType::f32, {2, call["T"], call["Hv"]});
  args.beta = half_of(out.view, 0);
  args.decay = half_of(out.view, 1);
  call.run([&](const auto& device) { gdn_gates(args, device); });
  return out.tensor;
}

bool is_multiple(int64_t heads, int64_t key_heads) {
  return heads > 0 && key_heads > 0 && heads % key_heads == 0;
}

Tensor gdn_qk_map_op(Tensor query, Tensor key, int64_t heads, bool normalize) {
  Call call("gdn_qk_map", query);
  QkMapArgs args{};
  args.query = call.floats("query", query, "T Hk Dk");
  args.key = call.floats("key", key, "T Hk Dk");
  args.normalize = normalize;
  call.require(is_multiple(heads, call["Hk"]), "heads is ", heads,
               "; expected a positive multiple of Hk=", call["Hk"]);
  const Call::Output out = call.output(DType::f32, {2, call["T"], heads, call["Dk"]});
  args.query_out = half_of(out.view, 0);
  args.key_out = half_of(out.view, 1);
  call.run([&](const auto& device) { gdn_qk_map(args, device); });
  return out.tensor;
}

Tensor gdn_recurrence_op(Tensor query, Tensor key, Tensor value, Tensor beta, Tensor decay,
                         Tensor state, OptionalTensor slots, OptionalTensor starts,
                         OptionalTensor has_state, int64_t null_slot, bool in_chunks) {
  Call call("gdn_recurrence", query);
  RecurrenceArgs args{};
  args.query = call.floats("query", query, "T Hk Dk");
  args.key = call.floats("key", key, "T Hk Dk");
  args.value = call.floats("value", value, "T Hv Dv");
  args.beta = call.floats("beta", beta, "T Hv");
  args.decay = call.floats("decay", decay, "T Hv");
  args.state = call.writable("state", call.floats("state", state, "slots Hv Dv Dk"));
  call.require(is_multiple(call["Hv"], call["Hk"]), "value has ", call["Hv"],
               " heads; expected a positive multiple of Hk=", call["Hk"]);
  call.check_scratch("the key head size", call["Dk"]);
  args.sequences = check_sequences(call, slots, starts, has_state, null_slot);
  const Call::Output out = call.output(DType::f32, {call["T"], call["Hv"], call["Dv"]});
  args.out = out.view;
  if (call["T"] == 0) return out.tensor;
  call.run([&](const auto& device) {
    if (in_chunks && gdn_recurrence_head128(args, device)) return;
    gdn_recurrence(args, device);
    fill_idle_tokens(args.out, args.sequences, device);
  });
  return out.tensor;
}

}  // namespace

#define COREX_LAYER                                                                 \
  "Tensor qkv, Tensor gate, Tensor b, Tensor a, Tensor conv_weight, Tensor a_log, " \
  "Tensor dt_bias, Tensor norm_weight, float eps, Tensor(c!) conv_state, Tensor(s!) state, "
#define COREX_SEQUENCES \
  "Tensor? slots=None, Tensor? starts=None, Tensor? has_state=None, int null_slot=-1"

COREX_OP(gdn_conv, "(Tensor x, Tensor weight, Tensor(s!) state, " COREX_SEQUENCES ") -> Tensor")
COREX_OP(gdn_delta_rule,
         "(Tensor qkv, Tensor b, Tensor a, Tensor a_log, Tensor dt_bias, Tensor(s!) state, "  //
         COREX_SEQUENCES ") -> Tensor")
COREX_OP(gdn_decode, "(" COREX_LAYER
                     "Tensor? slots=None, int null_slot=-1, bool static_weights=False) -> Tensor")
COREX_OP(gdn_verify, "(" COREX_LAYER
                     "Tensor slots, Tensor starts, Tensor accepted, int null_slot=-1, "
                     "bool static_weights=False) -> Tensor")
COREX_OP(gdn_replay, "(" COREX_LAYER
                     "Tensor(w!) writes, Tensor(k!) keys, Tensor(d!) decays, Tensor(n!) counts, "
                     "Tensor slots, Tensor? starts=None, Tensor? accepted=None, int null_slot=-1, "
                     "bool static_weights=False) -> Tensor")
COREX_OP(gdn_settle,
         "(Tensor(s!) state, Tensor writes, Tensor keys, Tensor decays, Tensor(n!) counts, "
         "Tensor slots, Tensor? has_state=None, int null_slot=-1, Tensor? checkpoint_slots=None) "
         "-> ()")
COREX_OP(gdn_prefill,
         "(Tensor(o!) out, " COREX_LAYER COREX_SEQUENCES
         ", Tensor? checkpoint_offsets=None, Tensor? checkpoint_slots=None, "
         "bool invariant=False, Tensor? writes=None, Tensor? keys=None, Tensor? decays=None, "
         "Tensor(n!)? counts=None) -> ()")
COREX_OP(gdn_gates,
         "(Tensor b, Tensor a, Tensor a_log, Tensor dt_bias, bool round_beta=False) -> Tensor")
COREX_OP(gdn_qk_map, "(Tensor query, Tensor key, int heads, bool normalize=False) -> Tensor")
COREX_OP(
    gdn_recurrence,
    "(Tensor query, Tensor key, Tensor value, Tensor beta, Tensor decay, Tensor(s!) state, "  //
    COREX_SEQUENCES ", bool in_chunks=False) -> Tensor")

}  // namespace corex
