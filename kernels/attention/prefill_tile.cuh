// What both prefill kernels do around their products. A block takes a tile of 128 rows, each a
// query head of a token, that share a sequence and a KV head. A warp holds 16 of them: sums[4j + 2h
// + c] belongs to row lane / 4 + 8h and column 8j + 2 · (lane % 4) + c.
#pragma once

#include "attention/new_heads.cuh"
#include "common/running_sum.cuh"

namespace corex::attention {

constexpr int kWarpRows = 16, kRowWarps = kPrefillRows / kWarpRows;
// A part's keys must pay for its merge, and more so if the chip has other tiles to work on.
constexpr int kLeastKeysAlone = 256, kLeastKeysAfterWaves = 2048;

// Into how many parts the tiles of a last wave are cut, so that they fill the chip too.
COREX_INLINE int splits_of(int tiles, int wave) {
  int splits = 1, waves = 1;
  for (int more_waves = 1; tiles > 0 && more_waves <= kMostSplitWaves; ++more_waves) {
    const int more = more_waves * wave / tiles;
    if (9 * more_waves * splits <= 8 * waves * more) splits = more, waves = more_waves;
  }
  return splits;
}

// The host does not know the offsets, so each sequence is allowed one tile that is not full. One
// alone mostly has every token, and so needs no spare blocks.
inline dim3 prefill_blocks(const Params& p) {
  const int tiles = (p.tokens * p.group.value - 1) / kPrefillRows + p.sequences;
  if (p.sequences > 1 || p.prefill_wave == 0)
    return (tiles + kMostSplitWaves * p.prefill_wave) * p.kv_heads;
  const int left_over = tiles % p.prefill_wave;
  return (tiles + left_over * (splits_of(left_over, p.prefill_wave) - 1)) * p.kv_heads;
}

#if __CUDA_ARCH__ >= 800

struct PrefillTile {
  Sequence sequence;
  int kv_head, first_row;  // within the sequence
  int part, parts, first_slot;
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
    return sequence.keys_seen(p, query(p, row));
  }

  // For the tile's end.
  template <int kSize>
  __device__ void fetch_gate(const Params& p, int row) const {
    if (!p.gate.data || parts > 1 || !has_row(p, row)) return;
    const char* gate = p.gate.at(0, head(p, row), token(p, row));
    COREX_UNROLL
    for (int panel = 0; panel < kSize / kPanel; ++panel) fetch_to_l2(gate + panel * kPanelRowBytes);
  }
};

__device__ __forceinline__ int prefill_tiles_of(const Params& p, int index) {
  const int queries = index < p.sequences ? read_sequence(p, index).queries : 0;
  return queries > p.decode_queries ? (queries * p.group.value - 1) / kPrefillRows + 1 : 0;
}

// False for a spare block. Later tiles see more keys, so they come first.
template <int kKeys>
__device__ __forceinline__ bool find_tile(const Params& p, PrefillTile& tile) {
  int tiles = 0;
  for (int b = lane_index(); b < p.sequences; b += kWarpSize) tiles += prefill_tiles_of(p, b);
  tiles = __reduce_add_sync(kWholeWarp, tiles);
  const int left_over = p.prefill_wave > 0 && tiles > 0 ? tiles % p.prefill_wave : 0;
  const int job = blockIdx.x / p.kv_heads, whole = tiles - left_over;
  int splits = 1;
  if (job >= whole && left_over > 0) {
    const int room = (gridDim.x / p.kv_heads - whole) / left_over;
    splits = smaller(splits_of(left_over, p.prefill_wave), room);
  }
  // Neighbouring blocks take the same part of the keys, which then comes from L2.
  tile.part = splits > 1 ? (job - whole) / left_over : 0;
  int index = tiles - 1 - job + tile.part * left_over;
  if (index < 0 || tile.part >= splits) return false;
  tile.kv_head = blockIdx.x % p.kv_heads;
  tile.first_slot = p.decode_slots + (index * p.kv_heads + tile.kv_head) * splits * kPrefillRows;

  for (int first = 0;; first += kWarpSize) {
    if (first >= p.sequences) return false;
    const int own = prefill_tiles_of(p, first + lane_index()), end = running_sum(own);
    const unsigned beyond = __ballot_sync(kWholeWarp, end > index);
    const int owner = __ffs(beyond) - 1;
    index -= __shfl_sync(kWholeWarp, beyond ? end - own : end, owner);
    if (!beyond) continue;
    tile.sequence = read_sequence(p, first + owner);
    break;
  }
  tile.first_row = index * kPrefillRows;
  const int context = tile.sequence.keys - tile.sequence.queries;
  const int most_parts = whole > 0 ? context / kLeastKeysAfterWaves : context / kLeastKeysAlone;
  tile.parts = larger(smaller(most_parts, splits), 1);
  const int steps = (tile.keys_seen(p, kPrefillRows - 1) + kKeys - 1) / kKeys;
  const int first_step = steps * tile.part / tile.parts;
  tile.first_key = first_step * kKeys;
  tile.steps = steps * (tile.part + 1) / tile.parts - first_step;
  return tile.part < tile.parts;
}

