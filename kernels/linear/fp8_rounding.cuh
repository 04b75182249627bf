// Rounds activations to FP8. Needs sm_89 or later.
#pragma once

#include "common/view.h"

namespace corex {

// The least range of a row, and scale of a block of weights. They stand in for zero, which has no
// inverse.
constexpr float kLargestFp8 = 448, kLeastFp8Range = 0x1p-60f, kLeastFp8Unit = 0x1p-50f;

#if __CUDA_ARCH__ >= 890

// Of two pairs, with any signs. NaN loses.
template <DType kType>
__device__ __forceinline__ uint32_t larger_sizes(uint32_t a, uint32_t b) {
  if (kType == DType::bf16) asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if (kType == DType::f16) asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <DType kType>
__device__ __forceinline__ float larger_size(uint32_t pair) {
  return fmaxf(fabsf(decode(pair & 0xffff, kType)), fabsf(decode(pair >> 16, kType)));
}

__device__ __forceinline__ float as_unit(float scale, float least) {
  return fabsf(scale) < least ? least : scale;
}

__device__ __forceinline__ float inverse_of_normal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ uint32_t four_in_fp8(float a, float b, float c, float d) {
  uint32_t word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

template <DType kType>
__device__ __forceinline__ uint2 pack_in_fp8(const Words& pack, float factor) {
  const Pack values = decode_pack(pack, kType);
  const auto at = [&](int i) { return values.at[i] * factor; };
  return {four_in_fp8(at(0), at(1), at(2), at(3)), four_in_fp8(at(4), at(5), at(6), at(7))};
}

#endif

}  // namespace corex
