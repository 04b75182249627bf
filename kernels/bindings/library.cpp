// Facts about this build, which corex_ops reads through ctypes.
#include <exception>

#include "common/tasks.h"

#define COREX_EXPORT extern "C" __attribute__((visibility("default")))

COREX_EXPORT const char* corex_cuda_archs() { return COREX_ARCHS; }

COREX_EXPORT int corex_max_gpu_scratch_floats() { return corex::kMaxGpuScratchFloats; }

// The architecture of the code that runs on a device, such as 90; 0 if there is none; and -1 if
// CUDA does not start, as under a driver that is too old.
COREX_EXPORT int corex_code_arch([[maybe_unused]] int device) {
#ifdef COREX_WITH_CUDA
  try {
    return corex::describe_chip(device).code_arch;
  } catch (const std::exception&) {
    return -1;
  }
#else
  return 0;
#endif
}

// For a device on which corex_code_arch is positive.
COREX_EXPORT int corex_shared_bytes([[maybe_unused]] int device) {
#ifdef COREX_WITH_CUDA
  return corex::describe_chip(device).shared_bytes_per_block;
#else
  return 0;
#endif
}
