// The order of a row's tokens, and their probabilities.
#pragma once

#include "sampling/row.h"

namespace corex {

// A token's place in the order: by value, and then the lower id first. No two are equal.
using Key = uint64_t;

COREX_DEVICE Key key_of(uint32_t rank, int token) {
  return Key{rank} << kTokenBits | (kMostTokens - 1 - token);
}
COREX_DEVICE Key lowest_key(uint32_t rank) { return Key{rank} << kTokenBits; }
COREX_DEVICE int token_of(Key key) { return ~key & (kMostTokens - 1); }
COREX_DEVICE float value_of(Key key) { return value_of_rank(key >> kTokenBits); }

// The lowest and the highest key of a token that is not ruled out.
constexpr Key kBottom = Key{0x00800001} << kTokenBits,
              kCeiling = (Key{0xff800000} << kTokenBits) - 1;

COREX_DEVICE float power_of_two(float x) {
#if COREX_NVIDIA_ARCH
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));  // A subnormal result has no mass anyway.
  return x;
#else
  return exp2f(x);
#endif
}

// Probabilities up to a factor. Masses are integers, whose sum is the same in any order.
struct Softmax {
  static constexpr float kTopMass = 0x1p31f;
  float top, scale;

  COREX_DEVICE static float scale_for(float temperature) {
    return smaller(1 / temperature, FLT_MAX);
  }
  COREX_DEVICE float exponent(float value) const { return unfused_product(value - top, scale); }
  COREX_DEVICE float weight(float value) const {
    return unfused_product(power_of_two(unfused_product(exponent(value), 1.442695f)), kTopMass);
  }
  COREX_DEVICE uint32_t mass(float value) const {
    return static_cast<uint32_t>(weight(value) + 0.5f);
  }
};

}  // namespace corex
