// linear.h on the weight stream.
#include "common/weight_stream_sm80.cuh"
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

struct Params {
  Knob knob;
  int tiles, tokens, row_bytes, pitch;
  int squares_at, buffers_at;  // in shared memory, which starts with the tokens
  Rounds rounds;
  float eps, inverse_hidden;
  const char* norm_weight;
  Rows x, residual, sum_out, normed;
  Segment segments[kMaxProjections];
};

#if __CUDA_ARCH__ >= 800

// Leaves the normalised tokens in shared memory. `weight` is the thread's first piece of the norm's.
template <DType kType, int kTokens>
__device__ void add_and_normalize(const Params& p, char* shared, Words weight) {
  const Rows inputs{shared, p.pitch};
  const bool writes_out = blockIdx.x == 0;
  float squares[kTokens] = {};
#pragma unroll 1
  for (int at = threadIdx.x * 16; at < p.row_bytes; at += blockDim.x * 16) {
    Words x[kTokens], residual[kTokens];
    COREX_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const int token = kTokens == 1 ? 0 : smaller(t, p.tokens - 1);
      x[t] = p.x.at(token, at);
      residual[t] = p.residual.data ? p.residual.at(token, at) : Words{};
    }
    COREX_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      Pack sum = decode_pack(x[t], kType);
      const Pack other = decode_pack(residual[t], kType);
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) sum.at[j] += other.at[j];
      const Words words = encode_pack(sum, kType);
      sum = decode_pack(words, kType);
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) squares[t] += sum.at[j] * sum.at[j];
      inputs.at(t, at) = words;
      if (writes_out && t < p.tokens) p.sum_out.at(t, at) = words;
    }
  }
  float* of_warp = reinterpret_cast<float*>(shared + p.squares_at);
  COREX_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    const float total = this_warp().sum(squares[t]);
    if (lane() == 0) of_warp[t * kMaxWarps + warp()] = total;
  }
  __syncthreads();
  COREX_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    float total = 0;
    COREX_UNROLL
    for (int w = 0; w < kMaxWarps; ++w) total += of_warp[t * kMaxWarps + w];
    squares[t] = inverse_sqrt(total * p.inverse_hidden + p.eps);
  }
#pragma unroll 1
  for (int at = threadIdx.x * 16; at < p.row_bytes; at += blockDim.x * 16) {
    if (at != threadIdx.x * 16) weight = *reinterpret_cast<const Words*>(p.norm_weight + at);
    const Pack scale = decode_pack(weight, kType);
    COREX_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      Pack value = decode_pack(inputs.at(t, at), kType);
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) value.at[j] = value.at[j] * squares[t] * (1.0f + scale.at[j]);
      const Words words = encode_pack(value, kType);
      inputs.at(t, at) = words;
      if (writes_out && t < p.tokens) p.normed.at(t, at) = words;
    }
  }
}

#endif

template <DType kType, int kTokens>
__global__ void __launch_bounds__(kMaxThreads, 2) linear_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  STAMP(0);
  const Rounds& rounds = p.rounds;
  const auto segment_of = [&](int tile) -> const Segment& {
    int index = 0;
    COREX_UNROLL
    for (int i = 1; i < kMaxProjections; ++i) index += tile >= p.segments[i].first_tile;
    return p.segments[index];
  };

  const bool normalizes = kTokens <= kMaxNormTokens && p.norm_weight;
  Words norm_weight{};
  if (normalizes) {
    if (threadIdx.x * 16 < p.row_bytes) norm_weight = reinterpret_cast<const Words*>(p.norm_weight)[threadIdx.x];
    // The sums of the warps that this block lacks.
    if (threadIdx.x < kTokens * kMaxWarps && threadIdx.x % kMaxWarps >= warps()) {
      reinterpret_cast<float*>(shared + p.squares_at)[threadIdx.x] = 0;
    }
  }
  const int tiles = rounds.tiles_of_block(p.tiles);
  auto stream = start_stream<kType>(shared + p.buffers_at, tiles * rounds.chunks.value, [&](int job) {
    const int tile = rounds.tile_of_job(job);
    const Segment& segment = segment_of(tile);
    return segment.matrix.job(tile - segment.first_tile, rounds.chunk_of_job(job));
  }, p.knob);

  stream.before_wait();
  STAMP(1);
  wait_for_earlier_kernels();
  STAMP(2);
  stream.after_wait();
  stream.after_loads();
  if (normalizes) {
    add_and_normalize<kType, kTokens <= kMaxNormTokens ? kTokens : 1>(p, shared, norm_weight);
  } else {
#pragma unroll 1
    for (int t = 0; t < p.tokens; ++t) {
      copy_row_async(shared_address(shared) + t * p.pitch, p.x.data + t * p.x.stride, p.row_bytes,
                     threadIdx.x, blockDim.x);
    }
    wait_for_copies();
  }
  __syncthreads();
  STAMP(3);

  rounds.run<(kTokens + kQuad - 1) / kQuad>(
      stream, shared, tiles,
      [&](int job, int quad) {
        const int token = smaller(quad * kQuad + supplied_token(), p.tokens - 1);
        return shared_address(shared) + token * p.pitch + rounds.chunk_of_job(job) * kChunkBytes;
      },
      [&](int tile, int quad, float value) {
        STAMP(4);
        const Segment& s = segment_of(tile);
        const int column = Rounds::finish(s.matrix, tile - s.first_tile, value);
        const int token = quad * kQuad + product_token();
        if (column < 0 || token >= p.tokens) return;
        if (s.bias.data) value += s.bias[column];
        char* out = s.out.data + token * s.out.stride;
        if (s.out_type == DType::f32) {
          reinterpret_cast<float*>(out)[column] = value;
        } else {
          reinterpret_cast<uint16_t*>(out)[column] = encode(value, kType);
        }
      });
  STAMP(5);
