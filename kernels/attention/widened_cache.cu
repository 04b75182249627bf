#include "attention/widened_cache.cuh"

namespace corex::attention {
namespace {

constexpr int64_t kBufferBytes = 256 << 20;
constexpr int kThreads = 256, kBlocksPerMultiprocessor = 4;

// Eight lanes take a token's key and value.
template <DType kCache, int kSize>
__global__ void __launch_bounds__(kThreads)
    widen_cache_kernel(const __grid_constant__ Params p, const __grid_constant__ WidenedCache to) {
#if __CUDA_ARCH__ >= 800
  constexpr int kPieces = kSize / kPanel;
  const int kv_head = blockIdx.y, own = lane_index() % 8;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  for (int first = 0; first < p.sequences; first += kWarpSize) {
    const bool wants =
        first + lane_index() < p.sequences && to.keys_wanted(p, first + lane_index()) > 0;
    for (unsigned due = __ballot_sync(kWholeWarp, wants); due != 0; due &= due - 1) {
      const Sequence sequence = read_sequence(p, first + __ffs(due) - 1);
      const WidenedCache::Span span = to.span_of(p, sequence.index);
      for (int key = (blockIdx.x * kThreads + threadIdx.x) / 8; key < span.count;
           key += gridDim.x * kThreads / 8) {
        const KeyAndValue token = locate(p, sequence, kv_head, key);
        uint2 bytes[2][kPieces];
        COREX_UNROLL
        for (int i = 0; i < 2 * kPieces; ++i) {
          const auto* from = reinterpret_cast<const uint2*>(i < kPieces ? token.key : token.value);
          const uint32_t filler = token.is_faulty ? 0x7f7f7f7f : 0;  // NaN
          bytes[i / kPieces][i % kPieces] =
              from ? from[i % kPieces * 8 + own] : uint2{filler, filler};
        }
        COREX_UNROLL
        for (int i = 0; i < 2 * kPieces; ++i) {
          const uint2 eight = bytes[i / kPieces][i % kPieces];
          const uint2 low = widen<kCache>(eight.x), high = widen<kCache>(eight.y);
          const int row = (i / kPieces * p.kv_heads + kv_head) * to.keys + span.first + key;
          reinterpret_cast<uint4*>(to.data)[row * (kSize / kPack) + i % kPieces * 8 + own] = {
              low.x, low.y, high.x, high.y};
        }
      }
    }
  }
#endif
}

}  // namespace

WidenedCache launch_widening(const Params& p, Format format, const Cuda& device) {
  const int keys =
      kBufferBytes / (int64_t{4} * p.kv_heads * format.size) / kWidenedStep * kWidenedStep;
  if (!is_fp8(format.cache) || p.tokens * p.group.value < WidenedCache::kLeastRows || keys == 0)
    return {};
  const WidenedCache widened{device.host.scratch(DType::f16, {kBufferBytes / 2}).data, keys};
  with_format(format, [&](auto cache, auto size) {
    if constexpr (kIsFp8<decltype(cache)::value>) {
      const auto kernel = widen_cache_kernel<decltype(cache)::value, decltype(size)::value>;
      const int blocks =
          ceil_div(kBlocksPerMultiprocessor * device.chip.multiprocessors, p.kv_heads);
      prefer_shared_memory(reinterpret_cast<const void*>(kernel), 0);
      launch(device, {dim3(blocks, p.kv_heads), kThreads, 0, true}, kernel, p, widened);
    }
  });
  return widened;
}

}  // namespace corex::attention
