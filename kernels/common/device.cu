#include <map>
#include <mutex>
#include <set>

#include "common/launch.cuh"

namespace corex {
namespace {

__global__ void probe() {}

int attribute(cudaDeviceAttr which, int device) {
  int value;
  check_cuda(cudaDeviceGetAttribute(&value, which, device), "reading a device attribute");
  return value;
}

}  // namespace

Chip describe_chip(int device) {
  static std::mutex mutex;
  static std::map<int, Chip> chips;
  const std::lock_guard<std::mutex> lock(mutex);
  if (!chips.count(device)) {
    const CurrentDevice current(device);
    // A newer chip may run older code, which lacks that chip's instructions.
    cudaFuncAttributes code;
    const bool has_code = cudaFuncGetAttributes(&code, probe) == cudaSuccess;
    if (!has_code) cudaGetLastError();
    chips[device] = {has_code ? code.ptxVersion : 0,
                     attribute(cudaDevAttrMultiProcessorCount, device),
                     attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                     attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
                     has_code && code.ptxVersion == 90 &&
                         attribute(cudaDevAttrComputeCapabilityMajor, device) == 9};
  }
  return chips[device];
}

void prefer_shared_memory(const void* kernel, int dynamic_bytes) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> done;
  int device;
  check_cuda(cudaGetDevice(&device), "reading the current device");
  const std::lock_guard<std::mutex> lock(mutex);
  if (done.count({kernel, device})) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                  cudaSharedmemCarveoutMaxShared),
             "setting the shared memory split");
  check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes),
      "raising the shared memory limit");
  done.insert({kernel, device});
}

CurrentDevice::CurrentDevice(int device) : device_(device) {
  check_cuda(cudaGetDevice(&previous_), "reading the current device");
  if (previous_ != device_) check_cuda(cudaSetDevice(device_), "selecting a device");
}

CurrentDevice::~CurrentDevice() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

}  // namespace corex
