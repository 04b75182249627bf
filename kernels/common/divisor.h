#pragma once

#include "common/scalar.h"

namespace corex {

// Division by a multiplication, exact while dividend · value < 2^31.
struct Divisor {
  int value;
  uint32_t magic;

  Divisor(int64_t divisor = 1) : value(divisor), magic(ceil_div(int64_t{1} << 31, divisor)) {}
#if defined(__CUDACC__) && !defined(COREX_ILUVATAR)
  __device__ int quotient(int dividend) const { return __umulhi(2 * dividend, magic); }
#endif
};

}  // namespace corex
