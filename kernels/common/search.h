#pragma once

#include "common/scalar.h"

namespace corex {

// The last of `count` runs that starts at or before `place`, or else the first. `start_of` rises.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <typename StartOf>
COREX_INLINE int64_t run_holding(int64_t place, int64_t count, StartOf start_of) {
  int64_t low = 0, high = count - 1;
  while (low < high) {
    const int64_t middle = (low + high + 1) / 2;
    if (start_of(middle) <= place) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

}  // namespace corex
