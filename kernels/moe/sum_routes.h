// reduce.h's serial_float sum for expert outputs that lie sorted by expert, and then
// sigmoid(shared_gate) · shared. Everything is contiguous, and rows are whole packs. The
// routing and the norm's inputs are read early, so the kernel before must have waited for them
// before letting this one start.
#pragma once

#include "moe/fp8_experts.h"
#include "norm/rms_norm.h"

namespace corex {

struct SumRoutesArgs {
  View outputs;                  // (M, H), in a 16-bit format
  View positions, weights;       // (T · K) int32, (T, K) fp32. A position of -1 is skipped
  View out;                      // (T, H)
  View shared{}, shared_gate{};  // optional: (T, H), and (T, 1) fp32
  InputNorm norm{};              // optional: then applied to `out`, in place
  CodedRows coded{};             // optional: stands for `outputs` and `shared`
};

// The planner's answer: whether the sum's launch takes the norm, with a thread to each pack.
bool sum_takes_norm(const RmsNormArgs& norm);
constexpr int kNormingThreads = 256;

void sum_routes(const SumRoutesArgs& args, const Cuda& device);

}  // namespace corex
