#include <dlfcn.h>

#include "bindings/host.h"

namespace corex {

int device_of(const Tensor& tensor) {
  return tensor.is_cpu() ? kOnCpu : tensor.is_cuda() ? tensor.get_device_index() : kElsewhere;
}

Tensor empty_beside(const Tensor& tensor, ScalarType type, std::initializer_list<int64_t> sizes) {
  return torch::stable::new_empty(tensor, sizes, type);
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
