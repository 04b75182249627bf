// Groups the routes of a few tokens by expert, four to a group, so that each group reads its
// expert's weights once. Route r is slot r % K of token r / K.
#pragma once

#include "common/weight_stream_sm80.cuh"

namespace corex {
namespace stream {

// Lives in shared memory.
struct RouteGroups : RouteTable {
  static constexpr int kNoRoute = 255;

#if __CUDA_ARCH__ >= 800
  // The id of this thread's route, if it has one. Reads past L1, where a buffer's earlier contents
  // may linger while kernels overlap.
  static __device__ int load_id(const View& from, Divisor slots, int experts) {
    if (threadIdx.x >= from.size[0] * slots.value) return -1;
    const int token = slots.quotient(threadIdx.x);
    const char* at = from.row(token).address(threadIdx.x - token * slots.value);
    long long id;
    if (from.dtype == DType::i64) {
      asm volatile("ld.relaxed.gpu.global.s64 %0, [%1];" : "=l"(id) : "l"(at) : "memory");
    } else {
      asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=l"(id) : "l"(at) : "memory");
    }
    return id < 0 ? -1 : smaller<long long>(id, experts);
  }

  __device__ void set_id(int id) {
    if (threadIdx.x < kMaxRoutes) ids[threadIdx.x] = id;
  }

  // Called by the whole block, after a barrier that follows the ids. Returns the number of groups.
  // One token has nothing to share: each of its routes is a group, with no table.
  __device__ int build(int tokens, int routes) {
    if (tokens == 1) return routes;
    const int route = threadIdx.x;
    const bool live = route < routes;
    const int id = live ? ids[route] : -2;
    int rank = 0,
        leader = route;  // among the routes of its expert, from one; and its group's first
    if (routes <= kWarpSize) {
      const unsigned so_far = __match_any_sync(~0u, id) & ~0u >> (kWarpSize - 1 - lane());
      rank = __popc(so_far);
      unsigned group = so_far;
      COREX_NO_UNROLL
      for (int later = (rank - 1) % kQuad; live && later > 0; --later)
        group ^= 1u << (31 - __clz(group));
      if (live) leader = 31 - __clz(group);
    } else if (live) {
#pragma unroll 4
      for (int other = 0; other <= route; ++other) {
        if (ids[other] == id && rank++ % kQuad == 0) leader = other;
      }
    }
    if (live) reinterpret_cast<uint32_t*>(members)[route] = ~0u;
    const unsigned leading = __ballot_sync(~0u, live && leader == route);
    if (lane() == 0 && warp() < kMinWarps) leaders[warp()] = __popc(leading);
    if (live) group_of[route] = __popc(leading & ((1u << lane()) - 1));
    __syncthreads();
    int groups = 0, group = live ? group_of[leader] : 0;
    COREX_UNROLL
    for (int w = 0; w < kMinWarps; ++w) {
      groups += leaders[w];
      if (w < leader / kWarpSize) group += leaders[w];
    }
    if (live) members[group][(rank - 1) % kQuad] = route;
    __syncthreads();
    return groups;
  }

  __device__ int member(int tokens, int group, int index) const {
    return tokens > 1 ? members[group][index] : index == 0 ? group : kNoRoute;
  }

  __device__ int expert(int tokens, int group) const { return ids[member(tokens, group, 0)]; }
#endif
};

}  // namespace stream
}  // namespace corex
