// Prefill with Hopper's warpgroup products. Two warpgroups take 64 rows each. The third loads: each
// of its warps keeps one buffer filled, with the keys or the values of the even or the odd steps.
// From an FP8 cache a warp takes half the rows of every step, and widens them in the buffer.
#include "attention/prefill_tile.cuh"
#include "attention/widened_cache.cuh"
#include "common/wgmma_sm90.cuh"

namespace corex::attention {
namespace {

constexpr int kKeys = 80;  // the most for which four buffers fit beside the queries
constexpr int kBuffers = 4, kAlignment = 1024;

// What one warp loads of a step, and one TMA copy of that. vLLM's blocks are multiples of 16.
template <DType kCache>
constexpr int kLoadedKeys = kIsFp8<kCache> ? kKeys / 2 : kKeys;
template <DType kCache>
constexpr int kBoxKeys = kLoadedKeys<kCache> / 5;

static_assert(kKeys == kWidenedStep);

struct Maps {
  CUtensorMap key, value;
  bool exist;
  WidenedCache widened;
  CUtensorMap widened_map;
};

#ifdef COREX_HAS_WGMMA

struct Signals {
  uint64_t filled[kBuffers], emptied[kBuffers];
  uint64_t landed[kBuffers];  // one for each loading warp, whose FP8 is then yet to be widened
  int is_faulty;
};

template <int kSize>
struct Buffer {
  HeadTile<kSize, kKeys> tile;
  Barrier filled, emptied;
  int parity;

  __device__ void release() const {
    if (lane_index() == 0) emptied.arrive();
  }
};

template <int kSize>
struct Shared {
  HeadTile<kSize, kPrefillRows> queries;
  Signals& signals;

