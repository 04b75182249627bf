// linear.h on the weight stream.
#include "common/tile_rounds_sm80.cuh"
#include "linear/linear.h"

namespace corex {
namespace {

using namespace stream;

// Every block repeats the norm. Beyond this many tokens a kernel of its own is cheaper.
constexpr int kMaxNormTokens = kQuad;

struct Rows {
  char* data;
  int64_t stride;  // bytes

  __device__ Words& at(int row, int offset) const {
    return *reinterpret_cast<Words*>(data + row * stride + offset);
  }
};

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
  int row_bytes, pitch;
  int tokens, all_tokens;  // of a row of blocks, and of the launch
  int squares_at;          // in shared memory, which starts with the tokens
  Buffers buffers;
  Part parts[2];  // plain, then quantized
  float eps, inverse_hidden;
  const char* norm_weight;
  // With a norm. The last token stands in for those that the launch lacks.
  const char *x_rows[kMaxNormTokens], *residual_rows[kMaxNormTokens];
  Rows x, sum_out, normed;
  Segment segments[kMaxProjections];
};

#if __CUDA_ARCH__ >= 800

constexpr uint32_t kZeros = 0x80008000;  // negative ones, which leave every sum as it is

__device__ float sum_for_own_token(const float (&values)[1]) { return this_warp().sum(values[0]); }

// Lane l gets the warp's sum of values[l / 8]. Halving the values with the lanes saves shuffles,
// and the order of each sum is that of the plain one.
__device__ float sum_for_own_token(const float (&values)[4]) {
  const auto halve = [](float low, float high, int gap) {
    const bool is_high = lane() & gap;
    return (is_high ? high : low) + __shfl_xor_sync(~0u, is_high ? low : high, gap);
  };
  const float own = halve(halve(values[0], values[2], 16), halve(values[1], values[3], 16), 8);
  return GpuTeam{lane() % 8, 8, nullptr, true}.sum(own);
}

template <DType kType>
__device__ Words add(const Words& a, const Words& b) {
  Words sum;
  COREX_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (kType == DType::f16) {
      asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum.at[i]) : "r"(a.at[i]), "r"(b.at[i]));
    } else {
      asm("fma.rn.bf16x2 %0, %1, %2, %3;"
          : "=r"(sum.at[i])
          : "r"(a.at[i]), "r"(0x3f803f80), "r"(b.at[i]));
    }
  }
  return sum;
}

// Leaves the normalised tokens in shared memory. `weight` is the thread's first piece of the
// norm's.
template <DType kType, int kTokens>
__device__ void add_and_normalize(const Params& p, char* shared, Words weight) {
  const int first = threadIdx.x * 16, step = blockDim.x * 16;
  const auto input = [&](int token, int at) -> Words& {
    return *reinterpret_cast<Words*>(shared + token * p.pitch + at);
  };
  // A thread copies only the pieces that it wrote itself.
  const auto publish = [&](const Rows& to) {
    if (blockIdx.x != 0) return;
    COREX_NO_UNROLL
    for (int token = 0; token < p.tokens; ++token) {
      COREX_NO_UNROLL
      for (int at = first; at < p.row_bytes; at += step) to.at(token, at) = input(token, at);
    }
  };

  float squares[kTokens] = {};
  COREX_NO_UNROLL
  for (int at = first; at < p.row_bytes; at += step) {
    Words x[kTokens], residual[kTokens];
    COREX_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      x[t] = *reinterpret_cast<const Words*>(p.x_rows[t] + at);
      residual[t] = p.residual_rows[0] ? *reinterpret_cast<const Words*>(p.residual_rows[t] + at)
                                       : Words{{kZeros, kZeros, kZeros, kZeros}};
    }
    COREX_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Words words = add<kType>(x[t], residual[t]);
      const Pack sum = decode_pack(words, kType);
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) squares[t] += sum.at[j] * sum.at[j];
      input(t, at) = words;
    }
  }
  // Lanes 8t to 8t + 7 end up with the warp's sum for token t, and later with its scale.
  float* of_warp = reinterpret_cast<float*>(shared + p.squares_at) + lane() / 8 * kMaxWarps;
  const float total = sum_for_own_token(squares);
  if (lane() % 8 == 0) of_warp[warp()] = total;
  publish(p.sum_out);
  __syncthreads();
  float all = 0;
  COREX_UNROLL
  for (int w = 0; w < kMaxWarps; w += 4) {
    const float4 part = *reinterpret_cast<const float4*>(of_warp + w);
    all += (part.x + part.y) + (part.z + part.w);
  }
  const float own_scale = inverse_sqrt(all * p.inverse_hidden + p.eps);
  float scales[kTokens];
  COREX_UNROLL
  for (int t = 0; t < kTokens; ++t)
    scales[t] = kTokens == 1 ? own_scale : __shfl_sync(~0u, own_scale, 8 * t);

  COREX_NO_UNROLL
  for (int at = first; at < p.row_bytes; at += step) {
    if (at != first) weight = *reinterpret_cast<const Words*>(p.norm_weight + at);
    const Pack gain = decode_pack(weight, kType);
    COREX_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      Pack value = decode_pack(input(t, at), kType);
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) value.at[j] = value.at[j] * scales[t] * (1.0f + gain.at[j]);
      input(t, at) = encode_pack(value, kType);
    }
  }
  publish(p.normed);
}

