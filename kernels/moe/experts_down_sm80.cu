// The experts' down projection and ordered sum on the weight stream. A block owns a few tiles of
// output columns for every route. The shared expert is one more route a token, after the others.
#include "moe/experts.h"
#include "moe/route_groups_sm80.cuh"

namespace corex {
namespace {

using namespace stream;

struct Params {
  int tokens, experts, pitch;
  int warps_ahead;                       // that look ahead
  int routes_at, gates_at, products_at;  // in shared memory, after a row for each route
  Buffers buffers;
  Divisor slots, tiles, chunks;  // of a token, of a block, of the longer row
  TiledMatrix routed_w2, shared_w2;
  int routed_bytes, shared_bytes;        // of a route's activations
  int64_t routed_stride, shared_stride;  // bytes
  const char *routed, *shared;
  uint16_t* out;
  View ids, weights, gate;
};

struct Place {
  int group, tile, chunk;
};

// Few registers let the next kernel start early. Four bits lose more by spills than that gains.
template <DType kType, Format kFormat>
__global__ void __launch_bounds__(kMostDownWarps* kWarpSize,
                                  resident_blocks(kFormat == Format::int4 ? 1 : 2))
    experts_down_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  RouteGroups& groups = *reinterpret_cast<RouteGroups*>(shared + p.routes_at);
  const int routes = p.tokens * p.slots.value, shared_routes = p.shared ? p.tokens : 0;
  const int first_tile = blockIdx.x * p.tiles.value, columns = p.tiles.value * kTileRows;

  let_next_kernel_start();
  // The ids are nearly always there before the activations. So the weights start on a first look
  // at them, which is checked once the previous kernel has ended.
  int routed_groups, jobs;
  const auto plan_jobs = [&](int id) {
    groups.set_id(id);
    __syncthreads();
    routed_groups = groups.build(p.tokens, routes);
    jobs = (routed_groups + (shared_routes + kQuad - 1) / kQuad) * p.tiles.value * p.chunks.value;
  };
  const int early_id = RouteGroups::load_id(p.ids, p.slots, p.experts);
  plan_jobs(early_id);
  const auto place_of = [&](int job) {
    const int tile = p.chunks.quotient(job), group = p.tiles.quotient(tile);
    return Place{group, tile - group * p.tiles.value, job - tile * p.chunks.value};
  };
  const auto route_of = [&](int group, int index) {
    if (group < routed_groups) return groups.member(p.tokens, group, index);
    const int token = (group - routed_groups) * kQuad + index;
    return token < p.tokens ? routes + token : RouteGroups::kNoRoute;
  };
  auto stream = make_stream<kType, kFormat>(shared, p.buffers, p.tokens, [&](int job) {
    const Place at = place_of(job);
    if (at.group >= routed_groups) return p.shared_w2.job<kFormat>(first_tile + at.tile, at.chunk);
    const int id = groups.expert(p.tokens, at.group);
    if (id < 0 || id >= p.experts) return Job{};
    return p.routed_w2.job<kFormat>(first_tile + at.tile, at.chunk, id);
  });
  stream.start(jobs);
  // Ids, weights and gates go to different warps, since a warp would wait for each in turn.
  const int own_route = blockDim.x - 1 - threadIdx.x, own_token = p.slots.quotient(own_route);
  const Row weight = p.weights.row(own_token).slice(own_route - own_token * p.slots.value, 1);
  const unsigned gate_token = threadIdx.x - warps() / 2 * kWarpSize;
  const Row gate = p.gate.row(gate_token);
  if (warp() < p.warps_ahead) stream.look_ahead(true);

  wait_for_earlier_kernels();
  COREX_NO_UNROLL
  for (int route = warp(); route < routes + shared_routes; route += warps()) {
    const bool is_routed = route < routes;
    copy_row_async(shared_address(shared) + route * p.pitch,
                   is_routed ? p.routed + route * p.routed_stride
                             : p.shared + (route - routes) * p.shared_stride,
                   is_routed ? p.routed_bytes : p.shared_bytes, lane(), kWarpSize);
  }
  float* gates = reinterpret_cast<float*>(shared + p.gates_at);
  const int own_id = RouteGroups::load_id(p.ids, p.slots, p.experts);
  if (own_route < routes) groups.weights[own_route] = weight[0];
  if (gate_token < shared_routes) gates[gate_token] = sigmoid(gate[0]);
  wait_for_copies();
  if (__syncthreads_or(own_id != early_id)) {
    plan_jobs(own_id);
    stream.restart(jobs);
  }

