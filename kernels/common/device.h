// What a kernel needs from its caller. Each kernel has an overload for Cpu and one for Cuda.
#pragma once

#include <functional>
#include <initializer_list>

#include "common/view.h"

namespace corex {

// Supplied by the framework, so that kernels use its allocator and its threads.
class Host {
 public:
  // Uninitialised, contiguous, and valid for the kernels of this call.
  virtual View scratch(DType dtype, std::initializer_list<int64_t> sizes) = 0;
  virtual void parallel_for(int64_t count, int64_t grain,
                            const std::function<void(int64_t, int64_t)>& range) = 0;

 protected:
  ~Host() = default;
};

struct VectorKernels;

struct Cpu {
  Host& host;
  const VectorKernels* vectors;  // null: the portable kernels alone
};

constexpr int kPortableArch = 1;  // of code for a GPU that is not NVIDIA's

struct Chip {
  int code_arch;  // of the code that runs on it, such as 90; 0 if the library holds none
  int multiprocessors;
  int shared_bytes_per_block, shared_bytes_per_multiprocessor;
  bool has_wgmma;  // Hopper, running its own code
};

struct Cuda {
  Host& host;
  void* stream;
  Chip chip;
};

// Asked of the driver once for each device.
Chip describe_chip(int device);

// Makes a CUDA device current for its lifetime.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device);
  CurrentDevice(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  int device_, previous_;
};

}  // namespace corex
