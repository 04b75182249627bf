// Rounds rows of activations to FP8, each with a scale of its own. Needs sm_89 or later.
#pragma once

#include "common/device.h"

namespace corex {

struct RoundedRows {
  View x{};       // (M, K), in half precision, with aligned rows
  View values{};  // (M, K), contiguous e4m3
  View scales{};  // (M), contiguous fp32
};

struct RoundToFp8Args {
  RoundedRows parts[2];  // the second is optional
  View cleared;          // one int32, which becomes zero
};

void round_to_fp8(const RoundToFp8Args& args, const Cuda& device);

}  // namespace corex
