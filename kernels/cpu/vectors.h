// A vector of floats in the instruction set that this is compiled for: AVX-512 or AVX2.
#pragma once

// GCC 12 takes the intrinsics' undefined operands for uninitialised variables.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "common/view.h"

#define COREX_WHOLLY_UNROLL _Pragma("GCC unroll 16")

namespace corex {
// The linker must not take one instruction set's copy of a function for another's.
namespace {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#define COREX_WIDE(operation) _mm512_##operation
using RawWords = __m512i;
using RawHalves = __m256i;
#else
constexpr int kLanes = 8;
#define COREX_WIDE(operation) _mm256_##operation
using RawWords = __m256i;
using RawHalves = __m128i;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Four = float __attribute__((vector_size(16)));

template <typename T = Floats>
COREX_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
COREX_INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

COREX_INLINE Floats all(float value) { return COREX_WIDE(set1_ps)(value); }

COREX_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return COREX_WIDE(fmadd_ps)(a, b, c);
}

COREX_INLINE Integers lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Integers>(kNumbers);
}

COREX_INLINE Bits extended(Halves halves) {
  return Bits(COREX_WIDE(cvtepu16_epi32)(RawHalves(halves)));
}

// Lane i gets the lane of `table` that the low bits of index i name.
COREX_INLINE Floats picked(Floats table, Bits indices) {
#ifdef __AVX512F__
  return _mm512_permutexvar_ps(RawWords(indices), table);
#else
  return _mm256_permutevar8x32_ps(table, RawWords(indices));
#endif
}

COREX_INLINE Floats repeated(Four four) {
#ifdef __AVX512F__
  return _mm512_broadcast_f32x4(four);
#else
  return _mm256_set_m128(four, four);
#endif
}

// Each vector's sum, all four by the same tree.
COREX_INLINE Four sums_of(Floats a, Floats b, Floats c, Floats d) {
  const Floats ab = COREX_WIDE(unpacklo_ps)(a, b) + COREX_WIDE(unpackhi_ps)(a, b);
  const Floats cd = COREX_WIDE(unpacklo_ps)(c, d) + COREX_WIDE(unpackhi_ps)(c, d);
  const Floats fours = COREX_WIDE(shuffle_ps)(ab, cd, 0x44) + COREX_WIDE(shuffle_ps)(ab, cd, 0xee);
#ifdef __AVX512F__
  const __m256 eight = _mm512_castps512_ps256(fours) + _mm512_extractf32x8_ps(fours, 1);
#else
  const __m256 eight = fours;
#endif
  return _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
}

COREX_INLINE float sum_of(Floats a) { return sums_of(a, a, a, a)[0]; }

COREX_INLINE Floats decoded(Halves bits, DType type) {
  if (type == DType::bf16) return Floats(extended(bits) << 16);
  return COREX_WIDE(cvtph_ps)(RawHalves(bits));
}

COREX_INLINE Bits rounded_to_bf16(Floats values) {
  const Bits bits = Bits(values), nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  return values == values ? nearest : Bits{} + 0x7fc00000;
}

COREX_INLINE Halves encoded(Floats values, DType type) {
  if (type == DType::bf16) return __builtin_convertvector(rounded_to_bf16(values) >> 16, Halves);
  return Halves(COREX_WIDE(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT));
}

COREX_INLINE Floats rounded(Floats values, DType type) {
  if (type == DType::bf16) return Floats(rounded_to_bf16(values));
  return type == DType::f32 ? values : decoded(encoded(values, type), type);
}

// Within two units in the last place. It gives zero below -87, and stops growing at 88.
COREX_INLINE Floats exponentials(Floats x) {
  const Floats bounded = x > 88 ? all(88) : x;
  // Adding this leaves the nearest integer in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  const Floats shifted = multiply_add(bounded, all(1.44269504f), all(kRounder));
  const Floats twos = shifted - kRounder;
  Floats rest = multiply_add(twos, all(-0x1.62e43p-1f), bounded);  // ln 2, in two parts
  rest = multiply_add(twos, all(0x1.05c61p-29f), rest);
  constexpr float kFactorials[] = {720, 120, 24, 6, 2, 1, 1};
  Floats series = all(1.0f / 5040);
  COREX_WHOLLY_UNROLL
  for (float factorial : kFactorials) series = multiply_add(series, rest, all(1 / factorial));
  return x < -87 ? Floats{} : series * Floats((Bits(shifted) + 127) << 23);
}

COREX_INLINE Floats silus(Floats x) { return x / (1 + exponentials(-x)); }

}  // namespace
}  // namespace corex
