// Which calls the tensor-core kernels take, and how the host divides them without the lengths.
#include <cmath>

#include "attention/tensor_cores.cuh"
#include "common/plan.h"

namespace corex {
namespace attention {
namespace {

// These keep the kernels' arithmetic within 32 bits, and their grids within CUDA's limits.
constexpr int64_t kMostKeys = 1 << 26, kMostKeysInBatch = int64_t{1} << 36, kMostRows = 1 << 30;
constexpr int kMostHeads = 1 << 15, kMostDecodeShares = 1024, kMostPrefillSplits = 64;

bool has_whole_heads(const PagedCache& cache, DType dtype) {
  const View& view = cache.view;
  return !view || (view.dtype == dtype && view.size[3] == 1 && view.has_aligned_rows());
}

bool can_take(const PagedAttentionArgs& a) {
  const int64_t tokens = a.query.size[0], heads = a.query.size[1];
  const int64_t most_keys = a.capacity() + tokens;
  for (const PagedCache& cache : {a.key_cache, a.value_cache, a.new_key, a.new_value}) {
    if (!has_whole_heads(cache, a.query.dtype)) return false;
  }
  if (a.gate && !a.gate.has_aligned_rows()) return false;
  return a.query.has_aligned_rows() && std::isnormal(a.scale) && a.scale > 0 && tokens > 0 &&
         a.sequences() > 0 && heads <= kMostHeads &&
         (tokens + a.sequences()) * heads <= kMostRows && a.key_cache.blocks() <= INT32_MAX &&
         a.key_cache.block_size() <= kMostKeys && most_keys <= kMostKeys &&
         a.sequences() * most_keys <= kMostKeysInBatch;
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

Params describe(const PagedAttentionArgs& a) {
  Params p{};
  p.starts = integers_of(a.starts);
  p.lengths = integers_of(a.lengths);
  p.table = integers_of(a.block_table);
  p.query = {a.query.data, 0, a.query.stride_bytes(1), a.query.stride_bytes(0)};
  p.gate = {a.gate.data, 0, a.gate.stride_bytes(1), a.gate.stride_bytes(0)};
  p.key = heads_of(a.key_cache);
  p.value = heads_of(a.value_cache);
  p.new_key = heads_of(a.new_key);
  p.new_value = heads_of(a.new_value);
  p.tokens = a.query.size[0];
  p.sequences = a.sequences();
  p.heads = a.query.size[1];
  p.kv_heads = a.key_cache.view.size[1];
  p.blocks = a.key_cache.blocks();
  p.capacity = a.capacity();
  p.block_size = Reciprocal::of(a.key_cache.block_size());
  p.group = Reciprocal::of(p.heads / p.kv_heads);
  p.causal = a.causal;
  p.queries_are_cached = a.queries_are_cached();
  p.scale = a.scale * M_LOG2E;
  p.out = reinterpret_cast<uint16_t*>(a.out.data);
  p.lse = reinterpret_cast<float*>(a.lse.data);
  return p;
}

// Two blocks to a multiprocessor even out a large batch. A small one takes at most one, which
// leaves room for the kernels after it to start early.
int decode_shares(const Params& p, const Chip& chip) {
  const int wave = chip.multiprocessors / (p.kv_heads * ceil_div(p.group.value, kDecodeRows));
  int shares = p.sequences <= wave / 8 ? wave : 2 * wave;
  // Each sequence adds a slot. Where they are few, all the slots still fit on the chip at once.
  if (p.sequences <= shares / 8) shares -= p.sequences;
  return larger(smaller(shares, kMostDecodeShares), 1);
}

// Too few queries to fill the chip also divide their keys.
int prefill_splits(const Params& p, const Chip& chip) {
  const int blocks = ceil_div(p.tokens * p.group.value, kPrefillRows) * p.kv_heads;
  return larger(smaller(chip.multiprocessors / blocks, kMostPrefillSplits), 1);
}

void attend(const PagedAttentionArgs& a, const Cuda& device) {
  const Format format{a.query.dtype, static_cast<int>(a.query.size[2])};
  Params p = describe(a);
  // Unsplit, the prefill takes each row through its keys in the same steps whatever its tile holds.
  const bool may_prefill = a.invariant || (a.starts && p.tokens > 1);
  if (!a.invariant && (!may_prefill || p.sequences > 1)) {
    p.decode_shares = decode_shares(p, device.chip);
    p.decode_slots = p.decode_shares + p.sequences;
  }
  p.prefill_splits = may_prefill && !a.invariant ? prefill_splits(p, device.chip) : 1;

  // One allocation, to spare the host.
  const int64_t slots = p.decode_slots + (p.prefill_splits > 1 ? p.prefill_splits * p.tokens : 0);
  const int64_t rows = slots * p.heads, words = rows * (format.size + 1) + 2 * p.tokens;
  p.part_out = reinterpret_cast<float*>(device.host.scratch(DType::f32, {words}).data);
  p.parts = reinterpret_cast<Parts*>(p.part_out + rows * format.size);
  p.part_lse = reinterpret_cast<float*>(p.parts + p.tokens);

  if (may_prefill) {
    (device.chip.has_wgmma ? launch_prefill_sm90 : launch_prefill_sm80)(p, format, device);
  }
  if (p.decode_shares > 0) launch_decode(p, format, device);
  launch_merge(p, format, device);
}

}  // namespace
}  // namespace attention

bool attend_on_tensor_cores(const PagedAttentionArgs& a, const Cuda& device) {
  if (!why_attention_is_untuned(device.chip, a.query.dtype, a.query.size[2]).empty()) return false;
  if (!attention::can_take(a)) return false;
  attention::attend(a, device);
  return true;
}

}  // namespace corex
