// A projection's residual addition and norm, which each of its blocks works out for itself.
#pragma once

#include "common/stream_plan_sm80.cuh"
#include "linear/linear.h"

namespace corex {
namespace stream {

struct Rows {
  char* data;
  int64_t stride;  // bytes

  static Rows of(const View& view, int64_t first) {
    return {view ? view.data + first * view.stride_bytes(0) : nullptr, view.stride_bytes(0)};
  }
  __device__ Words& at(int row, int offset) const {
    return *reinterpret_cast<Words*>(data + row * stride + offset);
  }
};

struct BlockNorm {
  const char* weight;  // null: no norm
  int tokens, row_bytes;
  int pitch, squares_at;  // in shared memory, which starts with the tokens
  float eps, inverse_hidden;
  // The last token stands in for those that the launch lacks.
  const char *x_rows[kMaxNormTokens], *residual_rows[kMaxNormTokens];
  int64_t x_stride, residual_stride;  // bytes
  Rows sum_out, normed;

  static BlockNorm of(const LinearArgs& a, int64_t first, int tokens, int pitch, int squares_at) {
    const int hidden = a.x.size[1];
    BlockNorm norm{a.norm.weight.data,
                   tokens,
                   2 * hidden,
                   pitch,
                   squares_at,
                   a.norm.eps,
                   static_cast<float>(1.0 / hidden)};
    for (int t = 0; t < kMaxNormTokens; ++t) {
      const int64_t token = first + smaller(t, tokens - 1);
      norm.x_rows[t] = Rows::of(a.x, token).data;
      norm.residual_rows[t] = Rows::of(a.norm.residual, token).data;
    }
    norm.x_stride = a.x.stride_bytes(0);
    norm.residual_stride = a.norm.residual.stride_bytes(0);
    norm.sum_out = Rows::of(a.norm.sum_out, first);
    norm.normed = Rows::of(a.normed, first);
    return norm;
  }
};

#if __CUDA_ARCH__ >= 800

// Before the wait for earlier kernels. Returns the thread's first piece of the weight.
__device__ __forceinline__ Words prepare_norm(const BlockNorm& p, char* shared) {
  // The sums of the warps that this block lacks.
  if (threadIdx.x < kMaxNormTokens * kMaxWarps && threadIdx.x % kMaxWarps >= warps())
    reinterpret_cast<float*>(shared + p.squares_at)[threadIdx.x] = 0;
  return threadIdx.x * 16 < p.row_bytes ? reinterpret_cast<const Words*>(p.weight)[threadIdx.x]
                                        : Words{};
}

constexpr uint32_t kZeros = 0x80008000;  // negative ones, which leave every sum as it is

__device__ inline float sum_for_own_token(const float (&values)[1]) {
  return this_warp().sum(values[0]);
}

// Lane l gets the warp's sum of values[l / 8]. Halving the values with the lanes saves shuffles,
// and the order of each sum is that of the plain one.
__device__ inline float sum_for_own_token(const float (&values)[4]) {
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

// Leaves the normalised tokens from `first_token` on in shared memory. `weight` is from
// `prepare_norm`.
template <DType kType, int kTokens>
__device__ void add_and_normalize(const BlockNorm& p, char* shared, Words weight,
                                  int first_token = 0) {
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
      for (int at = first; at < p.row_bytes; at += step)
        to.at(first_token + token, at) = input(token, at);
    }
  };

  float squares[kTokens] = {};
  COREX_NO_UNROLL
  for (int at = first; at < p.row_bytes; at += step) {
    const int64_t x_at = first_token * p.x_stride + at,
                  residual_at = first_token * p.residual_stride + at;
    Words x[kTokens], residual[kTokens];
    COREX_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      x[t] = *reinterpret_cast<const Words*>(p.x_rows[t] + x_at);
      residual[t] = p.residual_rows[0]
                        ? *reinterpret_cast<const Words*>(p.residual_rows[t] + residual_at)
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
    if (at != first) weight = *reinterpret_cast<const Words*>(p.weight + at);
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

}  // namespace stream
}  // namespace corex
