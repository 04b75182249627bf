// linear.h on the weight stream.
#include "common/weight_stream_sm80.cuh"
#include "linear/linear.h"

namespace corex {
namespace {

using namespace stream;

// Every block repeats the norm. Beyond this many tokens a kernel of its own is cheaper.
constexpr int kMaxNormTokens = 4;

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
  int tiles, tokens, row_bytes, depth;
  int inputs_at, norm_weight_at, partials_at, rings_at;  // in shared memory
  Rows x, residual, sum_out, normed;
  const char* norm_weight;
  float eps;
  Segment segments[kMaxProjections];
};

#if __CUDA_ARCH__ >= 800

// Leaves the normalised tokens at `inputs`. A thread reads only the weights that it copied.
template <DType kType, typename Stream>
__device__ void add_and_normalize(const Params& p, const Stream& stream, const Rows& inputs,
                                  const Rows& weight, float* partials) {
  float squares[kMaxNormTokens] = {};
  for (int at = threadIdx.x * 16; at < p.row_bytes; at += kThreads * 16) {
    Words x[kMaxNormTokens], residual[kMaxNormTokens];
    COREX_UNROLL
    for (int t = 0; t < kMaxNormTokens; ++t) {
      x[t] = t < p.tokens ? p.x.at(t, at) : Words{};
      residual[t] = t < p.tokens && p.residual.data ? p.residual.at(t, at) : Words{};
    }
    COREX_UNROLL
    for (int t = 0; t < kMaxNormTokens; ++t) {
      if (t >= p.tokens) break;
      Pack sum = decode_pack(x[t], kType);
      const Pack other = decode_pack(residual[t], kType);
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) {
        sum.at[j] = round_to(sum.at[j] + other.at[j], kType);
        squares[t] += sum.at[j] * sum.at[j];
      }
      const Words words = encode_pack(sum, kType);
      inputs.at(t, at) = words;
      if (blockIdx.x == gridDim.x - 1) p.sum_out.at(t, at) = words;
    }
  }
  COREX_UNROLL
  for (int t = 0; t < kMaxNormTokens; ++t) {
    if (t >= p.tokens) break;
    const float total = this_warp().sum(squares[t]);
    if (lane() == 0) partials[t * kWarps + warp()] = total;
  }
  stream.wait_for_oldest_stage();
  __syncthreads();
  for (int t = 0; t < p.tokens; ++t) {
    float total = 0;
    COREX_UNROLL
    for (int w = 0; w < kWarps; ++w) total += partials[t * kWarps + w];
    const float inverse = inverse_sqrt(__fdividef(total, p.row_bytes / 2) + p.eps);
    for (int at = threadIdx.x * 16; at < p.row_bytes; at += kThreads * 16) {
      Pack value = decode_pack(inputs.at(t, at), kType);
      const Pack scale = decode_pack(weight.at(0, at), kType);
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) value.at[j] = value.at[j] * inverse * (1.0f + scale.at[j]);
      const Words words = encode_pack(value, kType);
      inputs.at(t, at) = words;
      if (blockIdx.x == gridDim.x - 1) p.normed.at(t, at) = words;
    }
  }
}

#endif

