#include <cstdlib>
#include <map>
#include <mutex>

#include "common/driver.cuh"
#include "common/team.cuh"

namespace corex {
namespace {

__global__ void probe() {}

int attribute(cudaDeviceAttr which, int device) {
  int value;
  check_cuda(cudaDeviceGetAttribute(&value, which, device), "reading a device attribute");
  return value;
}

// Tests hold a card to a smaller one's resources.
int capped(int own, const char* variable, int least, int unit = 1) {
  const char* limit = getenv(variable);
  return limit && *limit ? smaller(larger(atoi(limit), least), own / unit) * unit : own;
}

#ifdef COREX_WITHOUT_WGMMA
[[maybe_unused]] constexpr bool kHasWgmmaCode = false;
#else
[[maybe_unused]] constexpr bool kHasWgmmaCode = true;
#endif

Chip ask_driver(int device) {
  const CurrentDevice current(device);
  cudaFuncAttributes code;
  if (cudaFuncGetAttributes(&code, reinterpret_cast<const void*>(probe)) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  // Reductions across a warp of another width would be wrong, with no error.
  if (attribute(cudaDevAttrWarpSize, device) != kWarpSize) return {};
  const int multiprocessors =
      capped(attribute(cudaDevAttrMultiProcessorCount, device), "COREX_MULTIPROCESSORS", 2);
#ifdef COREX_ILUVATAR
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlock, device);
  return {kPortableArch, multiprocessors, shared_bytes, shared_bytes, false};
#else
  const int whole = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  const int withheld = whole - capped(whole, "COREX_SHARED_KIB", 64, 1024);
  // A newer chip may run older code, which lacks that chip's instructions.
  return {code.ptxVersion, multiprocessors, whole - withheld,
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device) - withheld,
          kHasWgmmaCode && code.ptxVersion == 90 &&
              attribute(cudaDevAttrComputeCapabilityMajor, device) == 9};
#endif
}

}  // namespace

Chip describe_chip(int device) {
  static std::mutex mutex;
  static std::map<int, Chip> chips;
  const std::lock_guard<std::mutex> lock(mutex);
  if (!chips.count(device)) chips[device] = ask_driver(device);
  return chips[device];
}

#ifndef COREX_ILUVATAR
void prefer_shared_memory(const void* kernel, int dynamic_bytes) {
  asked_once(kernel, [&](int) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                    cudaSharedmemCarveoutMaxShared),
               "setting the shared memory split");
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes),
        "raising the shared memory limit");
    return true;
  });
}
#endif

CurrentDevice::CurrentDevice(int device) : device_(device) {
  check_cuda(cudaGetDevice(&previous_), "reading the current device");
  if (previous_ != device_) check_cuda(cudaSetDevice(device_), "selecting a device");
}

CurrentDevice::~CurrentDevice() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

}  // namespace corex
