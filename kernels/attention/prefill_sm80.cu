// Prefill with a warp's products. The values arrive while the keys are scored, and the next keys
// while the values are summed. Steps of 32 keys fit the 99 KiB of the smaller chips.
#include "attention/prefill_tile.cuh"

namespace corex::attention {
namespace {

constexpr int kKeys = 32, kThreads = kRowWarps * kWarpSize;

#if __CUDA_ARCH__ >= 800

__device__ __forceinline__ float (&four(float* sums))[4] {
  return *reinterpret_cast<float (*)[4]>(sums);
}

template <DType kType, int kSize>
__device__ __forceinline__ void score(float (&scores)[kKeys / 2],
                                      HeadTile<kSize, kPrefillRows> queries, int first_row,
                                      HeadTile<kSize, kKeys> keys) {
  const int lane = lane_index();
  COREX_UNROLL
  for (int piece = 0; piece < kSize / 8; piece += 2) {
    uint32_t query[4], key[4];
    load_matrices(query, queries.at(first_row + lane % 16, piece + lane / 16));
    COREX_UNROLL
    for (int first = 0; first < kKeys; first += 16) {
      load_matrices(key, keys.at(first + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
      warp_product<kType>(four(scores + first / 2), query, key[0], key[1]);
      warp_product<kType>(four(scores + first / 2 + 4), query, key[2], key[3]);
    }
  }
}

template <DType kType, int kSize>
__device__ __forceinline__ void add_values(float (&out)[kSize / 2],
                                           const uint32_t (&weights)[kKeys / 16][4],
                                           HeadTile<kSize, kKeys> values) {
  const int lane = lane_index();
  COREX_UNROLL
  for (int i = 0; i < kKeys / 16; ++i) {
    COREX_UNROLL
    for (int piece = 0; piece < kSize / 8; piece += 2) {
      uint32_t value[4];
      load_matrices<true>(value, values.at(16 * i + lane % 16, piece + lane / 16));
      warp_product<kType>(four(out + 4 * piece), weights[i], value[0], value[1]);
      warp_product<kType>(four(out + 4 * piece + 4), weights[i], value[2], value[3]);
    }
  }
}

#endif

template <DType kCache, int kSize>
__global__ void __launch_bounds__(kThreads, 1)
    warp_prefill_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  using Rows = WarpRows<kCache, kSize, kKeys>;
  using Tile = HeadTile<kSize, kKeys>;
  constexpr DType kType = kOperand<kCache>;
  constexpr int kWarpKeys = kKeys / kRowWarps;
  const Tile keys{shared_address(shared)}, values{keys.address + Tile::kBytes};
  const typename Rows::Queries queries{values.address + Tile::kBytes};
  const int warp = threadIdx.x / kWarpSize, own_key = warp * kWarpKeys + lane_index() % kWarpKeys;

  let_next_kernel_start();
  wait_for_earlier_kernels();
  PrefillTile tile;
  if (!find_tile<kKeys>(p, tile)) return;
  Rows rows(p, tile, warp);
  rows.fetch_queries(p, tile, queries);
  KeyAndValue next = locate(p, tile.sequence, tile.kv_head, tile.first_key + own_key);
  const auto start_copy = [&](Tile to, const char* source) {
    landing_of<kCache>(to).template fetch<kWarpKeys>(warp * kWarpKeys, source);
  };
  const auto finish_copy = [&](Tile to) {
    wait_for_copies();
    widen_rows<kCache, kWarpKeys>(to, warp * kWarpKeys);
    __syncthreads();
  };
  start_copy(keys, next.key);

  bool is_faulty = false;
  COREX_NO_UNROLL
  for (int step = 0; step < tile.steps; ++step) {
    const int first_key = tile.first_key + step * kKeys;
    is_faulty |= next.is_faulty;
    finish_copy(keys);
    start_copy(values, next.value);
    next = locate(p, tile.sequence, tile.kv_head, first_key + kKeys + own_key);
    float scores[kKeys / 2] = {};
    score<kType>(scores, queries, rows.first_row, keys);

    finish_copy(values);
    if (step + 1 < tile.steps) start_copy(keys, next.key);
    uint32_t weights[kKeys / 16][4];
    rows.weigh(scores, first_key);
    rows.rescale();
    Rows::encode_weights(weights, scores);
    add_values<kType>(rows.out, weights, values);
  }
  wait_for_copies();
  rows.store(p, tile, queries, __syncthreads_or(is_faulty));
#endif
}

}  // namespace

void launch_prefill_sm80(const Params& p, Format format, const Cuda& device) {
  with_format(format, [&](auto cache, auto size) {
    constexpr int kSize = decltype(size)::value, kBytes = (kPrefillRows + 2 * kKeys) * kSize * 2;
    const auto kernel = warp_prefill_kernel<decltype(cache)::value, kSize>;
    prefer_shared_memory(reinterpret_cast<const void*>(kernel), kBytes);
    launch(device, {prefill_blocks(p), kThreads, kBytes, true}, kernel, p);
  });
}

}  // namespace corex::attention
