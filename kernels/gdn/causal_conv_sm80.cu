// causal_conv.h's outputs for prompts, with four taps. A warp takes 128 channels of 16 tokens.
#include "gdn/conv_window_sm80.cuh"

namespace corex {
namespace {

constexpr int kThreads = 128, kTokens = 16;

template <DType kType>
__global__ void __launch_bounds__(kThreads) conv_kernel(const __grid_constant__ CausalConvArgs a) {
#if __CUDA_ARCH__ >= 800
  const int64_t channel = (blockIdx.y * kThreads + threadIdx.x) * kConvChannels;
  if (channel >= a.x.size[1]) return;
  const ConvWindow<kType, kTokens> window(a.x.data + channel * 2, a.x.stride[0] * 2, a.weight,
                                          a.state, channel);
  const auto out = [&](int64_t token) -> uint2& {
    return *reinterpret_cast<uint2*>(a.out.data + (token * a.out.stride[0] + channel) * 2);
  };
  int64_t token = int64_t{blockIdx.x} * kTokens;
  const int64_t end = smaller(token + kTokens, a.x.size[0]);
  while (token < end) {
    const Sequence sequence = a.sequences.holding(token);
    if (!sequence.is_live) {
      const uint32_t filler = encode_pair(sequence.filler, sequence.filler, kType);
      out(token++) = {filler, filler};
      continue;
    }
    const int count = smaller(sequence.end, end) - token;
    window.apply(window.load(sequence, token), [&](int t, uint2 results) {
      if (t < count) out(token + t) = results;
    });
    token += count;
  }
#endif
}

}  // namespace

bool convolve_four_taps(const CausalConvArgs& given, const Cuda& device) {
  CausalConvArgs a = given;
  const int64_t parts = ceil_div(a.x.size[1], kThreads * kConvChannels);
  if (device.chip.code_arch < 80 || !a.sequences.starts || a.sequences.stepwise ||
      a.sequences.accepted || !is_half(a.x.dtype) || a.weight.size[1] != kConvTaps ||
      a.x.size[0] == 0 || parts == 0 ||
      is_refused(a.weight.dtype != a.x.dtype ? kOtherTapsType
                 : a.x.size[1] % kPack       ? "a GDN convolution's channels are no multiple of 8"
                 : a.x.size[0] > INT32_MAX || parts > UINT16_MAX ? kHugeBatch
                                                                 : nullptr)) {
    return false;
  }
  a.x = with_aligned_rows(a.x, device), a.weight = with_dense_taps(a.weight, device);
  const auto kernel = a.x.dtype == DType::bf16 ? conv_kernel<DType::bf16> : conv_kernel<DType::f16>;
  launch(device, {dim3(ceil_div(a.x.size[0], kTokens), parts), kThreads}, kernel, a);
  return true;
}

}  // namespace corex
