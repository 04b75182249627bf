// The experts' gate and up projections for a few tokens: a block to each tile of each route. Blocks
// of one tile are neighbours, so L2 serves an expert's second route. With logits, a block ranks
// them as far as its own slot, which is quicker than waiting for a kernel.
#include "common/gemv_sm90.cuh"
#include "common/prefetch.cuh"
#include "moe/experts.h"
#include "moe/warp_routing_sm80.cuh"

namespace corex {
namespace {

using namespace gemv;

// Measured on an H100.
constexpr int kPrefetchingBlocks = 128, kPrefetchedElements = 6 << 20;

struct Params {
  Cut cut;
  int experts;
  int scored;  // the experts of all ranks
  OwnExperts own;
  bool renormalize;
  int sums_at, rows_at;  // in shared memory
  const char *x, *padding;
  const float* logits;
  int32_t* ids;
  float* weights;
  uint16_t* out;
  int prefetching_blocks;
  Upcoming upcoming[2];
  Divisor slots;
  int64_t x_stride, padding_stride;  // bytes
};

#if __CUDA_ARCH__ >= 900

// The block's last warp finds the expert and fetches its tile.
__device__ __forceinline__ void route_and_fetch(const Params& p, const Tile& tile,
                                                Routing& routing) {
  const int lane = threadIdx.x % kWarpSize, slots = p.slots.value,
            token = p.slots.quotient(blockIdx.x), slot = blockIdx.x - token * slots;
  const int block = blockIdx.x + blockIdx.y * gridDim.x;
  const float* logits = p.logits + token * p.scored;
  const Barrier arrived{shared_address(&routing.barrier)};
  if (lane == 0) start_barrier(arrived);
  // Until the routing is known, memory has nothing else to do.
  if (block < p.prefetching_blocks) {
    COREX_UNROLL
    for (const Upcoming& part : p.upcoming) part.fetch(block, p.prefetching_blocks);
  }
  wait_for_earlier_kernels();
  int id;
  OwnExperts own;
  if (p.logits) {
    const bool is_padding = p.padding && p.padding[token * p.padding_stride];
    const bool is_ranked = rank_roughly(logits, p.scored, slot + 1, id);
    own = p.own.unless(is_padding);
    id = own.id_of(__shfl_sync(~0u, id, slot));
    if (!is_ranked) {
      route_exactly(logits, p.scored, slots, p.renormalize, own, routing.ids, routing.weights);
      __syncwarp();
      id = routing.ids[slot];
    }
    // The next kernel looks at the ids as it starts. Of several stores, one gets ahead of the
    // tiles.
    if (lane == 0 && blockIdx.y % 8 == 0) p.ids[blockIdx.x] = id;
  } else {
    id = p.ids[blockIdx.x];
  }
  if (lane == 0) routing.id = id;
  sync_threads(1, blockDim.x);
  if (lane == 0) tile.fetch(id < p.experts ? id : -1, arrived);
  __syncwarp();
  if (p.logits && blockIdx.y == 0 && slot == 0)
    route_in_warp(logits, p.scored, slots, p.renormalize, own, routing.ids,
                  p.weights + token * slots);
}

#endif

template <DType kType, Format kFormat>
__global__ void __launch_bounds__(most_expert_threads(kFormat), resident_blocks(2))
    experts_up_gemv_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(128) char shared[];
  Routing& routing = *reinterpret_cast<Routing*>(shared);
  const uint32_t base = shared_address(shared);
  const Tile tile{p.cut, static_cast<int>(blockIdx.y), base + p.rows_at, base + p.sums_at};
  const int threads = blockDim.x - kWarpSize;
  if (threadIdx.x >= threads) return route_and_fetch(p, tile, routing);

  Share<kType, kFormat> share(tile, threadIdx.x);
  wait_for_earlier_kernels();
  // Whatever is loaded after the tiles have started arrives after them.
  share.take_input(p.x + p.slots.quotient(blockIdx.x) * p.x_stride);
  sync_threads(1, blockDim.x);
  const int id = routing.id;
  const bool has_expert = id >= 0 && id < p.experts;
  share.load_scales(has_expert ? id : 0);
  let_next_kernel_start();
  Barrier{shared_address(&routing.barrier)}.wait(0);
  share.multiply();
  sync_threads(2, threads);
  finish<kFormat>(tile, threads, [&](int output, float value) {
    p.out[int64_t{blockIdx.x} * p.cut.outputs + output] =
        encode(has_expert ? value : result_without_expert(id), kType);
  });
#endif
}

}  // namespace

void launch_gemv(const ExpertsUpArgs& a, const Plan& plan, const Cuda& device) {
  const GemvConfig& c = plan.gemv;
  Params p{c.cuts[0],
           static_cast<int>(a.w13.matrices()),
           static_cast<int>(a.logits.size[1]),
           a.own(),
           a.renormalize,
           c.sums_at,
           c.rows_at};
  p.x = a.x.data;
  p.x_stride = a.x.stride_bytes(0);
  p.slots = a.ids.size[1];
  p.padding = a.padding.data;
  p.padding_stride = a.padding.stride[0];
  p.logits = reinterpret_cast<const float*>(a.logits.data);
  p.ids = reinterpret_cast<int32_t*>(a.ids.data);
  p.weights = reinterpret_cast<float*>(a.weights.data);
  p.out = reinterpret_cast<uint16_t*>(a.out.data);
  p.prefetching_blocks = smaller(c.blocks[0] * c.blocks[1], kPrefetchingBlocks);
  for (int i = 0; i < 2; ++i) {
    const View& weight = a.upcoming[i];
    p.upcoming[i] = Upcoming::first_rows(weight, kPrefetchedElements * size_of(weight.dtype));
  }
  const auto kernel = with_format(plan.format, [&](auto known) {
    return a.x.dtype == DType::bf16 ? experts_up_gemv_kernel<DType::bf16, known>
                                    : experts_up_gemv_kernel<DType::f16, known>;
  });
  launch_tiles(device, kernel, p, c, a.static_weights);
}

}  // namespace corex
