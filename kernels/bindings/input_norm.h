// The arguments of the norm that several ops take before their own work.
#pragma once

#include "bindings/call.h"
#include "norm/rms_norm.h"

namespace corex {

struct CheckedNorm {
  InputNorm norm;
  Tensor sum;
};

// `x` has been checked as "T H".
inline CheckedNorm check_input_norm(Call& call, const View& x, const OptionalTensor& residual,
                                    const Tensor& norm_weight, double eps) {
  const View weight = call.floats("norm_weight", norm_weight, "H");
  const View added = call.floats("residual", residual, "T H", x.dtype);
  const Call::Output sum = call.output(x.dtype, {call["T"], call["H"]});
  return {{weight, added, sum.view, static_cast<float>(eps)}, sum.tensor};
}

}  // namespace corex
