// A decode's products by warps. A warp scores some keys of a tile for 16 rows, and then sums an
// eighth of the columns over all keys and rows, so that no sums pass between warps.
#pragma once

#include "attention/decode_block.cuh"

namespace corex::attention {

template <typename S>
struct WarpProducts;

#if __CUDA_ARCH__ >= 800
#define COREX_HAS_DECODE_PRODUCTS

// One warp's 16 rows, against its keys of each tile. scores[j][2h + c] belongs to row lane / 4 + 8h
// and key 8j + 2 · (lane % 4) + c.
template <typename S>
struct WarpScorer {
  static constexpr int kScoredKeys = S::kKeys / S::kKeyGroups, kEights = kScoredKeys / 8;
  int row_tile, key_group;
  uint32_t query[S::kSize / 16][4];
  float scores[kEights][4];
  float scale[2];
  RunningSoftmax softmax[2];

  __device__ int row(int half) const { return 16 * row_tile + lane_index() / 4 + 8 * half; }

  __device__ void load(const Shared<S>& shared, float common_scale) {
    COREX_UNROLL
    for (int half = 0; half < 2; ++half)
      scale[half] = common_scale * (kIsFp8<S::kCache> ? shared.exchange.divisor[row(half)] : 1);
    const auto queries = shared.queries;
    const uint32_t own = opaque(queries.at(16 * row_tile + lane_index() % 16, lane_index() / 16));
    COREX_UNROLL
    for (int i = 0; i < S::kSize / 16; ++i) load_matrices(query[i], queries.moved(own, 0, 2 * i));
  }

  __device__ void score(typename S::Tile keys) {
    // Few keys would make one long chain of products.
    constexpr int kChains = kEights < 4 ? 2 : 1;
    constexpr DType kType = kOperand<S::kCache>;
    const int lane = lane_index();
    const uint32_t own = opaque(keys.at(key_group * kScoredKeys + lane % 8, lane / 8));
    float sums[kEights][kChains][4] = {};
    COREX_UNROLL
    for (int i = 0; i < S::kHeadBytes / 64; ++i) {
      COREX_UNROLL
      for (int j = 0; j < kEights; ++j) {
        uint32_t key[4];
        load_matrices(key, keys.moved(own, 8 * j, 4 * i));
        if constexpr (kIsFp8<S::kCache>) {
          COREX_UNROLL
          for (int k = 0; k < 4; ++k) {
            const uint2 wide = widen<S::kCache>(key[k]);
            warp_product<kType>(sums[j][k % kChains], query[4 * i + k], wide.x, wide.y);
          }
        } else {
          warp_product<kType>(sums[j][0], query[2 * i], key[0], key[1]);
          warp_product<kType>(sums[j][kChains - 1], query[2 * i + 1], key[2], key[3]);
        }
      }
    }
    COREX_UNROLL
    for (int i = 0; i < 4 * kEights; ++i) {
      scores[i / 4][i % 4] = sums[i / 4][0][i % 4];
      if (kChains > 1) scores[i / 4][i % 4] += sums[i / 4][kChains - 1][i % 4];
    }
  }

  __device__ void mask(const Params& p, const Sequence& sequence, const Place& place,
                       int first_key) {
    const int own_key = first_key + key_group * kScoredKeys + lane_index() % 4 * 2;
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const unsigned seen = sequence.keys_seen(p, place.query(p, opaque(row(half))));
      COREX_UNROLL
      for (int i = 0; i < 2 * kEights; ++i) {
        const unsigned key = own_key + i / 2 * 8 + i % 2;
        if (key >= seen) scores[i / 2][2 * half + i % 2] = -INFINITY;
      }
    }
  }

  __device__ void tell_largest(typename S::Exchange& exchange) const {
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      float largest = -INFINITY;
      COREX_UNROLL
      for (const auto& four : scores)
        largest = fmaxf(largest, fmaxf(four[2 * half], four[2 * half + 1]));
      exchange.largest[row(half)][lane_index() % 4].at[key_group] = largest;
    }
  }

  __device__ void weigh(typename S::Exchange& exchange, typename S::Weights weights) {
    const int own = lane_index() % 4;
    const uint32_t to = opaque(weights.at(row(0), key_group * kEights) + 4 * own);
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto told = exchange.largest[row(half)][own];
      float largest = told.at[0];
      COREX_UNROLL
      for (float other : told.at) largest = fmaxf(largest, other);
      const float factor = softmax[half].admit(largest, scale[half]);
      COREX_UNROLL
      for (int j = 0; j < kEights; ++j) {
        const float low = softmax[half].weigh(scores[j][2 * half], scale[half]);
        const float high = softmax[half].weigh(scores[j][2 * half + 1], scale[half]);
        store_shared(weights.moved(to, 8 * half, j), encode_pair(low, high, kOperand<S::kCache>));
      }
      if (key_group == 0 && own == 0) exchange.factor[row(half)] = factor;
    }
  }

  __device__ void tell_totals(const Shared<S>& shared) const {
    COREX_UNROLL
    for (int half = 0; half < 2; ++half)
      shared.totals[row(half)][lane_index() % 4].at[key_group] = softmax[half].total;
  }
};

