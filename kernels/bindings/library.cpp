// Facts about this build, which corex_ops reads through ctypes.
#include <exception>

#include "common/tasks.h"
#include "cpu/instruction_sets.h"

namespace {

// No exception may cross into ctypes. Where CUDA does not start, the architecture is -1.
corex::Chip chip_of([[maybe_unused]] int device) {
#ifdef COREX_WITH_CUDA
  try {
    return corex::describe_chip(device);
  } catch (const std::exception&) {
    return {-1, 0, 0, 0, false};
  }
#else
  return {};
#endif
}

}  // namespace

#define COREX_EXPORT extern "C" __attribute__((visibility("default")))

COREX_EXPORT const char* corex_cuda_archs() { return COREX_ARCHS; }

COREX_EXPORT const char* corex_instruction_sets() { return corex::instruction_sets().c_str(); }

COREX_EXPORT int corex_use_instruction_set(const char* name) {
  return corex::use_instruction_set(name);
}

COREX_EXPORT int corex_max_gpu_scratch_floats() { return corex::kMaxGpuScratchFloats; }

COREX_EXPORT void corex_describe_chip(int device, int* numbers) {
  const corex::Chip c = chip_of(device);
  for (const int number : {c.code_arch, c.multiprocessors, c.shared_bytes_per_block,
                           c.shared_bytes_per_multiprocessor, int{c.has_wgmma}}) {
    *numbers++ = number;
  }
}
