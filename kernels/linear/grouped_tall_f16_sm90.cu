#include "linear/grouped_kernel_sm80.cuh"

namespace corex {
namespace gemm {

template Entry tall_kernel_for<DType::f16>(Method method);

}  // namespace gemm
}  // namespace corex
