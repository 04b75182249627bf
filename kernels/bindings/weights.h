// The arguments that make up a weight.
#pragma once

#include "bindings/call.h"
#include "common/weight.h"

namespace corex {

// `shape` names the sizes of the weight that `values` stands for, and `type` is the activations'.
Weight check_weight(Call& call, const char* name, const Tensor& values,
                    const OptionalTensor& scales, const OptionalTensor& zeros, const char* shape,
                    DType type);

using OptionalTensors = std::optional<std::vector<OptionalTensor>>;

// The scales and zero points of an op's weights, with an entry for each.
class WeightParts {
 public:
  WeightParts(Call& call, int64_t weights, OptionalTensors scales, OptionalTensors zeros);

  Weight check(int index, const char* name, const Tensor& values, const char* shape, DType type) {
    return check_weight(call_, name, values, entry(scales_, index), entry(zeros_, index), shape,
                        type);
  }

 private:
  static OptionalTensor entry(const OptionalTensors& list, int index) {
    return list ? (*list)[index] : std::nullopt;
  }

  Call& call_;
  OptionalTensors scales_, zeros_;
};

}  // namespace corex

#define COREX_PARTS_OF_ONE "Tensor? scales=None, Tensor? zeros=None"
#define COREX_PARTS_OF_EACH "Tensor?[]? scales=None, Tensor?[]? zeros=None, bool fp8_inputs=False"
