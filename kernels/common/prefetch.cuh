// Fetches into L2, while memory would be idle, what will be read later. Hopper and later only.
#pragma once

#include "common/device.h"  // TUNE
#include "common/team.cuh"

namespace corex {

__device__ __forceinline__ void fetch_into_l2(const char* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// Each block's share of the last rows of a later kernel's weight, which that kernel cannot start on
// before its input exists.
struct Upcoming {
  const char* data = nullptr;
  int share = 0;  // bytes

  Upcoming() = default;

  Upcoming(const View& weight, int blocks) {
    const int64_t kMostBytes = tune("UPCOMING_MB", 16)
                               << 20;  // about what memory delivers during the routing
    const int64_t row_bytes = weight.size[1] * size_of(weight.dtype);
    const int64_t all = weight.size[0] * row_bytes;
    if (!weight || !weight.has_aligned_rows() || weight.stride_bytes(0) != row_bytes) return;
    share = smaller(all, kMostBytes) / blocks / 16 * 16;
    data = weight.data + all - int64_t{share} * blocks;
  }

  // By whole warps, of whose `threads` this is number `thread`.
  __device__ void fetch(int thread, int threads) const {
    constexpr int kPiece = 1024;  // measured on an H100, longer pieces help less
    for (int at = thread * kPiece; at < share; at += threads * kPiece)
      fetch_into_l2(data + blockIdx.x * share + at, smaller(share - at, +kPiece));
    __syncwarp();
  }
};

}  // namespace corex
