// The experts' down projection and ordered sum on the weight stream. A block owns a few tiles of
// output columns for every route, and a warp multiplies one tile of one expert at a time.
#include "moe/experts.h"
#include "moe/route_groups_sm80.cuh"

namespace corex {
namespace {

using namespace stream;

constexpr int kMaxTilesPerBlock = 4;

struct Params {
  int tokens, slots, experts, tiles_per_block, depth;
  int routed_bytes, shared_bytes;                              // of a row; 0: no shared expert
  int routed_at, shared_at, routes_at, products_at, rings_at;  // in shared memory
  bool routes_are_written;
  TiledMatrix routed_w2, shared_w2;
  int64_t expert_stride, routed_stride, shared_stride;  // bytes
  const char *routed, *shared;
  View ids, weights, gate, out;
};

template <DType kType>
__global__ void __launch_bounds__(kThreads, 2)
    experts_down_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  const int routes = p.tokens * p.slots;
  const RouteGroups groups(shared + p.routes_at, routes);
  const int first_tile = blockIdx.x * p.tiles_per_block;
  const int tiles = smaller(p.tiles_per_block, p.routed_w2.tiles() - first_tile);

  if (!p.routes_are_written) wait_for_earlier_kernels();
  groups.load_ids(p.ids, p.slots, p.experts);
  __syncthreads();
  // The shared expert is one more group, after the routed ones, and one more route a token.
  const int routed_groups = groups.build(p.tokens, p.slots, p.experts);
  const int block_jobs = (routed_groups + (p.shared_bytes > 0)) * tiles;
  const int jobs = (block_jobs + kWarps - 1 - warp()) / kWarps;
  auto stream = start_stream<kType>(shared + p.rings_at, p.depth, jobs, [&](int i) {
    const int job = warp() + i * kWarps, group = job / tiles, tile = first_tile + job % tiles;
    if (group == routed_groups) return p.shared_w2.job(tile, {0, p.shared_bytes});
    return p.routed_w2.job(tile, {0, p.routed_bytes}, groups.experts[group] * p.expert_stride);
  });
  stream.pass_on_if_drained();

  wait_for_earlier_kernels();
  copy_rows_async(shared + p.routed_at, p.routed, p.routed_stride, routes, p.routed_bytes);
  copy_rows_async(shared + p.shared_at, p.shared, p.shared_stride, p.tokens, p.shared_bytes);
  float* products = reinterpret_cast<float*>(shared + p.products_at);  // (route, column)
  const int columns = tiles * kTileRows;
  float* gates = products + (routes + p.tokens) * columns;
  const bool has_route = threadIdx.x < routes, has_gate = threadIdx.x < p.tokens && p.shared_bytes;
  const float weight = has_route ? p.weights.row(threadIdx.x / p.slots)[threadIdx.x % p.slots] : 0;
  const float gate = has_gate ? p.gate.row(threadIdx.x)[0] : 0;
  if (has_route) groups.weights[threadIdx.x] = weight;
  if (has_gate) gates[threadIdx.x] = sigmoid(gate);
  wait_for_all_copies();
  __syncthreads();

  for (int i = 0; i < jobs; ++i) {
    const int job = warp() + i * kWarps, group = job / tiles;
    const bool is_shared = group == routed_groups;
    const int row_bytes = is_shared ? p.shared_bytes : p.routed_bytes;
    const char* inputs[2] = {nullptr, nullptr};
    int route[2];
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int token = lane() / 4 + 8 * half, slot = is_shared ? 0 : groups.slot(group, token);
      const int row = is_shared ? token : token * p.slots + slot;
      route[half] = is_shared ? routes + token : row;
      if (token < p.tokens && slot != kNoSlot) {
        inputs[half] =
            shared + (is_shared ? p.shared_at : p.routed_at) + row * token_pitch(row_bytes);
      }
    }
    const Products result = stream.multiply({0, row_bytes}, inputs);
    stream.pass_on_if_drained();
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      float* to = products + route[half] * columns + job % tiles * kTileRows + lane() % 4 * 2;
      if (inputs[half] != nullptr) *reinterpret_cast<float2*>(to) = result.of_token[half];
    }
  }
  __syncthreads();

  for (int i = threadIdx.x; i < p.tokens * columns; i += kThreads) {
    const int token = i / columns, column = i % columns;
    float total = 0;
#pragma unroll 8
    for (int route = token * p.slots; route < (token + 1) * p.slots; ++route) {
      const int id = groups.ids[route];
      total += id < 0 || id >= p.experts
                   ? result_without_expert(id)
                   : route_term(products[route * columns + column], groups.weights[route], kType);
    }
    if (p.shared_bytes) total += gates[token] * products[(routes + token) * columns + column];
    const int output = first_tile * kTileRows + column;
    if (output < p.routed_w2.outputs) p.out.row(token).set(output, total);
  }