// One warp's columns of all rows.
template <typename S>
struct WarpSummer {
  static constexpr int kColumns = S::kSize / kDecodeWarps, kEights = kColumns / 8;
  static constexpr int kPieces = S::kHeadBytes / kDecodeWarps / sizeof(Words);
  int warp;
  float sums[S::kRowTiles][kEights][4] = {};

  __device__ void add(const typename S::Exchange& exchange, typename S::Weights weights,
                      typename S::Tile values) {
    const int lane = lane_index();
    const uint32_t own_values = opaque(values.at(lane, warp * kPieces));
    const uint32_t own_weights = opaque(weights.at(lane % 16, lane / 16));
    COREX_UNROLL
    for (int i = 0; i < 2 * S::kRowTiles; ++i) {
      const float factor = exchange.factor[8 * i + lane / 4];
      COREX_UNROLL
      for (auto& four : sums[i / 2]) four[i % 2 * 2] *= factor, four[i % 2 * 2 + 1] *= factor;
    }
    COREX_UNROLL
    for (int first = 0; first < S::kKeys; first += 32) {
      uint32_t value[kEights][4];
      COREX_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        uint32_t loaded[4];
        load_matrices<true>(loaded, values.moved(own_values, first, piece));
        COREX_UNROLL
        for (int i = 0; i < 4; ++i) {
          if constexpr (kIsFp8<S::kCache>) {
            // Two columns of two keys. One product takes the even columns, and one the odd.
            const uint2 wide = widen<S::kCache>(__byte_perm(loaded[i], 0, 0x3120));
            value[2 * piece][i] = wide.x, value[2 * piece + 1][i] = wide.y;
          } else {
            value[piece][i] = loaded[i];
          }
        }
      }
      COREX_UNROLL
      for (int i = 0; i < 2 * S::kRowTiles; ++i) {
        const int tile = i % S::kRowTiles, k = i / S::kRowTiles * 2;
        uint32_t weight[4];
        load_matrices(weight, weights.moved(own_weights, 16 * tile, first / 8 + k));
        COREX_UNROLL
        for (int j = 0; j < kEights; ++j)
          warp_product<kOperand<S::kCache>>(sums[tile][j], weight, value[j][k], value[j][k + 1]);
      }
    }
  }

  // This lane's pair j of neighbouring columns, in row 8i + lane / 4.
  __device__ float2 pair(int i, int j) const {
    const auto& row = sums[i / 2];
    const int h = i % 2 * 2;
    if (kIsFp8<S::kCache>) return {row[j & ~1][h + j % 2], row[j | 1][h + j % 2]};
    return {row[j][h], row[j][h + 1]};
  }

  __device__ int column(int j) const {
    const int own = lane_index() % 4;
    return warp * kColumns +
           (kIsFp8<S::kCache> ? j / 2 * 16 + 4 * own + j % 2 * 2 : 8 * j + 2 * own);
  }
};

template <typename S>
struct WarpProducts {
  WarpScorer<S> scorer;
  WarpSummer<S> summer;

  __device__ WarpProducts(const Shared<S>& shared, int, float scale) {
    summer.warp = threadIdx.x / kWarpSize;
    scorer.row_tile = summer.warp % S::kRowTiles, scorer.key_group = summer.warp / S::kRowTiles;
    scorer.load(shared, scale);
  }

  static __device__ void publish() {}
  __device__ void score(const Shared<S>& shared) { scorer.score(shared.keys); }
  __device__ void mask(const Params& p, const Sequence& sequence, const Place& place,
                       int first_key) {
    scorer.mask(p, sequence, place, first_key);
  }
  __device__ void tell_largest(const Shared<S>& shared) const {
    scorer.tell_largest(shared.exchange);
  }
  __device__ void weigh(const Shared<S>& shared) { scorer.weigh(shared.exchange, shared.weights); }
  __device__ void tell_totals(const Shared<S>& shared) const { scorer.tell_totals(shared); }
  __device__ void add(const Shared<S>& shared) {
    summer.add(shared.exchange, shared.weights, shared.values);
  }

  template <typename Take>
  __device__ void finish(const Shared<S>& shared, bool is_faulty, Take take) const {
    if (scorer.key_group >= 2) return;
    const int row = opaque(scorer.row(scorer.key_group));
    const auto told = shared.totals[row][lane_index() % 4];
    RunningSoftmax softmax{scorer.key_group ? scorer.softmax[1].reference
                                            : scorer.softmax[0].reference};
    COREX_UNROLL
    for (float total : told.at) softmax.total += total;
    const auto result = softmax.finish(is_faulty);
    if (lane_index() % 4 == 0) take(row, result);
  }

  static constexpr int kOwnRows = 2 * S::kRowTiles, kPairs = WarpSummer<S>::kEights;
  static constexpr bool kPairsAdjoin = kIsFp8<S::kCache>;
  static __device__ int first_row() { return lane_index() / 4; }
  static __device__ int row_offset(int i) { return 8 * i; }
  __device__ int column(int j) const { return summer.column(j); }
  __device__ float2 pair(int i, int j) const { return summer.pair(i, j); }
};

#endif

}  // namespace corex::attention