#endif

template <DType kType, Format kFormat, int kTokens>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 2)
    linear_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  let_next_kernel_start();
  const Part& part = p.parts[kFormat != Format::plain && blockIdx.x >= p.parts[1].first_block];
  const Rounds& rounds = part.rounds;
  const auto segment_of = [&](int tile) -> const Segment& {
    int index = 0;
    COREX_UNROLL
    for (int i = 1; i < kMaxProjections; ++i) index += tile >= p.segments[i].first_tile;
    return p.segments[index];
  };

  const int first_token = kTokens == kMaxTokens ? blockIdx.y * p.tokens : 0;
  const int tokens =
      kTokens == kMaxTokens ? smaller(p.tokens, p.all_tokens - first_token) : p.tokens;
  const bool normalizes = kTokens <= kMaxNormTokens && p.norm_weight;
  Words norm_weight{};
  if (normalizes) {
    if (threadIdx.x * 16 < p.row_bytes)
      norm_weight = reinterpret_cast<const Words*>(p.norm_weight)[threadIdx.x];
    // The sums of the warps that this block lacks.
    if (threadIdx.x < kMaxNormTokens * kMaxWarps && threadIdx.x % kMaxWarps >= warps()) {
      reinterpret_cast<float*>(shared + p.squares_at)[threadIdx.x] = 0;
    }
  }
  const TilesOfBlock tiles(part.first_tile + blockIdx.x - part.first_block, part.blocks,
                           part.end_tile);
  auto stream = start_stream<kType, kFormat>(
      shared, p.buffers, tiles.count * rounds.chunks.value, p.tokens, [&](int job) {
        const int tile = rounds.tile_of_job(tiles, job);
        const Segment& segment = segment_of(tile);
        return segment.matrix.template job<kFormat>(tile - segment.first_tile,
                                                    rounds.chunk_of_job(job));
      });

  wait_for_earlier_kernels();
  if (normalizes) {
    add_and_normalize<kType, kTokens <= kMaxNormTokens ? kTokens : 1>(p, shared, norm_weight);
  } else {
    COREX_NO_UNROLL
    for (int t = 0; t < tokens; ++t) {
      copy_row_async(shared_address(shared) + t * p.pitch,
                     p.x.data + (first_token + t) * p.x.stride, p.row_bytes, threadIdx.x,
                     blockDim.x);
    }
    wait_for_copies();
  }
  __syncthreads();

  rounds.run<(kTokens + kQuad - 1) / kQuad>(
      stream, shared, tiles,
      [&](int job, int index, int chunk_bytes) {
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

Rows rows_from(const View& view, int64_t first) {
  return {view ? view.data + first * view.stride_bytes(0) : nullptr, view.stride_bytes(0)};
}

bool can_take(const LinearArgs& a, Format& format) {
  const DType type = a.x.dtype;
  int64_t outputs = 0;
  for (int i = 0; i < a.count; ++i) {
    const View& out = a.projections[i].out;
    const bool takes_out = out.stride[1] == 1 && (out.dtype == type || out.dtype == DType::f32);
    if (!takes_out || !can_stream(a.projections[i].weight, type, format, a.projections[i].gated))
      return false;
    outputs += out.size[1];
  }
  if (!can_stream(a.x, type) || outputs == 0 || outputs > (1 << 23)) return false;
  if (!a.norm.weight) return true;
  for (const View* view : {&a.norm.weight, &a.norm.residual, &a.norm.sum_out, &a.normed}) {
    if (*view && !can_stream(*view, type)) return false;
  }
  return a.x.size[0] <= kMaxNormTokens && !a.invariant;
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
      p.segments[count++] = {matrix, tiles, from.out.dtype, rows_from(from.out, first_token),
                             from.bias.row()};
      part.rounds.chunks = matrix.chunks();
      tiles += matrix.tiles();
    }
    part.end_tile = tiles;
  }
  while (count < kMaxProjections) p.segments[count++].first_tile = INT32_MAX;
}