  float* products = reinterpret_cast<float*>(shared + p.products_at);  // (route, chunk, column)
  stream.template multiply_until<1>(
      jobs,
      [&](int job, int index, int chunk_bytes) {
        const Place at = place_of(job);
        const int route = route_of(at.group, index);
        return shared_address(shared) + (route == RouteGroups::kNoRoute ? 0 : route * p.pitch) +
               at.chunk * chunk_bytes;
      },
      [&](int job, int, float product) {
        const Place at = place_of(job);
        const int route = route_of(at.group, product_token());
        if (route == RouteGroups::kNoRoute) return;
        products[(route * p.chunks.value + at.chunk) * columns + at.tile * kTileRows +
                 product_row()] = product;
      });
  __syncthreads();

  // A warp takes a route and then a token, with a lane for each column.
  static_assert(kMostDownTiles * kTileRows <= kWarpSize);
  const int route_floats = p.chunks.value * columns;
  COREX_NO_UNROLL
  for (int route = warp(); route < routes + shared_routes && lane() < columns; route += warps()) {
    float* term = products + route * route_floats + lane();
    float product = *term;
    COREX_NO_UNROLL
    for (int at = columns; at < route_floats; at += columns) product += term[at];
    if (route >= routes) {
      *term = gates[route - routes] * product;
    } else {
      const int id = groups.ids[route];
      *term = id < 0 || id >= p.experts ? result_without_expert(id)
                                        : route_term(product, groups.weights[route], kType);
    }
  }
  __syncthreads();
  const int column = first_tile * kTileRows + lane();
  if (lane() >= columns || column >= p.routed_w2.outputs) return;
  COREX_NO_UNROLL
  for (int token = warp(); token < p.tokens; token += warps()) {
    const float* terms = products + token * p.slots.value * route_floats + lane();
    float total = 0;
    COREX_NO_UNROLL
    for (int first = 0; first < p.slots.value; first += 8) {
      COREX_UNROLL
      for (int slot = first; slot < first + 8; ++slot) {
        total += slot < p.slots.value ? terms[slot * route_floats] : 0.0f;
      }
    }
    if (p.shared) total += products[(routes + token) * route_floats + lane()];
    p.out[token * p.routed_w2.outputs + column] = encode(total, kType);
  }
#endif
}

}  // namespace

void launch_stream(const ExpertsDownArgs& a, const Plan& plan, const Cuda& device) {
  const StreamConfig& c = plan.stream;
  const Format format = plan.format;
  const int64_t tokens = a.out.size[0];
  Params p{};
  p.slots = a.ids.size[1];
  p.experts = a.w2.matrices();
  p.routed_w2 = TiledMatrix::of(a.w2, false);
  p.shared_w2 = TiledMatrix::of(a.shared.w2.as_stack(), false);
  p.chunks = larger(p.routed_w2.chunks(), p.shared_w2.chunks());
  p.routed_bytes = a.w2.columns() * 2;
  p.shared_bytes = a.shared.w2.columns() * 2;
  p.pitch = c.pitch;
  p.routed_stride = a.activated.stride_bytes(1);
  p.shared_stride = a.shared.activated.stride_bytes(0);
  const int tiles = p.routed_w2.tiles();
  p.tiles = c.tiles_per_block;
  const bool all_look_ahead = format == Format::plain && tokens == kQuad;  // measured on an H100
  p.warps_ahead = !a.static_weights ? 0 : all_look_ahead ? kMostDownWarps : kMinWarps;
  p.tokens = c.tokens;
  p.routes_at = c.routes_at;
  p.gates_at = c.gates_at;
  p.products_at = c.products_at;
  p.buffers = c.buffers;

  const auto kernel = with_format(format, [&](auto known) {
    return a.out.dtype == DType::bf16 ? experts_down_kernel<DType::bf16, known>
                                      : experts_down_kernel<DType::f16, known>;
  });
  for (int64_t first = 0; first < tokens; first += p.tokens) {
    p.tokens = smaller<int64_t>(p.tokens, tokens - first);
    p.routed = a.activated.row(first).data;
    p.shared = a.shared.activated.row(first).data;
    p.out = reinterpret_cast<uint16_t*>(a.out.row(first).data);
    p.ids = a.ids.narrow(0, first, p.tokens);
    p.weights = a.weights.narrow(0, first, p.tokens);
    p.gate = a.shared.gate.narrow(0, first, p.tokens);
    launch_streamed(device, kernel, p, ceil_div(tiles, p.tiles.value), c.warps, a.static_weights);
  }
}

}  // namespace corex
