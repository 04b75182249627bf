// Rotates the first R elements of each head in place. On a GPU a position outside the table gives
// NaN.
#pragma once

#include "common/device.h"

namespace corex {

struct RotaryArgs {
  View query, key;  // (T, Hq, D), and (T, Hkv, D) or absent
  View positions;   // (T)
  View cos_sin;     // (P, R): R/2 cosines, then R/2 sines
  bool neox;        // element i pairs with i + R/2. If not, 2i pairs with 2i + 1
};

void rotary_embedding(const RotaryArgs& args, const Cpu& device);
void rotary_embedding(const RotaryArgs& args, const Cuda& device);

}  // namespace corex
