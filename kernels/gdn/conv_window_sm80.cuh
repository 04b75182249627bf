// A thread's share of the convolution with four taps: four channels over a few tokens.
#pragma once

#include "gdn/causal_conv.h"
#include "gdn/tiles_sm80.cuh"

namespace corex {

constexpr int kConvTaps = 4, kConvHistory = kConvTaps - 1, kConvChannels = 4;

inline bool is_half(DType type) { return type == DType::bf16 || type == DType::f16; }

inline bool has_dense_taps(const View& weight, DType type) {
  return weight.dtype == type && weight.size[1] == kConvTaps && weight.stride[0] == kConvTaps &&
         weight.stride[1] == 1 && is_aligned(weight.data);
}

constexpr float kLog2E = 1.4426950408889634f;

// These two flush subnormal numbers to zero, which spares them a third of their instructions.
__device__ __forceinline__ float quick_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ __forceinline__ float quick_silu(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1.0f + quick_exp2(x * -kLog2E)));
  return x * inverse;
}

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

  __device__ Inputs load(const Sequence& sequence, int64_t token) const {
    Inputs inputs;
    inputs.tokens = sequence.end - token;
    const int remembered = sequence.first - token + kConvHistory;
    const char* row = x_ + (token - kConvHistory) * token_bytes_;
    COREX_FOR(r, kConvHistory + kTokens) {
      const bool is_read =
          (r >= kConvHistory || r >= remembered) && r - kConvHistory < inputs.tokens;
      inputs.rows[r] = is_read ? *reinterpret_cast<const uint2*>(row) : uint2{};
      row += token_bytes_;
    }
    if (remembered > 0 && convolves_ && sequence.has_state) {
      COREX_FOR(r, kConvHistory) {
        if (r >= remembered) continue;
        float old[kConvChannels];
        COREX_FOR(c, kConvChannels) {
          old[c] = state_.row(sequence.slot, channel_ + c)[kConvHistory - remembered + r];
        }
        inputs.rows[r] = {encode_pair(old[0], old[1], kType), encode_pair(old[2], old[3], kType)};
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
        float sums[2];
        COREX_FOR(c, 2) {
          COREX_FOR(tap, kConvTaps) {
            const uint2 row = inputs.rows[t + tap];
            const float weight = half_of<kType>(weights_[pair].at[2 * c + tap / 2], tap % 2);
            const float input = half_of<kType>(pair ? row.y : row.x, c);
            sums[c] = tap ? fmaf(weight, input, sums[c]) : weight * input;
          }
        }
        const uint32_t both = encode_pair(sums[0], sums[1], kType);
        const uint32_t activated = encode_pair(quick_silu(half_of<kType>(both, 0)),
                                               quick_silu(half_of<kType>(both, 1)), kType);
        results[pair] = activated & (t < inputs.tokens ? ~0u : 0u);
      }
      emit(t, uint2{results[0], results[1]});
    }
  }

 private:
  const char* x_;
  int64_t token_bytes_;
  const View& state_;
  int64_t channel_;
  bool convolves_;
  Words weights_[kConvChannels / 2];
};

}  // namespace corex
