// The first block routes, with a warp to each token, and sorts, with a thread to each expert.
#include "common/prefetch.cuh"
#include "common/running_sum.cuh"
#include "moe/route_and_sort.h"
#include "moe/warp_routing_sm80.cuh"

namespace corex {
namespace {

constexpr int kThreads = kMaxRoutedExperts, kWarps = kThreads / kWarpSize, kFetchingBlocks = 128;

struct Params {
  const float* logits;
  float* weights;
  int32_t *ids, *positions, *routes, *sizes, *cleared;
  Row padding;
  int tokens, scored, experts, top_k, cleared_count;  // `scored` counts all ranks' experts
  OwnExperts own;
  bool renormalize;
  Upcoming upcoming, shared;
};

#if __CUDA_ARCH__ >= 800

// The launches around this one are short, and leave memory idle.
__device__ void fetch_until_logits_come(const Params& p) {
  __shared__ uint64_t barrier;
  const Release release{{shared_address(&barrier)}};
  release.prepare();
  const int block = blockIdx.x - 1, warp = threadIdx.x / kWarpSize;
  if (warp == 0) release.after_earlier_kernels();
  if (warp != 1) return;
  p.upcoming.fetch_at_pace(block, kFetchingBlocks, [&] { return release.is_pending(); });
  wait_for_earlier_kernels();
  p.shared.fetch(block, kFetchingBlocks);
}

#endif

__global__ void __launch_bounds__(kThreads, resident_blocks(2))
    route_and_sort_kernel(const Params p) {
#if __CUDA_ARCH__ >= 800
  __shared__ int32_t ids[kWarps][kWarpSize];
  __shared__ uint32_t tokens_of[kThreads];  // a bit for each token that chose the expert
  __shared__ int before_in_warp[kThreads], of_warp[kWarps];
  let_next_kernel_start();
  if (blockIdx.x > 0) return fetch_until_logits_come(p);
  const int token = threadIdx.x / kWarpSize, slot = threadIdx.x % kWarpSize;
  const int route = token * p.top_k + slot;
  const bool is_route = token < p.tokens && slot < p.top_k;
  tokens_of[threadIdx.x] = 0;
  __syncthreads();

  wait_for_earlier_kernels();
  if (token < p.tokens) {
    const OwnExperts own = p.own.unless(p.padding.data && p.padding.data[token * p.padding.stride]);
    route_in_warp(p.logits + token * p.scored, p.scored, p.top_k, p.renormalize, own, ids[token],
                  p.weights + token * p.top_k);
  }
  __syncwarp();
  const int id = is_route ? ids[token][slot] : -1;
  if (id >= 0) atomicOr(&tokens_of[id], 1u << token);
  COREX_NO_UNROLL
  for (int i = threadIdx.x; i < p.cleared_count; i += kThreads) p.cleared[i] = 0;
  __syncthreads();

  const int size = __popc(tokens_of[threadIdx.x]);
  if (threadIdx.x < p.experts) p.sizes[threadIdx.x] = size;
  const int so_far = running_sum(size);
  before_in_warp[threadIdx.x] = so_far - size;
  if (slot == kWarpSize - 1) of_warp[token] = so_far;
  __syncthreads();

  if (!is_route) return;
  int position = -1;
  if (id >= 0) {
    position = before_in_warp[id] + __popc(tokens_of[id] & ((1u << token) - 1));
    COREX_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) position += warp < id / kWarpSize ? of_warp[warp] : 0;
    p.routes[position] = route;
  }
  p.ids[route] = id;
  p.positions[route] = position;
#endif
}

}  // namespace

bool route_and_sort(const TopkSoftmaxArgs& routing, const SortRoutesArgs& sort,
                    const View& upcoming, const Cuda& device) {
  const View& logits = routing.logits;
  if (!can_route_in_warp(logits) || logits.size[0] > kWarps || routing.ids.size[1] > kWarpSize)
    return false;
  const Params p{reinterpret_cast<const float*>(logits.data),
                 reinterpret_cast<float*>(routing.weights.data),
                 int32s(sort.ids),
                 int32s(sort.positions),
                 int32s(sort.routes),
                 int32s(sort.sizes),
                 int32s(sort.cleared),
                 routing.padding.row(),
                 static_cast<int>(logits.size[0]),
                 static_cast<int>(logits.size[1]),
                 static_cast<int>(sort.sizes.size[0]),
                 static_cast<int>(routing.ids.size[1]),
                 static_cast<int>(sort.cleared.size[0]),
                 routing.own,
                 routing.renormalize,
                 Upcoming::spread(upcoming),
                 Upcoming::first_rows(sort.upcoming)};
  const int blocks = 1 + (device.chip.code_arch >= 90 ? kFetchingBlocks : 0);
  launch(device, {dim3(blocks), kThreads, 0, true}, route_and_sort_kernel, p);
  return true;
}

}  // namespace corex
