// Number formats and element-wise maths, written once for both devices.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define COREX_INLINE __host__ __device__ __forceinline__
#else
#define COREX_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define COREX_UNROLL _Pragma("unroll")
#define COREX_NO_UNROLL _Pragma("unroll 1")
#else
#define COREX_UNROLL
#define COREX_NO_UNROLL
#endif

// For code that CoreX compiles too, whose __CUDA_ARCH__ says nothing of NVIDIA's instructions.
#if defined(__CUDA_ARCH__) && !defined(COREX_ILUVATAR)
#define COREX_NVIDIA_ARCH __CUDA_ARCH__
#else
#define COREX_NVIDIA_ARCH 0
#endif

namespace corex {

enum class DType : int32_t { f32, f16, bf16, i32, i64, boolean, e4m3, u8, e5m2 };

COREX_INLINE int size_of(DType type) {
  if (type == DType::f16 || type == DType::bf16) return 2;
  return type == DType::i64 ? 8 : type >= DType::boolean ? 1 : 4;
}

COREX_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename T>
COREX_INLINE T smaller(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
COREX_INLINE T larger(T a, T b) {
  return a < b ? b : a;
}

COREX_INLINE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

COREX_INLINE uint32_t to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return bits;
}

COREX_INLINE float not_a_number() { return from_bits(0x7fc00000); }

COREX_INLINE float decode_f16(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
#else
  // Masks in place of branches, so that loops over this vectorise.
  const uint32_t magnitude = (bits & 0x7fff) << 13, exponent = magnitude & 0x0f800000;
  const uint32_t is_subnormal = -uint32_t(exponent == 0),
                 is_special = -uint32_t(exponent >> 23 == 31);
  const uint32_t subnormal = to_bits(from_bits(magnitude + (113 << 23)) - 0x1p-14f);
  const uint32_t normal = magnitude + (112 << 23) + (is_special & 112 << 23);
  return from_bits((bits & 0x8000) << 16 | (is_subnormal & subnormal) | (~is_subnormal & normal));
#endif
}

COREX_INLINE uint32_t encode_f16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t sign = to_bits(value) >> 16 & 0x8000, magnitude = to_bits(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= 0x477ff000) return sign | 0x7c00;
  // Adding 0.5 leaves a subnormal's digits, rounded to even, in the low bits.
  if (magnitude < 0x38800000) return sign | (to_bits(from_bits(magnitude) + 0.5f) - 0x3f000000);
  return sign | (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
#endif
}

// Its bits, moved into an fp16, are the value over 256.
COREX_INLINE float decode_e4m3(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7f;
  return decode_f16((bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7)) * 256;
}

COREX_INLINE uint32_t encode_bf16(float value) {
#if COREX_NVIDIA_ARCH >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const uint32_t bits = to_bits(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// A 16-bit format sits in the low half of `bits`.
COREX_INLINE float decode(uint32_t bits, DType type) {
  return type == DType::f16 ? decode_f16(bits) : from_bits(type == DType::f32 ? bits : bits << 16);
}

COREX_INLINE uint32_t encode(float value, DType type) {
  if (type == DType::f32) return to_bits(value);
  return type == DType::f16 ? encode_f16(value) : encode_bf16(value);
}

// Two values of a 16-bit format in one word.
COREX_INLINE uint32_t encode_pair(float low, float high, DType type) {
#if COREX_NVIDIA_ARCH >= 800
  uint32_t bits;
  if (type == DType::f16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
#else
  return encode(low, type) | encode(high, type) << 16;
#endif
}

COREX_INLINE float round_to(float value, DType type) { return decode(encode(value, type), type); }

// A product that no compiler folds into a later addition.
COREX_INLINE float unfused_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// On a GPU the relative error grows with |x|, to about 1e-6 at 10.
COREX_INLINE float exponential(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  return expf(x);
#endif
}

COREX_INLINE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0f, 1.0f + exponential(-x));
#else
  return 1.0f / (1.0f + expf(-x));
#endif
}

COREX_INLINE float silu(float x) { return x * sigmoid(x); }

COREX_INLINE float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }

COREX_INLINE float inverse_sqrt(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1.0f / sqrtf(x);
#endif
}

}  // namespace corex
