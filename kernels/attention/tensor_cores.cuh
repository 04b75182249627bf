// What the tensor-core kernels of paged attention share. docs/attention.md gives the design.
#pragma once

#include <float.h>

#include <type_traits>

#include "attention/heads.cuh"
#include "attention/paged_attention.h"
#include "common/launch.cuh"
#include "linear/gate.h"

namespace corex::attention {

constexpr int kPrefillRows = 128;
constexpr int kMostSplitWaves = 3;  // of blocks that a prefill's split tiles may fill

// Of either width. A value beyond 32 bits reads as -1, which no offset, length or block can be.
struct Integers {
  const char* data;
  int64_t row_bytes, step_bytes;
  int is_wide;

  // In two steps, so that several loads can start before the first is needed.
  __device__ int2 load(int i, int row = 0) const {
    const int* at = reinterpret_cast<const int*>(data + row * row_bytes + i * step_bytes);
    return {at[0], at[is_wide]};
  }
  __device__ int value(int2 words) const {
    return !is_wide || words.y == words.x >> 31 ? words.x : -1;
  }
  __device__ int operator()(int i, int row = 0) const { return value(load(i, row)); }
};

struct Heads {
  const char* data;
  int64_t block_bytes, head_bytes, token_bytes;

  __device__ const char* at(int block, int head, int token) const {
    return data + block * block_bytes + head * head_bytes + token * token_bytes;
  }
};

// Exact division of any non-negative int, by a multiplication.
struct Reciprocal {
  int value, shift;
  uint32_t factor;

  static Reciprocal of(int value) {
    int shift = 31;
    while (int64_t{1} << (shift - 31) < value) ++shift;
    return {value, shift, static_cast<uint32_t>(ceil_div(int64_t{1} << shift, value))};
  }

  __device__ int divide(int n) const {
    return uint64_t{factor} * static_cast<uint32_t>(n) >> shift;
  }
};

// Where the results over parts of a row's keys lie. A count of 1 means that `out` is written.
struct alignas(8) Parts {
  int first_slot, count;
};

// A step's own tokens. If it has weights, each kernel normalises and rotates the queries it takes.
struct NewTokens {
  Integers slots, positions;  // three rows of positions, which may be the same
  Heads key, value;
  const char *query_weight, *key_weight, *cos_sin;
  int64_t cos_sin_row_bytes;
  int cos_sin_rows, frequencies, height_frequencies, width_frequencies;
  float eps;
  int slot_count;  // of the tokens that are yet to be cached

  // Null outside the table.
  __device__ const char* angles_at(int position) const {
    if (position < 0 || position >= cos_sin_rows) return nullptr;
    return cos_sin + position * cos_sin_row_bytes;
  }
};

struct Params {
  Integers starts, lengths, table;
  Heads query, key, value, new_key, new_value, gate;
  HeadScales key_scale, value_scale;
  Reciprocal block_size, group;
  int tokens, sequences, heads, kv_heads, blocks, capacity;
  int most_queries;  // that a sequence can have
  DType dtype;       // of the queries and the output
  bool causal, queries_are_cached;
  float scale;  // for powers of two

  uint16_t* out;
  float* lse;
  Parts* parts;     // (T, Hq)
  float* part_out;  // (slots, D)
  float* part_lse;  // (slots)

  int decode_queries;  // the decode kernel takes sequences with up to this many, and the prefill
                       // more
  Reciprocal decode_shares;
  int decode_slots;  // the prefill's slots follow these
  int prefill_wave;  // the tiles that fill the chip, or 0 if none may be split
  NewTokens step;
};

// A constant, unless the cache is FP8.
template <DType kCache>
__device__ __forceinline__ DType model_type(const Params& p) {
  return !kIsFp8<kCache> ? kCache : p.dtype == DType::bf16 ? DType::bf16 : DType::f16;
}

// Calls `run` with that as a constant.
template <DType kCache, typename Run>
__device__ __forceinline__ void with_model_type(const Params& p, Run run) {
  if (model_type<kCache>(p) == DType::bf16)
    return run(std::integral_constant<DType, DType::bf16>{});
  run(std::integral_constant<DType, DType::f16>{});
}

struct Sequence {
  int index, first_token, queries, cached;
  int keys;  // cached and new
  bool is_faulty;

  // A query past the last one sees what that does.
  __device__ int keys_seen(const Params& p, int query) const {
    return larger(keys - (p.causal ? larger(queries - 1 - query, 0) : 0), 0);
  }
};

// A sequence as it lies in memory.
struct Extent {
  int2 length{}, first{}, end{};