#endif
}

// Fills in the shared memory layout, and returns its size, or 0 if the tokens do not fit.
size_t plan(Params& p, const Chip& chip) {
  const int routes = p.tokens * p.slots;
  SharedPlan shared;
  p.routed_at = shared.take(int64_t{routes} * token_pitch(p.routed_bytes));
  p.shared_at = shared.take(int64_t{p.tokens} * token_pitch(p.shared_bytes));
  p.routes_at = shared.take(RouteGroups::bytes(routes));
  p.products_at = shared.take(((routes + p.tokens) * p.tiles_per_block * kTileRows + p.tokens) * 4);
  p.rings_at = shared.rings();
  p.depth = shared.depth(chip);
  return p.depth ? shared.bytes(p.depth) : 0;
}

bool can_take(const ExpertsDownArgs& a) {
  const DType type = a.out.dtype;
  const int64_t tokens = a.out.size[0], slots = a.ids.size[1], hidden = a.out.size[1];
  const bool evenly_spaced = tokens == 1 || a.activated.stride[0] == slots * a.activated.stride[1];
  if (!can_stream(a.activated, type) || !can_stream(a.w2, type) || !evenly_spaced) return false;
  if (a.shared.activated &&
      !(can_stream(a.shared.activated, type) && can_stream(a.shared.w2, type))) {
    return false;
  }
  return tokens * slots * hidden > 0 && slots <= kMaxSlots && hidden <= (1 << 29) &&
         a.w2.size[0] <= (1 << 30);
}

}  // namespace

bool experts_down_streamed(const ExpertsDownArgs& a, const Cuda& device) {
  if (device.chip.code_arch < 80 || !can_take(a)) return false;
  const int64_t tokens = a.out.size[0];
  const int hidden = a.out.size[1];
  Params p{};
  p.slots = a.ids.size[1];
  p.experts = a.w2.size[0];
  p.routed_bytes = a.w2.size[2] * 2;
  p.shared_bytes = a.shared.activated.size[1] * 2;
  p.routes_are_written = a.routes_are_written;
  p.routed_w2 = {a.w2.data, a.w2.stride_bytes(1), hidden, false};
  p.shared_w2 = {a.shared.w2.data, a.shared.w2.stride_bytes(0), hidden, false};
  p.expert_stride = a.w2.stride_bytes(0);
  p.routed_stride = a.activated.stride_bytes(1);
  p.shared_stride = a.shared.activated.stride_bytes(0);
  const int tiles = p.routed_w2.tiles();
  p.tiles_per_block = smaller<int>(ceil_div(tiles, device.chip.multiprocessors), kMaxTilesPerBlock);
  p.tokens = tokens_per_launch(tokens, p.slots);
  const size_t shared_bytes = fit_tokens(p.tokens, [&] { return plan(p, device.chip); });
  if (shared_bytes == 0) return false;

  const auto kernel = a.out.dtype == DType::bf16 ? experts_down_kernel<DType::bf16>
                                                 : experts_down_kernel<DType::f16>;
  for (int64_t first = 0; first < tokens; first += p.tokens) {
    p.tokens = smaller<int64_t>(p.tokens, tokens - first);
    p.routed = a.activated.row(first).data;
    p.shared = a.shared.activated.row(first).data;
    p.ids = a.ids.narrow(0, first, p.tokens);
    p.weights = a.weights.narrow(0, first, p.tokens);
    p.gate = a.shared.gate.narrow(0, first, p.tokens);
    p.out = a.out.narrow(0, first, p.tokens);
    launch_streamed(device, kernel, p, ceil_div(tiles, p.tiles_per_block), shared_bytes,
                    a.static_weights);
  }
  return true;
}

}  // namespace corex
