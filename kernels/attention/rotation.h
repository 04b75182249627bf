// The rotation that both rotary kernels apply.
#pragma once

#include "common/view.h"

namespace corex {

struct Rotated {
  float first, second;
};

// A row of `cos_sin` holds cosines, then sines. A position outside the table gives NaN.
template <typename Rows>
COREX_INLINE Rotated rotate_pair(float first, float second, const View& cos_sin, int64_t position,
                                 int64_t frequency) {
  float cos = not_a_number(), sin = cos;
  if (position >= 0 && position < cos_sin.size[0]) {
    cos = Rows::of(cos_sin, position)[frequency];
    sin = Rows::of(cos_sin, position)[cos_sin.size[1] / 2 + frequency];
  }
  // The compiler could fuse either product, and choose differently for each kernel.
  return {unfused_product(first, cos) - unfused_product(second, sin),
          unfused_product(second, cos) + unfused_product(first, sin)};
}

}  // namespace corex
