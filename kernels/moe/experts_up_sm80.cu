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
  int tokens, experts;
  int scored;  // the experts of all ranks
  OwnExperts own;
  int routes_at, release_at;  // in shared memory
  Queues queues;
  int x_bytes;
  Divisor slots, tiles_per_expert, blocks;
  RoundsLayout rounds;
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

#if __CUDA_ARCH__ >= 800

__device__ __forceinline__ void find_routes(const Params& p, RouteGroups& groups) {
  if (!p.logits) return groups.set_id(RouteGroups::load_id(p.ids, p.slots, p.experts));
  COREX_NO_UNROLL
  for (int token = warp(); token < p.tokens; token += warps()) {
    const OwnExperts own = p.own.unless(p.padding && p.padding[token * p.padding_stride]);
    const int first = token * p.slots.value;
    route_in_warp(p.logits + token * p.scored, p.scored, p.slots.value, p.renormalize, own,
                  groups.ids + first, groups.weights + first);
  }
}

template <DType kType>
__device__ __forceinline__ void fill_routes_to_no_expert(const Params& p,
                                                         const RouteGroups& groups) {
  COREX_NO_UNROLL
  for (int route = blockIdx.x; route < p.tokens * p.slots.value; route += gridDim.x) {
    const int id = groups.ids[route];
    COREX_NO_UNROLL
    for (int i = threadIdx.x; (id < 0 || id >= p.experts) && i < p.matrix.outputs; i += blockDim.x)
      p.out[route * p.matrix.outputs + i] = encode(result_without_expert(id), kType);
  }
}

#endif

template <typename Of>
__global__ void __maxnreg__(Of::kRegisters) experts_up_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  RouteGroups& groups = *reinterpret_cast<RouteGroups*>(shared + p.routes_at);
  const int routes = p.tokens * p.slots.value;
  const Release release{{shared_address(shared) + p.release_at}};
  release.prepare();
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x == 0) prefetch_map(p.matrix.map);
#endif
  // Until the routing is known, memory has nothing else to do.
  if (warp() == warps() - 1) {
    COREX_UNROLL
    for (const Upcoming& part : p.upcoming) {
      part.fetch(blockIdx.x, gridDim.x, kWarpSize, [&] { return release.is_pending(); });
    }
  }
  release.after_earlier_kernels();
  find_routes(p, groups);
  __syncthreads();
  if (p.logits && blockIdx.x == 0 && threadIdx.x < routes) {
    reinterpret_cast<int32_t*>(p.ids.data)[threadIdx.x] = groups.ids[threadIdx.x];
    p.weights[threadIdx.x] = groups.weights[threadIdx.x];
  }

  // The groups' tiles are numbered through, and a round has those of one group.
  const int tiles = groups.build(routes, p.experts, blockDim.x) * p.tiles_per_expert.value;
  const int each = p.blocks.quotient(tiles), rest = tiles - each * p.blocks.value;
  const int begin = blockIdx.x * each + smaller<int>(blockIdx.x, rest);
  const Rounds rounds{p.rounds, p.rounds.tiles.quotient(begin) * p.rounds.tiles.value, begin,
                      begin + each + (blockIdx.x < rest)};
  const auto group_of = [&](int index) {
    return p.tiles_per_expert.quotient(rounds.first_of(p.rounds.passes.quotient(index)));
  };
  const auto run_at = [&](int index) {
    Run run = rounds.run_at(index);
    run.matrix = groups.expert(group_of(index));
    run.tile -= group_of(index) * p.tiles_per_expert.value;
    return run;
  };
  Tokens<Of> tokens;
  int held = group_of(0);
  const auto read_tokens = [&](int chunk) {
    const int route = groups.members[held][supplied_token()];
    tokens.read(tokens.pieces[0], p.x + p.slots.quotient(route) * p.x_stride,
                route == RouteGroups::kNoRoute ? 0 : p.x_bytes, chunk);
  };
  // Whatever is loaded after the weights have started arrives after them.
  if (rounds.count() > 0) read_tokens(rounds.column());
  auto stream = make_stream<Of>(p.matrix, shared, p.queues, rounds.warp(), run_at);
  stream.start(rounds.runs());
  let_next_kernel_start();
  fill_routes_to_no_expert<Of::kType>(p, groups);
  rounds.multiply(
      stream, tokens, shared,
      [&](int index) {
        const Run run = run_at(index);
        const bool is_new = index > 0 && (group_of(index) != held || p.rounds.passes.value > 1);
        held = group_of(index);
        if (is_new) read_tokens(run.chunk);
        if (is_new || index == 0) tokens.prepare();
        return run;
      },
      [&](int tile, int, float value) {
        const int column = Rounds::finish(p.matrix, tile - held * p.tiles_per_expert.value, value);
        const int route = groups.members[held][product_token()];
        if (column >= 0 && route != RouteGroups::kNoRoute)
          p.out[route * p.matrix.outputs + column] = encode(value, Of::kType);
      });
#endif
}

}  // namespace

void launch_stream(const ExpertsUpArgs& a, const Plan& plan, const Cuda& device) {
  const StreamConfig& c = plan.stream;
  const int64_t tokens = a.x.size[0];
  Params p{};
  p.slots = a.ids.size[1];
  p.experts = a.w13.matrices();
  p.scored = a.logits.size[1];
  p.own = a.own();
  p.renormalize = a.renormalize;
  p.matrix = TiledMatrix::of(a.w13, a.gated, c.chunk, device.chip);
  p.x_bytes = a.x.size[1] * 2;
  p.tiles_per_expert = p.matrix.tiles();
  p.x_stride = a.x.stride_bytes(0);
  p.upcoming[0] = Upcoming::first_rows(a.upcoming[0]);
  p.upcoming[1] = Upcoming::spread(a.upcoming[1]);
  p.tokens = c.tokens;
  p.routes_at = c.routes_at;
  p.release_at = c.release_at;
  p.rounds = c.rounds;
  p.queues = c.queues[0];
  p.blocks = device.chip.multiprocessors;

  const auto kernel = with_known<1, kLongChunk>(
      a.x.dtype, plan.format, [](auto known) { return experts_up_kernel<decltype(known)>; });
  for (int64_t first = 0; first < tokens; first += p.tokens) {
    p.tokens = smaller<int64_t>(p.tokens, tokens - first);
    p.x = a.x.row(first).data;
    p.out = reinterpret_cast<uint16_t*>(a.out.row(first).data);
    p.weights = reinterpret_cast<float*>(a.weights.row(first).data);
    p.logits = reinterpret_cast<const float*>(a.logits.row(first).data);
    p.padding = a.padding.narrow(0, first, p.tokens).data;
    p.padding_stride = a.padding.stride[0];
    p.ids = a.ids.narrow(0, first, p.tokens);
    launch_streamed(device, kernel, p, p.blocks.value, c, a.static_weights);
  }
}

}  // namespace corex
