#include "bindings/weights.h"

namespace corex {
namespace {

// A stack's scales and zero points are stacks too.
std::vector<int64_t> sizes_beside(const Weight& weight, int64_t rows, int64_t columns) {
  if (weight.values.rank == 2) return {rows, columns};
  return {weight.matrices(), rows, columns};
}

// The scales' own shape tells the size of a group.
int int4_group_shift(const Call& call, const char* name, const Weight& weight,
                     const Tensor& scales) {
  const int64_t columns = weight.columns(), rank = scales.dim();
  call.require(columns % 32 == 0, name, " has rows of ", columns, "; expected a multiple of 32");
  const int64_t groups = rank < 2 ? 0 : scales.sizes()[rank - 2];
  int shift = 7;
  while (shift > 5 && (columns % (1 << shift) != 0 || columns >> shift < groups)) --shift;
  return shift;
}

}  // namespace

Weight check_weight(Call& call, const char* name, const Tensor& values,
                    const OptionalTensor& scales, const OptionalTensor& zeros, const char* shape,
                    DType type) {
  if (!scales) {
    const std::optional<DType> given = values.defined() ? dtype_of(values) : std::nullopt;
    call.require(!zeros && given != DType::e4m3, name, " has no scales; expected them, since it is",
                 " quantized");
    return {call.floats(name, values, shape, type)};
  }
  Weight weight{call.quantized(name, values, shape)};
  const std::string scales_name = std::string("scales of ") + name;
  if (weight.values.dtype == DType::e4m3) {
    call.require(!zeros, name, " has zeros; expected none, since it is FP8");
    weight.group_shift = kFp8BlockShift;
    const auto sizes = sizes_beside(weight, ceil_div(weight.rows(), kFp8Block),
                                    ceil_div(weight.columns(), kFp8Block));
    weight.scales = call.sized(scales_name.c_str(), *scales, sizes, DType::f32);
    return weight;
  }
  weight.group_shift = int4_group_shift(call, name, weight, *scales);
  const int64_t groups = weight.columns() >> weight.group_shift, rows = weight.rows();
  weight.scales =
      call.sized(scales_name.c_str(), *scales, sizes_beside(weight, groups, rows), type);
  if (zeros) {
    weight.zeros = call.sized((std::string("zeros of ") + name).c_str(), *zeros,
                              sizes_beside(weight, groups, ceil_div(rows, 2)), DType::u8);
  }
  return weight;
}

WeightParts::WeightParts(Call& call, int64_t weights, OptionalTensors scales, OptionalTensors zeros)
    : call_(call), scales_(std::move(scales)), zeros_(std::move(zeros)) {
  for (const auto& [name, list] : {std::pair{"scales", &scales_}, std::pair{"zeros", &zeros_}}) {
    const int64_t count = *list ? (*list)->size() : weights;
    call.require(count == weights, name, " holds ", count, " entries; expected ", weights,
                 ", one for each weight");
  }
}

}  // namespace corex
