// Fetches into L2, while memory would be idle, what will be read later. Hopper and later only.
#pragma once

#include "common/team.cuh"

namespace corex {

__device__ __forceinline__ void fetch_into_l2(const char* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// Each block's share of the first or last rows of a later kernel's weight, which that kernel cannot
// start on before its input exists.
struct Upcoming {
  enum End { first_rows, last_rows };

  const char* data = nullptr;
  int share = 0;  // bytes

  Upcoming() = default;

  // About what memory delivers during the routing of a few tokens.
  Upcoming(const View& weight, End end, int blocks)
      : Upcoming(weight, end, blocks, size_of(weight.dtype) == 1 ? 12 << 20 : 16 << 20) {}

  Upcoming(const View& weight, End end, int blocks, int64_t most_bytes) {
    if (!weight || !weight.has_aligned_rows()) return;
    int64_t all = size_of(weight.dtype);
    for (int d = weight.rank - 1; d >= 0; all *= weight.size[d--]) {
      if (weight.stride_bytes(d) != all) return;
    }
    share = smaller(all, most_bytes) / blocks / 16 * 16;
    data = weight.data + (end == last_rows ? all - int64_t{share} * blocks : 0);
  }

  // By whole warps, of whose `threads` this is number `thread`.
  __device__ void fetch(int thread, int threads, int block = blockIdx.x) const {
    constexpr int kPiece = 1024;  // measured on an H100, longer pieces help less
    for (int at = thread * kPiece; at < share; at += threads * kPiece)
      fetch_into_l2(data + block * share + at, smaller(share - at, +kPiece));
    __syncwarp();
  }
};

}  // namespace corex
