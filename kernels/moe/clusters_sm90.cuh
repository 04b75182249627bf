// What the kernels that route and sort in clusters share.
#pragma once

#include "common/driver.cuh"
#include "common/pipeline_sm90.cuh"

namespace corex {

__device__ __forceinline__ Barrier barrier_at(const uint64_t& word) {
  return {shared_address(&word)};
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
  return asked_once(kernel, [&](int) {
    int clusters;
    prefer_shared_memory(kernel, shape.shared_bytes);
    check_cuda(count_clusters(clusters, kernel, shape), "counting clusters");
    return clusters;
  });
}

}  // namespace corex
