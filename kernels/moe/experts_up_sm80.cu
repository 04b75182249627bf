// The experts' gate and up projections on the weight stream. With logits, every block works out
// the routing for itself, which is quicker than waiting for another kernel.
#include "common/prefetch.cuh"
#include "common/tile_rounds_sm80.cuh"
#include "moe/experts.h"
#include "moe/route_groups_sm80.cuh"

namespace corex {
namespace {

using namespace stream;

constexpr int kMaxRoutedExperts = 2 * kWarpSize * kPack;  // two packs of scores a lane

struct Params {
  int tokens, experts, pitch;
  int scored;  // the experts of all ranks
  OwnExperts own;
  int routes_at;  // in shared memory, which starts with the tokens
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

#if __CUDA_ARCH__ >= 800

// Called by one warp, for a single token. A rough look at its logits names an expert long before
// the routing ends, which gives memory something to do meanwhile.
__device__ void fetch_likeliest_expert(const Params& p) {
  int32_t best = INT32_MIN;  // a logit's bits in an order that sorts, with the id in the lowest
  COREX_UNROLL
  for (int i = 0; i < kMaxRoutedExperts; i += kWarpSize) {
    const int id = smaller(i + lane(), p.scored - 1);
    best = larger(best, (ordered_bits(to_bits(p.logits[id])) & -kMaxRoutedExperts) | id);
  }
  const int id = p.own.id_of(this_warp().max(best) & (kMaxRoutedExperts - 1));
  if (id < 0 || blockIdx.x >= p.tiles_per_expert.value || lane() % 8 >= 2) return;
  COREX_NO_UNROLL
  for (int chunk = 0; chunk < p.rounds.chunks.value; ++chunk) {
    const Job job = p.matrix.job<Format::plain>(blockIdx.x, chunk, id);
    fetch_into_l2(lane() % 2 ? job.rows[1] : job.rows[0], job.bytes);
  }
}

template <int kPacks>
__device__ void route_in_registers(const Params& p, int token, RouteGroups& groups) {
  Pack scores[kPacks];
  const OwnExperts own = p.own.unless(p.padding && p.padding[token * p.padding_stride]);
  const float* logits = p.logits + token * p.scored;
  COREX_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    const int first = (lane() + i * kWarpSize) * kPack;
    if (first < p.scored) scores[i] = *reinterpret_cast<const Pack*>(logits + first);
  }
  const int first = token * p.slots.value;
  route_token(this_warp(), scores, kPacks, 1, p.scored, p.slots.value, p.renormalize, own,
              groups.ids + first, groups.weights + first);
}

#endif

template <DType kType, Format kFormat>
__global__ void __launch_bounds__(most_threads(kFormat), fewest_blocks(kFormat))
    experts_up_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  RouteGroups& groups = *reinterpret_cast<RouteGroups*>(shared + p.routes_at);
  const Rounds& rounds = p.rounds;
  const int routes = p.tokens * p.slots.value;

  // Until the routing is known, memory has nothing else to do.
  if (warp() == warps() - 1) {
    COREX_UNROLL
    for (const Upcoming& part : p.upcoming) part.fetch(lane(), kWarpSize);
  }
  wait_for_earlier_kernels();
  // The last warp copies the first token, while the first routes it.
  COREX_NO_UNROLL
  for (int t = warps() - 1 - warp(); t < p.tokens; t += warps()) {
    copy_row_async(shared_address(shared) + t * p.pitch, p.x + t * p.x_stride, p.x_bytes, lane(),
                   kWarpSize);
  }
  if (p.logits) {
    if (p.tokens == 1 && warp() == 1) fetch_likeliest_expert(p);
    COREX_NO_UNROLL
    for (int token = warp(); token < p.tokens; token += warps()) {
      if (p.scored <= kWarpSize * kPack) {
        route_in_registers<1>(p, token, groups);
      } else {
        route_in_registers<2>(p, token, groups);
      }
    }
  } else {
    groups.set_id(RouteGroups::load_id(p.ids, p.slots, p.experts));
  }
  wait_for_copies();
  __syncthreads();
  const TilesOfBlock tiles(blockIdx.x, gridDim.x,
                           groups.build(p.tokens, routes) * p.tiles_per_expert.value);
  auto stream = start_stream<kType, kFormat>(
      shared, p.buffers, tiles.count * rounds.chunks.value, p.tokens, [&](int job) {
        const int tile = rounds.tile_of_job(tiles, job), group = p.tiles_per_expert.quotient(tile);
        const int id = groups.expert(p.tokens, group);
        if (id < 0 || id >= p.experts) return Job{};
        return p.matrix.job<kFormat>(tile - group * p.tiles_per_expert.value,
                                     rounds.chunk_of_job(job), id);
      });
  if (p.logits && blockIdx.x == 0 && threadIdx.x < routes) {
    reinterpret_cast<int32_t*>(p.ids.data)[threadIdx.x] = groups.ids[threadIdx.x];
    p.weights[threadIdx.x] = groups.weights[threadIdx.x];
  }

