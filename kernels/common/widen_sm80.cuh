// Turns quantized weights into pairs of a 16-bit format, in registers, for the tensor cores.
#pragma once

#include "common/weight.h"

namespace corex {

// An FP8 number's bits are only moved into place, which leaves it too small by the square of this.
// The sums make up for it, in two steps so that neither overflows.
template <DType kType>
constexpr float kFp8Boost = kType == DType::bf16 ? 0x1p60f : 0x1p4f;

// For `widen_fp8`: bytes 2 · pair and 2 · pair + 1 of eight, each followed by copies of its sign.
__device__ __forceinline__ uint32_t fp8_pair(int pair) { return 0x9180 + 0x2222 * pair; }

template <DType kType>
__device__ __forceinline__ uint32_t widen_fp8(uint32_t low, uint32_t high, uint32_t pair) {
  uint32_t extended;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(extended) : "r"(low), "r"(high), "r"(pair));
  return kType == DType::bf16 ? extended << 4 & 0x87f087f0 : extended << 7 & 0xbf80bf80;
}

template <DType kType>
__device__ __forceinline__ uint32_t pair_multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  if (kType == DType::bf16) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// A code, put into the mantissa of this power of two, adds itself to it.
template <DType kType>
constexpr uint32_t kInt4Base = kType == DType::bf16 ? 0x43004300 : 0x64006400;

constexpr uint32_t kSymmetricZeros = 0x11111111u * kSymmetricZero;

// For `widen_int4`, from the zero point in the lowest four bits.
template <DType kType>
__device__ __forceinline__ uint32_t int4_offset(uint32_t zero) {
  return (zero & 15) * 0x10001 + (kInt4Base<kType> | 0x80008000);
}

// Nibbles `pair` and `pair` + 4, less their zero point. Exact.
template <DType kType>
__device__ __forceinline__ uint32_t widen_int4(uint32_t word, int pair, uint32_t offset) {
  constexpr uint32_t kOnes = kType == DType::bf16 ? 0x3f803f80 : 0x3c003c00;
  uint32_t raised;
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"  // (a & b) | c, which the compiler would split
      : "=r"(raised)
      : "r"(word >> 4 * pair), "r"(kInt4Base<kType>));
  return pair_multiply_add<kType>(raised, kOnes, offset);
}

template <DType kType>
__device__ __forceinline__ uint32_t scale_pair(uint32_t pair, uint32_t scales) {
  return pair_multiply_add<kType>(pair, scales, 0x80008000);
}

}  // namespace corex
