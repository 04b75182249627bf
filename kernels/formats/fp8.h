// FP8: e4m3 values (N, K), and fp32 scales (N / 128, K / 128), rounded up, or (N, 1). Blocks may
// also have 64 or 32 rows, as a rank's part of a narrow expert does.
#pragma once

#include "formats/plain.h"

namespace corex {

constexpr int kFp8BlockShift = 7, kFp8Block = 1 << kFp8BlockShift;

template <>
struct Layout<Format::fp8> {
  static constexpr FormatTraits kTraits{"fp8", 2, 128, 64, 64, 210, DType::e4m3, false, 1, true};

  // The scales' own shape tells what shares one.
  static ScaleShape scale_shape(Extent of, Extent given, DType) {
    if (given.rows == of.rows && given.columns == 1) return {kWholeRow, DType::f32, of.rows, 1};
    const int shift = of.rows == given.rows * 32 ? 5 : of.rows == given.rows * 64 ? 6 : 7;
    return {kFp8BlockShift,
            DType::f32,
            ceil_div(of.rows, 1 << shift),
            ceil_div(of.columns, kFp8Block),
            -1,
            shift};
  }

  static bool is_aligned(const View&, const View&) { return true; }

  static RowScales row_scales(const View& scales, int group_shift) {
    if (group_shift != kWholeRow) return {};
    return {scales.data, scales.stride_bytes(0), 4 * sizeof(float)};
  }

  static COREX_INLINE void find_scales(StoredRow& row, const View& scales, const View&,
                                       int64_t matrix, int64_t i, int row_shift) {
    row.scales = scales.row(matrix, i >> row_shift);
  }

  static COREX_INLINE Pack pack(const StoredRow& row, int64_t i) {
    Pack pack;
    COREX_UNROLL
    for (int j = 0; j < kPack; ++j)
      pack.at[j] = decode_e4m3(i + j < row.values.size ? row.byte(row.values, i + j) : 0);
    return pack;
  }
};

#ifdef COREX_ISA_KERNELS
namespace {

// Its bits, moved into an fp16, are the value over 256.
template <>
struct VectorReader<Format::fp8> : FloatOperands {
  static constexpr int kStepBytes = kVectorStep;
  static constexpr bool kHasGroups = true;
  float scale = 0;

  void enter(const StoredRow& row, int64_t i) { scale = row.scales[i >> row.group_shift] * 256; }

  Floats part(const char* step, int p) const {
#ifdef __AVX512F__
    const Halves bytes = Halves(_mm256_cvtepi8_epi16(load<__m128i>(step + p * kLanes)));
#else
    const Halves bytes = Halves(_mm_cvtepi8_epi16(_mm_loadu_si64(step + p * kLanes)));
#endif
    return decoded(bytes << 7 & 0xbf80, DType::f16) * scale;
  }
};

}  // namespace
#endif

}  // namespace corex