  // The next kernel's weights should queue behind this one's, and arrive while it finishes.
  const int last_jobs = tiles.count * rounds.chunks.value - 2 * warps();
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

// Fills in the shared memory layout, and returns the warps, or 0 if the tokens do not fit.
int plan(Params& p, Format format, const Chip& chip) {
  SharedPlan shared;
  shared.take(int64_t{p.tokens} * p.pitch);
  p.routes_at = shared.take(sizeof(RouteGroups));
  p.rounds.plan(shared, p.matrix.chunks(), 1, INT32_MAX);
  p.buffers = shared.buffers(format, p.matrix.row_bytes);
  return shared.warps(chip, p.buffers, kSmallBlockWarps);
}

// Blocks that start early crowd onto whichever multiprocessors are free. In a long launch that
// costs more than a second block on each does. Widening weights takes a second block's warps.
int blocks_for(const Params& p, Format format, int warps, const Chip& chip) {
  const int tiles = p.tokens * p.slots.value * p.tiles_per_expert.value;
  const bool is_long = int64_t{tiles} * p.rounds.chunks.value > 24 * warps * chip.multiprocessors;
  return smaller(tiles, (is_long || format != Format::plain ? 2 : 1) * chip.multiprocessors);
}

bool can_take(const ExpertsUpArgs& a, Format& format) {
  const int64_t slots = a.ids.size[1], outputs = a.out.size[2], experts = a.w13.matrices();
  const int64_t scored = a.logits.size[1];
  const bool takes_logits = a.logits.dtype == DType::f32 && scored <= kMaxRoutedExperts &&
                            scored % kPack == 0 && a.logits.stride[0] == scored;
  // The bound on the outputs keeps a Divisor exact for every tile of a launch.
  return can_stream(a.x, a.out.dtype) && can_stream(a.w13, a.out.dtype, format, a.gated) &&
         a.x.size[0] * slots * outputs > 0 && slots <= kMaxRoutes && experts <= kMaxExperts &&
         outputs <= (a.gated ? 13000 : 26000) &&
         (!a.logits || (takes_logits && a.logits.has_aligned_rows()));
}

}  // namespace

bool experts_up_streamed(const ExpertsUpArgs& a, const Cuda& device) {
  Format format = Format::plain;
  if (device.chip.code_arch < 80 || !can_take(a, format)) return false;
  const int64_t tokens = a.x.size[0];
  Params p{};
  p.slots = a.ids.size[1];
  p.experts = a.w13.matrices();
  p.scored = a.logits.size[1];
  p.own = a.own();
  p.renormalize = a.renormalize;
  p.matrix = TiledMatrix::of(a.w13, a.gated);
  p.x_bytes = a.x.size[1] * 2;
  p.pitch = token_pitch(p.x_bytes, format);
  p.tiles_per_expert = p.matrix.tiles();
  p.x_stride = a.x.stride_bytes(0);
  p.tokens = tokens_per_launch(tokens, p.slots.value);
  const int warps = fit_tokens(p.tokens, [&] { return plan(p, format, device.chip); });
  if (warps == 0) return false;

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
    const int blocks = blocks_for(p, format, warps, device.chip);
    for (int i = 0; i < 2; ++i) p.upcoming[i] = {a.upcoming[i], Upcoming::last_rows, blocks};
    launch_streamed(device, kernel, p, blocks, warps, a.static_weights);
  }
  return true;
}

}  // namespace corex
