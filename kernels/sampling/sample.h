// From logits to the tokens of a step, drafts verified. corex_ops/reference/sampling.py is the
// contract. A scan bounds the largest value of each group of tokens, and a draw then reads only the
// groups that can matter. Tokens have one order, probabilities add up as integers, and noise is a
// hash, so no result depends on how a row is shared out.
#pragma once

#include "common/device.h"

namespace corex {

constexpr int kTokenBits = 18, kMostTokens = 1 << kTokenBits;
constexpr int kGroupTokens = 256, kGroupPacks = kGroupTokens / kPack;
constexpr int kGroupWords = kGroupTokens / 32;
constexpr int kMostListed = 512;  // in shared memory, and so of all parts' offers for a row

// A row of `settings`, as SamplingSettings packs it.
struct Settings {
  float temperature, top_p, min_p, repetition, frequency, presence, draft_temperature;
  int32_t top_k, prompt_length, prefill_length, min_length, stops_yield;
  int32_t allowed, biased, stops, bad_words;
  uint32_t seed_low, seed_high;
};

// A matrix with contiguous rows, or none.
template <typename T>
struct Table {
  T* data = nullptr;
  int64_t stride = 0;
  int32_t rows = 0, width = 0;

  static Table of(const View& view) {
    if (!view || view.size[1] == 0) return {};
    return {reinterpret_cast<T*>(view.data), view.stride[0], static_cast<int32_t>(view.size[0]),
            static_cast<int32_t>(view.size[1])};
  }
  COREX_INLINE T* row(int64_t i) const { return data ? data + i * stride : nullptr; }
};

// A vector of int32 or int64. Without one, each index is its own value.
struct Integers {
  const char* data = nullptr;
  int64_t step = 0;
  int32_t size = 0;

  static Integers of(const View& view) {
    return {view.data, view.stride_bytes(0), static_cast<int32_t>(view.size[0])};
  }
  // Of an int64, the low half.
  COREX_INLINE int32_t operator[](int32_t i) const {
    return data ? *reinterpret_cast<const int32_t*>(data + i * step) : i;
  }
};

// A bit for each of 32 tokens: whether it is ruled out, and whether its logit may have to change.
struct alignas(8) Edits {
  uint32_t banned, marked;
};

// Of a group's tokens that are not banned, as `rank_of` orders values.
struct alignas(8) Bounds {
  uint32_t reached;  // the largest value of those that are not marked
  uint32_t limit;    // which none passes once its logit has been changed
};

struct SampleArgs {
  View logits;  // (R, V). Beside `offers` it has only its sizes
  Table<const int32_t> settings;
  Integers slots, starts, positions, token_ids, indices, mask_rows;
  Table<const int32_t> counts, allowed, bias_ids, stops, word_tokens, word_starts, history;
  Table<const uint32_t> prompt_bits, bitmask;
  Table<uint32_t> seen;
  Table<const float> bias;
  View draft_logits;  // (S, K, Vd)
  Row rates;
  Table<float> processed;
  bool static_inputs;  // all but the logits may be read while earlier kernels run

  // A vocabulary in parts: the logits of each give `offered`, and a draw then reads `offers`.
  int32_t first_token;   // of the logits, a multiple of 32. Tables cover the whole vocabulary
  int32_t most_offered;  // by a part for a row, or zero
  Table<float> offered;  // (R, most_offered), of pairs
  View offers;           // (parts, R, most_offered, 2)

  Table<int64_t> sampled;  // (B, K + 1). Beside `offered` it has only its width
  int32_t *num_sampled, *num_rejected;
  int64_t* row_tokens;

  // From the scan to the draw. Only a row that has edits writes its own.
  Bounds* bounds;  // (R, groups)
  Edits* edits;    // (R, groups * kGroupWords)

  COREX_INLINE int rows() const { return static_cast<int>(logits.size[0]); }
  COREX_INLINE int tokens() const { return static_cast<int>(logits.size[1]); }
  COREX_INLINE int packs() const { return (tokens() + kPack - 1) / kPack; }
  COREX_INLINE int groups() const { return (tokens() + kGroupTokens - 1) / kGroupTokens; }
};

// With `offered` it writes that, and draws nothing.
void sample(SampleArgs args, const Cpu& device);
void sample(SampleArgs args, const Cuda& device);

void sample_offers(const SampleArgs& args, const Cpu& device);
void sample_offers(const SampleArgs& args, const Cuda& device);

// The tuned kernels. Returns false, having launched nothing, for arguments that they cannot take.
bool sample_in_clusters(const SampleArgs& args, const Cuda& device);
inline bool sample_in_clusters(const SampleArgs&, const Cpu&) { return false; }

}  // namespace corex
