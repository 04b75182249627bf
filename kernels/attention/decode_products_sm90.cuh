// A decode's products by Hopper's warpgroups, for heads of 256. They are transposed: keys, and then
// the values' columns, fill the 64 side, so that few rows waste nothing and FP8 is widened in
// registers. The two warpgroups divide the keys of an FP8 tile, or else the rows, and then the
// columns.
#pragma once

#include "attention/decode_block.cuh"
#include "common/wgmma_sm90.cuh"

namespace corex::attention {

template <typename S>
class GroupProducts;

#ifdef COREX_HAS_WGMMA
#define COREX_HAS_DECODE_PRODUCTS

template <typename S>
class GroupProducts {
  static constexpr bool kWidens = kIsFp8<S::kCache>;
  static constexpr DType kType = kOperand<S::kCache>;
  // The rows that a warpgroup scores, and those of them that a lane has, each with two keys.
  static constexpr int kScored = kWidens ? S::kRows : S::kRows / 2, kLaneRows = kScored / 4;
  static constexpr int kHeld = S::kRows / kWarpSize;

 public:
  __device__ GroupProducts(const Shared<S>& shared, int rows, float scale)
      : warp_(uniform(threadIdx.x / kWarpSize)), scale_(scale) {
    COREX_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const int row = kWarpSize * i + lane_index();
      references_[i] = -FLT_MAX;
      if (kWidens)
        has_divisors_ |= __any_sync(kWholeWarp, row < rows && shared.exchange.divisor[row] != 1);
    }
  }

  static __device__ void publish() { publish_to_async_units(); }

  __device__ void score(const Shared<S>& shared) {
    const SharedOperand queries(shared.queries.address + first_scored() * kPanelRowBytes);
    const auto queries_at = [&](int i) {
      return queries + (i / 4 * S::Queries::kPanelBytes + i % 4 * 32);
    };
    COREX_UNROLL
    for (float& score : scores_) score = 0;
    if constexpr (kWidens) {
      const uint32_t own =
          opaque(shared.keys.at(16 * warp_ + lane_index() % 16, lane_index() / 16));
      in_batches(
          [&](uint32_t (&bytes)[4], int i) { load_matrices(bytes, shared.keys.moved(own, 0, i)); },
          [](uint32_t upper, uint32_t lower, uint32_t (&keys)[4]) {
            const uint2 first = widen<S::kCache>(upper), second = widen<S::kCache>(lower);
            keys[0] = first.x, keys[1] = second.x, keys[2] = first.y, keys[3] = second.y;
          },
          [&](const uint32_t (&keys)[4], int i) {
            group_product<kType, kScored>(scores_, keys, queries_at(i));
          });
    } else {
      const SharedOperand keys(shared.keys.address);
      pin(scores_);
      begin_products();
      COREX_UNROLL
      for (int i = 0; i < S::kSize / 16; ++i)
        group_product<kType, kScored>(scores_, keys + (i / 4 * S::Tile::kPanelBytes + i % 4 * 32),
                                      queries_at(i));
      close_product_group();
    }
    wait_for_product_groups<0>();
    pin(scores_);
    if (!has_divisors_) return;
    COREX_UNROLL
    for (int i = 0; i < 2 * kLaneRows; ++i)
      score_of(i / 2, i % 2) *= shared.exchange.divisor[scored_row(i / 2)];
  }

