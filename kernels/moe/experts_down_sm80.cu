// The experts' down projection and ordered sum on the weight stream. A block owns a few tiles of
// output columns for every route. The shared expert is one more route a token, after the others.
#include <algorithm>

#include "moe/experts.h"
#include "moe/route_groups_sm80.cuh"

namespace corex {
namespace {

using namespace stream;

struct Params {
  int tokens, experts, tiles;            // the last: of a block
  int routes_at, gates_at, products_at;  // in shared memory
  Queues queues[2];                      // routed, then shared
  Divisor slots, columns, routed_warps, chunks[2];
  int most_chunks;
  TiledMatrix routed_w2, shared_w2;
  int routed_bytes, shared_bytes;        // of a route's activations
  int64_t routed_stride, shared_stride;  // bytes
  const char *routed, *shared;
  uint16_t* out;
  View ids, weights, gate;
};

#if __CUDA_ARCH__ >= 800

// As (route, chunk, column).
__device__ __forceinline__ float* products_of(const Params& p, char* shared, int route, int chunk) {
  return reinterpret_cast<float*>(shared + p.products_at) +
         (route * p.most_chunks + chunk) * p.tiles * kTileRows;
}

// A run is one chunk of a group's activations. `route_of(run, member)` may be kNoRoute.
template <typename Of, typename Stream, typename RunAt, typename RouteOf>
__device__ __forceinline__ void multiply_runs(const Params& p, char* shared, Stream& stream,
                                              int runs, RunAt run_at, RouteOf route_of,
                                              const char* x, int64_t stride, int bytes,
                                              int before) {
  COREX_NO_UNROLL
  for (int index = 0; index < runs; ++index) {
    const Run run = run_at(index);
    const int supplied = route_of(index, supplied_token()), own = route_of(index, product_token());
    Tokens<Of> tokens;
    tokens.read(tokens.pieces[0], x + supplied * stride,
                supplied == RouteGroups::kNoRoute ? 0 : bytes, run.chunk);
    tokens.prepare();
    float* const products = products_of(p, shared, before + own, run.chunk) + product_row();
    stream.multiply(run, tokens, [&](int tile, int, float product) {
      if (own != RouteGroups::kNoRoute) products[tile * kTileRows] = product;
    });
  }
}

template <typename Of>
__device__ __forceinline__ void multiply_routed(const Params& p, char* shared,
                                                RouteGroups& groups) {
  const int threads = p.routed_warps.value * kWarpSize, own = uniform(warp());
  const auto item_of = [&](int index) { return own + index * p.routed_warps.value; };
  const auto group_of = [&](int index) { return p.chunks[0].quotient(item_of(index)); };
  const auto run_at = [&](int index) {
    const int group = group_of(index);
    return Run{groups.expert(group), item_of(index) - group * p.chunks[0].value,
               static_cast<int>(blockIdx.x) * p.tiles, 1, p.tiles};
  };
  auto stream = make_stream<Of>(p.routed_w2, shared, p.queues[0], own, run_at);
  // The ids are nearly always there before the activations. So the weights start on a first look
  // at them, which is checked once the previous kernel has ended.
  int id = RouteGroups::load_id(p.ids, p.slots, p.experts), runs;
  COREX_NO_UNROLL
  for (;;) {
    groups.set_id(id);
    sync_threads(1, threads);
    const int items =
        groups.build(p.tokens * p.slots.value, p.experts, threads) * p.chunks[0].value;
    runs = p.routed_warps.quotient(items + p.routed_warps.value - 1 - own);
    stream.start(runs);
    wait_for_earlier_kernels();
    if (stream.has_fetched_all()) let_next_kernel_start();
    // Meanwhile the first activations come as far as L1.
    if (runs > 0) {
      const int route = groups.members[group_of(0)][supplied_token()];
      const int at = 2 * Of::kChunk * run_at(0).chunk + lane() % 8 * kLineBytes;
      if (route != RouteGroups::kNoRoute && at < p.routed_bytes)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(p.routed + route * p.routed_stride + at));
    }
    const int guess = id;
    id = RouteGroups::load_id(p.ids, p.slots, p.experts);
    if (!groups.is_stale(id != guess, threads)) break;
    stream.cancel();
  }
  multiply_runs<Of>(
      p, shared, stream, runs, run_at,
      [&](int index, int member) -> int { return groups.members[group_of(index)][member]; },
      p.routed, p.routed_stride, p.routed_bytes, 0);
}

// By the last warp, which also brings the routes' weights and the gates.
template <typename Of>
__device__ __forceinline__ void multiply_shared(const Params& p, char* shared,
                                                RouteGroups& groups) {
  const int runs = p.shared ? (p.tokens + kQuad - 1) / kQuad * p.chunks[1].value : 0;
  const auto run_at = [&](int index) {
    return Run{0, index - p.chunks[1].quotient(index) * p.chunks[1].value,
               static_cast<int>(blockIdx.x) * p.tiles, 1, p.tiles};
  };
  auto stream = make_stream<Of>(p.shared_w2, shared, p.queues[1], 0, run_at);
  stream.start(runs);
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int routes = p.tokens * p.slots.value;
  const auto weight_of = [&](int route) {
    const int token = p.slots.quotient(route);
    return route < routes ? p.weights.row(token)[route - token * p.slots.value] : 0.0f;
  };
  const float weight = weight_of(lane()),
              gate = p.shared && lane() < p.tokens ? p.gate.row(lane())[0] : 0;
  multiply_runs<Of>(
      p, shared, stream, runs, run_at,
      [&](int index, int member) {
        const int token = p.chunks[1].quotient(index) * kQuad + member;
        return token < p.tokens ? token : RouteGroups::kNoRoute;
      },
      p.shared, p.shared_stride, p.shared_bytes, routes);
  groups.weights[lane()] = weight;
  if (lane() < p.tokens) reinterpret_cast<float*>(shared + p.gates_at)[lane()] = sigmoid(gate);
  COREX_NO_UNROLL
  for (int route = kWarpSize + lane(); route < routes; route += kWarpSize)
    groups.weights[route] = weight_of(route);
}

#endif

template <typename Of>
__global__ void __maxnreg__(Of::kRegisters) experts_down_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  constexpr DType kType = Of::kType;
  extern __shared__ __align__(128) char shared[];
  RouteGroups& groups = *reinterpret_cast<RouteGroups*>(shared + p.routes_at);
  const bool is_routed = warp() < p.routed_warps.value;
  if (is_routed) {
    multiply_routed<Of>(p, shared, groups);
  } else if (Of::kFormat != Format::plain && p.shared_w2.scales) {
    multiply_shared<Of>(p, shared, groups);
  } else {
    multiply_shared<typename Of::Plain>(p, shared, groups);
  }
  const int routes = p.tokens * p.slots.value, columns = p.tiles * kTileRows;
  __syncthreads();
  // To racecheck, a warp that waited here through the others' own barriers has passed too early.
  if (!is_routed) return;

