// A weight in any format, and the portable way to read it.
#pragma once

#include "formats/formats.h"

namespace corex {

struct WeightRow : StoredRow {
  Format format;

  template <typename Team>
  COREX_INLINE float dot(const Team& team, const Row& x) const {
    if (!scales.data) return team.dot(values, x);
    float total = 0;
    COREX_NO_UNROLL
    for (int64_t i = team.lane * kPack; i < x.size; i += team.width * kPack) {
      const Pack left = pack<Format::last>(i), right = x.load(i);
      float sum = 0;
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) sum += left.at[j] * right.at[j];
      total += sum * scales[i >> group_shift];
    }
    return team.sum(total);
  }

 private:
  template <Format kFormat>
  COREX_INLINE Pack pack(int64_t i) const {
    if constexpr (kFormatBefore<kFormat> != Format::plain) {
      if (format != kFormat) return pack<kFormatBefore<kFormat>>(i);
    }
    return Layout<kFormat>::pack(*this, i);
  }
};

// A matrix (N, K), or a stack of E. Its format's header says what the parts hold.
struct Weight {
  View values{}, scales{}, zeros{};
  int group_shift = 0;
  Format tag = Format::plain;
  int row_shift = 0;

  COREX_INLINE explicit operator bool() const { return values.rank != 0; }
  COREX_INLINE Format format() const { return tag; }
  COREX_INLINE int64_t matrices() const { return values.size[0]; }  // of a stack
  int64_t rows() const { return values ? values.size[values.rank - 2] : 0; }
  int64_t columns() const { return last_size() << traits_of(tag).is_packed; }
  int64_t row_bytes() const { return last_size() * size_of(values.dtype); }

  Weight as_stack() const {
    const auto stack = [](const View& view) { return view.split(0, 1, view.size[0]); };
    return {stack(values), stack(scales), stack(zeros), group_shift, tag, row_shift};
  }

  // Of a stack.
  template <Format kFormat = Format::last>
  COREX_INLINE WeightRow row(int64_t matrix, int64_t i) const {
    WeightRow found{{values.row(matrix, i), {}, {}, group_shift, 0}, kFormat};
    if constexpr (kFormat != Format::plain) {
      if (tag != kFormat) return row<kFormatBefore<kFormat>>(matrix, i);
      Layout<kFormat>::find_scales(found, scales, zeros, matrix, i, row_shift);
    }
    return found;
  }

  // Of a stack.
  RowScales row_scales() const {
    return with_format(tag, [&](auto known) {
      if constexpr (known == Format::plain) {
        return RowScales{};
      } else {
        return Layout<known>::row_scales(scales, group_shift);
      }
    });
  }

  // Whether the tuned kernels can read it beside activations of `type`.
  bool is_aligned_for(DType type) const {
    if (size_of(type) != 2 || !values.has_aligned_rows()) return false;
    return with_format(tag, [&](auto known) {
      if constexpr (known == Format::plain) {
        return values.dtype == type;
      } else {
        return is_dense(scales) && is_dense(zeros) && Layout<known>::is_aligned(scales, zeros);
      }
    });
  }

 private:
  int64_t last_size() const { return values ? values.size[values.rank - 1] : 0; }

  static bool is_dense(const View& view) {
    int64_t stride = 1;
    for (int d = view.rank - 1; d >= 0; stride *= view.size[d--]) {
      if (view.size[d] > 1 && view.stride[d] != stride) return false;
    }
    return true;
  }
};

// A launch serves plain weights and those of one other format. Returns false if `next` is a third.
inline bool join_format(Format& format, const Weight& next) {
  if (format == Format::plain) format = next.format();
  return next.format() == Format::plain || next.format() == format;
}

}  // namespace corex
