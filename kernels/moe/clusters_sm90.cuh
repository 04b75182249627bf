// What the kernels that route and sort in clusters share.
#pragma once

#include <map>
#include <mutex>

#include "common/launch.cuh"
#include "common/pipeline_sm90.cuh"

namespace corex {

__device__ __forceinline__ Barrier barrier_at(const uint64_t& word) {
  return {shared_address(&word)};
}

// By all threads of all its blocks.
__device__ __forceinline__ void meet_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// To the same place in another block, whose barrier counts the bytes.
__device__ __forceinline__ void send(int block, const void* to, const Words& words,
                                     const uint64_t& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, "
      "[%5];" ::"r"(in_block(block, shared_address(to))),
      "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]),
      "r"(in_block(block, shared_address(&barrier)))
      : "memory");
}

// How many of a kernel's clusters the current device holds at once. A part of a GPU may hold none.
// `shape` has one cluster, and the most shared memory that the kernel ever takes.
inline int resident_clusters(const void* kernel, const Launch& shape) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, int> known;
  int device, clusters;
  check_cuda(cudaGetDevice(&device), "reading the current device");
  const std::lock_guard<std::mutex> lock(mutex);
  if (const auto found = known.find({kernel, device}); found != known.end()) return found->second;
  prefer_shared_memory(kernel, shape.shared_bytes);
  cudaLaunchAttribute size{cudaLaunchAttributeClusterDimension};
  size.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  const cudaLaunchConfig_t config{
      shape.blocks, dim3(shape.threads), shape.shared_bytes, nullptr, &size, 1};
  check_cuda(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "counting clusters");
  return known[{kernel, device}] = clusters;
}

}  // namespace corex
