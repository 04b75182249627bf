// Normalises each query and key head with 1 + weight, then rotates its first R elements: element i
// pairs with i + R/2. With three rows of positions (time, height, width) the frequencies take
// turns between them, as in interleaved M-RoPE. On a GPU a position outside the table gives NaN.
#pragma once

#include "common/device.h"

namespace corex {

struct QkNormRopeArgs {
  View query, query_weight, query_out;  // (T, Hq, D), (D), (T, Hq, D)
  View key, key_weight, key_out;        // (T, Hkv, D), (D), (T, Hkv, D)
  View positions;                       // (1 or 3, T)
  View cos_sin;                         // (P, R): R/2 cosines, then R/2 sines
  int64_t height_frequencies, width_frequencies;
  float eps;
};

void qk_norm_rope(const QkNormRopeArgs& args, const Cpu& device);
void qk_norm_rope(const QkNormRopeArgs& args, const Cuda& device);

}  // namespace corex