// One warp's rows of a tile.
template <DType kCache, int kSize, int kKeys>
struct WarpRows {
  using Queries = HeadTile<kSize, kPrefillRows>;
  int first_row, keys_seen[2];
  float scale[2];
  RunningSoftmax softmax[2];
  float factor[2];
  float out[kSize / 2] = {};

  __device__ WarpRows(const Params& p, const PrefillTile& tile, int warp)
      : first_row(warp * kWarpRows),
        keys_seen{tile.keys_seen(p, own_row(0)), tile.keys_seen(p, own_row(1))} {
    scale[0] = scale[1] = kIsFp8<kCache> ? p.scale * p.key_scale.of(tile.kv_head) : p.scale;
  }

  __device__ int own_row(int half) const { return first_row + lane_index() / 4 + 8 * half; }

  __device__ void fetch_queries(const Params& p, const PrefillTile& tile, Queries queries) {
    const int row = first_row + lane_index();
    const char* source = p.query.at(0, tile.head(p, row), tile.token(p, row));
    queries.template fetch<kWarpRows>(first_row, tile.has_row(p, row) ? source : nullptr);
    if (!p.step.query_weight && model_type<kCache>(p) == kOperand<kCache>) return;
    with_model_type<kCache>(
        p, [&](auto type) { prepare_queries<decltype(type)::value>(p, tile, queries); });
  }

