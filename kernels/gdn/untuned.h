// No call leaves a tuned kernel in silence. Inputs that only lie awkwardly are copied first, and
// whatever else rules the kernel out goes to a listener.
#pragma once

#include <atomic>

#include "common/device.h"

namespace corex {

using UntunedListener = void (*)(const char* why);
inline std::atomic<UntunedListener> untuned_listener{nullptr};

// True if there is a reason, which the listener then hears.
inline bool is_refused(const char* why) {
  if (const UntunedListener listener = untuned_listener; why && listener) listener(why);
  return why != nullptr;
}

// A contiguous copy in scratch, of up to three dimensions. Integers that it cannot hold saturate.
View dense_copy(const View& view, DType type, const Cuda& device);

inline View with_aligned_rows(const View& view, const Cuda& device) {
  return view.has_aligned_rows() ? view : dense_copy(view, view.dtype, device);
}

inline bool is_dense_from(int dim, const View& view) {
  int64_t size = 1;
  for (int d = view.rank - 1; d >= dim; size *= view.size[d--]) {
    if (view.size[d] > 1 && view.stride[d] != size) return false;
  }
  return true;
}

// A convolution's weight, as the tuned kernels load it.
inline View with_dense_taps(const View& weight, const Cuda& device) {
  const bool is_dense = is_dense_from(0, weight) && is_aligned(weight.data);
  return is_dense ? weight : dense_copy(weight, weight.dtype, device);
}

constexpr const char* kOtherTapsType = "a GDN convolution's weight is not of its input's dtype";
constexpr const char* kOtherGateType = "a GDN gate is not of qkv's dtype";
constexpr const char* kUnalignedState =
    "a GDN state's rows are not contiguous or not aligned to 16 bytes";
constexpr const char* kUnalignedOutput =
    "a GDN output's heads are not contiguous or not aligned to 16 bytes";
constexpr const char* kHugeBatch = "a GDN batch has too many sequences or tokens";

}  // namespace corex
