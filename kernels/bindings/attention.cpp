#include "attention/gated_attention.h"
#include "attention/rotary.h"
#include "bindings/paged_cache.h"

namespace corex {
namespace {

View check_cos_sin(Call& call, const Tensor& cos_sin) {
  const View table = call.floats("cos_sin", cos_sin, "P R");
  call.require(call["R"] % 2 == 0 && call["R"] <= call["D"], "cos_sin has ", call["R"],
               " columns; expected an even number, at most the head size ", call["D"]);
  return table;
}

QkNormRopeArgs check_norm_and_rope(Call& call, const Tensor& query, const Tensor& key,
                                   const Tensor& query_weight, const Tensor& key_weight, double eps,
                                   const Tensor& positions, const Tensor& cos_sin,
                                   const std::vector<int64_t>& sections) {
  QkNormRopeArgs args{};
  args.query = call.floats("query", query, "T Hq D");
  args.key = call.floats("key", key, "T Hkv D", args.query.dtype);
  args.query_weight = call.floats("query_weight", query_weight, "D");
  args.key_weight = call.floats("key_weight", key_weight, "D");
  args.eps = eps;
  args.cos_sin = check_cos_sin(call, cos_sin);
  if (positions.defined() && positions.dim() == 2) {
    call.define("axes", 3);
    args.positions = call.integers("positions", positions, "axes T");
    call.require(sections.size() == 3 && sections[0] + sections[1] + sections[2] == call["R"] / 2,
                 "with three rows of positions, sections must hold three counts that add up to ",
                 call["R"] / 2);
    args.height_frequencies = sections[1];
    args.width_frequencies = sections[2];
  } else {
    args.positions = call.integers("positions", positions, "T").split(0, 1, call["T"]);
  }
  call.check_range("positions", args.positions, 0, call["P"]);
  return args;
}

std::tuple<Tensor, Tensor> qk_norm_rope_op(Tensor query, Tensor key, Tensor query_weight,
                                           Tensor key_weight, double eps, Tensor positions,
                                           Tensor cos_sin, std::vector<int64_t> sections) {
  Call call("qk_norm_rope", query);
  QkNormRopeArgs args = check_norm_and_rope(call, query, key, query_weight, key_weight, eps,
                                            positions, cos_sin, sections);
  const Call::Output query_out = call.output(args.key.dtype, {call["T"], call["Hq"], call["D"]});
  const Call::Output key_out = call.output(args.key.dtype, {call["T"], call["Hkv"], call["D"]});
  args.query_out = query_out.view;
  args.key_out = key_out.view;
  call.run([&](const auto& device) { qk_norm_rope(args, device); });
  return {query_out.tensor, key_out.tensor};
}

void rotary_embedding_op(Tensor query, OptionalTensor key, Tensor positions, Tensor cos_sin,
                         bool neox) {
  Call call("rotary_embedding", query);
  RotaryArgs args{};
  args.query = call.writable("query", call.floats("query", query, "T Hq D"));
  args.key = call.writable("key", call.floats("key", key, "T Hkv D"));
  args.positions = call.integers("positions", positions, "T");
  args.cos_sin = check_cos_sin(call, cos_sin);
  args.neox = neox;
  call.check_range("positions", args.positions, 0, call["P"]);
  call.run([&](const auto& device) { rotary_embedding(args, device); });
}

// What a sequence without queries holds is ignored, and so is a table past a sequence's length.
void check_sequence_values(const Call& call, const PagedAttentionArgs& a) {
  call.check_range("starts", a.starts, 0, call["T"] + 1);
  for (int64_t b = 0; b < a.sequences(); ++b) {
    const int64_t queries = a.start(b + 1) - a.start(b), length = a.lengths.row().integer(b);
    call.require(queries >= 0, "starts falls from ", a.start(b), " to ", a.start(b + 1),
                 "; expected ascending offsets");
    if (queries == 0) continue;
    call.require(!a.only_decodes || queries <= a.decode_queries, "starts gives a sequence ",
                 queries, " queries; expected at most decode_queries=", a.decode_queries);
    call.require(length >= 0 && length <= a.capacity(), "lengths holds ", length,
                 "; expected 0 to ", a.capacity(), ", which fills a row of block_table");
    call.require(!a.queries_are_cached() || length >= queries, "lengths holds ", length,
                 "; expected at least the sequence's ", queries, " queries");
    const View used = a.block_table.narrow(0, b, 1).narrow(1, 0, ceil_div(length, call["block"]));
    call.check_range("block_table", used, 0, call["N"]);
  }
}

PagedCache check_new_tokens(Call& call, const char* name, const OptionalTensor& tokens) {
  const View heads = call.floats(name, tokens, "T Hkv D").swap(0, 1);
  return {heads.split(2, 1, call["D"]).split(0, 1, call["Hkv"])};
}

PagedAttentionArgs check_attention(Call& call, const Tensor& query, const Tensor& key_cache,
                                   const Tensor& value_cache, const Tensor& block_table,
                                   const Tensor& lengths, double scale,
                                   const OptionalTensor& starts, int64_t decode_queries,
                                   const OptionalTensor& key_scale,
                                   const OptionalTensor& value_scale) {
  PagedAttentionArgs args{};
  args.query = call.floats("query", query, "T Hq D");
  call.require(call["D"] > 0, "query has heads of 0 elements; expected at least 1");
  args.key_cache = check_cache(call, key_cache, key_scale, true);
  args.value_cache = check_cache(call, value_cache, value_scale, false);
  call.require(call["Hkv"] > 0 && call["Hq"] > 0 && call["Hq"] % call["Hkv"] == 0, "query has ",
               call["Hq"], " heads; expected a positive multiple of the cache's ", call["Hkv"]);
  args.block_table = call.integers("block_table", block_table, starts ? "B M" : "T M");
  args.lengths = call.integers("lengths", lengths, starts ? "B" : "T");
  call.define("B+1", args.sequences() + 1);
  args.starts = call.integers("starts", starts, "B+1");
  args.scale = scale;
  call.require(decode_queries >= 1 && decode_queries <= kMostDecodeQueries, "decode_queries is ",
               decode_queries, "; expected 1 to ", kMostDecodeQueries);
  args.decode_queries = decode_queries;
  return args;
}

std::tuple<Tensor, Tensor> paged_attention_op(Tensor query, Tensor key_cache, Tensor value_cache,
                                              Tensor block_table, Tensor lengths, double scale,
                                              OptionalTensor starts, bool causal,
                                              OptionalTensor new_key, OptionalTensor new_value,
                                              bool invariant, int64_t decode_queries,
                                              OptionalTensor key_scale,
                                              OptionalTensor value_scale) {
  Call call("paged_attention", query);
  PagedAttentionArgs args =
      check_attention(call, query, key_cache, value_cache, block_table, lengths, scale, starts,
                      decode_queries, key_scale, value_scale);
  call.require(new_key.has_value() == new_value.has_value(),
               "only one of new_key and new_value is given; expected both or neither");
  args.new_key = check_new_tokens(call, "new_key", new_key);
  args.new_value = check_new_tokens(call, "new_value", new_value);
  args.causal = causal;
  args.invariant = invariant;
  if (call.on_cpu()) check_sequence_values(call, args);
  const Call::Output out = call.output(args.query.dtype, {call["T"], call["Hq"], call["D"]});
  const Call::Output lse = call.output(DType::f32, {call["T"], call["Hq"]});
  args.out = out.view;
  args.lse = lse.view;
  call.run([&](const auto& device) { paged_attention(args, device); });
  return {out.tensor, lse.tensor};
}

// For `args` whose rope and attention have been checked.
void check_gate_and_write(Call& call, GatedAttentionArgs& args, const Tensor& gate,
                          const Tensor& value, const Tensor& slots, const char* slots_shape) {
  const DType type = args.rope.query.dtype;
  args.gate = call.floats("gate", gate, "T Hq D", type);
  args.value = call.floats("value", value, "T Hkv D", type);
  call.writable("key_cache", args.attention.key_cache.view);
  call.writable("value_cache", args.attention.value_cache.view);
  args.slots = call.integers("slots", slots, slots_shape);
  call.check_range("slots", args.slots, INT64_MIN, call["N"] * call["block"]);
  if (call.on_cpu()) check_sequence_values(call, args.attention);
}

Tensor attention_decode_op(Tensor query, Tensor gate, Tensor key, Tensor value, Tensor query_weight,
                           Tensor key_weight, double eps, Tensor positions, Tensor cos_sin,
                           Tensor key_cache, Tensor value_cache, Tensor slots, Tensor block_table,
                           Tensor lengths, double scale, std::vector<int64_t> sections,
                           OptionalTensor starts, int64_t decode_queries, OptionalTensor key_scale,
                           OptionalTensor value_scale) {
  Call call("attention_decode", query);
  GatedAttentionArgs args{};
  args.rope = check_norm_and_rope(call, query, key, query_weight, key_weight, eps, positions,
                                  cos_sin, sections);
  args.attention = check_attention(call, query, key_cache, value_cache, block_table, lengths, scale,
                                   starts, decode_queries, key_scale, value_scale);
  // A last token needs no mask, and without one a length may be zero.
  args.attention.causal = starts.has_value();
  args.attention.only_decodes = true;
  check_gate_and_write(call, args, gate, value, slots, "T");
  const Call::Output out = call.output(args.gate.dtype, {call["T"], call["Hq"], call["D"]});
  args.attention.out = out.view;
  call.run([&](const auto& device) { gated_attention(args, device); });
  return out.tensor;
}

// The caller supplies the output, since a piecewise graph needs it at a fixed address.
void attention_prefill_op(Tensor out, Tensor query, Tensor gate, Tensor key, Tensor value,
                          Tensor query_weight, Tensor key_weight, double eps, Tensor positions,
                          Tensor cos_sin, Tensor key_cache, Tensor value_cache, Tensor slots,
                          Tensor block_table, Tensor lengths, double scale, Tensor starts,
                          std::vector<int64_t> sections, int64_t decode_queries,
                          OptionalTensor key_scale, OptionalTensor value_scale) {
  Call call("attention_prefill", query);
  GatedAttentionArgs args{};
  args.rope = check_norm_and_rope(call, query, key, query_weight, key_weight, eps, positions,
                                  cos_sin, sections);
  args.attention = check_attention(call, query, key_cache, value_cache, block_table, lengths, scale,
                                   starts, decode_queries, key_scale, value_scale);
  args.attention.causal = true;
  check_gate_and_write(call, args, gate, value, slots, "S");
  call.require(call["S"] <= call["T"], "slots has ", call["S"],
               " entries; expected at most T=", call["T"]);
  args.attention.out = call.writable("out", call.floats("out", out, "T Hq D", args.gate.dtype));
  call.run([&](const auto& device) { gated_attention(args, device); });
}

}  // namespace

COREX_OP(qk_norm_rope,
         "(Tensor query, Tensor key, Tensor query_weight, Tensor key_weight, float eps, "
         "Tensor positions, Tensor cos_sin, int[] sections=[]) -> (Tensor, Tensor)")
COREX_OP(rotary_embedding,
         "(Tensor(a!) query, Tensor(b!)? key, Tensor positions, Tensor cos_sin, bool neox=True) "
         "-> ()")
COREX_OP(paged_attention,
         "(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor lengths, "
         "float scale, Tensor? starts=None, bool causal=True, Tensor? new_key=None, "
         "Tensor? new_value=None, bool invariant=False, int decode_queries=1, "
         "Tensor? key_scale=None, Tensor? value_scale=None) -> (Tensor, Tensor)")
COREX_OP(attention_decode,
         "(Tensor query, Tensor gate, Tensor key, Tensor value, Tensor query_weight, "
         "Tensor key_weight, float eps, Tensor positions, Tensor cos_sin, Tensor(a!) key_cache, "
         "Tensor(b!) value_cache, Tensor slots, Tensor block_table, Tensor lengths, float scale, "
         "int[] sections=[], Tensor? starts=None, int decode_queries=1, Tensor? key_scale=None, "
         "Tensor? value_scale=None) -> Tensor")
COREX_OP(attention_prefill,
         "(Tensor(a!) out, Tensor query, Tensor gate, Tensor key, Tensor value, "
         "Tensor query_weight, Tensor key_weight, float eps, Tensor positions, Tensor cos_sin, "
         "Tensor(b!) key_cache, Tensor(c!) value_cache, Tensor slots, Tensor block_table, "
         "Tensor lengths, float scale, Tensor starts, int[] sections=[], int decode_queries=1, "
         "Tensor? key_scale=None, Tensor? value_scale=None) -> ()")

}  // namespace corex
