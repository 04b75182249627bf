// Kernel launches. From Hopper on, a kernel may start while the one before it still runs
// (programmatic dependent launch): docs/architecture.md gives the rules.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/device.h"

namespace corex {

inline void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("corex: CUDA failed ") + doing + ": " +
                           cudaGetErrorString(status));
}

// Every thread calls this before it writes to global memory, or reads what a recent kernel wrote.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if COREX_NVIDIA_ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this.
__device__ __forceinline__ void let_next_kernel_start() {
#if COREX_NVIDIA_ARCH >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Only a hint, and so allowed before the wait.
__device__ __forceinline__ void fetch_to_l2(const void* address) {
#if COREX_NVIDIA_ARCH >= 800
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// For launch bounds. Before Ampere a multiprocessor has too few threads for the tuned kernels'
// blocks, which never run there.
constexpr int resident_blocks(int blocks) { return COREX_NVIDIA_ARCH >= 800 ? blocks : 1; }

struct Launch {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;
  bool starts_early = false;
  int cluster = 1;
};

template <typename... Params>
void launch(const Cuda& device, const Launch& shape, void (*kernel)(Params...),
            const Params&... params) {
#ifdef COREX_ILUVATAR
  void* arguments[] = {const_cast<Params*>(&params)...};
  check_cuda(
      cudaLaunchKernel(reinterpret_cast<const void*>(kernel), shape.blocks, dim3(shape.threads),
                       arguments, shape.shared_bytes, static_cast<cudaStream_t>(device.stream)),
      "launching a kernel");
#else
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.starts_early && device.chip.code_arch >= 90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config = {shape.blocks,       dim3(shape.threads),
                                     shape.shared_bytes, static_cast<cudaStream_t>(device.stream),
                                     attributes,         count};
  check_cuda(cudaLaunchKernelEx(&config, kernel, params...), "launching a kernel");
#endif
}

// Lets a kernel use up to `dynamic_bytes` of shared memory on the current device. Two kernels share
// a multiprocessor only if they split its L1 and shared memory alike, so all ask for the most.
void prefer_shared_memory(const void* kernel, int dynamic_bytes);

}  // namespace corex
