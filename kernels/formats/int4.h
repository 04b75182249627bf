// Four bits: bytes (N, K / 2), scales (K / group, N) in the activations' type, and optional zero
// points as bytes (K / group, N / 2), rounded up. Of 32 elements, number 8a + b is nibble 4b + a.
#pragma once

#include "formats/plain.h"

namespace corex {

constexpr int kSymmetricZero = 8;

template <>
struct Layout<Format::int4> {
  static constexpr FormatTraits kTraits{"int4", 4, 384, 128, 640, 140, DType::u8, true, 32};

  // The scales' own shape tells the size of a group.
  static ScaleShape scale_shape(Extent of, Extent given, DType type) {
    int shift = 7;
    while (shift > 5 && (of.columns % (1 << shift) != 0 || of.columns >> shift < given.rows))
      --shift;
    return {shift, type, of.columns >> shift, of.rows, ceil_div(of.rows, 2)};
  }

  static RowScales row_scales(const View&, int) { return {}; }

  static bool is_aligned(const View& scales, const View& zeros) {
    return scales.size[scales.rank - 1] % 8 == 0 && corex::is_aligned(scales.data) &&
           reinterpret_cast<uintptr_t>(zeros.data) % 4 == 0;
  }

  static COREX_INLINE void find_scales(StoredRow& row, const View& scales, const View& zeros,
                                       int64_t matrix, int64_t i, int) {
    row.scales = column(scales, matrix, i), row.zero_shift = i % 2 * 4;
    if (zeros) row.zeros = column(zeros, matrix, i / 2);
  }

  static COREX_INLINE Pack pack(const StoredRow& row, int64_t i) {
    const int zero = zero_of(row, i), a = i % 32 / kPack;
    Pack pack;
    COREX_UNROLL
    for (int b = 0; b < kPack; ++b) {
      const int code = row.byte(row.values, i / 32 * 16 + 2 * b + a / 2) >> a % 2 * 4 & 15;
      pack.at[b] = code - zero;
    }
    return pack;
  }

  static COREX_INLINE int zero_of(const StoredRow& row, int64_t i) {
    if (!row.zeros.data) return kSymmetricZero;
    return row.byte(row.zeros, i >> row.group_shift) >> row.zero_shift & 15;
  }

  static COREX_INLINE Row column(const View& view, int64_t matrix, int64_t i) {
    return {view.row(matrix, 0).address(i), view.size[1], view.stride[1], view.dtype};
  }
};

#ifdef COREX_ISA_KERNELS
namespace {

// Element 8a + b of a step is nibble a of its halfword b.
template <>
struct VectorReader<Format::int4> : FloatOperands {
  static constexpr int kStepBytes = kVectorStep / 2;
  static constexpr bool kHasGroups = true;
  float scale = 0, zero = 0;

  void enter(const StoredRow& row, int64_t i) {
    scale = row.scales[i >> row.group_shift], zero = Layout<Format::int4>::zero_of(row, i);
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
#endif

}  // namespace corex
