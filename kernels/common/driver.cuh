// Asks the driver about a kernel on the current device.
#pragma once

#include <map>
#include <mutex>

#include "common/launch.cuh"

namespace corex {

// Calls `ask(device)` the first time that its caller has this kernel on the current device.
template <typename Ask>
auto asked_once(const void* kernel, Ask ask) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, decltype(ask(0))> known;
  int device;
  check_cuda(cudaGetDevice(&device), "reading the current device");
  const std::lock_guard<std::mutex> lock(mutex);
  if (const auto found = known.find({kernel, device}); found != known.end()) return found->second;
  return known[{kernel, device}] = ask(device);
}

#ifndef COREX_ILUVATAR
// How many clusters of this shape the device holds at once.
inline cudaError_t count_clusters(int& clusters, const void* kernel, const Launch& shape) {
  cudaLaunchAttribute size{cudaLaunchAttributeClusterDimension};
  size.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  const cudaLaunchConfig_t config{
      shape.blocks, dim3(shape.threads), shape.shared_bytes, nullptr, &size, 1};
  return cudaOccupancyMaxActiveClusters(&clusters, kernel, &config);
}
#endif

}  // namespace corex
