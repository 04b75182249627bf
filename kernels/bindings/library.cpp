// Facts about this build, which corex_ops reads through ctypes.
#include <exception>

#include "common/tasks.h"
#include "cpu/instruction_sets.h"
#include "gdn/untuned.h"

#define COREX_EXPORT extern "C" __attribute__((visibility("default")))

COREX_EXPORT const char* corex_cuda_archs() { return COREX_ARCHS; }

COREX_EXPORT const char* corex_instruction_sets() { return corex::instruction_sets().c_str(); }

COREX_EXPORT int corex_use_instruction_set(const char* name) {
  return corex::use_instruction_set(name);
}

COREX_EXPORT void corex_listen_for_untuned(corex::UntunedListener listener) {
  corex::untuned_listener = listener;
}

COREX_EXPORT int corex_max_gpu_scratch_floats() { return corex::kMaxGpuScratchFloats; }

// No exception may cross into ctypes. Where CUDA does not start, the architecture is -1.
COREX_EXPORT void corex_describe_chip([[maybe_unused]] int device, int* numbers) {
  corex::Chip c{};
#ifdef COREX_WITH_CUDA
  try {
    c = corex::describe_chip(device);
  } catch (const std::exception&) {
    c.code_arch = -1;
  }
#endif
  for (const int number : {c.code_arch, c.multiprocessors, c.shared_bytes_per_block,
                           c.shared_bytes_per_multiprocessor, int{c.has_wgmma}}) {
    *numbers++ = number;
  }
}
