// linear.h on the weight stream.
#include "common/tile_rounds_sm80.cuh"
#include "linear/block_norm_sm80.cuh"

namespace corex {
namespace {

using namespace stream;

struct Segment {
  TiledMatrix matrix;
  int first_tile;
  DType out_type;
  Rows out;
  Row bias;
};

// The segments of one format. Their rows differ in length from the other's, so each has its own
// blocks.
struct Part {
  int first_tile, end_tile, first_block, blocks;
  Rounds rounds;

  int tiles() const { return end_tile - first_tile; }
  int64_t jobs() const { return int64_t{tiles()} * rounds.chunks.value; }
};

struct Params {
  int row_bytes, pitch;    // shared memory starts with the tokens
  int tokens, all_tokens;  // of a row of blocks, and of the launch
  bool starts_in_turn, looks_ahead;
  bool holds_next;  // so that the next kernel's early loads fill this one's tail, not its start
  Buffers buffers;
  Part parts[2];  // plain, then quantized
  BlockNorm norm;
  Rows x;
  Segment segments[kMaxProjections];

  int64_t jobs() const { return parts[0].jobs() + parts[1].jobs(); }
};

template <DType kType, Format kFormat, int kTokens>
__global__ void __launch_bounds__((kTokens == kMaxTokens ? kLargeBlockWarps : kMaxWarps) *
                                      kWarpSize,
                                  2) linear_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  if (kTokens != kQuad || !p.holds_next) let_next_kernel_start();
  const Part& part = p.parts[kFormat != Format::plain && blockIdx.x >= p.parts[1].first_block];
  const Rounds& rounds = part.rounds;
  const auto segment_of = [&](int tile) -> const Segment& {
    int index = 0;
    COREX_UNROLL
    for (int i = 1; i < kMaxProjections; ++i) index += tile >= p.segments[i].first_tile;
    return p.segments[index];
  };

  // With a norm the last row of blocks repeats tokens, so that it has as many as the others.
  const int first_token = kTokens == kMaxTokens ? blockIdx.y * p.tokens
                          : kTokens == kQuad
                              ? smaller<int>(blockIdx.y * kQuad, p.all_tokens - p.tokens)
                              : 0;
  const int tokens =
      kTokens == kMaxTokens ? smaller(p.tokens, p.all_tokens - first_token) : p.tokens;
  const bool normalizes = kTokens <= kMaxNormTokens && p.norm.weight;
  const TilesOfBlock tiles(part.first_tile + blockIdx.x - part.first_block, part.blocks,
                           part.end_tile);
  auto stream = make_stream<kType, kFormat>(shared, p.buffers, p.tokens, [&](int job) {
    const int tile = rounds.tile_of_job(tiles, job);
    const Segment& segment = segment_of(tile);
    return segment.matrix.template job<kFormat>(tile - segment.first_tile,
                                                rounds.chunk_of_job(job));
  });
  // The stream's fence would have waited for this load.
  const Words norm_weight = normalizes ? prepare_norm(p.norm, shared) : Words{};
  if (p.starts_in_turn) {
    stream.start_in_turn(tiles.count * rounds.chunks.value, p.buffers);
  } else {
    stream.start(tiles.count * rounds.chunks.value);
  }
  if (kTokens <= kQuad && !normalizes && p.looks_ahead) stream.look_ahead(true);

  wait_for_earlier_kernels();
  if (normalizes) {
    add_and_normalize<kType, kTokens <= kMaxNormTokens ? kTokens : 1>(p.norm, shared, norm_weight,
                                                                      first_token);
  } else {
    COREX_NO_UNROLL
    for (int t = 0; t < tokens; ++t) {
      copy_row_async(shared_address(shared) + t * p.pitch,
                     p.x.data + (first_token + t) * p.x.stride, p.row_bytes, threadIdx.x,
                     blockDim.x);
    }
    if (kTokens > kQuad && p.looks_ahead) stream.look_ahead(false);
    wait_for_copies();
  }
  __syncthreads();

