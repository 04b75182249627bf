// A weight in any format, and the portable way to read it. docs/quantization.md has the layouts.
#pragma once

#include <type_traits>

#include "common/view.h"
#include "formats/formats.h"

namespace corex {

constexpr int kFp8BlockShift = 7, kFp8Block = 1 << kFp8BlockShift;
constexpr int kSymmetricZero = 8;

// One row of a weight. Its elements share a scale, and a zero point, in groups.
struct WeightRow {
  Row values, scales, zeros;
  int group_shift, zero_shift;

  template <typename Team>
  COREX_INLINE float dot(const Team& team, const Row& x) const {
    if (!scales.data) return team.dot(values, x);
    float total = 0;
    COREX_NO_UNROLL
    for (int64_t i = team.lane * kPack; i < x.size; i += team.width * kPack) {
      const Pack left = values.dtype == DType::u8 ? int4_pack(i) : fp8_pack(i), right = x.load(i);
      float sum = 0;
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) sum += left.at[j] * right.at[j];
      total += sum * scales[i >> group_shift];
    }
    return team.sum(total);
  }

  COREX_INLINE int zero_of(int64_t group) const {
    return zeros.data ? byte(zeros, group) >> zero_shift & 15 : kSymmetricZero;
  }

 private:
  static COREX_INLINE uint32_t byte(const Row& row, int64_t i) {
    return static_cast<uint8_t>(row.data[i * row.stride]);
  }

  COREX_INLINE Pack fp8_pack(int64_t i) const {
    Pack pack;
    COREX_UNROLL
    for (int j = 0; j < kPack; ++j)
      pack.at[j] = decode_e4m3(i + j < values.size ? byte(values, i + j) : 0);
    return pack;
  }

  // Of 32 elements, number 8a + b is nibble 4b + a.
  COREX_INLINE Pack int4_pack(int64_t i) const {
    const int zero = zero_of(i >> group_shift);
    const int a = i % 32 / kPack;
    Pack pack;
    COREX_UNROLL
    for (int b = 0; b < kPack; ++b) {
      const int code = byte(values, i / 32 * 16 + 2 * b + a / 2) >> a % 2 * 4 & 15;
      pack.at[b] = code - zero;
    }
    return pack;
  }
};

// A matrix (N, K), or a stack of E.
struct Weight {
  View values{};  // FP8: e4m3. Four bits: bytes (N, K / 2)
  View scales{};  // FP8: fp32 (N / 128, K / 128), rounded up. Four bits: (K / group, N)
  View zeros{};   // for four bits, optional: bytes (K / group, N / 2), rounded up
  int group_shift = 0;

  COREX_INLINE explicit operator bool() const { return values.rank != 0; }

  COREX_INLINE Format format() const {
    return !scales ? Format::plain : values.dtype == DType::u8 ? Format::int4 : Format::fp8;
  }

  COREX_INLINE int64_t matrices() const { return values.size[0]; }  // of a stack
  int64_t rows() const { return values ? values.size[values.rank - 2] : 0; }
  int64_t columns() const { return last_size() << (values.dtype == DType::u8); }
  int64_t row_bytes() const { return last_size() * size_of(values.dtype); }

  Weight as_stack() const {
    const auto stack = [](const View& view) { return view.split(0, 1, view.size[0]); };
    return {stack(values), stack(scales), stack(zeros), group_shift};
  }

  // Of a stack.
  COREX_INLINE WeightRow row(int64_t matrix, int64_t i) const {
    WeightRow row{values.row(matrix, i), {}, {}, group_shift, static_cast<int>(i % 2 * 4)};
    if (format() == Format::fp8) row.scales = scales.row(matrix, i >> kFp8BlockShift);
    if (format() == Format::int4) row.scales = column(scales, matrix, i);
    if (zeros) row.zeros = column(zeros, matrix, i / 2);
    return row;
  }

  // Whether the tuned kernels can read it beside activations of `type`.
  bool is_aligned_for(DType type) const {
    if (size_of(type) != 2 || !values.has_aligned_rows()) return false;
    if (format() == Format::plain) return values.dtype == type;
    if (format() == Format::fp8) return is_dense(scales);
    const bool has_words = reinterpret_cast<uintptr_t>(zeros.data) % 4 == 0 && is_dense(zeros);
    return rows() % 8 == 0 && is_aligned(scales.data) && is_dense(scales) && has_words;
  }

 private:
  int64_t last_size() const { return values ? values.size[values.rank - 1] : 0; }

  static COREX_INLINE Row column(const View& view, int64_t matrix, int64_t i) {
    return {view.row(matrix, 0).address(i), view.size[1], view.stride[1], view.dtype};
  }

  static bool is_dense(const View& view) {
    int64_t stride = 1;
    for (int d = view.rank - 1; d >= 0; stride *= view.size[d--]) {
      if (view.size[d] > 1 && view.stride[d] != stride) return false;
    }
    return true;
  }
};

// Calls `run` with the format as a constant.
template <typename Run>
auto with_format(Format format, Run run) {
  if (format == Format::fp8) return run(std::integral_constant<Format, Format::fp8>{});
  if (format == Format::int4) return run(std::integral_constant<Format, Format::int4>{});
  return run(std::integral_constant<Format, Format::plain>{});
}

// A launch serves plain weights and those of one other format. Returns false if `next` is a third.
inline bool join_format(Format& format, const Weight& next) {
  if (format == Format::plain) format = next.format();
  return next.format() == Format::plain || next.format() == format;
}

}  // namespace corex
