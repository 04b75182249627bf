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

// Each block repeats the norm. For more than a quad of tokens that pays only in a launch as small
// as a router's, where each quad can have blocks of its own.
bool norm_pays(int64_t tokens, int64_t rows, const Chip& chip) {
  const int64_t blocks = ceil_div(tokens, kMaxNormTokens) * ceil_div(rows, kTileRows);
  return tokens <= kMaxNormTokens || (tokens <= kMaxTokens && blocks <= 2 * chip.multiprocessors);
}

bool can_take(const LinearArgs& a, const Chip& chip, Format& format) {
  const DType type = a.x.dtype;
  int64_t outputs = 0, rows = 0;
  for (int i = 0; i < a.count; ++i) {
    const View& out = a.projections[i].out;
    const bool takes_out = out.stride[1] == 1 && (out.dtype == type || out.dtype == DType::f32);
    if (!takes_out || !can_stream(a.projections[i].weight, type, format, a.projections[i].gated))
      return false;
    outputs += out.size[1];
    rows += a.projections[i].weight.rows();
  }
  if (!can_stream(a.x, type) || outputs == 0 || outputs > (1 << 23)) return false;
  return !a.norm.weight ||
         (BlockNorm::takes(a) && !a.invariant && norm_pays(a.x.size[0], rows, chip));
}

int token_capacity(int tokens) { return tokens == 1 ? 1 : tokens <= kQuad ? kQuad : kMaxTokens; }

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
      part.rounds.chunks = matrix.chunks();
      tiles += matrix.tiles();
    }
    part.end_tile = tiles;
  }
  while (count < kMaxProjections) p.segments[count++].first_tile = INT32_MAX;
}

// As an LM head is.
bool is_long(const Params& p, const Chip& chip) {
  return p.jobs() > 64 * kSmallBlockWarps * chip.multiprocessors;
}

// Measured on an H100. Small blocks, several to a multiprocessor, hand over to the next kernel most
// smoothly. But each block prepares all the tokens, so one large block wins where that is much of
// its work, or where the launch is short and follows a kernel that leaves it room.
bool prefers_small_blocks(const Params& p, const Chip& chip) {
  if (!p.norm.weight && !is_long(p, chip)) return false;
  return p.tokens == 1 || (p.tokens <= kQuad && p.jobs() > kMaxWarps * chip.multiprocessors);
}

// Fills in the shared memory layout, and returns the warps, or 0 if the tokens do not fit.
int plan(Params& p, Format format, const Chip& chip) {
  const int capacity = token_capacity(p.tokens);
  const bool is_small = prefers_small_blocks(p, chip);
  SharedPlan shared;
  shared.take(int64_t{p.norm.weight ? capacity : p.tokens} * p.pitch);
  p.norm.squares_at = shared.take(BlockNorm::kSquaresBytes);
  for (Part& part : p.parts) {
    if (part.tiles() == 0) continue;
    part.rounds.plan(shared, part.rounds.chunks.value, ceil_div(capacity, kQuad),
                     is_small && p.tokens == 1 ? 4 : INT32_MAX);
  }
  p.buffers = shared.buffers(format);
  const int large = p.tokens > kQuad || p.norm.weight ? kLargeBlockWarps : kMaxWarps;
  const bool is_in_quads = p.norm.weight && p.all_tokens > kQuad;
  return shared.warps(chip, p.buffers, is_small || is_in_quads ? kSmallBlockWarps : large);
}

int64_t blocks_wanted(const Params& p, int warps, int rows, const Chip& chip) {
  if (!prefers_small_blocks(p, chip)) return larger(chip.multiprocessors / rows, 1);
  // Short-lived blocks even out the multiprocessors' speeds. More tokens need more work to repay.
  if (is_long(p, chip)) {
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
dim3 deal_blocks(Params& p, int warps, const Chip& chip) {
  const int rows = ceil_div(p.all_tokens, p.tokens);
  const int64_t wanted = blocks_wanted(p, warps, rows, chip);
  auto& [plain, quantized] = p.parts;
  const int64_t share = ceil_div(wanted * plain.jobs(), p.jobs());
  quantized.first_block = plain.blocks = smaller<int64_t>(plain.tiles(), share);
  quantized.blocks = smaller<int64_t>(quantized.tiles(), larger<int64_t>(wanted - plain.blocks, 1));
  return dim3(plain.blocks + quantized.blocks, rows);
}

}  // namespace

bool linear_streamed(const LinearArgs& a, const Cuda& device) {
  Format format = Format::plain;
  if (device.chip.code_arch < 80 || !can_take(a, device.chip, format)) return false;
  Params p{};
  p.row_bytes = a.x.size[1] * 2;
  p.pitch = token_pitch(p.row_bytes, format);
  p.norm.weight = a.norm.weight.data;
  p.tokens = smaller<int64_t>(a.x.size[0], a.norm.weight ? kMaxNormTokens : kMaxTokens);
  p.all_tokens = smaller<int64_t>(a.x.size[0], INT32_MAX);
  list_segments(p, a, 0);
  const int warps = fit_tokens(p.tokens, [&] { return plan(p, format, device.chip); });
  const bool splits_quads = a.norm.weight && p.all_tokens > kQuad && p.tokens < kQuad;
  if (warps == 0 || splits_quads) return false;

  const auto kernel = with_format(format, [&](auto known) {
    return a.x.dtype == DType::bf16 ? kernel_for<DType::bf16, known>(p.tokens)
                                    : kernel_for<DType::f16, known>(p.tokens);
  });
  for (int64_t first = 0; first < a.x.size[0]; first += p.all_tokens) {
    const int most_rows = p.tokens > kQuad || (p.tokens == kQuad && a.norm.weight) ? UINT16_MAX : 1;
    p.all_tokens = smaller<int64_t>(p.tokens * most_rows, a.x.size[0] - first);
    p.tokens = smaller(p.tokens, p.all_tokens);
    p.x = Rows::of(a.x, first);
    p.norm = BlockNorm::of(a, first, p.tokens, p.pitch, p.norm.squares_at);
    list_segments(p, a, first);
    const dim3 blocks = deal_blocks(p, warps, device.chip);
    p.looks_ahead = a.static_weights && !is_long(p, device.chip);
    p.starts_in_turn = p.looks_ahead && !a.is_urgent && blocks.y == 1;
    p.holds_next =
        p.starts_in_turn && format == Format::plain && prefers_small_blocks(p, device.chip);
    launch_streamed(device, kernel, p, blocks, warps, a.static_weights);
  }
  return true;
}

}  // namespace corex