  const int last_jobs = tiles.count * rounds.chunks.value - 2 * warps();
  if (kTokens == kQuad && warp() >= last_jobs) let_next_kernel_start();
  rounds.run<(kTokens + kQuad - 1) / kQuad>(
      stream, shared, tiles,
      [&](int job, int index, int chunk_bytes) {
        if (kTokens == kQuad && job >= last_jobs) let_next_kernel_start();
        const int token = smaller(index, tokens - 1);
        return shared_address(shared) + token * p.pitch + rounds.chunk_of_job(job) * chunk_bytes;
      },
      [&](int tile, int quad, float value) {
        const Segment& s = segment_of(tile);
        const int column = Rounds::finish(s.matrix, tile - s.first_tile, value);
        const int token = quad * kQuad + product_token();
        if (column < 0 || token >= tokens) return;
        if (s.bias.data) value += s.bias[column];
        char* out = s.out.data + (first_token + token) * s.out.stride;
        if (s.out_type == DType::f32) {
          reinterpret_cast<float*>(out)[column] = value;
        } else {
          reinterpret_cast<uint16_t*>(out)[column] = encode(value, kType);
        }
      });
#endif
}

template <DType kType, Format kFormat>
auto kernel_for(int tokens) {
  const int capacity = token_capacity(tokens);
  return capacity == 1       ? linear_kernel<kType, kFormat, 1>
         : capacity == kQuad ? linear_kernel<kType, kFormat, kQuad>
                             : linear_kernel<kType, kFormat, kMaxTokens>;
}

// Numbers the projections' tiles, the plain ones first. The outputs start at `first_token`.
void list_segments(Params& p, const LinearArgs& a, int64_t first_token) {
  int tiles = 0, count = 0;
  for (Part& part : p.parts) {
    part.first_tile = tiles;
    for (int i = 0; i < a.count; ++i) {
      const Projection& from = a.projections[i];
      if ((from.weight.format() == Format::plain) != (&part == p.parts)) continue;
      const TiledMatrix matrix = TiledMatrix::of(from.weight.as_stack(), from.gated);
      p.segments[count++] = {matrix, tiles, from.out.dtype, Rows::of(from.out, first_token),
                             from.bias.row()};
      tiles += matrix.tiles();
    }
    part.end_tile = tiles;
  }
  while (count < kMaxProjections) p.segments[count++].first_tile = INT32_MAX;
}

int64_t blocks_wanted(const Params& p, const StreamConfig& c, int rows, const Chip& chip) {
  const int warps = c.warps;
  if (!c.has_small_blocks) return larger(chip.multiprocessors / rows, 1);
  // Short-lived blocks even out the multiprocessors' speeds. More tokens need more work to repay.
  if (c.is_long) {
    const Part& part = p.parts[p.parts[1].jobs() > p.parts[0].jobs()];
    const int chunks = part.rounds.chunks.value, tiles = ceil_div(warps, chunks);
    return ceil_div(p.parts[1].end_tile,
                    p.tokens == 1 ? tiles : larger<int>(ceil_div(warps * 3 / 2, chunks), 2));
  }
  const int64_t jobs_per_warp = ceil_div(p.jobs(), warps * chip.multiprocessors);
  const int resident = blocks_per_multiprocessor(chip, p.buffers.at + warps * p.buffers.bytes);
  return smaller<int64_t>(jobs_per_warp, larger(resident, 1)) * chip.multiprocessors;
}

// Shares the blocks between the parts, by their jobs.
dim3 deal_blocks(Params& p, const StreamConfig& c, const Chip& chip) {
  const int rows = ceil_div(p.all_tokens, p.tokens);
  const int64_t wanted = blocks_wanted(p, c, rows, chip);
  auto& [plain, quantized] = p.parts;
  const int64_t share = ceil_div(wanted * plain.jobs(), p.jobs());
  quantized.first_block = plain.blocks = smaller<int64_t>(plain.tiles(), share);
  quantized.blocks = smaller<int64_t>(quantized.tiles(), larger<int64_t>(wanted - plain.blocks, 1));
  return dim3(plain.blocks + quantized.blocks, rows);
}

}  // namespace

void launch_stream(const LinearArgs& a, const Plan& plan, const Cuda& device) {
  const StreamConfig& c = plan.stream;
  const Format format = plan.format;
  Params p{static_cast<int>(a.x.size[1] * 2), c.pitch, c.tokens};
  p.buffers = c.buffers;
  for (int i = 0; i < 2; ++i) p.parts[i].rounds = {c.rounds[i]};
  const auto kernel = with_format(format, [&](auto known) {
    return a.x.dtype == DType::bf16 ? kernel_for<DType::bf16, known>(p.tokens)
                                    : kernel_for<DType::f16, known>(p.tokens);
  });
  for (int64_t first = 0; first < a.x.size[0]; first += p.all_tokens) {
    const int most_rows = p.tokens > kQuad || (p.tokens == kQuad && a.norm.weight) ? UINT16_MAX : 1;
    p.all_tokens = smaller<int64_t>(p.tokens * most_rows, a.x.size[0] - first);
    p.tokens = smaller(p.tokens, p.all_tokens);
    p.x = Rows::of(a.x, first);
    p.norm = BlockNorm::of(a, first, p.tokens, p.pitch, c.squares_at);
    list_segments(p, a, first);
    const dim3 blocks = deal_blocks(p, c, device.chip);
    p.looks_ahead = a.static_weights && !c.is_long;
    p.starts_in_turn = p.looks_ahead && !a.is_urgent && blocks.y == 1;
    p.holds_next = p.starts_in_turn && format == Format::plain && c.has_small_blocks;
    launch_streamed(device, kernel, p, blocks, c.warps, a.static_weights);
  }
}

}  // namespace corex
