// How the weight stream multiplies a job, for each format of weights.
//
// The tensor cores' 16 × 16 operand is a tile's even 16-byte pieces over its odd ones, and their 8
// columns are four tokens split the same way. So a row's product is the sum of two of the results.
#pragma once

#include "common/mma_sm80.cuh"
#include "common/stream_tiles_sm80.cuh"
#include "common/widen_sm80.cuh"

namespace corex {
namespace stream {

// A job that has arrived in shared memory.
struct Arrived {
  uint32_t rows;  // as this lane gives them to load_matrices
  uint32_t scales;
  int bytes, group_shift, zero_shift;
};

// Each format has:
//   kInputRatio       bytes of a token for each byte of a weight row
//   kTokenPadding     how far apart, in banks, tokens must lie to be read without conflicts
//   kScaleBytes       of shared memory, for a job's scales
//   supplied_token    whose address this lane supplies, and input_offset, what it adds to that
template <Format kFormat>
struct Policy;

template <>
struct Policy<Format::plain> {
  static constexpr int kInputRatio = 1, kTokenPadding = 32, kScaleBytes = 0;

#if __CUDA_ARCH__ >= 800
  static __device__ int supplied_token() { return lane() % 8 / 2; }
  static __device__ int input_offset() { return lane() % 2 * 16 + (lane() & 8) * 4; }
  static __device__ void fetch_scales(const Job&, uint32_t) {}

  template <DType kType, int kQuads>
  static __device__ __forceinline__ void multiply(const Arrived& job,
                                                  const uint32_t (&inputs)[kQuads],
                                                  float (&products)[kQuads]) {
    float sums[2][kQuads][4] = {};
    const auto step = [&](int at, float (&into)[kQuads][4]) {
      uint32_t w[4], x[2];
      load_matrices(w, job.rows + at);
      COREX_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                     : "=r"(x[0]), "=r"(x[1])
                     : "r"(inputs[q] + at)
                     : "memory");
        warp_product<kType>(into[q], w, x[0], x[1]);
      }
    };
    if (job.bytes == kChunkBytes) {
      COREX_UNROLL
      for (int i = 0; i < kChunkBytes / kStepBytes; ++i) step(i * kStepBytes, sums[i % 2]);
    } else {
      COREX_NO_UNROLL
      for (int at = 0; at < job.bytes; at += kStepBytes) step(at, sums[0]);
    }
    COREX_UNROLL
    for (int q = 0; q < kQuads; ++q)
      products[q] = (sums[0][q][0] + sums[0][q][3]) + (sums[1][q][0] + sums[1][q][3]);
  }
#endif
};

// Calls step(at) for each step of a quantized job, `kAtOnce` at a time as far as they go.
template <int kAtOnce, typename Step>
__device__ __forceinline__ void for_each_step(int bytes, Step step) {
  int at = 0;
  COREX_NO_UNROLL
  for (; at + kAtOnce * kStepBytes <= bytes; at += kAtOnce * kStepBytes) {
    COREX_UNROLL
    for (int i = 0; i < kAtOnce; ++i) step(at + i * kStepBytes);
  }
  COREX_NO_UNROLL
  for (; at < bytes; at += kStepBytes) step(at);
}

// The scales lie as (block, half of the tile). A lane has four neighbouring weights of a piece, and
// reads the same four of a token.
template <>
struct Policy<Format::fp8> {
  static constexpr int kInputRatio = 2, kTokenPadding = 64;
  static constexpr int kScaleBytes = kChunkBytes / kFp8Block * 2 * sizeof(float);

#if __CUDA_ARCH__ >= 800
  static __device__ int supplied_token() { return lane() / 8; }
  static __device__ int input_offset() { return lane() % 8 * 8; }

  static __device__ void fetch_scales(const Job& job, uint32_t to) {
    if (lane() / 2 * kFp8Block < job.bytes) copy_few_async<4>(to + lane() * 4, job.scales);
  }

