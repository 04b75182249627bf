// A block sorts with a thread to each expert, from a bit for each token that chose it. Several
// blocks each do all that, and share the stores. For a few tokens, a warp first routes each.
#include "common/divisor.h"
#include "common/prefetch.cuh"
#include "common/running_sum.cuh"
#include "moe/router.h"
#include "moe/warp_routing_sm80.cuh"

namespace corex {
namespace {

constexpr int kThreads = kMaxRoutedExperts;

struct Params {
  const float* logits;  // null: the ids exist
  float* weights;
  int32_t *ids, *positions, *routes, *sizes, *cleared;
  Row padding;
  int tokens, scored, experts, cleared_count;  // `scored` counts all ranks' experts
  int sorting_blocks;                          // later ones only fetch
  Divisor top_k;
  OwnExperts own;
  bool renormalize;
  Upcoming meanwhile, shared;
};

#if __CUDA_ARCH__ >= 800

constexpr int kWarps = kThreads / kWarpSize;

// The launches around this one are short, and leave memory idle.
__device__ void fetch_until_inputs_come(const Params& p) {
  __shared__ uint64_t barrier;
  const Release release{{shared_address(&barrier)}};
  release.prepare();
  const int block = blockIdx.x - p.sorting_blocks, blocks = gridDim.x - p.sorting_blocks;
  const int warp = threadIdx.x / kWarpSize;
  if (warp == 0) release.after_earlier_kernels();
  if (warp != 1) return;
  p.meanwhile.fetch_at_pace(block, blocks, [&] { return release.is_pending(); });
  wait_for_earlier_kernels();
  p.shared.fetch(block, blocks);
}

__device__ const int32_t* route_tokens(const Params& p) {
  __shared__ int32_t ids[kThreads];
  const int token = threadIdx.x / kWarpSize, top_k = p.top_k.value;
  if (token < p.tokens) {
    const OwnExperts own = p.own.unless(p.padding.data && p.padding.data[token * p.padding.stride]);
    route_in_warp(p.logits + token * p.scored, p.scored, top_k, p.renormalize, own,
                  ids + token * top_k, p.weights + token * top_k);
  }
  __syncthreads();
  if (threadIdx.x < p.tokens * top_k) p.ids[threadIdx.x] = ids[threadIdx.x];
  return ids;
}

#endif

__global__ void __launch_bounds__(kThreads, resident_blocks(2))
    route_and_sort_kernel(const Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint32_t tokens_of[];  // (words, experts)
  __shared__ int before_in_warp[kThreads], of_warp[kWarps];
  let_next_kernel_start();
  if (blockIdx.x >= p.sorting_blocks) return fetch_until_inputs_come(p);
  const int words = (p.tokens + kWarpSize - 1) / kWarpSize, count = p.tokens * p.top_k.value;
  const int route = blockIdx.x * kThreads + threadIdx.x;
  COREX_NO_UNROLL
  for (int i = threadIdx.x; i < words * p.experts; i += kThreads) tokens_of[i] = 0;
  __syncthreads();

  wait_for_earlier_kernels();
  const int32_t* const all = p.logits ? route_tokens(p) : p.ids;
  const int id = route < count ? all[route] : -1;
  int ids[kMostRoutesOfThread];
  COREX_UNROLL
  for (int i = 0; i < kMostRoutesOfThread; ++i)
    ids[i] = i * kThreads + threadIdx.x < count ? all[i * kThreads + threadIdx.x] : -1;
  COREX_NO_UNROLL
  for (int i = route; i < p.cleared_count; i += p.sorting_blocks * kThreads) p.cleared[i] = 0;
  COREX_UNROLL
  for (int i = 0; i < kMostRoutesOfThread; ++i) {
    if (i == p.sorting_blocks) break;
    const uint32_t token = p.top_k.quotient(i * kThreads + threadIdx.x);
    if (ids[i] >= 0) atomicOr(&tokens_of[token / 32 * p.experts + ids[i]], 1u << token % 32);
  }
  __syncthreads();

  const auto count_tokens = [&](int expert, int end) {
    int found = 0;
#pragma unroll 4
    for (int word = 0; word < end; ++word) found += __popc(tokens_of[word * p.experts + expert]);
    return found;
  };
  const int size = count_tokens(threadIdx.x, threadIdx.x < p.experts ? words : 0);
  if (blockIdx.x == 0 && threadIdx.x < p.experts) p.sizes[threadIdx.x] = size;
  const int so_far = running_sum(size);
  before_in_warp[threadIdx.x] = so_far - size;
  if (threadIdx.x % kWarpSize == kWarpSize - 1) of_warp[threadIdx.x / kWarpSize] = so_far;
  __syncthreads();

  if (route >= count) return;
  int position = -1;
  if (id >= 0) {
    const uint32_t token = p.top_k.quotient(route);
    position = before_in_warp[id] + count_tokens(id, token / 32) +
               __popc(tokens_of[token / 32 * p.experts + id] & ((1u << token % 32) - 1));
    COREX_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) position += warp < id / kWarpSize ? of_warp[warp] : 0;
    p.routes[position] = route;
  }
  p.positions[route] = position;
#endif
}

}  // namespace

void route_and_sort(const RouterArgs& a, Reached from, const RouterPlan& plan, const Cuda& device) {
  const View& logits = a.routing.logits;
  const SortRoutesArgs& sort = a.sort;
  const Params p{from == Reached::logits ? reinterpret_cast<const float*>(logits.data) : nullptr,
                 reinterpret_cast<float*>(a.routing.weights.data),
                 int32s(sort.ids),
                 int32s(sort.positions),
                 int32s(sort.routes),
                 int32s(sort.sizes),
                 int32s(sort.cleared),
                 a.routing.padding.row(),
                 static_cast<int>(logits.size[0]),
                 static_cast<int>(logits.size[1]),
                 static_cast<int>(sort.sizes.size[0]),
                 static_cast<int>(sort.cleared.size[0]),
                 static_cast<int>(ceil_div(sort.ids.size[0], kThreads)),
                 a.block.top_k,
                 a.routing.own,
                 a.routing.renormalize,
                 plan.expert_bytes ? Upcoming::first_rows(a.block.w13.values, plan.expert_bytes)
                                   : Upcoming::spread(a.block.upcoming),
                 Upcoming::first_rows(sort.upcoming)};
  const size_t shared_bytes = ceil_div(p.tokens, kWarpSize) * p.experts * sizeof(uint32_t);
  launch(device, {dim3(p.sorting_blocks + plan.fetching_blocks), kThreads, shared_bytes, true},
         route_and_sort_kernel, p);
}

}  // namespace corex
