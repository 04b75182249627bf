// The causal convolution of each channel over time, rounded, then silu. The state holds each
// sequence's last W - 1 inputs, oldest first, and is updated in place.
#pragma once

#include "gdn/sequences.h"

namespace corex {

struct CausalConvArgs {
  View x, out;  // (T, C)
  View weight;  // (C, W)
  View state;   // (slots, C, W - 1)
  Sequences sequences;
};

void causal_conv(const CausalConvArgs& args, const Cpu& device);
void causal_conv(const CausalConvArgs& args, const Cuda& device);

COREX_INLINE float activate_convolution(float sum, DType type) {
  return round_to(silu(round_to(sum, type)), type);
}

}  // namespace corex
