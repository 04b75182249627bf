// The arguments that make up a weight.
#pragma once

#include "bindings/call.h"
#include "common/weight.h"

namespace corex {

// What goes with a weight's values.
struct WeightParts {
  OptionalTensor scales, zeros;
  std::string_view format;  // empty if the caller named none
};

// `shape` names the sizes of the weight that `values` stands for, and `type` is the activations'.
Weight check_weight(Call& call, const char* name, const Tensor& values, const WeightParts& parts,
                    const char* shape, DType type);

using OptionalTensors = std::optional<std::vector<OptionalTensor>>;

// The same for all of an op's weights. `formats` has their names, with spaces between.
struct PartLists {
  const OptionalTensors &scales, &zeros;
  std::string_view formats;

  std::vector<WeightParts> split(const Call& call, int64_t weights) const;
};

}  // namespace corex

#define COREX_PARTS_OF_ONE "Tensor? scales=None, Tensor? zeros=None, str format=''"
#define COREX_PARTS_OF_EACH \
  "Tensor?[]? scales=None, Tensor?[]? zeros=None, bool fp8_inputs=False, str formats=''"
