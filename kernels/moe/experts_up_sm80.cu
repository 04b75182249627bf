// The experts' gate and up projections on the weight stream. With logits, every block works out
// the routing for itself, which is quicker than waiting for another kernel.
#include "common/prefetch.cuh"
#include "common/tile_rounds_sm80.cuh"
#include "moe/experts.h"
#include "moe/route_groups_sm80.cuh"
#include "moe/warp_routing_sm80.cuh"

namespace corex {
namespace {

using namespace stream;

struct Params {
  int tokens, experts, pitch;
  int scored;  // the experts of all ranks
  OwnExperts own;
  int routes_at, release_at;  // in shared memory, which starts with the tokens
  Buffers buffers;
  int x_bytes;
  Divisor slots, tiles_per_expert;
  Rounds rounds;
  bool renormalize;
  TiledMatrix matrix;
  int64_t x_stride;  // bytes
  Upcoming upcoming[2];
  const char* x;
  uint16_t* out;
  const float* logits;  // contiguous
  float* weights;
  const char* padding;
  int64_t padding_stride;
  View ids;
};

template <DType kType, Format kFormat>
__global__ void __launch_bounds__(kLargeBlockWarps* kWarpSize, 2)
    experts_up_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  RouteGroups& groups = *reinterpret_cast<RouteGroups*>(shared + p.routes_at);
  const Rounds& rounds = p.rounds;
  const int routes = p.tokens * p.slots.value;

  const Release release{{shared_address(shared) + p.release_at}};
  release.prepare();
  TilesOfBlock tiles(blockIdx.x, gridDim.x, 0);
  const auto describe = [&](int job, int tokens) {
    const int tile = rounds.tile_of_job(tiles, job), group = p.tiles_per_expert.quotient(tile);
    const int id = groups.expert(tokens, group);
    if (id < 0 || id >= p.experts) return Job{};
    return p.matrix.job<kFormat>(tile - group * p.tiles_per_expert.value, rounds.chunk_of_job(job),
                                 id);
  };
  auto stream = make_stream<kType, kFormat>(shared, p.buffers, p.tokens,
                                            [&](int job) { return describe(job, p.tokens); });

  // Until the routing is known, memory has nothing else to do.
  if (warp() == warps() - 1) {
    COREX_UNROLL
    for (const Upcoming& part : p.upcoming)
      part.fetch(blockIdx.x, gridDim.x, kWarpSize, [&] { return release.is_pending(); });
  }
  release.after_earlier_kernels();
  // The last warp but one copies the first token, while the first routes it.
  COREX_NO_UNROLL
  for (int t = warps() - 2 - warp(); t >= 0 && t < p.tokens; t += warps() - 1) {
    copy_row_async(shared_address(shared) + t * p.pitch, p.x + t * p.x_stride, p.x_bytes, lane(),
                   kWarpSize);
  }
  if (p.logits) {
    COREX_NO_UNROLL
    for (int token = warp(); token < p.tokens; token += warps()) {
      const OwnExperts own = p.own.unless(p.padding && p.padding[token * p.padding_stride]);
      const int first = token * p.slots.value;
      route_in_warp(p.logits + token * p.scored, p.scored, p.slots.value, p.renormalize, own,
                    groups.ids + first, groups.weights + first);
    }
  } else {
    groups.set_id(RouteGroups::load_id(p.ids, p.slots, p.experts));
  }
  wait_for_copies();
  __syncthreads();
  // While the first warp groups the routes. The first token's are nearly always the first groups.
  constexpr int kGuessingWarps = 2;  // measured on an H100
  if (p.tokens > 1 && warp() > 0 && warp() <= kGuessingWarps &&
      rounds.tile_of_job(tiles, warp()) < p.slots.value * p.tiles_per_expert.value) {
    fetch_into_l2(describe(warp(), 1));
  }
  const int group_count = groups.build(p.tokens, routes);
  tiles = {tiles.first, tiles.step, group_count * p.tiles_per_expert.value};
  stream.start(tiles.count * rounds.chunks.value);
  if (p.logits && blockIdx.x == 0 && threadIdx.x < routes) {
    reinterpret_cast<int32_t*>(p.ids.data)[threadIdx.x] = groups.ids[threadIdx.x];
    p.weights[threadIdx.x] = groups.weights[threadIdx.x];
  }