  __device__ Buffer<kSize> buffer(bool holds_values, int step) const {
    const int index = 2 * holds_values + (step & 1);
    return {{queries.address + queries.kBytes + index * HeadTile<kSize, kKeys>::kBytes},
            {shared_address(signals.filled + index)},
            {shared_address(signals.emptied + index)},
            step >> 1 & 1};
  }
};

__device__ __forceinline__ void copy_keys_box(uint32_t to, const CUtensorMap& map, int column,
                                              int offset, int head, int block, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(column), "r"(offset), "r"(head), "r"(block), "r"(done.address)
      : "memory");
}

// For a step whose keys are all cached. A lane takes a box.
template <DType kCache, int kSize>
__device__ __forceinline__ void fill_by_boxes(const Params& p, const PrefillTile& tile,
                                              const CUtensorMap& map, int first_key, int first_row,
                                              Barrier done, const Buffer<kSize>& buffer,
                                              int& is_faulty) {
  const auto landing = landing_of<kCache>(buffer.tile);
  constexpr int kPanels = kSize * kElementBytes<kCache> / kPanelRowBytes;
  const int row = first_row + lane_index() / kPanels * kBoxKeys<kCache>,
            panel = lane_index() % kPanels;
  const bool has_box = row < first_row + kLoadedKeys<kCache>;
  const int entry = p.block_size.divide(first_key + row);
  int block = has_box ? p.table(entry, tile.sequence.index) : 0;
  if (block < 0 || block >= p.blocks) {
    atomicOr(&is_faulty, 1);
    block = 0;
  }
  buffer.emptied.wait(buffer.parity ^ 1);
  __syncwarp();
  if (lane_index() == 0) done.arrive_expecting(landing.kBytes / kKeys * kLoadedKeys<kCache>);
  __syncwarp();
  if (has_box) {
    copy_keys_box(landing.at(row, 8 * panel), map, panel * kPanel,
                  first_key + row - entry * p.block_size.value, tile.kv_head, block, done);
  }
}

// For a step that has been widened already. A lane takes a panel.
template <DType kCache, int kSize>
__device__ __forceinline__ void fill_widened(const CUtensorMap& map, int first, int first_row,
                                             int kv_head, bool holds_values,
                                             const Buffer<kSize>& buffer) {
  buffer.emptied.wait(buffer.parity ^ 1);
  __syncwarp();
  if (lane_index() == 0) buffer.filled.arrive_expecting(kLoadedKeys<kCache> * kSize * 2);
  __syncwarp();
  if (const int panel = lane_index(); panel < kSize / kPanel) {
    copy_keys_box(buffer.tile.at(first_row, 8 * panel), map, panel * kPanel, first + first_row,
                  kv_head, holds_values, buffer.filled);
  }
}

// For any step: this one stops at the sequence's end, and reads new keys and blocks of any size.
template <DType kCache, int kSize>
__device__ __forceinline__ void fill_by_rows(const Params& p, const PrefillTile& tile,
                                             bool holds_values, int first_key, int first_row,
                                             const Buffer<kSize>& buffer, int& is_faulty) {
  buffer.emptied.wait(buffer.parity ^ 1);
  constexpr int kCount = kBoxKeys<kCache>;
  COREX_NO_UNROLL
  for (int row = first_row; row < first_row + kLoadedKeys<kCache>; row += kCount) {
    const KeyAndValue own =
        locate(p, tile.sequence, tile.kv_head, first_key + row + lane_index() % kCount);
    if (own.is_faulty) atomicOr(&is_faulty, 1);
    landing_of<kCache>(buffer.tile).template fetch<kCount>(row, holds_values ? own.value : own.key);
  }
  wait_for_copies();
}

template <DType kCache, int kSize>
__device__ __forceinline__ void load(const Params& p, const Maps& maps, const PrefillTile& tile,
                                     const Shared<kSize>& shared, int warp) {
  const bool holds_values = warp / 2;
  const int first_row = kIsFp8<kCache> ? warp % 2 * kLoadedKeys<kCache> : 0;
  const Barrier landed{shared_address(shared.signals.landed + warp)};
  int step = kIsFp8<kCache> ? 0 : warp % 2;
  if constexpr (kIsFp8<kCache>) {
    const WidenedCache::Span span = maps.widened.span_of(p, tile.sequence.index);
    COREX_NO_UNROLL
    for (int key = tile.first_key; step < tile.steps && key < span.count; ++step, key += kKeys) {
      fill_widened<kCache>(maps.widened_map, span.first + key, first_row, tile.kv_head,
                           holds_values, shared.buffer(holds_values, step));
    }
  }
  COREX_NO_UNROLL
  for (int landings = 0; step < tile.steps; step += kIsFp8<kCache> ? 1 : 2) {
    const Buffer<kSize> buffer = shared.buffer(holds_values, step);
    const int first_key = tile.first_key + step * kKeys;
    int& is_faulty = shared.signals.is_faulty;
    if (maps.exist && first_key + kKeys <= tile.sequence.cached) {
      fill_by_boxes<kCache>(p, tile, holds_values ? maps.value : maps.key, first_key, first_row,
                            kIsFp8<kCache> ? landed : buffer.filled, buffer, is_faulty);
      if (!kIsFp8<kCache>) continue;
      landed.wait(landings++ & 1);
    } else {
      fill_by_rows<kCache>(p, tile, holds_values, first_key, first_row, buffer, is_faulty);
    }
    widen_rows<kCache, kLoadedKeys<kCache>>(buffer.tile, first_row);
    publish_to_async_units();
    __syncwarp();
    if (lane_index() == 0) buffer.filled.arrive();
  }
}

// As operand + bytes, without the carry into the upper word, which costs four instructions.
__device__ __forceinline__ SharedOperand moved(SharedOperand operand, uint32_t bytes) {
  operand.bits = operand.bits >> 32 << 32 | (static_cast<uint32_t>(operand.bits) + bytes / 16);
  return operand;
}

template <DType kType, int kSize>
__device__ __forceinline__ void start_scores(float (&scores)[kKeys / 2], uint32_t own_queries,
                                             const Buffer<kSize>& buffer) {
  const SharedOperand queries(uniform(own_queries)), keys(uniform(buffer.tile.address));
  begin_products();
  COREX_UNROLL
  for (int i = 0; i < kSize / 16; ++i) {
    const int panel = i / 4, within = i % 4 * 32;
    group_product<kType, kKeys>(scores,
                                moved(queries, panel * kPrefillRows * kPanelRowBytes + within),
                                moved(keys, panel * buffer.tile.kPanelBytes + within), i > 0);
  }
  close_product_group();
}

template <DType kType, int kSize>
__device__ __forceinline__ void start_values(float (&out)[kSize / 2],
                                             const uint32_t (&weights)[kKeys / 16][4],
                                             const Buffer<kSize>& buffer) {
  const SharedOperand values(uniform(buffer.tile.address), buffer.tile.kPanelBytes);
  buffer.filled.wait(buffer.parity);
  begin_products();
  COREX_UNROLL
  for (int i = 0; i < kKeys / 16; ++i) {
    group_product<kType, kSize, true>(out, weights[i], moved(values, i * 16 * kPanelRowBytes));
  }
  close_product_group();
}

// The two warpgroups start their products in turn, so that one's softmax runs under the other's.
struct Turns {
  static constexpr int kFirstBarrier = 3;
  int group;