  __device__ void mask(const Params& p, const Sequence& sequence, const Place& place,
                       int first_key) {
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int key = first_key + 16 * key_group() + lane_index() / 4 + 8 * half;
      const int first_query = p.causal ? larger(key - sequence.keys + sequence.queries, 0) : 0;
      const int first_seeing = key < 0 ? S::kRows : first_query * p.group.value - place.first_row;
      COREX_UNROLL
      for (int i = 0; i < kLaneRows; ++i) {
        if (scored_row(i) < first_seeing) score_of(i, half) = -INFINITY;
      }
    }
  }

  __device__ void tell_largest(const Shared<S>& shared) {
    float largest[kLaneRows];
    COREX_UNROLL
    for (int i = 0; i < kLaneRows; ++i) largest[i] = fmaxf(score_of(i, 0), score_of(i, 1));
    tell(shared.exchange.largest, largest, [](float a, float b) { return fmaxf(a, b); });
  }

  // Every warp follows the references of all rows, a row to a lane.
  __device__ void weigh(const Shared<S>& shared) {
    float factors[kHeld];
    bool rescales = false;
    COREX_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const auto told = shared.exchange.largest[kWarpSize * i + lane_index()][0];
      float largest = told.at[0];
      COREX_UNROLL
      for (float other : told.at) largest = fmaxf(largest, other);
      RunningSoftmax softmax{references_[i]};
      factors[i] = softmax.raise_to(largest * scale_);
      rescales |= references_[i] != -FLT_MAX && factors[i] < 1;
      references_[i] = softmax.reference;
    }
    if (__any_sync(kWholeWarp, rescales)) rescale(factors);

    const int lane = lane_index();
    const uint32_t to = opaque(shared.weights.at(first_scored() + lane / 16 * 8 + lane % 8,
                                                 2 * key_group() + lane / 8 % 2));
    COREX_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      RunningSoftmax softmax{of_scored_row(references_, i), totals_[i]};
      COREX_UNROLL
      for (int half = 0; half < 2; ++half)
        score_of(i, half) = softmax.weigh(score_of(i, half), scale_);
      totals_[i] = softmax.total;
    }
    COREX_UNROLL
    for (int first = 0; first < kScored; first += 16) {
      const auto pair = [own = scores_ + first / 2](int i) {
        return encode_pair(own[2 * i], own[2 * i + 1], kType);
      };
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       to + first * kPanelRowBytes),
                   "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3))
                   : "memory");
    }
  }

  __device__ void tell_totals(const Shared<S>& shared) {
    tell(shared.totals, totals_, [](float a, float b) { return a + b; });
  }

  __device__ void add(const Shared<S>& shared) {
    const SharedOperand weights(shared.weights.address);
    const auto weights_at = [&](int i) {
      return weights + (i / 4 * S::Weights::kPanelBytes + i % 4 * 32);
    };
    pin(sums_[0]), pin(sums_[1]);
    if constexpr (kWidens) {
      const uint32_t own =
          opaque(shared.values.at(lane_index() % 16, 2 * warp_ + lane_index() / 16));
      in_batches([&](uint32_t (&bytes)[4],
                     int i) { load_matrices<true>(bytes, shared.values.moved(own, 8 * i, 0)); },
                 // Two columns of two keys. The even column takes a product's upper row, and the
                 // odd its lower.
                 [](uint32_t early, uint32_t late, uint32_t (&values)[4]) {
                   const uint2 first = widen<S::kCache>(__byte_perm(early, 0, 0x3120));
                   const uint2 second = widen<S::kCache>(__byte_perm(late, 0, 0x3120));
                   values[0] = first.x, values[1] = first.y, values[2] = second.x,
                   values[3] = second.y;
                 },
                 [&](const uint32_t (&values)[4], int i) {
                   group_product<kType, S::kRows>(sums_[i % 2], values, weights_at(i / 2));
                 });
    } else {
      const SharedOperand values(shared.values.address + warp_ / 4 * 2 * S::Tile::kPanelBytes,
                                 S::Tile::kPanelBytes);
      begin_products();
      COREX_UNROLL
      for (int i = 0; i < S::kKeys / 8; ++i) {
        group_product<kType, S::kRows, true>(
            sums_[i % 2], values + (i % 2 * S::Tile::kPanelBytes + i / 2 * 16 * kPanelRowBytes),
            weights_at(i / 2));
      }
      close_product_group();
    }
    wait_for_product_groups<0>();
    pin(sums_[0]), pin(sums_[1]);
  }

  template <typename Take>
  __device__ void finish(const Shared<S>& shared, bool is_faulty, Take take) {
    if (warp_ < kHeld) {
      const auto told = shared.totals[threadIdx.x][0];
      RunningSoftmax softmax;
      COREX_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        // A plain choice would become an index, and move every member to local memory.
        const float held = from_bits(opaque(to_bits(references_[i])));
        if (warp_ == i) softmax.reference = held;
      }
      COREX_UNROLL
      for (float total : told.at) softmax.total += total;
      take(threadIdx.x, softmax.result(is_faulty));
    }
    if constexpr (!kWidens) {
      // Two lanes with a column of two rows each take a row of two columns instead.
      const bool is_odd = lane_index() / 4 % 2;
      COREX_UNROLL
      for (int i = 0; i < S::kRows / 2; ++i) {
        float &first = sums_[i % 2][i & ~1], &second = sums_[i % 2][i | 1];
        const float other = __shfl_xor_sync(kWholeWarp, is_odd ? first : second, 4);
        first = is_odd ? other : first, second = is_odd ? second : other;
      }
    }
  }

  static constexpr int kOwnRows = S::kRows / (kWidens ? 4 : 8), kPairs = kWidens ? 2 : 4;
  static constexpr bool kPairsAdjoin = false;
  static __device__ int first_row() {
    return lane_index() % 4 * 2 + (kWidens ? 0 : lane_index() / 4 % 2);
  }
  static __device__ int row_offset(int i) { return kWidens ? i / 2 * 8 + i % 2 : 8 * i; }

  __device__ int column(int j) const {
    if (kWidens) return 32 * warp_ + 16 * j + lane_index() / 4 * 2;
    return warp_ / 4 * 128 + j / 2 * 64 + warp_ % 4 * 16 + j % 2 * 8 + lane_index() / 8 * 2;
  }

  __device__ float2 pair(int i, int j) const {
    const float* own = kWidens ? sums_[j] + i / 2 * 4 + i % 2 : sums_[j / 2] + 4 * i + j % 2 * 2;
    return {own[0], own[kWidens ? 2 : 1]};
  }

 private:
  __device__ int key_group() const { return warp_ % S::kKeyGroups; }
  __device__ int first_scored() const { return kWidens ? 0 : warp_ / 4 * kScored; }
  static __device__ int lane_row(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }
  __device__ int scored_row(int i) const { return first_scored() + lane_row(i); }
  __device__ float& score_of(int i, int half) { return scores_[i / 2 * 4 + 2 * half + i % 2]; }

  __device__ float of_scored_row(const float (&held)[kHeld], int i) const {
    const float first = held[i / 8], second = held[kWidens ? i / 8 : kHeld / 2 + i / 8];
    const float own = warp_ < 4 ? first : second;
    return __shfl_sync(kWholeWarp, own, scored_row(i));
  }

  // Sixteen products whose left operands come from FP8. Four run while the next four are widened.
  template <typename Load, typename Widen, typename Multiply>
  static __device__ void in_batches(Load load, Widen widen, Multiply multiply) {
    constexpr int kProducts = 16, kBatch = 4;
    uint32_t bytes[kProducts / 2][4], operands[kProducts][4];
    COREX_UNROLL
    for (int i = 0; i < kProducts; i += 2) load(bytes[i / 2], i);
    COREX_UNROLL
    for (int first = 0; first < kProducts; first += kBatch) {
      if (first >= 2 * kBatch) wait_for_product_groups<1>();
      COREX_UNROLL
      for (int i = first; i < first + kBatch; ++i) {
        widen(bytes[i / 2][i % 2 * 2], bytes[i / 2][i % 2 * 2 + 1], operands[i]);
        COREX_UNROLL
        for (uint32_t& word : operands[i]) word = opaque(word);
      }
      begin_products();
      COREX_UNROLL
      for (int i = first; i < first + kBatch; ++i) multiply(operands[i], i);
      close_product_group();
    }
  }

  // Over the warp's keys. At each step two lanes give each other half of their rows.
  template <int kGap = kWarpSize / 2, int kCount, typename Combine>
  __device__ void tell(typename S::OfGroups (*to)[1], const float (&own)[kCount], Combine combine,
                       int first = 0) const {
    if constexpr (kGap < 4) {
      COREX_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (first < kLaneRows) to[scored_row(first + i)][0].at[key_group()] = own[i];
      }
    } else {
      constexpr int kHalf = kCount / 2, kKept = kCount - kHalf;
      const bool is_upper = lane_index() & kGap;
      float kept[kKept];
      COREX_UNROLL
      for (int i = 0; i < kKept; ++i) {
        const float low = own[i], high = own[i + kHalf];
        kept[i] = combine(is_upper ? high : low,
                          __shfl_xor_sync(kWholeWarp, is_upper ? low : high, kGap));
      }
      // Of one row, the upper lane is left with none.
      tell<kGap / 2>(to, kept, combine, first + (!is_upper ? 0 : kHalf > 0 ? kHalf : kLaneRows));
    }
  }

  __device__ void rescale(const float (&factors)[kHeld]) {
    COREX_UNROLL
    for (int i = 0; i < kLaneRows; ++i) totals_[i] *= of_scored_row(factors, i);
    COREX_UNROLL
    for (int i = 0; i < S::kRows / 4; ++i) {
      const float factor = __shfl_sync(kWholeWarp, factors[i / 8], lane_row(i));
      COREX_UNROLL
      for (int j = 0; j < 4; ++j) sums_[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2] *= factor;
    }
  }

  int warp_;
  float scale_;
  bool has_divisors_ = false;
  float scores_[kScored / 2], references_[kHeld], totals_[kLaneRows] = {};
  float sums_[2][S::kRows / 2] = {};
};

#endif

}  // namespace corex::attention
