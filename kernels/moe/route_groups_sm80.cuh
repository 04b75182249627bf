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

  // Called by the block's first `threads`, after a barrier that follows the ids. Returns the number
  // of groups. A route to no expert is in none.
  __device__ int build(int routes, int experts, int threads) {
    const int route = threadIdx.x, id = route < routes ? ids[route] : -1;
    const bool live = id >= 0 && id < experts;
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
      const unsigned leading = __ballot_sync(~0u, live && leader == route);
      if (route < kWarpSize) reinterpret_cast<uint32_t*>(members)[route] = ~0u;
      if (route == 0) leaders[0] = __popc(leading);
      __syncwarp();
      if (live) members[__popc(leading & ((1u << leader) - 1))][(rank - 1) % kQuad] = route;
      sync_threads(1, threads);
      return leaders[0];
    }
    COREX_NO_UNROLL
    for (int first = 0; live && first <= route; first += 8) {
      const int4 low = *reinterpret_cast<const int4*>(ids + first),
                 high = *reinterpret_cast<const int4*>(ids + first + 4);
      unsigned same = 0;
      COREX_UNROLL
      for (int i = 0; i < 4; ++i)
        same |= ((&low.x)[i] == id) << i | ((&high.x)[i] == id) << (4 + i);
      for (same &= (2u << smaller(route - first, 7)) - 1; same; same &= same - 1) {
        if (rank++ % kQuad == 0) leader = first + __ffs(same) - 1;
      }
    }
    if (route < routes) reinterpret_cast<uint32_t*>(members)[route] = ~0u;
    const unsigned leading = __ballot_sync(~0u, live && leader == route);
    if (lane() == 0 && warp() < kMinWarps) leaders[warp()] = __popc(leading);
    if (live) group_of[route] = __popc(leading & ((1u << lane()) - 1));
    sync_threads(1, threads);
    int groups = 0, group = live ? group_of[leader] : 0;
    COREX_UNROLL
    for (int w = 0; w < kMinWarps; ++w) {
      groups += leaders[w];
      if (w < leader / kWarpSize) group += leaders[w];
    }
    if (live) members[group][(rank - 1) % kQuad] = route;
    sync_threads(1, threads);
    return groups;
  }

  // Whether any route's id has changed. A barrier of the block's first `threads`.
  __device__ bool is_stale(bool has_changed, int threads) {
    const bool any = __any_sync(~0u, has_changed);
    if (lane() == 0 && warp() < kMinWarps) changes[warp()] = any;
    sync_threads(1, threads);
    int count = 0;
    COREX_UNROLL
    for (int w = 0; w < kMinWarps; ++w) count += changes[w];
    return count;
  }

  __device__ int expert(int group) const { return ids[members[group][0]]; }
#endif
};

}  // namespace stream
}  // namespace corex