  // Eight lanes make an output: each takes every eighth slot's term, and they add them in order.
  constexpr int kLanes = 8;
  const int at_once = p.routed_warps.value * (kWarpSize / kLanes);
  COREX_NO_UNROLL
  for (int item = threadIdx.x / kLanes; item < p.tokens * columns; item += at_once) {
    const int token = p.columns.quotient(item), column = item - token * columns;
    const auto product_of = [&](int route, int chunks) {
      const float* parts = products_of(p, shared, route, 0) + column;
      float product = *parts;
      COREX_NO_UNROLL
      for (int chunk = 1; chunk < chunks; ++chunk) product += parts[chunk * columns];
      return product;
    };
    const float* gates = reinterpret_cast<const float*>(shared + p.gates_at);
    const float last = p.shared ? gates[token] * product_of(routes + token, p.chunks[1].value) : 0;
    float total = 0;
    COREX_NO_UNROLL
    for (int first = 0; first < p.slots.value; first += kLanes) {
      const int slot = first + lane() % kLanes, route = token * p.slots.value + slot;
      float term = 0;
      if (slot < p.slots.value) {
        const int id = groups.ids[route];
        term = id < 0 || id >= p.experts
                   ? result_without_expert(id)
                   : route_term(product_of(route, p.chunks[0].value), groups.weights[route], kType);
      }
      COREX_UNROLL
      for (int other = 0; other < kLanes; ++other) total += __shfl_sync(~0u, term, other, kLanes);
    }
    const int output = blockIdx.x * columns + column;
    if (lane() % kLanes == 0 && output < p.routed_w2.outputs)
      p.out[token * p.routed_w2.outputs + output] = encode(total + last, kType);
  }
#endif
}

}  // namespace

void launch_stream(const ExpertsDownArgs& a, const Plan& plan, const Cuda& device) {
  const StreamConfig& c = plan.stream;
  const int64_t tokens = a.out.size[0];
  Params p{};
  p.slots = a.ids.size[1];
  p.experts = a.w2.matrices();
  p.routed_w2 = TiledMatrix::of(a.w2, false, c.chunk, device.chip);
  p.shared_w2 = TiledMatrix::of(a.shared.w2.as_stack(), false, c.chunk, device.chip);
  p.chunks[0] = ceil_div(a.w2.columns(), c.chunk);
  if (a.shared.activated) p.chunks[1] = ceil_div(a.shared.w2.columns(), c.chunk);
  p.most_chunks = larger(p.chunks[0].value, p.chunks[1].value);
  p.routed_bytes = a.w2.columns() * 2;
  p.shared_bytes = a.shared.w2.columns() * 2;
  p.routed_stride = a.activated.stride_bytes(1);
  p.shared_stride = a.shared.activated.stride_bytes(0);
  const int tiles = p.routed_w2.tiles();
  p.tiles = c.block_tiles[0];
  p.columns = p.tiles * kTileRows;
  p.routed_warps = c.warps - 1;
  p.tokens = c.tokens;
  p.routes_at = c.routes_at;
  p.gates_at = c.gates_at;
  p.products_at = c.products_at;
  std::copy_n(c.queues, 2, p.queues);

  const auto of = [](auto known) { return experts_down_kernel<decltype(known)>; };
  const auto kernel = c.chunk == kLongChunk
                          ? with_known<1, kLongChunk>(a.out.dtype, plan.format, of)
                          : with_known<1, kShortChunk>(a.out.dtype, plan.format, of);
  for (int64_t first = 0; first < tokens; first += p.tokens) {
    p.tokens = smaller<int64_t>(p.tokens, tokens - first);
    p.routed = a.activated.row(first).data;
    p.shared = a.shared.activated.row(first).data;
    p.out = reinterpret_cast<uint16_t*>(a.out.row(first).data);
    p.ids = a.ids.narrow(0, first, p.tokens);
    p.weights = a.weights.narrow(0, first, p.tokens);
    p.gate = a.shared.gate.narrow(0, first, p.tokens);
    launch_streamed(device, kernel, p, ceil_div(tiles, p.tiles), c, a.static_weights);
  }
}

}  // namespace corex
