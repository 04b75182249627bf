// The one-byte formats of a cache. A byte stands for its number times the scale of its head.
#pragma once

#include "common/view.h"

namespace corex {

template <DType kType>
constexpr bool kIsFp8 = kType == DType::e4m3 || kType == DType::e5m2;

COREX_INLINE bool is_fp8(DType type) { return type == DType::e4m3 || type == DType::e5m2; }

COREX_INLINE float decode_fp8(uint32_t bits, DType type) {
  return type == DType::e4m3 ? decode_e4m3(bits) : decode_f16(bits << 8);
}

// To the nearest finite number, ties to even. NaN stays NaN.
COREX_INLINE uint32_t encode_fp8(float value, DType type) {
  if (value != value) return 0x7f;
  const bool is_e4m3 = type == DType::e4m3;
  const uint32_t dropped = is_e4m3 ? 20 : 21, rebias = (is_e4m3 ? 120 : 112) << 23;
  const uint32_t sign = to_bits(value) >> 24 & 0x80;
  const float magnitude = fminf(fabsf(value), is_e4m3 ? 448.0f : 57344.0f);
  const uint32_t bits = to_bits(magnitude);
  if (bits < rebias + (1 << 23)) {
    // The last place of this number is worth the smallest subnormal.
    const uint32_t carrier = rebias + ((dropped + 1) << 23);
    return sign | (to_bits(magnitude + from_bits(carrier)) - carrier);
  }
  return sign | (bits - rebias + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

// In the low 16 bits.
COREX_INLINE uint32_t encode_fp8_pair(float low, float high, DType type) {
#if COREX_NVIDIA_ARCH >= 890
  uint16_t bits;
  if (type == DType::e4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  }
  return bits;
#else
  return encode_fp8(low, type) | encode_fp8(high, type) << 8;
#endif
}

struct alignas(8) Fp8Pack {
  uint32_t at[2];
};

COREX_INLINE Fp8Pack quantize(const Pack& pack, float inverse_scale, DType type) {
  const auto pair = [&](int i) {
    return encode_fp8_pair(pack.at[i] * inverse_scale, pack.at[i + 1] * inverse_scale, type);
  };
  return {{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16}};
}

// One scale for each KV head, or with a stride of zero one for all. Absent, they are 1.
struct HeadScales {
  const float* data;
  int64_t stride;

  COREX_INLINE float load(int64_t head) const { return data ? data[head * stride] : 1.0f; }
  static COREX_INLINE float checked(float scale) { return scale > 0 ? scale : not_a_number(); }
  COREX_INLINE float of(int64_t head) const { return checked(load(head)); }
};

}  // namespace corex
