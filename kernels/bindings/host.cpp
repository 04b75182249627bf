#include "bindings/host.h"

#include <dlfcn.h>

namespace corex {
namespace {

using torch::headeronly::ScalarType;

constexpr std::pair<DType, ScalarType> kTypes[] = {
    {DType::f32, ScalarType::Float},          {DType::f16, ScalarType::Half},
    {DType::bf16, ScalarType::BFloat16},      {DType::i32, ScalarType::Int},
    {DType::i64, ScalarType::Long},           {DType::boolean, ScalarType::Bool},
    {DType::e4m3, ScalarType::Float8_e4m3fn}, {DType::u8, ScalarType::Byte}};

}  // namespace

int device_of(const Tensor& tensor) { return tensor.is_cpu() ? kOnCpu : tensor.get_device_index(); }

std::optional<DType> dtype_of(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  for (const auto& [ours, theirs] : kTypes) {
    if (theirs == type) return ours;
  }
  return std::nullopt;
}

std::string dtype_name(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Double:
      return "float64";
    case ScalarType::Float:
      return "float32";
    case ScalarType::Half:
      return "float16";
    case ScalarType::BFloat16:
      return "bfloat16";
    case ScalarType::Long:
      return "int64";
    case ScalarType::Int:
      return "int32";
    case ScalarType::Short:
      return "int16";
    case ScalarType::Char:
      return "int8";
    case ScalarType::Byte:
      return "uint8";
    default:
      return torch::headeronly::toString(tensor.scalar_type());
  }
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

Tensor empty_beside(const Tensor& tensor, DType dtype, std::initializer_list<int64_t> sizes) {
  return torch::stable::new_empty(tensor, sizes, kTypes[static_cast<int>(dtype)].second);
}

// Looked up on first use, so that the library also loads under a torch built without CUDA.
void* current_stream(int device) {
  using Getter = int32_t (*)(int32_t, void**);
  static const Getter get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(dlsym(library, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  if (get == nullptr || get(device, &stream) != 0) {
    throw std::runtime_error("corex: torch did not give its current CUDA stream");
  }
  return stream;
}

void run_on_threads(int64_t count, int64_t grain,
                    const std::function<void(int64_t, int64_t)>& range) {
  if (count > 0) torch::stable::parallel_for(0, count, grain, range);
}

}  // namespace corex
