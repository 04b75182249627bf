// topk_softmax.h with a warp to each token, for the router's own logits.
#include "common/prefetch.cuh"
#include "moe/warp_routing_sm80.cuh"

namespace corex {
namespace {

constexpr int kWarps = 4, kFetchingBlocks = 128;

struct Params {
  const float* logits;
  int32_t* ids;
  float* weights;
  Row padding;
  int tokens, experts, top_k;
  OwnExperts own;
  bool renormalize;
  int routing_blocks;  // the other blocks fetch
  Upcoming upcoming;
};

#if __CUDA_ARCH__ >= 800

// The launches around this one are short, and leave memory idle. A burst would hold them up, so the
// pieces go at about memory's speed.
__device__ void fetch_until_logits_come(const Params& p) {
  constexpr int kPace = 330;  // cycles, measured on an H100
  __shared__ uint64_t barrier;
  const Release release{{shared_address(&barrier)}};
  release.prepare();
  if (threadIdx.x / kWarpSize == kWarps - 1) {
    int64_t due = clock64();
    p.upcoming.fetch(blockIdx.x - p.routing_blocks, kFetchingBlocks, Upcoming::kNeighbours, [&] {
      while (clock64() < due) {
      }
      due += kPace;
      return release.is_pending();
    });
  }
  release.after_earlier_kernels();
}

#endif

__global__ void __launch_bounds__(kWarps* kWarpSize) routing_kernel(const Params p) {
#if __CUDA_ARCH__ >= 800
  let_next_kernel_start();
  if (blockIdx.x >= p.routing_blocks) return fetch_until_logits_come(p);
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  wait_for_earlier_kernels();
  if (token >= p.tokens) return;
  const float* logits = p.logits + token * p.experts;
  const OwnExperts own = p.own.unless(p.padding.data && p.padding.data[token * p.padding.stride]);
  route_in_warp(logits, p.experts, p.top_k, p.renormalize, own, p.ids + token * p.top_k,
                p.weights + token * p.top_k);
#endif
}

}  // namespace

bool topk_softmax_in_warps(const TopkSoftmaxArgs& a, const Cuda& device) {
  const int64_t tokens = a.logits.size[0];
  if (device.chip.code_arch < 80 || !can_route_in_warp(a.logits) || tokens == 0 ||
      tokens > INT32_MAX)
    return false;
  const Params p{reinterpret_cast<const float*>(a.logits.data),
                 reinterpret_cast<int32_t*>(a.ids.data),
                 reinterpret_cast<float*>(a.weights.data),
                 a.padding.row(),
                 static_cast<int>(tokens),
                 static_cast<int>(a.logits.size[1]),
                 static_cast<int>(a.ids.size[1]),
                 a.own,
                 a.renormalize,
                 static_cast<int>(ceil_div(tokens, kWarps)),
                 Upcoming::spread(a.upcoming)};
  const int blocks =
      p.routing_blocks + (p.upcoming && device.chip.code_arch >= 90 ? kFetchingBlocks : 0);
  launch(device, {dim3(blocks), kWarps * kWarpSize, 0, true}, routing_kernel, p);
  return true;
}

}  // namespace corex
