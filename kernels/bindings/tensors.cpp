#include "bindings/tensors.h"

namespace corex {
namespace {

// The first are in the order of DType.
constexpr int kKnownTypes = 8;
constexpr std::pair<ScalarType, const char*> kTypes[] = {
    {ScalarType::Float, "float32"},
    {ScalarType::Half, "float16"},
    {ScalarType::BFloat16, "bfloat16"},
    {ScalarType::Int, "int32"},
    {ScalarType::Long, "int64"},
    {ScalarType::Bool, "bool"},
    {ScalarType::Float8_e4m3fn, "float8_e4m3fn"},
    {ScalarType::Byte, "uint8"},
    {ScalarType::Double, "float64"},
    {ScalarType::Short, "int16"},
    {ScalarType::Char, "int8"}};

}  // namespace

ScalarType scalar_type(DType dtype) { return kTypes[static_cast<int>(dtype)].first; }

std::optional<DType> dtype_of(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  for (int i = 0; i < kKnownTypes; ++i) {
    if (kTypes[i].first == type) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::string dtype_name(ScalarType type) {
  for (const auto& [known, name] : kTypes) {
    if (known == type) return name;
  }
  return framework_name(type);
}

View view_of(const Tensor& tensor, DType dtype) {
  View view;
  view.data = static_cast<char*>(tensor.data_ptr());
  view.dtype = dtype;
  view.rank = tensor.dim();
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  for (int d = 0; d < view.rank; ++d) {
    view.size[d] = sizes[d];
    view.stride[d] = strides[d];
  }
  return view;
}

}  // namespace corex
