// What both prefill kernels do around their products. A block takes a tile of 128 rows, each a
// query head of a token, that share a sequence and a KV head. A warp holds 16 of them: sums[4j + 2h
// + c] belongs to row lane / 4 + 8h and column 8j + 2 · (lane % 4) + c.
#pragma once

#include "attention/tensor_cores.cuh"

namespace corex::attention {

constexpr int kWarpRows = 16, kRowWarps = kPrefillRows / kWarpRows;
constexpr int kLeastKeysToSplit = 256;

// The host does not know the offsets, so each sequence is allowed one tile that is not full.
COREX_INLINE int tiles_before(const Params& p, int sequence, int token) {
  return token * p.group.value / kPrefillRows + sequence;
}

inline dim3 prefill_blocks(const Params& p) {
  return dim3(tiles_before(p, p.sequences, p.tokens) * p.prefill_splits * p.kv_heads);
}

#if __CUDA_ARCH__ >= 800

struct PrefillTile {
  Sequence sequence;
  int kv_head, first_row;  // within the sequence
  int part, parts;
  int first_key, steps;

  __device__ bool has_row(const Params& p, int row) const {
    return first_row + row < sequence.queries * p.group.value;
  }
  __device__ int query(const Params& p, int row) const {
    return smaller(p.group.divide(first_row + row), sequence.queries - 1);
  }
  __device__ int token(const Params& p, int row) const {
    return sequence.first_token + query(p, row);
  }
  __device__ int head(const Params& p, int row) const {
    return (kv_head - query(p, row)) * p.group.value + first_row + row;
  }
  __device__ int keys_seen(const Params& p, int row) const {
    return sequence.keys - (p.causal ? sequence.queries - 1 - query(p, row) : 0);
  }
};

// False for a spare block. Later tiles see more keys, so they come first.
template <int kKeys>
__device__ __forceinline__ bool find_tile(const Params& p, PrefillTile& tile) {
  const int job = blockIdx.x / p.kv_heads;
  const int index = tiles_before(p, p.sequences, p.tokens) - 1 - job / p.prefill_splits;
  int begun = 0;
  for (int b = 1 + lane_index(); b < p.sequences; b += kWarpSize) {
    const int start = p.starts.data ? p.starts(b) : b;
    begun += tiles_before(p, b, larger(smaller(start, p.tokens), 0)) <= index;
  }
  const Sequence sequence = read_sequence(p, __reduce_add_sync(kWholeWarp, begun));
  if (sequence.queries <= (p.decode_shares > 0 ? 1 : 0)) return false;
  const int own = index - tiles_before(p, sequence.index, sequence.first_token);
  if (own < 0 || own > (sequence.queries * p.group.value - 1) / kPrefillRows) return false;

  tile.sequence = sequence;
  tile.kv_head = blockIdx.x % p.kv_heads;
  tile.first_row = own * kPrefillRows;
  tile.part = job % p.prefill_splits;
  const int context = sequence.keys - sequence.queries;
  tile.parts = larger(smaller(context / kLeastKeysToSplit, p.prefill_splits), 1);
  const int steps = (larger(tile.keys_seen(p, kPrefillRows - 1), 0) + kKeys - 1) / kKeys;
  const int first_step = steps * tile.part / tile.parts;
  tile.first_key = first_step * kKeys;
  tile.steps = steps * (tile.part + 1) / tile.parts - first_step;
  return tile.part < tile.parts;
}

// One warp's rows of a tile.
template <DType kType, int kSize, int kKeys>
struct WarpRows {
  using Queries = HeadTile<kSize, kPrefillRows>;
  int first_row, keys_seen[2];
  RunningSoftmax softmax[2];
  float factor[2];
  float out[kSize / 2] = {};

  __device__ WarpRows(const Params& p, const PrefillTile& tile, int warp)
      : first_row(warp * kWarpRows),
        keys_seen{tile.keys_seen(p, own_row(0)), tile.keys_seen(p, own_row(1))} {}

  __device__ int own_row(int half) const { return first_row + lane_index() / 4 + 8 * half; }

  __device__ void fetch_queries(const Params& p, const PrefillTile& tile, Queries queries) const {
    const int row = first_row + lane_index();
    const char* source = p.query.at(0, tile.head(p, row), tile.token(p, row));
    queries.template fetch<kWarpRows>(first_row, tile.has_row(p, row) ? source : nullptr);
  }