#endif
}

Rows rows_from(const View& view, int64_t first) {
  return {view ? view.data + first * view.stride_bytes(0) : nullptr, view.stride_bytes(0)};
}

bool can_take(const LinearArgs& a) {
  const DType type = a.x.dtype;
  int64_t outputs = 0;
  for (int i = 0; i < a.count; ++i) {
    const View& out = a.projections[i].out;
    const bool takes_out = out.stride[1] == 1 && (out.dtype == type || out.dtype == DType::f32);
    if (!takes_out || !can_stream(a.projections[i].weight, type)) return false;
    outputs += out.size[1];
  }
  if (!can_stream(a.x, type) || outputs == 0 || outputs > (1 << 23)) return false;
  if (!a.norm.weight) return true;
  for (const View* view : {&a.norm.weight, &a.norm.residual, &a.norm.sum_out, &a.normed}) {
    if (*view && !can_stream(*view, type)) return false;
  }
  return a.x.size[0] <= kMaxNormTokens;
}

int token_capacity(int tokens) { return tokens == 1 ? 1 : tokens <= kQuad ? kQuad : kMaxTokens; }

template <DType kType>
auto kernel_for(int tokens) {
  const int capacity = token_capacity(tokens);
  return capacity == 1       ? linear_kernel<kType, 1>
         : capacity == kQuad ? linear_kernel<kType, kQuad>
                             : linear_kernel<kType, kMaxTokens>;
}

// Fills in the shared memory layout, and returns the warps, or 0 if the tokens do not fit.
int plan(Params& p, const Chip& chip) {
  const int capacity = token_capacity(p.tokens);
  SharedPlan shared;
  shared.take(int64_t{p.norm_weight ? capacity : p.tokens} * p.pitch);
  p.squares_at = shared.take(kMaxNormTokens * kMaxWarps * sizeof(float));
  p.rounds.plan(shared, ceil_div(p.row_bytes, kChunkBytes), ceil_div(capacity, kQuad), p.knob.tiles);
  p.buffers_at = shared.used();
  return shared.warps(chip, p.knob.warps);
}

}  // namespace

bool linear_streamed(const LinearArgs& a, const Cuda& device) {
  if (device.chip.code_arch < 80 || !can_take(a)) return false;
  Params p{};
  p.knob = knob(a.count == 2 ? 0 : a.count == 3 ? 3 : 2);
  p.row_bytes = a.x.size[1] * 2;
  p.pitch = token_pitch(p.row_bytes);
  p.norm_weight = a.norm.weight.data;
  p.eps = a.norm.eps;
  p.inverse_hidden = 1.0 / a.x.size[1];
  p.tokens = smaller<int64_t>(a.x.size[0], kMaxTokens);
  const int warps = fit_tokens(p.tokens, [&] { return plan(p, device.chip); });
  if (warps == 0) return false;

  const auto kernel = a.x.dtype == DType::bf16 ? kernel_for<DType::bf16>(p.tokens)
                                               : kernel_for<DType::f16>(p.tokens);
  for (int64_t first = 0; first < a.x.size[0]; first += p.tokens) {
    p.tokens = smaller<int64_t>(p.tokens, a.x.size[0] - first);
    p.x = rows_from(a.x, first);
    p.residual = rows_from(a.norm.residual, first);
    p.sum_out = rows_from(a.norm.sum_out, first);
    p.normed = rows_from(a.normed, first);
    p.tiles = 0;
    for (int i = 0; i < kMaxProjections; ++i) {
      p.segments[i].first_tile = INT32_MAX;
      if (i >= a.count) continue;
      const Projection& from = a.projections[i];
      const TiledMatrix matrix{from.weight.data, from.weight.stride_bytes(0), p.row_bytes,
                               static_cast<int>(from.out.size[1]), from.gated};
      p.segments[i] = {matrix, p.tiles, from.out.dtype, rows_from(from.out, first), from.bias.row()};
      p.tiles += matrix.tiles();
    }
    p.rounds.blocks = p.knob.tiles ? ceil_div(p.tiles, p.knob.tiles) : smaller(p.tiles, device.chip.multiprocessors);
    launch_streamed(device, kernel, p, p.rounds.blocks, warps, a.static_weights);
  }
  return true;
}

}  // namespace corex
