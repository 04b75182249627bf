// Which calls the tensor-core kernels take, and how the host divides them without the lengths.
#include <algorithm>
#include <cmath>

#include "attention/gated_attention.h"
#include "attention/tensor_cores.cuh"
#include "common/plan.h"

namespace corex {
namespace attention {
namespace {

// These keep the kernels' arithmetic within 32 bits, and their grids within CUDA's limits.
constexpr int64_t kMostKeys = 1 << 26, kMostKeysInBatch = int64_t{1} << 36, kMostRows = 1 << 30;
constexpr int kMostHeads = 1 << 15;

bool has_whole_heads(const PagedCache& cache, DType dtype) {
  const View& view = cache.view;
  return !view || (view.dtype == dtype && view.size[3] == 1 && view.has_aligned_rows());
}

bool is_dense(const View& out) {
  const int64_t heads = out.size[1], size = out.size[2];
  return out.has_aligned_rows() && (heads == 1 || out.stride[1] == size) &&
         (out.size[0] == 1 || out.stride[0] == heads * size);
}

bool can_take(const PagedAttentionArgs& a, const Chip& chip) {
  if (!why_attention_is_untuned(chip, a.query.dtype, a.query.size[2]).empty()) return false;
  const int64_t tokens = a.query.size[0], heads = a.query.size[1];
  const int64_t most_keys = a.capacity() + tokens;
  const DType cached = a.key_cache.view.dtype;
  if (cached != a.query.dtype && (!is_fp8(cached) || a.new_key.view)) return false;
  for (const PagedCache& cache : {a.key_cache, a.value_cache, a.new_key, a.new_value}) {
    if (!has_whole_heads(cache, cached)) return false;
  }
  if (!is_dense(a.out) || (a.gate && !a.gate.has_aligned_rows())) return false;
  return a.query.has_aligned_rows() && std::isnormal(a.scale) && a.scale > 0 && tokens > 0 &&
         a.sequences() > 0 && heads <= kMostHeads &&
         (tokens + (a.sequences() + 2 * chip.multiprocessors) * a.decode_queries) * heads <=
             kMostRows &&
         a.key_cache.blocks() <= INT32_MAX && a.key_cache.block_size() <= kMostKeys &&
         most_keys <= kMostKeys && a.sequences() * most_keys <= kMostKeysInBatch;
}

// The kernels rotate whole pieces of the first panel.
bool can_take(const GatedAttentionArgs& a) {
  const QkNormRopeArgs& rope = a.rope;
  for (const View& view : {rope.key, a.value, rope.query_weight, rope.key_weight, rope.cos_sin}) {
    if (view.dtype != rope.query.dtype || !view.has_aligned_rows()) return false;
  }
  const int64_t rotated = rope.cos_sin.size[1];
  const PagedCache& cache = a.attention.key_cache;
  return rotated > 0 && rotated % (2 * kPack) == 0 && rotated <= kPanel &&
         rope.cos_sin.size[0] <= INT32_MAX && cache.blocks() * cache.block_size() <= INT32_MAX;
}

Integers integers_of(const View& view) {
  if (!view) return {};
  return {view.data, view.stride_bytes(0), view.stride_bytes(view.rank - 1),
          view.dtype == DType::i64};
}

Heads heads_of(const PagedCache& cache) {
  const View& view = cache.view;
  return {view.data, view.stride_bytes(0), view.stride_bytes(1), view.stride_bytes(2)};
}

Heads heads_of(const View& tokens) {
  return {tokens.data, 0, tokens.stride_bytes(1), tokens.stride_bytes(0)};
}

NewTokens describe(const GatedAttentionArgs& a) {
  const QkNormRopeArgs& rope = a.rope;
  const auto frequencies = [](int64_t count) { return std::clamp<int64_t>(count, 0, kPanel); };
  NewTokens step{integers_of(a.slots), integers_of(rope.positions), heads_of(rope.key),
                 heads_of(a.value),    rope.query_weight.data,      rope.key_weight.data,
                 rope.cos_sin.data};
  if (rope.positions.size[0] == 1) step.positions.row_bytes = 0;
  step.cos_sin_row_bytes = rope.cos_sin.stride_bytes(0);
  step.cos_sin_rows = rope.cos_sin.size[0];
  step.frequencies = rope.cos_sin.size[1] / 2;
  step.height_frequencies = frequencies(rope.height_frequencies);
  step.width_frequencies = frequencies(rope.width_frequencies);
  step.eps = rope.eps;
  step.slot_count = a.slots.size[0];
  return step;
}

Params describe(const PagedAttentionArgs& a) {
  Params p{};
  p.starts = integers_of(a.starts);
  p.lengths = integers_of(a.lengths);
  p.table = integers_of(a.block_table);
  p.query = heads_of(a.query);
  p.gate = heads_of(a.gate);
  p.key = heads_of(a.key_cache);
  p.value = heads_of(a.value_cache);
  p.new_key = heads_of(a.new_key);
  p.new_value = heads_of(a.new_value);
  p.key_scale = a.key_cache.scale;
  p.value_scale = a.value_cache.scale;
  p.dtype = a.query.dtype;
  p.tokens = a.query.size[0];
  p.sequences = a.sequences();
  p.heads = a.query.size[1];
  p.kv_heads = a.key_cache.view.size[1];
  p.blocks = a.key_cache.blocks();
  p.capacity = a.capacity();
  p.block_size = Reciprocal::of(a.key_cache.block_size());
  p.group = Reciprocal::of(p.heads / p.kv_heads);
  p.most_queries = a.only_decodes ? a.decode_queries : p.tokens;
  p.causal = a.causal;
  p.queries_are_cached = a.queries_are_cached();
  p.scale = a.scale * M_LOG2E;
  p.out = reinterpret_cast<uint16_t*>(a.out.data);
  p.lse = reinterpret_cast<float*>(a.lse.data);
  return p;
}

// The rows that a block of the decode kernel takes, and who multiplies.
struct DecodeBlock {
  int rows;
  bool by_groups;
};

// No Qwen3.5 has heads of 128, so those get one instance.
DecodeBlock decode_block(const Params& p, Format format, const Chip& chip) {
  if (format.size == 128) return {32, false};
  const int most = chip.has_wgmma && !is_fp8(format.cache) ? 128 : 64;
  int rows = 16;
  while (rows < smaller(p.decode_queries * p.group.value, most)) rows *= 2;
  // Warps keep up with memory for so many rows.
  return {rows, chip.has_wgmma && rows > (is_fp8(format.cache) ? 16 : 32)};
}

// One block to a multiprocessor.
int decode_shares(const Params& p, int block_rows, const Chip& chip) {
  const int rows = p.decode_queries * p.group.value;
  return larger<int>(chip.multiprocessors / (p.kv_heads * ceil_div(rows, block_rows)), 1);
}

void attend(const PagedAttentionArgs& a, const NewTokens& step, const Cuda& device) {
  const Format format{a.key_cache.view.dtype, static_cast<int>(a.query.size[2])};
  Params p = describe(a);
  p.step = step;
  // Unsplit, the prefill takes each row through its keys in the same steps whatever its tile holds.
  const bool may_prefill =
      a.invariant || (a.starts && smaller(p.most_queries, p.tokens) > a.decode_queries);
  DecodeBlock block{};
  if (!a.invariant && (!may_prefill || p.sequences > 1)) {
    p.decode_queries = a.starts ? smaller(a.decode_queries, p.tokens) : 1;
    block = decode_block(p, format, device.chip);
    p.decode_shares = Reciprocal::of(decode_shares(p, block.rows, device.chip));
    p.decode_slots = (p.decode_shares.value + p.sequences) * p.decode_queries * p.heads;
  }
  if (may_prefill && !a.invariant) p.prefill_wave = device.chip.multiprocessors / p.kv_heads;

  // One allocation, to spare the host.
  const int64_t rows = p.tokens * p.heads;
  const int64_t slots =
      p.decode_slots + kMostSplitWaves * p.prefill_wave * p.kv_heads * kPrefillRows;
  const View scratch = device.host.scratch(DType::f32, {slots * (format.size + 1) + 2 * rows});
  p.part_out = reinterpret_cast<float*>(scratch.data);
  p.parts = reinterpret_cast<Parts*>(p.part_out + slots * format.size);
  p.part_lse = reinterpret_cast<float*>(p.parts + rows);

  if (step.slot_count > 0 && !a.only_decodes) {
    launch_caching(p, format, device);
    p.step.slot_count = 0;
  }
  if (may_prefill) {
    (device.chip.has_wgmma ? launch_prefill_sm90 : launch_prefill_sm80)(p, format, device);
  }
  if (p.decode_queries > 0) {
    (block.by_groups ? launch_decode_sm90 : launch_decode_sm80)(p, format, block.rows, device);
  }
  launch_merge(p, format.size, device);
}

}  // namespace
}  // namespace attention

bool attend_on_tensor_cores(const PagedAttentionArgs& a, const Cuda& device) {
  if (!attention::can_take(a, device.chip)) return false;
  attention::attend(a, {}, device);
  return true;
}

bool gate_on_tensor_cores(const GatedAttentionArgs& a, const Cuda& device) {
  PagedAttentionArgs whole = a.attention;
  whole.query = a.rope.query, whole.gate = a.gate;
  if (!attention::can_take(whole, device.chip) || !attention::can_take(a)) return false;
  attention::attend(whole, attention::describe(a), device);
  return true;
}

}  // namespace corex
