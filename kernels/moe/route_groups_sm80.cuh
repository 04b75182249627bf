// Groups the routes of up to sixteen tokens by expert, so that each expert is read once.
#pragma once

#include "common/weight_stream_sm80.cuh"

namespace corex {
namespace stream {

constexpr int kMaxRoutes = kThreads;  // of one launch: a thread looks after each
constexpr int kMaxSlots = 254, kNoSlot = 255;

inline int tokens_per_launch(int64_t tokens, int64_t slots) {
  return smaller(tokens, smaller<int64_t>(kMaxTokens, kMaxRoutes / slots));
}

// Lives in shared memory. Route r is slot r % K of token r / K.
struct RouteGroups {
  int32_t* ids;         // of each route; E stands for any id that is too large
  float* weights;       // of each route
  int32_t* experts;     // of each group
  int32_t* group_of;    // of each route that leads a group
  int32_t* leaders;     // counted by each warp
  uint8_t* slot_table;  // (group, token): the slot with which the token joins, or kNoSlot

  static int64_t bytes(int routes) { return routes * (16 + kMaxTokens) + kWarps * 4; }

#if __CUDA_ARCH__ >= 800
  __device__ RouteGroups(char* memory, int routes)
      : ids(reinterpret_cast<int32_t*>(memory + routes * kMaxTokens)),
        weights(reinterpret_cast<float*>(ids + routes)),
        experts(ids + 2 * routes),
        group_of(ids + 3 * routes),
        leaders(ids + 4 * routes),
        slot_table(reinterpret_cast<uint8_t*>(memory)) {}

  // Reads past L1, where a buffer's earlier contents may linger while kernels overlap.
  __device__ void load_ids(const View& from, int slots, int expert_count) const {
    if (threadIdx.x >= from.size[0] * slots) return;
    const char* at = from.row(threadIdx.x / slots).address(threadIdx.x % slots);
    const long long id = from.dtype == DType::i64 ? __ldcg(reinterpret_cast<const long long*>(at))
                                                  : __ldcg(reinterpret_cast<const int*>(at));
    ids[threadIdx.x] = id < 0 ? -1 : smaller<long long>(id, expert_count);
  }

  // Called by the whole block, after a barrier that follows the ids. Returns the number of groups.
  __device__ int build(int tokens, int slots, int expert_count) const {
    const int route = threadIdx.x, routes = tokens * slots, token = route / slots;
    const int id = route < routes ? ids[route] : -1;
    const bool live = id >= 0 && id < expert_count;
    int leader = route;
    if (live) {
      int last = -1;
      for (int other = route - 1; other >= 0; --other) {
        if (ids[other] != id) continue;
        leader = other;
        last = larger(last, other);
      }
      // A token joins a group once: where it repeats an expert, it starts another.
      if (last >= token * slots) leader = route;
    }
    const bool leads = live && leader == route;
    const unsigned leading = __ballot_sync(~0u, leads);
    if (lane() == 0) leaders[warp()] = __popc(leading);
    if (route < routes) reinterpret_cast<Words*>(slot_table)[route] = {{~0u, ~0u, ~0u, ~0u}};
    __syncthreads();
    int groups = 0, group = __popc(leading & ((1u << lane()) - 1));
    COREX_UNROLL
    for (int w = 0; w < kWarps; ++w) {
      groups += leaders[w];
      if (w < warp()) group += leaders[w];
    }
    if (leads) {
      experts[group] = id;
      group_of[route] = group;
    }
    __syncthreads();
    if (live) slot_table[group_of[leader] * kMaxTokens + token] = route % slots;
    return groups;
  }

  // Valid after a barrier that follows `build`.
  __device__ int slot(int group, int token) const { return slot_table[group * kMaxTokens + token]; }
#endif
};

}  // namespace stream
}  // namespace corex
