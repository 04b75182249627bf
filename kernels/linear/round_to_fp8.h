// Rounds rows of activations to FP8, each with a scale of its own. Needs sm_89 or later.
#pragma once

#include "norm/rms_norm.h"

namespace corex {

struct RoundedRows {
  View values{};  // (M, K), contiguous e4m3
  View scales{};  // (M), contiguous fp32

  static RoundedRows scratch_for(const View& x, Host& host) {
    return {host.scratch(DType::e4m3, {x.size[0], x.size[1]}),
            host.scratch(DType::f32, {x.size[0]})};
  }
};

// The second of each pair is optional.
struct RoundToFp8Args {
  View x[2];  // (M, K), in half precision, with aligned rows
  RoundedRows out[2];
  View cleared;  // one int32, which becomes zero
};

void round_to_fp8(const RoundToFp8Args& args, const Cuda& device);

// The norm of x and its rounding in one launch, with the bits of two. `normed` is optional. Returns
// false, having launched nothing, if the planner's `rounding_norm_packs` is zero.
bool norm_and_round(const InputNorm& norm, const View& x, const View& normed,
                    const RoundedRows& out, const Cuda& device);
int rounding_norm_packs(const RmsNormArgs& args, const Chip& chip);

}  // namespace corex
