// host.h on torch's stable ABI: one build serves every torch from 2.11 on.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

namespace corex {

using Tensor = torch::stable::Tensor;
using torch::headeronly::ScalarType;

}  // namespace corex

#define COREX_OP(name, signature)                                                    \
  STABLE_TORCH_LIBRARY_FRAGMENT(corex, m) { m.def(#name signature); }                \
  STABLE_TORCH_LIBRARY_IMPL(corex, CPU, m) { m.impl(#name, TORCH_BOX(&name##_op)); } \
  STABLE_TORCH_LIBRARY_IMPL(corex, CUDA, m) { m.impl(#name, TORCH_BOX(&name##_op)); }