  // For one token, the next kernel's weights should queue behind this one's, and arrive while it
  // finishes. For more, its blocks need this one's room, and take it as it comes free.
  const int last_jobs = p.tokens > 1 ? 0 : tiles.count * rounds.chunks.value - 2 * warps();
  if (warp() >= last_jobs) let_next_kernel_start();
  rounds.run<1>(
      stream, shared, tiles,
      [&](int job, int index, int chunk_bytes) {
        if (job >= last_jobs) let_next_kernel_start();
        const int group = p.tiles_per_expert.quotient(rounds.tile_of_job(tiles, job));
        const int route = groups.member(p.tokens, group, index);
        const int token = route == RouteGroups::kNoRoute ? 0 : p.slots.quotient(route);
        return shared_address(shared) + token * p.pitch + rounds.chunk_of_job(job) * chunk_bytes;
      },
      [&](int tile, int, float value) {
        const int group = p.tiles_per_expert.quotient(tile);
        const int column = Rounds::finish(p.matrix, tile - group * p.tiles_per_expert.value, value);
        const int route = groups.member(p.tokens, group, product_token());
        if (column < 0 || route == RouteGroups::kNoRoute) return;
        if (groups.ids[route] >= p.experts) value = not_a_number();
        p.out[route * p.matrix.outputs + column] = encode(value, kType);
      });
#endif
}

// Blocks that start early crowd onto whichever multiprocessors are free. Unless the launch is
// short, that costs more than a second block on each does. Widening weights takes a second block's
// warps.
int blocks_for(const Params& p, Format format, int warps, const Chip& chip) {
  const int tiles = p.tokens * p.slots.value * p.tiles_per_expert.value;
  const bool is_short =
      p.tokens == 1 && int64_t{tiles} * p.rounds.chunks.value <= 8 * warps * chip.multiprocessors;
  return smaller(tiles, (is_short && format == Format::plain ? 1 : 2) * chip.multiprocessors);
}

}  // namespace

void launch_stream(const ExpertsUpArgs& a, const Plan& plan, const Cuda& device) {
  const StreamConfig& c = plan.stream;
  const Format format = plan.format;
  const int64_t tokens = a.x.size[0];
  Params p{};
  p.slots = a.ids.size[1];
  p.experts = a.w13.matrices();
  p.scored = a.logits.size[1];
  p.own = a.own();
  p.renormalize = a.renormalize;
  p.matrix = TiledMatrix::of(a.w13, a.gated);
  p.x_bytes = a.x.size[1] * 2;
  p.pitch = c.pitch;
  p.tiles_per_expert = p.matrix.tiles();
  p.x_stride = a.x.stride_bytes(0);
  p.upcoming[0] = Upcoming::first_rows(a.upcoming[0]);
  p.upcoming[1] = Upcoming::spread(a.upcoming[1]);
  p.tokens = c.tokens;
  p.routes_at = c.routes_at;
  p.release_at = c.release_at;
  p.rounds = {c.rounds[0]};
  p.buffers = c.buffers;

  const auto kernel = with_format(format, [&](auto known) {
    return a.x.dtype == DType::bf16 ? experts_up_kernel<DType::bf16, known>
                                    : experts_up_kernel<DType::f16, known>;
  });
  for (int64_t first = 0; first < tokens; first += p.tokens) {
    p.tokens = smaller<int64_t>(p.tokens, tokens - first);
    p.x = a.x.row(first).data;
    p.out = reinterpret_cast<uint16_t*>(a.out.row(first).data);
    p.weights = reinterpret_cast<float*>(a.weights.row(first).data);
    p.logits = reinterpret_cast<const float*>(a.logits.row(first).data);
    p.padding = a.padding.narrow(0, first, p.tokens).data;
    p.padding_stride = a.padding.stride[0];
    p.ids = a.ids.narrow(0, first, p.tokens);
    const int blocks = blocks_for(p, format, c.warps, device.chip);
    launch_streamed(device, kernel, p, blocks, c.warps, a.static_weights);
  }
}

}  // namespace corex
