// topk_softmax.h with a warp to each token, for the router's own logits.
#include "common/launch.cuh"
#include "moe/warp_routing_sm80.cuh"

namespace corex {
namespace {

constexpr int kWarps = 4;

struct Params {
  const float* logits;
  int32_t* ids;
  float* weights;
  Row padding;
  int tokens, experts, top_k;
  OwnExperts own;
  bool renormalize;
};

__global__ void __launch_bounds__(kWarps* kWarpSize) routing_kernel(const Params p) {
#if __CUDA_ARCH__ >= 800
  let_next_kernel_start();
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
                 a.renormalize};
  launch(device, {dim3(ceil_div(tokens, kWarps)), kWarps * kWarpSize, 0, true}, routing_kernel, p);
  return true;
}

}  // namespace corex
