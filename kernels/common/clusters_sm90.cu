#include "common/clusters.h"
#include "common/driver.cuh"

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
  for (int blocks = 2; blocks <= kMostClusterBlocks; ++blocks) {
    const Launch shape{dim3(blocks), 1, static_cast<size_t>(bytes), false, blocks};
    // A part of a GPU may have no room for one so large.
    if (count_clusters(clusters.of[blocks], kernel, shape) != cudaSuccess)
      cudaGetLastError(), clusters.of[blocks] = 0;
  }
  return clusters;
}

}  // namespace

Clusters resident_clusters() {
  return asked_once(nullptr, [](int device) { return ask_driver(device); });
}

}  // namespace corex
