// A thread's share of the convolution with four taps: four channels over a few tokens.
#pragma once

#include "common/quick_math.cuh"
#include "gdn/causal_conv.h"
#include "gdn/tiles_sm80.cuh"
#include "gdn/untuned.h"

namespace corex {

constexpr int kConvTaps = 4, kConvHistory = kConvTaps - 1, kConvChannels = 4;

inline bool is_half(DType type) { return type == DType::bf16 || type == DType::f16; }

template <DType kType, int kTokens>
class ConvWindow {
 public:
  struct Inputs {
    uint2 rows[kConvHistory + kTokens];
    int tokens;  // from the first to the sequence's end: may be more than kTokens, or negative
  };

  // `x` is the first channel's input at token 0. Without a weight, inputs pass through.
  __device__ ConvWindow(const char* x, int64_t token_bytes, const View& weight, const View& state,
                        int64_t channel)
      : x_(x), token_bytes_(token_bytes), state_(state), channel_(channel), convolves_(weight) {
    COREX_FOR(pair, kConvChannels / 2) {
      weights_[pair] = {};
      if (!convolves_) continue;
      weights_[pair] = reinterpret_cast<const Words*>(weight.data)[channel / 2 + pair];
    }
  }

  // For a token whose history lies within the sequence.
  __device__ Inputs load_later(const Sequence& sequence, int64_t token, int skipped = 0) const {
    Inputs inputs;
    inputs.tokens = sequence.end - token;
    const char* row = x_ + (token - kConvHistory) * token_bytes_;
    if (skipped <= 0 && inputs.tokens >= kTokens) {
      COREX_FOR(r, kConvHistory + kTokens) {
        inputs.rows[r] = *reinterpret_cast<const uint2*>(row);
        row += token_bytes_;
      }
      return inputs;
    }
    COREX_FOR(r, kConvHistory + kTokens) {
      const bool is_read = (r >= kConvHistory || r >= skipped) && r - kConvHistory < inputs.tokens;
      inputs.rows[r] = is_read ? *reinterpret_cast<const uint2*>(row) : uint2{};
      row += token_bytes_;
    }
    return inputs;
  }

  __device__ Inputs load(const Sequence& sequence, int64_t token) const {
    const int remembered = sequence.first - token + kConvHistory;
    Inputs inputs = load_later(sequence, token, remembered);
    if (remembered > 0 && convolves_ && sequence.has_state) {
      if (state_.dtype == kType) {
        recall<uint16_t>(inputs, sequence.slot, remembered,
                         [](uint32_t low, uint32_t high) { return low | high << 16; });
      } else if (state_.dtype == DType::f32) {
        recall<float>(inputs, sequence.slot, remembered,
                      [](float low, float high) { return encode_pair(low, high, kType); });
      } else {
        constexpr DType kOther = kType == DType::f16 ? DType::bf16 : DType::f16;
        recall<uint16_t>(inputs, sequence.slot, remembered, [](uint32_t low, uint32_t high) {
          return encode_pair(decode(low, kOther), decode(high, kOther), kType);
        });
      }
    }
    return inputs;
  }

  // Calls `emit` with each token's index and its four results, which past the end are zeros.
  template <typename Emit>
  __device__ void apply(const Inputs& inputs, const Emit& emit) const {
    if (!convolves_) {
      COREX_FOR(t, kTokens) emit(t, inputs.rows[kConvHistory + t]);
      return;
    }
    COREX_FOR(t, kTokens) {
      uint32_t results[2];
      COREX_FOR(pair, 2) {
        const uint32_t both =
            encode_pair(sum(inputs, t, 2 * pair, 1), sum(inputs, t, 2 * pair + 1, 1), kType);
        const uint32_t activated = encode_pair(quick_silu(half_of<kType>(both, 0)),
                                               quick_silu(half_of<kType>(both, 1)), kType);
        results[pair] = activated & (t < inputs.tokens ? ~0u : 0u);
      }
      emit(t, uint2{results[0], results[1]});
    }
  }

  // The same by silu_of_twice. It needs a weight, and goes on past the end as if inputs were zeros.
  template <typename Emit>
  __device__ void apply_quickly(const Inputs& inputs, const Emit& emit) const {
    static_assert(kType == DType::bf16);
    COREX_FOR(t, kTokens) {
      float results[kConvChannels];
      COREX_FOR(c, kConvChannels) {
        results[c] = silu_of_twice(from_bits(encode_pair(0, sum(inputs, t, c, 0.5f), kType)));
      }
      emit(t, uint2{encode_pair(results[0], results[1], kType),
                    encode_pair(results[2], results[3], kType)});
    }
  }

 private:
  __device__ float sum(const Inputs& inputs, int t, int c, float scale) const {
    float total;
    COREX_FOR(tap, kConvTaps) {
      const uint2 row = inputs.rows[t + tap];
      const float weight = scale * half_of<kType>(weights_[c / 2].at[c % 2 * 2 + tap / 2], tap % 2);
      const float input = half_of<kType>(c / 2 ? row.y : row.x, c % 2);
      total = tap ? fmaf(weight, input, total) : weight * input;
    }
    return total;
  }

  // Without a branch between the loads, so that they travel together.
  template <typename Element, typename Join>
  __device__ void recall(Inputs& inputs, int64_t slot, int remembered, const Join& join) const {
    const Element* first = reinterpret_cast<const Element*>(state_.data) + slot * state_.stride[0] +
                           channel_ * state_.stride[1];
    COREX_FOR(r, kConvHistory) {
      const Element* row =
          first + smaller(kConvHistory - remembered + r, kConvHistory - 1) * state_.stride[2];
      const auto at = [&](int c) { return row[c * state_.stride[1]]; };
      const uint2 old{join(at(0), at(1)), join(at(2), at(3))};
      inputs.rows[r] = r < remembered ? old : inputs.rows[r];
    }
  }

  const char* x_;
  int64_t token_bytes_;
  const View& state_;
  int64_t channel_;
  bool convolves_;
  Words weights_[kConvChannels / 2];
};

}  // namespace corex
