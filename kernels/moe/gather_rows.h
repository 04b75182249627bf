// out[m] = source[ids[m]], bit for bit. A negative id gives zeros, and one of N or more NaN.
#pragma once

#include "common/device.h"

namespace corex {

struct GatherRowsArgs {
  View source;  // (N, R, C)
  View ids;     // (M)
  View out;     // (M, R, C), in source's format
};

void gather_rows(const GatherRowsArgs& args, const Cpu& device);
void gather_rows(const GatherRowsArgs& args, const Cuda& device);

}  // namespace corex
