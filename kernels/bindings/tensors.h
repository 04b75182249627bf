// Between the framework's tensors and the kernels' views.
#pragma once

#include "bindings/host.h"

namespace corex {

ScalarType scalar_type(DType dtype);
std::optional<DType> dtype_of(const Tensor& tensor);
std::string dtype_name(ScalarType type);  // as Python spells it
View view_of(const Tensor& tensor, DType dtype);

}  // namespace corex
