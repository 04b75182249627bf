#include <ATen/ops/empty.h>
#include <omp.h>

#include "bindings/host.h"

namespace corex {

int device_of(const Tensor& tensor) {
  if (tensor.is_cpu()) return kOnCpu;
  throw std::invalid_argument(
      "corex: a tensor is not on the CPU; under Paddle, expected all to be");
}

Tensor empty_beside(const Tensor& tensor, ScalarType type, std::initializer_list<int64_t> sizes) {
  return at::empty(sizes, tensor.options().dtype(type));
}

// Paddle has no at::parallel_for.
void run_on_threads(int64_t count, int64_t grain,
                    const std::function<void(int64_t, int64_t)>& range) {
  const int64_t parts = smaller<int64_t>(omp_get_max_threads(), ceil_div(count, grain));
  std::exception_ptr failure;
#pragma omp parallel for if (parts > 1)
  for (int64_t part = 0; part < parts; ++part) {
    try {
      range(count * part / parts, count * (part + 1) / parts);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace corex
