// host.h on the look-alike headers of Paddle's torch-compat mode, for the CPU. It looks up the CPU
// key alone, whatever the tensors' place.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace corex {

using at::Tensor;
using c10::ScalarType;

}  // namespace corex

#define COREX_OP(name, signature)                              \
  TORCH_LIBRARY_FRAGMENT(corex, m) { m.def(#name signature); } \
  TORCH_LIBRARY_IMPL(corex, CPU, m) { m.impl(#name, &name##_op); }
