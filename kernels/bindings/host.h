// All that the ops need of their framework. Only the host_* files name one's API, and a build takes
// one pair of them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/device.h"

// Each gives `Tensor`, with defined(), dim() and sizes(); `ScalarType`, with toString(); and
// COREX_OP(name, signature), which defines torch.ops.corex.<name> as the function <name>_op on
// every device.
#if defined(COREX_HOST_PADDLE)
#include "bindings/host_paddle.h"
#elif defined(COREX_HOST_CLASSIC)
#include "bindings/host_classic.h"
#else
#include "bindings/host_stable.h"
#endif

namespace corex {

using OptionalTensor = std::optional<Tensor>;

// The CUDA device's index, or one of these.
constexpr int kOnCpu = -1, kElsewhere = -2;
int device_of(const Tensor& tensor);

Tensor empty_beside(const Tensor& tensor, ScalarType type, std::initializer_list<int64_t> sizes);
void* current_stream(int device);
void run_on_threads(int64_t count, int64_t grain,
                    const std::function<void(int64_t, int64_t)>& range);

}  // namespace corex