  __device__ void take() const { sync_threads(kFirstBarrier + group, 2 * kWarpgroup); }
  __device__ void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(kFirstBarrier + 1 - group), "n"(2 * kWarpgroup));
  }
};

// A step's scores are weighed while the step before it has its values summed.
template <DType kCache, int kSize>
__device__ __forceinline__ void attend(const Params& p, const PrefillTile& tile,
                                       const Shared<kSize>& shared, int warp) {
  constexpr DType kType = kOperand<kCache>;
  using Rows = WarpRows<kCache, kSize, kKeys>;
  const int group = warp / 4;
  const Turns turns{group};
  const uint32_t queries = shared.queries.at(group * kPrefillRows / 2, 0);
  Rows rows(p, tile, warp);
  rows.fetch_queries(p, tile, shared.queries);
  wait_for_copies();
  publish_to_async_units();
  sync_threads(1 + group, kWarpgroup);

  if (tile.steps > 0) {
    float scores[kKeys / 2];
    uint32_t weights[kKeys / 16][4];
    const Buffer<kSize> first = shared.buffer(false, 0);
    first.filled.wait(0);
    start_scores<kType>(scores, queries, first);
    wait_for_product_groups<0>();
    pin(scores);
    first.release();
    rows.weigh(scores, tile.first_key);
    Rows::encode_weights(weights, scores);
    if (group == 1 && tile.steps > 1) turns.pass();

    COREX_NO_UNROLL
    for (int step = 1; step < tile.steps; ++step) {
      const Buffer<kSize> keys = shared.buffer(false, step), values = shared.buffer(true, step - 1);
      keys.filled.wait(keys.parity);
      turns.take();
      pin(rows.out);
      start_scores<kType>(scores, queries, keys);
      start_values<kType>(rows.out, weights, values);
      if (group == 0 || step + 1 < tile.steps) turns.pass();
      wait_for_product_groups<1>();
      pin(scores);
      keys.release();
      rows.weigh(scores, tile.first_key + step * kKeys);
      pin(scores);
      // This passes at once. It needs the weights, so ptxas cannot put the next wait before them.
      values.filled.wait(values.parity ^ (rows.softmax[0].total + rows.softmax[1].total < 0));
      wait_for_product_groups<0>();
      pin(rows.out);
      pin(scores);
      values.release();
      rows.rescale();
      Rows::encode_weights(weights, scores);
    }
    pin(rows.out);
    start_values<kType>(rows.out, weights, shared.buffer(true, tile.steps - 1));
    wait_for_product_groups<0>();
    pin(rows.out);
  }
  sync_threads(1 + group, kWarpgroup);
  rows.store(p, tile, shared.queries, shared.signals.is_faulty);
}

