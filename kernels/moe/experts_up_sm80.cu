// The experts' gate and up projections on the weight stream. With logits, every block works out
// the routing for itself, which is quicker than waiting for another kernel.
#include "moe/experts.h"
#include "moe/route_groups_sm80.cuh"
#include "moe/topk_softmax.h"

namespace corex {
namespace {

using namespace stream;

struct Params {
  int tokens, slots, experts, row_bytes, depth;
  int inputs_at, routes_at, partials_at, rings_at;  // in shared memory
  bool renormalize;
  TiledMatrix matrix;
  int64_t expert_stride, x_stride;  // bytes
  const char* x;
  uint16_t* out;
  float* weights;
  View logits, ids;
};

template <DType kType>
__global__ void __launch_bounds__(kThreads, 2) experts_up_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  const int routes = p.tokens * p.slots, outputs = p.matrix.outputs;
  const RouteGroups groups(shared + p.routes_at, routes);

  wait_for_earlier_kernels();
  copy_rows_async(shared + p.inputs_at, p.x, p.x_stride, p.tokens, p.row_bytes);
  if (p.logits) {
    // The ring is idle until the routing is known.
    char* scratch = shared + p.rings_at + warp() * p.depth * kStageBytes;
    for (int token = warp(); token < p.tokens; token += kWarps) {
      route_token(this_warp(reinterpret_cast<float*>(scratch)), p.logits.row(token), p.slots,
                  p.renormalize, groups.ids + token * p.slots, groups.weights + token * p.slots);
    }
  } else {
    groups.load_ids(p.ids, p.slots, p.experts);
  }
  wait_for_all_copies();
  __syncthreads();
  if (p.logits && blockIdx.x == gridDim.x - 1 && threadIdx.x < routes) {
    reinterpret_cast<int32_t*>(p.ids.data)[threadIdx.x] = groups.ids[threadIdx.x];
    p.weights[threadIdx.x] = groups.weights[threadIdx.x];
    __threadfence();  // the next kernel reads these as soon as it starts
  }

  const int tiles_per_expert = p.matrix.tiles();
  const int tiles = tiles_of_block(groups.build(p.tokens, p.slots, p.experts) * tiles_per_expert);
  const Span span = warp_span(p.row_bytes);
  auto stream = start_stream<kType>(
      shared + p.rings_at, p.depth, span.begin < span.end ? tiles : 0, [&](int i) {
        const int tile = tile_of_block(i), group = tile / tiles_per_expert;
        return p.matrix.job(tile - group * tiles_per_expert, span,
                            groups.experts[group] * p.expert_stride);
      });
  stream.pass_on_if_drained();

  for (int route = blockIdx.x; !p.logits && route < routes; route += gridDim.x) {
    const int id = groups.ids[route];
    for (int i = threadIdx.x; (id < 0 || id >= p.experts) && i < outputs; i += kThreads) {
      p.out[int64_t{route} * outputs + i] = encode(result_without_expert(id), kType);
    }
  }
  multiply_shared_tiles(stream, tiles, shared + p.inputs_at, p.tokens, p.row_bytes,
                        reinterpret_cast<float*>(shared + p.partials_at),
                        [&](int i, int token, int row, float product, float partner) {
                          const int tile = tile_of_block(i), group = tile / tiles_per_expert;
                          const int column = p.matrix.output(tile - group * tiles_per_expert, row);
                          const int slot = groups.slot(group, token);
                          if (column < 0 || slot == kNoSlot) return;
                          p.out[int64_t{token * p.slots + slot} * outputs + column] =
                              encode(p.matrix.value(product, partner), kType);
                        });
#endif
}

// Fills in the shared memory layout, and returns its size, or 0 if the tokens do not fit.
size_t plan(Params& p, const Chip& chip) {
  SharedPlan shared;
  p.inputs_at = shared.take(int64_t{p.tokens} * token_pitch(p.row_bytes));
  p.routes_at = shared.take(RouteGroups::bytes(p.tokens * p.slots));
  p.partials_at = shared.take(partials_bytes(p.tokens));
  p.rings_at = shared.rings();
  p.depth = shared.depth(chip);
  return p.depth ? shared.bytes(p.depth) : 0;
}

}  // namespace

bool experts_up_streamed(const ExpertsUpArgs& a, const Cuda& device) {
  const int64_t tokens = a.x.size[0], slots = a.ids.size[1], outputs = a.out.size[2];
  const int64_t experts = a.w13.size[0];
  if (device.chip.code_arch < 80 || !can_stream(a.x, a.out.dtype) ||
      !can_stream(a.w13, a.out.dtype) || tokens * slots * outputs == 0 || slots > kMaxSlots ||
      outputs > (1 << 20) || experts > (a.logits ? kMinDepth * kStageBytes / 4 : 1 << 30)) {
    return false;
  }
  Params p{};
  p.slots = slots;
  p.experts = experts;
  p.row_bytes = a.x.size[1] * 2;
  p.renormalize = a.renormalize;
  p.matrix = {a.w13.data, a.w13.stride_bytes(1), static_cast<int>(outputs), a.gated};
  p.expert_stride = a.w13.stride_bytes(0);
  p.x_stride = a.x.stride_bytes(0);
  p.tokens = tokens_per_launch(tokens, slots);
  const size_t shared_bytes = fit_tokens(p.tokens, [&] { return plan(p, device.chip); });
  if (shared_bytes == 0) return false;

  const auto kernel =
      a.x.dtype == DType::bf16 ? experts_up_kernel<DType::bf16> : experts_up_kernel<DType::f16>;
  for (int64_t first = 0; first < tokens; first += p.tokens) {
    p.tokens = smaller<int64_t>(p.tokens, tokens - first);
    p.x = a.x.row(first).data;
    p.out = reinterpret_cast<uint16_t*>(a.out.row(first).data);
    p.weights = reinterpret_cast<float*>(a.weights.row(first).data);
    p.logits = a.logits.narrow(0, first, p.tokens);
    p.ids = a.ids.narrow(0, first, p.tokens);
    const int blocks = smaller(p.tokens * p.slots * p.matrix.tiles(), device.chip.multiprocessors);
    launch_streamed(device, kernel, p, blocks, shared_bytes, a.static_weights);
  }
  return true;
}

}  // namespace corex
