// x in fp32, and its squares, for a caller that takes their mean itself.
#pragma once

#include "common/device.h"

namespace corex {

struct SquaresArgs {
  View x, wide, squares;  // (T, H)
};

void widen_and_square(const SquaresArgs& args, const Cpu& device);
void widen_and_square(const SquaresArgs& args, const Cuda& device);

}  // namespace corex