template <DType kType>
__global__ void __launch_bounds__(kThreads, 2) linear_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  char* inputs = shared + p.inputs_at;
  float* partials = reinterpret_cast<float*>(shared + p.partials_at);
  const auto segment_of = [&](int tile) -> const Segment& {
    int index = 0;
    COREX_UNROLL
    for (int i = 1; i < kMaxProjections; ++i) index += tile >= p.segments[i].first_tile;
    return p.segments[index];
  };

  if (p.norm_weight) copy_rows_async(shared + p.norm_weight_at, p.norm_weight, 0, 1, p.row_bytes);
  const int tiles = tiles_of_block(p.tiles);
  const Span span = warp_span(p.row_bytes);
  auto stream = start_stream<kType>(shared + p.rings_at, p.depth, span.begin < span.end ? tiles : 0,
                                    [&](int i) {
                                      const int tile = tile_of_block(i);
                                      const Segment& segment = segment_of(tile);
                                      return segment.matrix.job(tile - segment.first_tile, span);
                                    });
  stream.pass_on_if_drained();

  wait_for_earlier_kernels();
  if (p.norm_weight) {
    add_and_normalize<kType>(p, stream, {inputs, token_pitch(p.row_bytes)},
                             {shared + p.norm_weight_at, 0}, partials);
  } else {
    copy_rows_async(inputs, p.x.data, p.x.stride, p.tokens, p.row_bytes);
    wait_for_all_copies();
  }
  __syncthreads();

  multiply_shared_tiles(stream, tiles, inputs, p.tokens, p.row_bytes, partials,
                        [&](int i, int token, int row, float product, float partner) {
                          const int tile = tile_of_block(i);
                          const Segment& s = segment_of(tile);
                          const int column = s.matrix.output(tile - s.first_tile, row);
                          if (column < 0) return;
                          float value = s.matrix.value(product, partner);
                          if (s.bias.data) value += s.bias[column];
                          const Row out{s.out.data + token * s.out.stride, 0, 1, s.out_type};
                          out.set(column, value);
                        });
#endif
}

Rows rows_from(const View& view, int64_t first) {
  return {view ? view.data + first * view.stride_bytes(0) : nullptr, view.stride_bytes(0)};
}

bool can_take(const LinearArgs& a) {
  const DType type = a.x.dtype;
  int64_t outputs = 0;
  for (int i = 0; i < a.count; ++i) {
    const Projection& projection = a.projections[i];
    if (!can_stream(projection.weight, type) || projection.out.stride[1] != 1) return false;
    outputs += projection.out.size[1];
  }
  if (!can_stream(a.x, type) || outputs == 0 || outputs > (1 << 29)) return false;
  if (!a.norm.weight) return true;
  for (const View* view : {&a.norm.weight, &a.norm.residual, &a.norm.sum_out, &a.normed}) {
    if (*view && !can_stream(*view, type)) return false;
  }
  return a.x.size[0] <= kMaxNormTokens;
}

// Fills in the shared memory layout, and returns its size, or 0 if the tokens do not fit.
size_t plan(Params& p, const Chip& chip) {
  SharedPlan shared;
  p.inputs_at = shared.take(int64_t{p.tokens} * token_pitch(p.row_bytes));
  p.norm_weight_at = shared.take(p.norm_weight ? p.row_bytes : 0);
  p.partials_at = shared.take(partials_bytes(p.tokens));
  p.rings_at = shared.rings();
  p.depth = shared.depth(chip);
  return p.depth ? shared.bytes(p.depth) : 0;
}

}  // namespace

bool linear_streamed(const LinearArgs& a, const Cuda& device) {
  if (device.chip.code_arch < 80 || !can_take(a)) return false;
  Params p{};
  p.row_bytes = a.x.size[1] * 2;
  p.norm_weight = a.norm.weight.data;
  p.eps = a.norm.eps;
  p.tokens = smaller<int64_t>(a.x.size[0], kMaxTokens);
  const size_t shared_bytes = fit_tokens(p.tokens, [&] { return plan(p, device.chip); });
  if (shared_bytes == 0) return false;

  const auto kernel =
      a.x.dtype == DType::bf16 ? linear_kernel<DType::bf16> : linear_kernel<DType::f16>;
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
      const TiledMatrix matrix{from.weight.data, from.weight.stride_bytes(0),
                               static_cast<int>(from.out.size[1]), from.gated};
      p.segments[i] = {matrix, p.tiles, from.out.dtype, rows_from(from.out, first),
                       from.bias.row()};
      p.tiles += matrix.tiles();
    }
    launch_streamed(device, kernel, p, smaller(p.tiles, device.chip.multiprocessors), shared_bytes,
                    a.static_weights);
  }
  return true;
}

}  // namespace corex
