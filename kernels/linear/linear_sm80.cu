// linear.h on the weight stream. A block takes neighbouring tiles of one projection.
#include "common/tile_rounds_sm80.cuh"
#include "linear/linear.h"

namespace corex {
namespace {

using namespace stream;

struct Segment {
  TiledMatrix matrix;
  int tiles, block_tiles;
  Queues queues;
  bool gives_floats;
  char* out;
  int64_t out_stride;  // bytes
  Row bias;
};

struct Params {
  int first_blocks[kMaxProjections];
  int tokens, x_bytes;
  RoundsLayout rounds;
  const char* x;
  int64_t x_stride;  // bytes
  Segment segments[kMaxProjections];
};

#if __CUDA_ARCH__ >= 800

template <typename Of>
__device__ __forceinline__ void project(const Params& p, const Segment& s, int block) {
  extern __shared__ __align__(128) char shared[];
  const int first_token = blockIdx.y * Of::kQuads * kQuad;
  const int first = block * s.block_tiles;
  const Rounds rounds{p.rounds, first, first, smaller(first + s.block_tiles, s.tiles)};
  const auto run_at = [&](int index) { return rounds.run_at(index); };
  auto stream = make_stream<Of>(s.matrix, shared, s.queues, rounds.warp(), run_at);
  stream.start(rounds.runs());
  const auto token_of = [&](int quad) { return first_token + quad * kQuad + supplied_token(); };
  Tokens<Of> tokens;
  const auto read_tokens = [&](int chunk) {
    COREX_UNROLL
    for (int q = 0; q < Of::kQuads; ++q)
      tokens.read(tokens.pieces[q], p.x + token_of(q) * p.x_stride,
                  token_of(q) < p.tokens ? p.x_bytes : 0, chunk);
  };

  wait_for_earlier_kernels();
  if (stream.has_fetched_all()) let_next_kernel_start();
  read_tokens(rounds.column());
  tokens.prepare();
  rounds.multiply(
      stream, tokens, shared,
      [&](int index) {
        const Run run = run_at(index);
        if (index > 0 && p.rounds.passes.value > 1) read_tokens(run.chunk), tokens.prepare();
        return run;
      },
      [&](int tile, int quad, float value) {
        const int column = Rounds::finish(s.matrix, tile, value);
        const int token = first_token + quad * kQuad + product_token();
        if (column < 0 || token >= p.tokens) return;
        if (s.bias.data) value += s.bias[column];
        if (s.gives_floats) {
          reinterpret_cast<float*>(s.out + token * s.out_stride)[column] = value;
        } else {
          reinterpret_cast<uint16_t*>(s.out + token * s.out_stride)[column] =
              encode(value, Of::kType);
        }
      });
}

#endif

template <typename Of>
__global__ void __maxnreg__(Of::kRegisters) linear_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  int index = 0;
  COREX_UNROLL
  for (int i = 1; i < kMaxProjections; ++i) index += blockIdx.x >= p.first_blocks[i];
  const Segment& segment = p.segments[index];
  const int block = blockIdx.x - p.first_blocks[index];
  if (Of::kFormat != Format::plain && segment.matrix.scales) return project<Of>(p, segment, block);
  project<typename Of::Plain>(p, segment, block);
#endif
}

auto kernel_for(DType type, const Plan& plan) {
  const auto of = [](auto known) { return linear_kernel<decltype(known)>; };
  const bool is_long = plan.stream.chunk == kLongChunk;
  if (plan.stream.quads == 1) {
    return is_long ? with_known<1, kLongChunk>(type, plan.format, of)
                   : with_known<1, kShortChunk>(type, plan.format, of);
  }
  if (plan.stream.quads == 4) return with_known<4, kShortChunk>(type, plan.format, of);
  return is_long ? with_known<2, kLongChunk>(type, plan.format, of)
                 : with_known<2, kShortChunk>(type, plan.format, of);
}

}  // namespace

void launch_stream(const LinearArgs& a, const Plan& plan, const Cuda& device) {
  const StreamConfig& c = plan.stream;
  const auto kernel = kernel_for(a.x.dtype, plan);
  const int64_t most_tokens = int64_t{c.quads} * kQuad * UINT16_MAX;
  for (int64_t first = 0; first < a.x.size[0]; first += most_tokens) {
    const int tokens = smaller(most_tokens, a.x.size[0] - first);
    Params p{{},
             tokens,
             static_cast<int>(2 * a.x.size[1]),
             c.rounds,
             a.x.row(first).data,
             a.x.stride_bytes(0)};
    int blocks = 0;
    for (int i = 0; i < kMaxProjections; ++i) {
      p.first_blocks[i] = blocks;
      if (i >= a.count) continue;
      const Projection& from = a.projections[i];
      const TiledMatrix matrix =
          TiledMatrix::of(from.weight.as_stack(), from.gated, c.chunk, device.chip);
      p.segments[i] = {matrix,
                       matrix.tiles(),
                       c.block_tiles[i],
                       c.queues[from.weight.format() != Format::plain],
                       from.out.dtype == DType::f32,
                       from.out.row(first).data,
                       from.out.stride_bytes(0),
                       from.bias.row()};
      blocks += ceil_div(matrix.tiles(), c.block_tiles[i]);
    }
    const dim3 grid(blocks, ceil_div(tokens, c.quads * kQuad));
    launch_streamed(device, kernel, p, grid, c, a.static_weights);
  }
}

}  // namespace corex
