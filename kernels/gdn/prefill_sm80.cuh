// What the passes of the chunked delta rule hand each other. docs/gdn-prefill.md has the maths.
#pragma once

#include "gdn/conv_window_sm80.cuh"
#include "gdn/gdn.h"

namespace corex {

constexpr int kHeadSize = 128, kHeadTiles = kHeadSize / kTile, kHeadPieces = kHeadSize / kPack;
constexpr int kChunkTiles = kChunk / kTile, kLowerTiles = kChunkTiles * (kChunkTiles + 1) / 2;

// In shared memory, a spare piece after each row puts eight rows on different banks.
using PaddedHeads = uint4[kChunk][kHeadPieces + 1];

__device__ constexpr int lower_index(int row, int column) { return row * (row + 1) / 2 + column; }

// One chunk of one key head, after the convolution. Lengths are left to the factors below.
struct KeyTerms {
  uint4 keys[kChunk][kHeadPieces];
  StoredTile queries[kChunkTiles][kHeadTiles];
};

// What takes one value head's state through one chunk.
struct StateTerms {
  StoredTile solution[kLowerTiles];  // from what the old state mispredicts to what is written
  float recall[kChunk];              // the decay up to a token, over its key's length
  float keep[kChunk];                // the decay after it, over its key's length
  float carry;                       // the whole chunk's decay
};

struct alignas(128) HeadTerms {
  StateTerms state;
  alignas(128) StoredTile scores[kLowerTiles];  // how much of each write a token reads
  float read[kChunk];                           // the decay up to a token, by its query's scale
};

struct PrefillArgs {
  View query, key, value;  // (T, heads, 128)
  // Without a_log, b and a are beta and the decay, and q and k are taken as they are.
  View b, a, a_log, dt_bias;
  View conv_weight, conv_state;  // optional
  View state;
  View core;  // (T, Hv, 128): the output before the norm, in fp32 or bf16
  Sequences sequences;
  int shortest;  // sequences with fewer tokens are left to the decode kernel
  int heads_per_key = value.size[1] / key.size[1];
  KeyTerms* key_terms = nullptr;    // (places, Hk)
  HeadTerms* head_terms = nullptr;  // (places, Hv)

  COREX_INLINE bool takes(const Sequence& sequence) const {
    return sequence.is_live && sequence.end - sequence.first >= shortest;
  }

  COREX_INLINE int64_t places() const { return first_place(sequences.count, sequences.tokens); }

  // Where sequence b's chunks start in the workspace. With one spare place for each sequence, no
  // sum over the earlier ones is needed.
  COREX_INLINE static int64_t first_place(int64_t b, int64_t first_token) {
    return first_token / kChunk + b;
  }
};

// A head of a view (T, heads, 128), eight elements at a time: Words of 16 bits, or a Pack of fp32.
template <typename Eight>
__device__ __forceinline__ Eight* head_at(const View& x, int64_t token, int head) {
  const int64_t offset = token * x.stride[0] + head * x.stride[1];
  return reinterpret_cast<Eight*>(x.data + offset * (sizeof(Eight) / kPack));
}

// The window over four channels of q, k or v, whose first head is `first_head` of all three's.
template <DType kType, int kTokens>
__device__ __forceinline__ ConvWindow<kType, kTokens> window_over(const PrefillArgs& a,
                                                                  const View& x, int first_head,
                                                                  int head, int channel) {
  return {x.data + (head * x.stride[1] + channel) * 2, x.stride[0] * 2, a.conv_weight, a.conv_state,
          (first_head + head) * kHeadSize + channel};
}

// The layer around the delta rule.
struct PrefillLayer {
  PrefillArgs prefill;
  CausalConvArgs conv;
  View out, gate, norm_weight;  // without a gate, `out` is the core
  float eps;
  Ring unsettled{};  // only for Hopper's passes, and a lone sequence
};

void prepare_chunks(const PrefillArgs& args, bool starts_early, const Cuda& device);
void scan_chunks(const PrefillArgs& args, const Cuda& device);

// The whole layer in bf16 on Hopper, but for the outputs and recurrent states of short sequences.
void prefill_in_warpgroups(const PrefillLayer& layer, const Cuda& device);

}  // namespace corex
