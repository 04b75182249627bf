// Before a prefill: normalises and rotates the keys of all tokens, and caches them and the values.
// A lane takes one piece of a key and the same piece of its value.
#include "attention/new_heads.cuh"

namespace corex::attention {
namespace {

constexpr int kThreads = 256;

template <DType kCache, int kSize>
__global__ void __launch_bounds__(kThreads)
    cache_new_tokens_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  constexpr int kLanes = kSize / kPack;
  const int kv_head = blockIdx.y, own = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
  // Lanes without a token repeat the last one, since a warp shuffles as one.
  const int token = smaller(own, p.step.slot_count - 1);
  Input<kSize, kLanes> key;
  Head<kSize, kLanes> value;
  let_next_kernel_start();
  key.aim(p.step, p.step.key.at(0, kv_head, token), p.step.key_weight, token);
  key.guess_angles(p.step);
  wait_for_earlier_kernels();
  key.load(p.step);
  value.load(p.step.value.at(0, kv_head, token));
  const int slot = own == token ? p.step.slots(token) : -1;
  with_model_type<kCache>(p, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    key.template normalize_and_rotate<kType>(p.step);
    const auto store = [&](const Words& words, const Heads& cache, const HeadScales& scales) {
      const auto piece = as_cached<kCache, kType>(words, kIsFp8<kCache> ? scales.of(kv_head) : 1);
      store_in_cache(p, cache, slot, kv_head, value.piece(0), piece);
    };
    store(key.head.pieces[0], p.key, p.key_scale);
    store(value.pieces[0], p.value, p.value_scale);
  });
#endif
}

}  // namespace

void launch_caching(const Params& p, Format format, const Cuda& device) {
  with_format(format, [&](auto cache, auto size) {
    const auto kernel = cache_new_tokens_kernel<decltype(cache)::value, decltype(size)::value>;
    const dim3 blocks(ceil_div(p.step.slot_count, kThreads * kPack / format.size), p.kv_heads);
    prefer_shared_memory(reinterpret_cast<const void*>(kernel), 0);
    launch(device, {blocks, kThreads, 0, true}, kernel, p);
  });
}

}  // namespace corex::attention
