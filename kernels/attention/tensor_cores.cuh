// What the tensor-core kernels of paged attention share. docs/attention.md gives the design.
#pragma once

#include <float.h>

#include <type_traits>

#include "attention/paged_attention.h"
#include "common/launch.cuh"
#include "common/mma_sm80.cuh"
#include "common/team.cuh"

namespace corex::attention {

// In shared memory a head is cut into panels of 64 elements, each a `swizzled` tile.
constexpr int kPanel = 64, kPanelRowBytes = 128;
constexpr int kDecodeRows = 8, kDecodeKeys = 64, kPrefillRows = 128;
constexpr unsigned kWholeWarp = ~0u;

// Of either width. A value beyond 32 bits reads as -1, which no offset, length or block can be.
struct Integers {
  const char* data;
  int64_t row_bytes, step_bytes;
  int is_wide;

  __device__ int operator()(int i, int row = 0) const {
    const int* at = reinterpret_cast<const int*>(data + row * row_bytes + i * step_bytes);
    const int low = at[0], high = at[is_wide];
    return !is_wide || high == low >> 31 ? low : -1;
  }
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

// Where the results over parts of a token's keys lie. A count of 1 means that `out` is written.
struct alignas(8) Parts {
  int first_slot, count;
};

struct Params {
  Integers starts, lengths, table;
  Heads query, key, value, new_key, new_value, gate;
  Reciprocal block_size, group;
  int tokens, sequences, heads, kv_heads, blocks, capacity;
  bool causal, queries_are_cached;
  float scale;  // for powers of two

  uint16_t* out;
  float* lse;
  Parts* parts;     // (T)
  float* part_out;  // (slots, Hq, D)
  float* part_lse;  // (slots, Hq)

  int decode_shares;   // that the decodes divide among themselves; 0 if the prefill takes them
  int decode_slots;    // the prefill's slots follow these
  int prefill_splits;  // at most
};

struct Sequence {
  int index, first_token, queries, cached;
  int keys;  // cached and new
  bool is_faulty;
};

// Offsets outside the batch give no queries, and an impossible length no keys.
__device__ __forceinline__ Sequence read_sequence(const Params& p, int index) {
  const int cached = p.lengths(index);
  int first = index, queries = 1;
  if (p.starts.data) {
    first = p.starts(index);
    const int end = p.starts(index + 1);
    queries = 0 <= first && first < end && end <= p.tokens ? end - first : 0;
  }
  const bool is_faulty = cached < (p.queries_are_cached ? queries : 0) || cached > p.capacity;
  if (is_faulty) return {index, first, queries, 0, 0, true};
  return {index, first, queries, cached, cached + (p.new_key.data ? queries : 0), false};
}

// Null past the sequence's end, and for a block outside the cache.
struct KeyAndValue {
  const char *key, *value;
  bool is_faulty;
};

__device__ __forceinline__ KeyAndValue locate(const Params& p, const Sequence& sequence,
                                              int kv_head, int position) {
  if (position >= sequence.keys) return {};
  if (position >= sequence.cached) {
    const int token = sequence.first_token + position - sequence.cached;
    return {p.new_key.at(0, kv_head, token), p.new_value.at(0, kv_head, token), false};
  }
  const int entry = p.block_size.divide(position), offset = position - entry * p.block_size.value;
  const int block = p.table(entry, sequence.index);
  if (block < 0 || block >= p.blocks) return {nullptr, nullptr, true};
  return {p.key.at(block, kv_head, offset), p.value.at(block, kv_head, offset), false};
}

__device__ __forceinline__ int lane_index() { return threadIdx.x & (kWarpSize - 1); }

// Heads in shared memory, one to a row.
template <int kSize, int kRows>
struct HeadTile {
  static constexpr int kPanelBytes = kRows * kPanelRowBytes, kBytes = kSize / kPanel * kPanelBytes;
  uint32_t address;

  // Of the elements from 8 · piece on.
  __device__ uint32_t at(unsigned row, unsigned piece) const {
    return address + piece / 8 * kPanelBytes + swizzled(row, piece);
  }

  // A warp starts copying kCount rows. Lane r names the source of row r, or null for zeros: a
  // weight of zero would not stop a NaN that lies behind a sequence's end.
  template <int kCount>
  __device__ void fetch(int first_row, const char* source) const {
    const int piece = lane_index() % 8;
    COREX_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      const int row = i + lane_index() / 8;
      const char* from = reinterpret_cast<const char*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(source), row));
      const uint32_t to = at(first_row + row, piece);
      COREX_UNROLL
      for (int panel = 0; panel < kSize / kPanel; ++panel) {
        copy_async(to + panel * kPanelBytes, from + panel * kPanelRowBytes + piece * sizeof(Words),
                   from != nullptr);
      }
    }
  }
};

// A pair of results as it is stored. It is rounded before the gate too, as between two ops.
template <DType kType>
__device__ __forceinline__ uint32_t gated(const Params& p, float2 pair, uint32_t gates) {
  const uint32_t plain = encode_pair(pair.x, pair.y, kType);
  if (!p.gate.data) return plain;
  return encode_pair(decode(plain & 0xffff, kType) * sigmoid(decode(gates & 0xffff, kType)),
                     decode(plain >> 16, kType) * sigmoid(decode(gates >> 16, kType)), kType);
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
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 2)) * scale;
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
    if (is_faulty) sum = not_a_number();
    return {sum == 0 ? 0 : __fdividef(1, sum), (reference + __log2f(sum)) * float{M_LN2}};
  }
};

struct Format {
  DType dtype;
  int size;
};

// Calls `run` with the dtype and the head size as constants.
template <typename Run>
void with_format(Format format, Run run) {
  const auto with_size = [&](auto type) {
    if (format.size == 256) return run(type, std::integral_constant<int, 256>{});
    run(type, std::integral_constant<int, 128>{});
  };
  if (format.dtype == DType::bf16) return with_size(std::integral_constant<DType, DType::bf16>{});
  with_size(std::integral_constant<DType, DType::f16>{});
}

void launch_decode(const Params& p, Format format, const Cuda& device);
void launch_prefill_sm80(const Params& p, Format format, const Cuda& device);
void launch_prefill_sm90(const Params& p, Format format, const Cuda& device);
void launch_merge(const Params& p, Format format, const Cuda& device);

}  // namespace corex::attention
