// Randomness as a function of seed, position and token. It is MurmurHash3 of those four words, as
// in vLLM's own sampler, so a seed keeps its text when a step falls back to that.
#pragma once

#include "common/tasks.h"

namespace corex {

class Noise {
 public:
  // Gumbel noise spans less than this, so a token so far behind another never beats it.
  static constexpr float kSpan = 26;

  COREX_DEVICE Noise(uint32_t seed_low, uint32_t seed_high, uint32_t position)
      : state_(absorb(absorb(absorb(0, seed_low), seed_high), position)) {}

  // The largest noise comes from the smallest uniform numbers, where floats lie densest.
  COREX_DEVICE float gumbel(uint32_t token) const {
    const float u = uniform(token);
    const float series = u + u * u * (0.5f + u * (1.0f / 3 + u * 0.25f));
    const float direct = -logarithm(larger(1 - u, 0x1p-24f));
    return -logarithm(u < 0x1p-5f ? series : direct);
  }

  // In [0, 1), and independent of every token's noise.
  COREX_DEVICE float chance() const { return smaller(uniform(~0u), 1 - 0x1p-24f); }

 private:
  COREX_DEVICE static float logarithm(float x) {
#if COREX_NVIDIA_ARCH
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));  // It never meets a subnormal.
    return x * 0.6931472f;
#else
    return logf(x);
#endif
  }

  COREX_DEVICE static uint32_t rotated(uint32_t x, int by) { return x << by | x >> (32 - by); }

  COREX_DEVICE static uint32_t absorb(uint32_t state, uint32_t word) {
    return rotated(state ^ rotated(word * 0xcc9e2d51, 15) * 0x1b873593, 13) * 5 + 0xe6546b64;
  }

  COREX_DEVICE float uniform(uint32_t word) const {
    uint32_t hash = absorb(state_, word) ^ 16;
    hash = (hash ^ hash >> 16) * 0x85ebca6b;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35;
    return static_cast<float>(hash ^ hash >> 16) * 0x1p-32f + 0x1p-33f;
  }

  uint32_t state_;
};

}  // namespace corex
