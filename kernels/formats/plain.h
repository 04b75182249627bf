// Weights in bf16, fp16 or fp32.
#pragma once

#include "formats/format.h"
#ifdef COREX_ISA_KERNELS
#include "cpu/vectors.h"
#endif

namespace corex {

template <>
struct Layout<Format::plain> {
  static constexpr FormatTraits kTraits{"plain", 1, 0, 32, 0, 0};
};

#ifdef COREX_ISA_KERNELS
namespace {

// A reader's step has kStepBytes, and gives kParts operands, each of which meets the next vector of
// a prepared input. A quantized format's reader is its VectorReader.
template <Format kFormat>
struct VectorReader;

struct FloatOperands {
  static constexpr int kParts = kVectorStep / kLanes;
  static constexpr bool kHasGroups = false;

  void enter(const StoredRow&, int64_t) {}  // the group that starts at this element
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

}  // namespace
#endif

}  // namespace corex
