#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "bindings/host.h"

#ifdef COREX_WITH_CUDA
#include <c10/cuda/CUDAStream.h>
#endif

namespace corex {

int device_of(const Tensor& tensor) {
  return tensor.is_cpu() ? kOnCpu : tensor.is_cuda() ? tensor.get_device() : kElsewhere;
}

Tensor empty_beside(const Tensor& tensor, ScalarType type, std::initializer_list<int64_t> sizes) {
  return at::empty(sizes, tensor.options().dtype(type));
}

#ifdef COREX_WITH_CUDA
void* current_stream(int device) { return c10::cuda::getCurrentCUDAStream(device).stream(); }
#endif

void run_on_threads(int64_t count, int64_t grain,
                    const std::function<void(int64_t, int64_t)>& range) {
  at::parallel_for(0, count, grain, range);
}

}  // namespace corex
