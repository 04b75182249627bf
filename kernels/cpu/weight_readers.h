// How each format of weights gets into vectors. A step of a row has kVectorStep elements in
// kStepBytes, and gives kParts operands, each of which meets the next vector of a prepared input.
#pragma once

#include "cpu/vectors.h"

namespace corex {
namespace {

struct FloatOperands {
  static constexpr int kParts = kVectorStep / kLanes;
  static constexpr bool kHasGroups = false;

  void enter(const WeightRow&, int64_t) {}  // the group that starts at this element
  static Floats add_product(Floats a, Floats b, Floats sum) { return multiply_add(a, b, sum); }
};

struct F32Reader : FloatOperands {
  static constexpr int kStepBytes = 4 * kVectorStep;

  Floats part(const char* step, int p) const { return load(step + p * sizeof(Floats)); }
};

struct F16Reader : FloatOperands {
  static constexpr int kStepBytes = 2 * kVectorStep;

  Floats part(const char* step, int p) const {
    return decoded(load<Halves>(step + p * sizeof(Halves)), DType::f16);
  }
};

#ifdef __AVX512BF16__

// Weights and inputs stay in pairs.
struct Bf16Reader : FloatOperands {
  static constexpr int kParts = 1, kStepBytes = 2 * kVectorStep;

  Floats part(const char* step, int) const { return load(step); }
  static Floats add_product(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }

  static void arrange(float* input, int64_t size) {
    for (int64_t i = 0; i < size; i += kLanes)
      store(input + i / 2, __builtin_convertvector(load<Bits>(input + i) >> 16, Halves));
  }
};

#else

// A shift gives a vector's even elements and a mask its odd ones, so inputs lie in that order.
struct Bf16Reader : FloatOperands {
  static constexpr int kStepBytes = 2 * kVectorStep;

  Floats part(const char* step, int p) const {
    static constexpr Bits kHighHalves = Bits{} + 0xffff0000;
    Bits pairs = load<Bits>(step + p / 2 * sizeof(Bits));
    if (p % 2 == 0) return Floats(pairs << 16);
#ifdef __AVX512F__
    pairs &= kHighHalves;
#else
    asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(kHighHalves));  // No register is left for the mask.
#endif
    return Floats(pairs);
  }

  static void arrange(float* input, int64_t size) {
    for (int64_t i = 0; i < size; i += 2 * kLanes) {
      float pairs[kLanes][2];
      memcpy(pairs, input + i, sizeof pairs);
#pragma omp simd
      for (int j = 0; j < kLanes; ++j)
        input[i + j] = pairs[j][0], input[i + kLanes + j] = pairs[j][1];
    }
  }
};

#endif

// Its bits, moved into an fp16, are the value over 256.
struct Fp8Reader : FloatOperands {
  static constexpr int kStepBytes = kVectorStep;
  static constexpr bool kHasGroups = true;
  float scale = 0;

  void enter(const WeightRow& row, int64_t i) { scale = row.scales[i >> row.group_shift] * 256; }

  Floats part(const char* step, int p) const {
#ifdef __AVX512F__
    const Halves bytes = Halves(_mm256_cvtepi8_epi16(load<__m128i>(step + p * kLanes)));
#else
    const Halves bytes = Halves(_mm_cvtepi8_epi16(_mm_loadu_si64(step + p * kLanes)));
#endif
    return decoded(bytes << 7 & 0xbf80, DType::f16) * scale;
  }
};

// Element 8a + b of a step is nibble a of its halfword b.
struct Int4Reader : FloatOperands {
  static constexpr int kStepBytes = kVectorStep / 2;
  static constexpr bool kHasGroups = true;
  float scale = 0, zero = 0;

  void enter(const WeightRow& row, int64_t i) {
    scale = row.scales[i >> row.group_shift], zero = row.zero_of(i >> row.group_shift);
  }

  Floats part(const char* step, int p) const {
#ifdef __AVX512F__
    const Bits words = extended(Halves(_mm256_broadcastsi128_si256(load<__m128i>(step))));
    const Floats table = (__builtin_convertvector(lane_numbers(), Floats) - zero) * scale;
    return _mm512_permutexvar_ps(RawWords(words >> Bits(lane_numbers() / 8 * 4 + 8 * p)), table);
#else
    const Integers codes = Integers(extended(load<Halves>(step)) >> 4 * p & 15);
    return (__builtin_convertvector(codes, Floats) - zero) * scale;
#endif
  }
};

}  // namespace
}  // namespace corex