  // Turns scores into weights. Call rescale() before adding their products.
  __device__ void weigh(float (&scores)[kKeys / 2], int first_key, float scale) {
    if (first_key + kKeys > keys_seen[0]) {
      const int own_key = first_key + lane_index() % 4 * 2;
      COREX_UNROLL
      for (int i = 0; i < kKeys / 2; ++i) {
        if (i / 4 * 8 + i % 2 >= keys_seen[i / 2 % 2] - own_key) scores[i] = -INFINITY;
      }
    }
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      float largest = -INFINITY;
      COREX_UNROLL
      for (int i = 2 * half; i < kKeys / 2; i += 4) {
        largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
      }
      factor[half] = softmax[half].admit(largest, scale);
    }
    COREX_UNROLL
    for (int i = 0; i < kKeys / 2; ++i) scores[i] = softmax[i / 2 % 2].weigh(scores[i], scale);
  }

  __device__ void rescale() {
    if (__all_sync(kWholeWarp, factor[0] == 1 && factor[1] == 1)) return;
    COREX_UNROLL
    for (int i = 0; i < kSize / 2; ++i) out[i] *= factor[i / 2 % 2];
  }

  // As the left operands of products over 16 keys each.
  static __device__ void encode_weights(uint32_t (&to)[kKeys / 16][4],
                                        const float (&weights)[kKeys / 2]) {
    COREX_UNROLL
    for (int i = 0; i < kKeys / 4; ++i) {
      to[i / 4][i % 4] = encode_pair(weights[2 * i], weights[2 * i + 1], kType);
    }
  }

  // Overwrites this warp's queries, to store whole lines from there.
  __device__ void store(const Params& p, const PrefillTile& tile, Queries staging,
                        bool is_faulty) const {
    const bool is_whole = tile.parts == 1;
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto [inverse, lse] = softmax[half].finish(is_faulty || tile.sequence.is_faulty);
      const int row = own_row(half), token = tile.token(p, row), head = tile.head(p, row);
      if (!tile.has_row(p, row)) continue;
      const int first_slot = p.decode_slots + token * p.prefill_splits;
      const int64_t at = int64_t{is_whole ? token : first_slot + tile.part} * p.heads + head;
      if (lane_index() % 4 == 0) {
        (is_whole ? p.lse : p.part_lse)[at] = lse;
        if (head == 0 && tile.part == 0) p.parts[token] = {first_slot, tile.parts};
      }
      const float* own = out + 2 * half;
      if (is_whole) {
        COREX_UNROLL
        for (int j = 0; j < kSize / 8; ++j) {
          const uint32_t pair = encode_pair(own[4 * j] * inverse, own[4 * j + 1] * inverse, kType);
          *in_shared<uint32_t>(staging.at(row, j) + lane_index() % 4 * 4) = pair;
        }
      } else {
        float2* to = reinterpret_cast<float2*>(p.part_out + at * kSize) + lane_index() % 4;
        COREX_UNROLL
        for (int j = 0; j < kSize / 8; ++j) {
          to[4 * j] = {own[4 * j] * inverse, own[4 * j + 1] * inverse};
        }
      }
    }
    if (is_whole) store_staged(p, tile, staging);
  }

 private:
  template <typename T>
  static __device__ T* in_shared(uint32_t address) {
    return static_cast<T*>(__cvta_shared_to_generic(address));
  }

  __device__ void store_staged(const Params& p, const PrefillTile& tile, Queries staging) const {
    __syncwarp();
    COREX_UNROLL
    for (int i = 0; i < kWarpRows; i += 4) {
      const int row = first_row + i + lane_index() / 8;
      if (!tile.has_row(p, row)) continue;
      const int64_t at = int64_t{tile.token(p, row)} * p.heads + tile.head(p, row);
      COREX_UNROLL
      for (int panel = 0; panel < kSize / kPanel; ++panel) {
        const int piece = 8 * panel + lane_index() % 8;
        reinterpret_cast<uint4*>(p.out + at * kSize)[piece] =
            *in_shared<uint4>(staging.at(row, piece));
      }
    }
  }
};

#endif

}  // namespace corex::attention
