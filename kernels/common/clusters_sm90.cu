#include <map>
#include <mutex>

#include "common/clusters.h"
#include "common/launch.cuh"

namespace corex {
namespace {

__global__ void probe() {}

Clusters ask_driver(int device) {
  int bytes;
  check_cuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
             "reading a device attribute");
  const void* const kernel = reinterpret_cast<const void*>(probe);
  prefer_shared_memory(kernel, bytes);
  Clusters clusters;
  for (unsigned blocks = 2; blocks <= kMostClusterBlocks; ++blocks) {
    cudaLaunchAttribute size{cudaLaunchAttributeClusterDimension};
    size.val.clusterDim = {blocks, 1, 1};
    const cudaLaunchConfig_t config{blocks, 1, static_cast<size_t>(bytes), nullptr, &size, 1};
    // A part of a GPU may have no room for one so large.
    if (cudaOccupancyMaxActiveClusters(&clusters.of[blocks], kernel, &config) != cudaSuccess)
      cudaGetLastError(), clusters.of[blocks] = 0;
  }
  return clusters;
}

}  // namespace

Clusters resident_clusters() {
  static std::mutex mutex;
  static std::map<int, Clusters> known;
  int device;
  check_cuda(cudaGetDevice(&device), "reading the current device");
  const std::lock_guard<std::mutex> lock(mutex);
  if (!known.count(device)) known[device] = ask_driver(device);
  return known[device];
}

}  // namespace corex
