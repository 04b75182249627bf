// reduce.h's serial_float sum for expert outputs that lie sorted by expert, and then
// sigmoid(shared_gate) · shared. Everything is contiguous, and rows are whole packs. The
// routing is read early, so the kernel before must have waited for it before letting this one
// start.
#pragma once

#include "common/device.h"

namespace corex {

struct SumRoutesArgs {
  View outputs;                  // (M, H), in a 16-bit format
  View positions, weights;       // (T · K) int32, (T, K) fp32. A position of -1 is skipped
  View out;                      // (T, H)
  View shared{}, shared_gate{};  // optional: (T, H), and (T, 1) fp32
};

void sum_routes(const SumRoutesArgs& args, const Cuda& device);

}  // namespace corex