#endif

template <DType kCache, int kSize>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    warpgroup_prefill_kernel(const __grid_constant__ Params p, const __grid_constant__ Maps maps) {
#ifdef COREX_HAS_WGMMA
  extern __shared__ char tiles[];
  __shared__ Signals signals;
  const Shared<kSize> shared{{(shared_address(tiles) + kAlignment - 1) / kAlignment * kAlignment},
                             signals};
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x < kBuffers) {
    const Buffer<kSize> buffer = shared.buffer(threadIdx.x / 2, threadIdx.x % 2);
    Barrier{shared_address(signals.landed + threadIdx.x)}.init(1);
    buffer.filled.init(kKeys / kLoadedKeys<kCache>);
    buffer.emptied.init(kRowWarps);
    if (threadIdx.x == 0) signals.is_faulty = 0;
    publish_to_async_units();
  }
  __syncthreads();

  let_next_kernel_start();
  wait_for_earlier_kernels();
  // Each side finds the tile itself. What the loaders spill would otherwise be spilled for all.
  PrefillTile tile;
  const auto has_tile = [&] {
    if (!uniform(find_tile<kKeys>(p, tile))) return false;
    tile.steps = uniform(tile.steps);
    return true;
  };
  if (warp >= kRowWarps) {
    lower_registers_to<56>();
    if (!has_tile()) return;
    load<kCache>(p, maps, tile, shared, warp - kRowWarps);
    tile.fetch_gate<kSize>(p, threadIdx.x % kPrefillRows);
  } else {
    raise_registers_to<224>();
    if (has_tile()) attend<kCache>(p, tile, shared, warp);
  }
#endif
}

// A map counts in 16-bit elements.
Maps maps_of(const Params& p, int head_bytes, int box_keys) {
  const auto has_strides = [](const Heads& cache) {
    return cache.token_bytes > 0 && cache.head_bytes > 0 && cache.block_bytes > 0;
  };
  const auto map_of = [&](const Heads& cache) {
    return tensor_map(cache.data, {{head_bytes / 2, 0, kPanel},
                                   {p.block_size.value, cache.token_bytes, box_keys},
                                   {p.kv_heads, cache.head_bytes, 1},
                                   {p.blocks, cache.block_bytes, 1}});
  };
  if (p.block_size.value % box_keys != 0 || p.blocks == 0) return {};
  if (!has_strides(p.key) || !has_strides(p.value)) return {};
  return {map_of(p.key), map_of(p.value), true};
}

}  // namespace

void launch_prefill_sm90(const Params& p, Format format, const Cuda& device) {
  with_format(format, [&](auto cache, auto size) {
    constexpr int kSize = decltype(size)::value;
    constexpr int kBytes = (kPrefillRows + kBuffers * kKeys) * kSize * 2 + kAlignment;
    const auto kernel = warpgroup_prefill_kernel<decltype(cache)::value, kSize>;
    prefer_shared_memory(reinterpret_cast<const void*>(kernel), kBytes);
    constexpr DType kCache = decltype(cache)::value;
    Maps maps = maps_of(p, kSize * kElementBytes<kCache>, kBoxKeys<kCache>);
    maps.widened = launch_widening(p, format, device);
    if (const auto [data, keys] = maps.widened; data) {
      const int64_t head_bytes = int64_t{keys} * kSize * 2;
      maps.widened_map = tensor_map(data, {{kSize, 0, kPanel},
                                           {keys, kSize * 2, kLoadedKeys<kCache>},
                                           {p.kv_heads, head_bytes, 1},
                                           {2, p.kv_heads * head_bytes, 1}});
    }
    launch(device, {prefill_blocks(p), 3 * kWarpgroup, kBytes, true}, kernel, p, maps);
  });
}

}  // namespace corex::attention