  // Turns scores into weights. Call rescale() before adding their products.
  __device__ void weigh(float (&scores)[kKeys / 2], int first_key) {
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
      factor[half] = softmax[half].admit(largest, scale_of(half));
    }
    COREX_UNROLL
    for (int i = 0; i < kKeys / 2; ++i)
      scores[i] = softmax[i / 2 % 2].weigh(scores[i], scale_of(i / 2 % 2));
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
      to[i / 4][i % 4] = encode_pair(weights[2 * i], weights[2 * i + 1], kOperand<kCache>);
    }
  }

  // Overwrites this warp's queries, to store whole lines from there.
  __device__ void store(const Params& p, const PrefillTile& tile, Queries staging,
                        bool is_faulty) const {
    const bool is_whole = tile.parts == 1;
    const float value_scale = kIsFp8<kCache> ? p.value_scale.of(tile.kv_head) : 1;
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      auto [inverse, lse] = softmax[half].finish(is_faulty || tile.sequence.is_faulty);
      inverse *= value_scale;
      const int row = own_row(half), token = tile.token(p, row), head = tile.head(p, row);
      if (!tile.has_row(p, row)) continue;
      const Parts parts{tile.first_slot + row * tile.parts, tile.parts};
      const int64_t at = token * p.heads + head, slot = parts.first_slot + tile.part;
      if (lane_index() % 4 == 0) {
        *(is_whole ? p.lse + at : p.part_lse + slot) = lse;
        if (tile.part == 0) p.parts[at] = parts;
      }
      const float* own = out + 2 * half;
      if (is_whole) {
        COREX_UNROLL
        for (int j = 0; j < kSize / 8; ++j) {
          const uint32_t pair =
              encode_pair(own[4 * j] * inverse, own[4 * j + 1] * inverse, model_type<kCache>(p));
          store_shared(staging.at(row, j) + lane_index() % 4 * 4, pair);
        }
      } else {
        float2* to = reinterpret_cast<float2*>(p.part_out + slot * kSize) + lane_index() % 4;
        COREX_UNROLL
        for (int j = 0; j < kSize / 8; ++j) {
          to[4 * j] = {own[4 * j] * inverse, own[4 * j + 1] * inverse};
        }
      }
    }
    if (!is_whole) return;
    with_model_type<kCache>(
        p, [&](auto type) { store_staged<decltype(type)::value>(p, tile, staging); });
  }

 private:
  // Only beside an FP8 cache do the rows' scales differ.
  __device__ float scale_of(int half) const { return scale[kIsFp8<kCache> ? half : 0]; }

  // In place, four rows at a time.
  template <DType kType>
  __device__ void prepare_queries(const Params& p, const PrefillTile& tile, Queries queries) {
    const NewTokens& step = p.step;
    NormAndRotation<kSize, 8> map;
    int position = 0;  // of row lane % 16
    bool is_text = true;
    const auto angles_of = [&](int i) {
      Angles angles;
      const int row = i % kWarpRows + lane_index() / 8, first = map.first_frequency(step);
      if (is_text) {
        angles.load(step, step.angles_at(__shfl_sync(kWholeWarp, position, row)), first);
      } else {
        angles.load_interleaved(step, tile.token(p, first_row + row), first);
      }
      return angles;
    };
    Angles next{};
    if (step.query_weight) {
      const int token = tile.token(p, first_row + lane_index() % kWarpRows);
      map.weights.load(step.query_weight);
      position = step.positions(token, 0);
      is_text =
          __all_sync(kWholeWarp, step.positions(token, 1 + lane_index() / kWarpRows) == position);
      next = angles_of(0);
    }
    wait_for_copies();
    __syncwarp();
    COREX_NO_UNROLL
    for (int i = 0; i < kWarpRows; i += 4) {
      const int row = first_row + i + lane_index() / 8;
      Head<kSize> head;
      COREX_UNROLL
      for (int j = 0; j < head.kPieces; ++j)
        head.pieces[j] = load_shared<Words>(queries.at(row, head.piece(j)));
      if (step.query_weight) {
        map.angles = next;
        next = angles_of(i + 4);
        map.template apply<kType>(step, head);
      }
      if constexpr (kType != kOperand<kCache>) {
        const float divisor =
            __shfl_sync(kWholeWarp, head.turn_into_f16(), lane_index() / 4 % 4 * 8);
        COREX_UNROLL
        for (int half = 0; half < 2; ++half)
          scale[half] *= i == lane_index() / 16 * 4 + 8 * half ? divisor : 1;
      }
      COREX_UNROLL
      for (int j = 0; j < head.kPieces; ++j)
        store_shared(queries.at(row, head.piece(j)), head.pieces[j]);
    }
  }

  template <DType kType>
  __device__ void store_staged(const Params& p, const PrefillTile& tile, Queries staging) const {
    const auto gates_of = [&](int row) {
      Head<kSize> gates{};
      if (p.gate.data && row < first_row + kWarpRows && tile.has_row(p, row))
        gates.load(p.gate.at(0, tile.head(p, row), tile.token(p, row)));
      return gates;
    };
    int row = first_row + lane_index() / 8;
    Head<kSize> next = gates_of(row);
    __syncwarp();
    COREX_NO_UNROLL
    for (; row < first_row + kWarpRows && tile.has_row(p, row); row += 4) {
      const Head<kSize> gates = next;
      next = gates_of(row + 4);
      Head<kSize> head;
      COREX_UNROLL
      for (int j = 0; j < head.kPieces; ++j)
        head.pieces[j] = load_shared<Words>(staging.at(row, head.piece(j)));
      if (p.gate.data) {
        COREX_UNROLL
        for (int j = 0; j < head.kPieces; ++j)
          head.pieces[j] = times_sigmoid(kType, head.pieces[j], gates.pieces[j]);
      }
      const int64_t at = int64_t{tile.token(p, row)} * p.heads + tile.head(p, row);
      COREX_UNROLL
      for (int j = 0; j < head.kPieces; ++j)
        reinterpret_cast<Words*>(p.out + at * kSize)[head.piece(j)] = head.pieces[j];
    }
  }
};

#endif

}  // namespace corex::attention