// Measured on an H100. Small blocks, several to a multiprocessor, hand over to the next kernel most
// smoothly. But each block prepares all the tokens, so where that is much work one large block
// wins.
bool prefers_small_blocks(const Params& p) { return p.tokens <= (p.norm_weight ? 1 : kQuad); }

// Fills in the shared memory layout, and returns the warps, or 0 if the tokens do not fit.
int plan(Params& p, Format format, const Chip& chip) {
  const int capacity = token_capacity(p.tokens);
  const bool is_small = prefers_small_blocks(p);
  SharedPlan shared;
  shared.take(int64_t{p.norm_weight ? capacity : p.tokens} * p.pitch);
  p.squares_at = shared.take(kMaxNormTokens * kMaxWarps * sizeof(float));
  for (Part& part : p.parts) {
    if (part.tiles() == 0) continue;
    part.rounds.plan(shared, part.rounds.chunks.value, ceil_div(capacity, kQuad),
                     is_small ? 4 : INT32_MAX);
  }
  p.buffers = shared.buffers(format);
  return shared.warps(chip, p.buffers, is_small ? kSmallBlockWarps : kMaxWarps);
}

int64_t blocks_wanted(const Params& p, int warps, int rows, const Chip& chip) {
  if (!prefers_small_blocks(p)) return larger(chip.multiprocessors / rows, 1);
  const int64_t jobs = p.parts[0].jobs() + p.parts[1].jobs();
  const int64_t jobs_per_warp = ceil_div(jobs, warps * chip.multiprocessors);
  // An LM head is long enough for short-lived blocks to even out the multiprocessors' speeds.
  if (jobs_per_warp > 64) {
    const Part& part = p.parts[p.parts[1].jobs() > p.parts[0].jobs()];
    return ceil_div(p.parts[1].end_tile, ceil_div(warps, part.rounds.chunks.value));
  }
  constexpr int kReservedPerBlock = 1024;
  const int resident = chip.shared_bytes_per_multiprocessor /
                       (p.buffers.at + warps * p.buffers.bytes + kReservedPerBlock);
  return smaller<int64_t>(jobs_per_warp, larger(resident, 1)) * chip.multiprocessors;
}

// Shares the blocks between the parts, by their jobs.
dim3 deal_blocks(Params& p, int warps, const Chip& chip) {
  const int rows = ceil_div(p.all_tokens, p.tokens);
  const int64_t wanted = blocks_wanted(p, warps, rows, chip);
  auto& [plain, quantized] = p.parts;
  const int64_t share = ceil_div(wanted * plain.jobs(), plain.jobs() + quantized.jobs());
  quantized.first_block = plain.blocks = smaller<int64_t>(plain.tiles(), share);
  quantized.blocks = smaller<int64_t>(quantized.tiles(), larger<int64_t>(wanted - plain.blocks, 1));
  return dim3(plain.blocks + quantized.blocks, rows);
}

}  // namespace

bool linear_streamed(const LinearArgs& a, const Cuda& device) {
  Format format = Format::plain;
  if (device.chip.code_arch < 80 || !can_take(a, format)) return false;
  Params p{};
  p.row_bytes = a.x.size[1] * 2;
  p.pitch = token_pitch(p.row_bytes, format);
  p.norm_weight = a.norm.weight.data;
  p.eps = a.norm.eps;
  p.inverse_hidden = 1.0 / a.x.size[1];
  p.tokens = smaller<int64_t>(a.x.size[0], kMaxTokens);
  list_segments(p, a, 0);
  const int warps = fit_tokens(p.tokens, [&] { return plan(p, format, device.chip); });
  if (warps == 0) return false;

  const auto kernel = with_format(format, [&](auto known) {
    return a.x.dtype == DType::bf16 ? kernel_for<DType::bf16, known>(p.tokens)
                                    : kernel_for<DType::f16, known>(p.tokens);
  });
  for (int64_t first = 0; first < a.x.size[0]; first += p.all_tokens) {
    const int most_rows = p.tokens > kQuad ? UINT16_MAX : 1;
    p.all_tokens = smaller<int64_t>(p.tokens * most_rows, a.x.size[0] - first);
    p.tokens = smaller(p.tokens, p.all_tokens);
    p.x = rows_from(a.x, first);
    for (int t = 0; t < kMaxNormTokens; ++t) {
      const int64_t token = first + smaller(t, p.tokens - 1);
      p.x_rows[t] = rows_from(a.x, token).data;
      p.residual_rows[t] = rows_from(a.norm.residual, token).data;
    }
    p.sum_out = rows_from(a.norm.sum_out, first);
    p.normed = rows_from(a.normed, first);
    list_segments(p, a, first);
    const dim3 blocks = deal_blocks(p, warps, device.chip);
    launch_streamed(device, kernel, p, blocks, warps, a.static_weights);
  }
  return true;
}

}  // namespace corex