  template <DType kType, int kQuads>
  static __device__ __forceinline__ void multiply(const Arrived& job,
                                                  const uint32_t (&inputs)[kQuads],
                                                  float (&products)[kQuads]) {
    const uint32_t scales = job.scales + product_row() / kHalfTile * 4;
    for_each_step<kQuads == 1 ? 8 : 2>(job.bytes, [&](int at) {
      uint32_t w[4], wide[2][4];
      load_matrices(w, job.rows + at);
      const float scale =
          from_bits(load_shared<uint32_t>(scales + (at >> kFp8BlockShift) * 8)) * kFp8Boost<kType>;
      COREX_UNROLL
      for (int i = 0; i < 8; ++i)
        wide[i / 4][i % 4] = widen_fp8<kType>(w[i / 4 * 2 + i % 2], 0, fp8_pair(i / 2 % 2));
      COREX_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        float sums[4] = {};
        COREX_UNROLL
        for (int i = 0; i < 2; ++i) {
          const uint2 x = load_shared<uint2>(inputs[q] + at * kInputRatio + i * 64);
          warp_product<kType>(sums, wide[i], x.x, x.y);
        }
        products[q] = fmaf(sums[0] + sums[3], scale, products[q]);
      }
    });
    COREX_UNROLL
    for (float& product : products) product *= kFp8Boost<kType>;
  }
#endif
};

// The scales lie as (group, row of the tile), and then words of zero points as (group, half).
template <>
struct Policy<Format::int4> {
  static constexpr int kInputRatio = 4, kTokenPadding = 16;
  static constexpr int kMostGroups = 2 * kChunkBytes / 32, kZerosAt = kMostGroups * kTileRows * 2;
  static constexpr int kScaleBytes = kZerosAt + kMostGroups * 2 * 4;

#if __CUDA_ARCH__ >= 800
  static __device__ int supplied_token() { return lane() % 8 / 2; }
  static __device__ int input_offset() { return lane() % 2 * 64 + lane() / 8 * 16; }

  static __device__ void fetch_scales(const Job& job, uint32_t to) {
    const int halves = 4 * job.bytes >> job.group_shift;
    COREX_NO_UNROLL
    for (int i = lane(), skipped = 0; i < halves; i += kWarpSize, skipped += job.weight_rows * 16) {
      copy_few_async<8>(to + i * 8, job.scales + skipped * 2);
      if (job.zeros) {
        copy_few_async<4>(to + kZerosAt + i * 4, job.zeros + skipped / 2);
      } else {
        store_shared(to + kZerosAt + i * 4, kSymmetricZeros);
      }
    }
  }

  template <DType kType, int kQuads>
  static __device__ __forceinline__ void multiply(const Arrived& job,
                                                  const uint32_t (&inputs)[kQuads],
                                                  float (&products)[kQuads]) {
    if (job.group_shift == 7) return multiply_groups<kType, true>(job, inputs, products);
    multiply_groups<kType, false>(job, inputs, products);
  }

 private:
  template <DType kType, bool kStepIsGroup, int kQuads>
  static __device__ __forceinline__ void multiply_groups(const Arrived& job,
                                                         const uint32_t (&inputs)[kQuads],
                                                         float (&products)[kQuads]) {
    const uint32_t own_scales = job.scales + product_row() * 2;
    const uint32_t own_zeros = job.scales + kZerosAt + product_row() / kHalfTile * 4;
    for_each_step<kQuads == 1 && kStepIsGroup ? 4 : 1>(job.bytes, [&](int at) {
      uint32_t w[4], offsets[4];
      float scales[4];
      load_matrices(w, job.rows + at);
      COREX_UNROLL
      for (int piece = 0; piece < 4; ++piece) {
        if (kStepIsGroup && piece > 0) {
          scales[piece] = scales[0], offsets[piece] = offsets[0];
          continue;
        }
        const int group = kStepIsGroup ? at >> 6 : (2 * at + 32 * piece) >> job.group_shift;
        scales[piece] = decode(load_shared<uint16_t>(own_scales + group * 16), kType);
        offsets[piece] =
            int4_offset<kType>(load_shared<uint32_t>(own_zeros + group * 8) >> job.zero_shift);
      }
      COREX_UNROLL
      for (int even = 0; even < 4; even += 2) {
        uint32_t wide[2][4], x[4];
        COREX_UNROLL
        for (int i = 0; i < 8; ++i)
          wide[i / 4][i % 4] = widen_int4<kType>(w[even + i % 2], i / 2, offsets[even + i % 2]);
        COREX_UNROLL
        for (int q = 0; q < kQuads; ++q) {
          float sums[4] = {};
          load_matrices(x, inputs[q] + at * kInputRatio + even * 64);
          warp_product<kType>(sums, wide[0], x[0], x[1]);
          warp_product<kType>(sums, wide[1], x[2], x[3]);
          products[q] = fmaf(sums[3], scales[even + 1], fmaf(sums[0], scales[even], products[q]));
        }
      }
    });
  }
#endif
};

}  // namespace stream
}  // namespace corex
