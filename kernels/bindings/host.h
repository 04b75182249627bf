// All that the ops need of torch, here from its stable ABI. No other file names a torch API.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "common/device.h"

namespace corex {

using Tensor = torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// The CUDA device's index, or kOnCpu.
constexpr int kOnCpu = -1;
int device_of(const Tensor& tensor);

std::optional<DType> dtype_of(const Tensor& tensor);
std::string dtype_name(const Tensor& tensor);
View view_of(const Tensor& tensor, DType dtype);
Tensor empty_beside(const Tensor& tensor, DType dtype, std::initializer_list<int64_t> sizes);
void* current_stream(int device);
void run_on_threads(int64_t count, int64_t grain,
                    const std::function<void(int64_t, int64_t)>& range);

}  // namespace corex

// Defines torch.ops.corex.<name>, which the function <name>_op serves on both devices.
#define COREX_OP(name, signature)                                                    \
  STABLE_TORCH_LIBRARY_FRAGMENT(corex, m) { m.def(#name signature); }                \
  STABLE_TORCH_LIBRARY_IMPL(corex, CPU, m) { m.impl(#name, TORCH_BOX(&name##_op)); } \
  STABLE_TORCH_LIBRARY_IMPL(corex, CUDA, m) { m.impl(#name, TORCH_BOX(&name##_op)); }