  Extent() = default;
  __device__ Extent(const Params& p, int index) : length(p.lengths.load(index)) {
    if (p.starts.data) first = p.starts.load(index), end = p.starts.load(index + 1);
  }
};

// Offsets outside the batch give no queries, and an impossible length no keys.
__device__ __forceinline__ Sequence sequence_of(const Params& p, int index, const Extent& extent) {
  const int cached = p.lengths.value(extent.length);
  int first = index, queries = 1;
  if (p.starts.data) {
    first = p.starts.value(extent.first);
    const int end = p.starts.value(extent.end);
    queries = 0 <= first && first < end && end <= p.tokens ? end - first : 0;
  }
  const bool is_faulty = cached < (p.queries_are_cached ? queries : 0) || cached > p.capacity;
  if (is_faulty) return {index, first, queries, 0, 0, true};
  return {index, first, queries, cached, cached + (p.new_key.data ? queries : 0), false};
}

__device__ __forceinline__ Sequence read_sequence(const Params& p, int index) {
  return sequence_of(p, index, {p, index});
}

// Null past the sequence's end, and for a block outside the cache.
struct KeyAndValue {
  const char *key, *value;
  bool is_faulty;
  int offset;             // within a block of the cache, or else 0
  int entry = -1, block;  // of the block table, if that was read
};

__device__ __forceinline__ KeyAndValue locate(const Params& p, const Sequence& sequence,
                                              int kv_head, int position) {
  if (position >= sequence.keys) return {};
  if (position >= sequence.cached) {
    const int token = sequence.first_token + position - sequence.cached;
    return {p.new_key.at(0, kv_head, token), p.new_value.at(0, kv_head, token)};
  }
  const int entry = p.block_size.divide(position), offset = position - entry * p.block_size.value;
  const int block = p.table(entry, sequence.index);
  if (block < 0 || block >= p.blocks) return {nullptr, nullptr, true, 0, entry, block};
  return {p.key.at(block, kv_head, offset),
          p.value.at(block, kv_head, offset),
          false,
          offset,
          entry,
          block};
}

// Results are rounded before the gate too, as between two ops.
__device__ __forceinline__ uint32_t times_sigmoid(DType type, uint32_t pair, uint32_t gates) {
  return encode_pair(decode(pair & 0xffff, type) * gate_sigmoid(decode(gates & 0xffff, type)),
                     decode(pair >> 16, type) * gate_sigmoid(decode(gates >> 16, type)), type);
}

__device__ __forceinline__ Words times_sigmoid(DType type, Words words, const Words& gates) {
  COREX_UNROLL
  for (int i = 0; i < 4; ++i) words.at[i] = times_sigmoid(type, words.at[i], gates.at[i]);
  return words;
}

__device__ __forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One row's softmax, whose scores are spread over four neighbouring lanes.
struct RunningSoftmax {
  // The reference may lag this far behind the largest score, so sums are seldom rescaled.
  static constexpr float kSlack = 8;
  float reference = -FLT_MAX, total = 0;

  // Takes this lane's largest new score. Returns the factor for the sums so far.
  __device__ float admit(float largest, float scale) {
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
    return raise_to(fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 2)) * scale);
  }

  // The same with the row's largest, scaled.
  __device__ float raise_to(float largest) {
    const float raised = largest > reference + kSlack ? largest : reference;
    const float factor = power_of_two(reference - raised);
    reference = raised;
    total *= factor;
    return factor;
  }

  __device__ float weigh(float score, float scale) {
    const float weight = power_of_two(fmaf(score, scale, -reference));
    total += weight;
    return weight;
  }

  struct Result {
    float inverse, lse;
  };

  __device__ Result finish(bool is_faulty) const {
    float sum = total + __shfl_xor_sync(kWholeWarp, total, 1);
    sum += __shfl_xor_sync(kWholeWarp, sum, 2);
    return RunningSoftmax{reference, sum}.result(is_faulty);
  }

  // The same where this lane has the whole total.
  __device__ Result result(bool is_faulty) const {
    const float sum = is_faulty ? not_a_number() : total;
    return {sum == 0 ? 0 : __fdividef(1, sum), (reference + __log2f(sum)) * float{M_LN2}};
  }
};

struct Format {
  DType cache;
  int size;
};

// Calls `run` with the cache's dtype and the head size as constants.
template <typename Run>
void with_format(Format format, Run run) {
  const auto with_size = [&](auto cache) {
    if (format.size == 256) return run(cache, std::integral_constant<int, 256>{});
    run(cache, std::integral_constant<int, 128>{});
  };
  if (format.cache == DType::bf16) return with_size(std::integral_constant<DType, DType::bf16>{});
  if (format.cache == DType::e4m3) return with_size(std::integral_constant<DType, DType::e4m3>{});
  if (format.cache == DType::e5m2) return with_size(std::integral_constant<DType, DType::e5m2>{});
  with_size(std::integral_constant<DType, DType::f16>{});
}

void launch_caching(const Params& p, Format format, const Cuda& device);
void launch_decode_sm80(const Params& p, Format format, int rows, const Cuda& device);
void launch_decode_sm90(const Params& p, Format format, int rows, const Cuda& device);
void launch_prefill_sm80(const Params& p, Format format, const Cuda& device);
void launch_prefill_sm90(const Params& p, Format format, const Cuda& device);
void launch_merge(const Params& p, int head_size, const Cuda& device);

}  // namespace corex::attention
