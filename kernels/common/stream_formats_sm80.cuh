// How the weight stream multiplies a job, for each format of weights.
//
// The tensor cores' 16 × 16 operand is one part of a tile's rows over another, and their 8 columns
// are four tokens split the same way. So a row's product is the sum of two of the results.
#pragma once

#include "common/mma_sm80.cuh"
#include "common/stream_tiles_sm80.cuh"
#include "common/widen_sm80.cuh"

namespace corex {
namespace stream {

// A job that has arrived in shared memory.
struct Arrived {
  uint32_t rows;  // plus this lane's row_offset
  uint32_t scales;
  int bytes, group_shift, zero_shift;
};

// Each format has:
//   kInputRatio       bytes of a token for each byte of a weight row
//   kRowPadding       bytes between rows in shared memory, and kTokenPadding, between tokens
//   kScaleBytes       of shared memory, for a job's scales
//   row_offset        where in a buffer this lane starts to read
//   supplied_token    whose address this lane supplies, and input_offset, what it adds to that
template <Format kFormat>
struct Policy;

// Copies to padded rows slow memory down by 6% on an H100, so these rows all start in one bank.
// Four lanes read half a line of a row. Odd rows take the high half first, so two use all banks.
struct InLines {
  static constexpr int kRowPadding = 0, kTokenPadding = 0;

#if __CUDA_ARCH__ >= 800
  static __device__ int supplied_token() { return lane() / 8; }
  static __device__ int row_offset(int pitch) { return product_row() * pitch + lane() % 8 * 16; }
  static __device__ bool is_odd() { return product_row() % 2; }
  static __device__ int to_other_half() { return is_odd() ? -kStepBytes : kStepBytes; }
  static __device__ float of_low_half(const float (&sums)[4]) {
    return is_odd() ? sums[2] : sums[0];
  }
  static __device__ float of_high_half(const float (&sums)[4]) {
    return is_odd() ? sums[1] : sums[3];
  }
#endif
};

template <>
struct Policy<Format::plain> : InLines {
  static constexpr int kInputRatio = 1, kScaleBytes = 0;

#if __CUDA_ARCH__ >= 800
  static __device__ int input_offset() { return lane() % 8 * 16; }
  static __device__ void fetch_scales(const Job&, uint32_t) {}

  template <DType kType, int kQuads>
  static __device__ __forceinline__ void multiply(const Arrived& job,
                                                  const uint32_t (&inputs)[kQuads],
                                                  float (&products)[kQuads]) {
    float sums[2][kQuads][4] = {};
    const uint32_t others = job.rows + to_other_half();
    const auto step = [&](int at) {
      const Words first = load_shared<Words>(job.rows + at),
                  second = load_shared<Words>(others + at);
      COREX_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        const Words x = load_shared<Words>(inputs[q] + at);
        COREX_UNROLL
        for (int i = 0; i < 4; i += 2)
          warp_product<kType>(sums[i / 2][q],
                              {first.at[i], second.at[i], first.at[i + 1], second.at[i + 1]},
                              x.at[i], x.at[i + 1]);
      }
    };
    const auto of_high_halves = [&](int q) {
      return of_high_half(sums[0][q]) + of_high_half(sums[1][q]);
    };
    if (job.bytes == kChunkBytes) {
      COREX_UNROLL
      for (int at = 0; at < kChunkBytes; at += kLineBytes) step(at);
      COREX_UNROLL
      for (int q = 0; q < kQuads; ++q) products[q] = of_high_halves(q);
    } else {
      COREX_NO_UNROLL
      for (int at = 0; at < job.bytes; at += kLineBytes) {
        step(at);
        if (at + kLineBytes > job.bytes) break;  // The high half held anything.
        COREX_UNROLL
        for (int q = 0; q < kQuads; ++q) products[q] = of_high_halves(q);
      }
    }
    COREX_UNROLL
    for (int q = 0; q < kQuads; ++q)
      products[q] += of_low_half(sums[0][q]) + of_low_half(sums[1][q]);
  }
#endif
};

// Calls step(at) for each step of a quantized job, `kAtOnce` at a time as far as they go.
template <int kAtOnce, int kBytes, typename Step>
__device__ __forceinline__ void for_each_step(int bytes, Step step) {
  int at = 0;
  COREX_NO_UNROLL
  for (; at + kAtOnce * kBytes <= bytes; at += kAtOnce * kBytes) {
    COREX_UNROLL
    for (int i = 0; i < kAtOnce; ++i) step(at + i * kBytes);
  }
  COREX_NO_UNROLL
  for (; at < bytes; at += kBytes) step(at);
}

// The scales lie as (block, half of the tile). A line is a block.
template <>
struct Policy<Format::fp8> : InLines {
  static constexpr int kInputRatio = 2, kScaleBytes = kChunkBytes / kFp8Block * 2 * sizeof(float);
  static_assert(kLineBytes == kFp8Block);

#if __CUDA_ARCH__ >= 800
  static __device__ int input_offset() { return lane() % 8 * 32; }

  static __device__ void fetch_scales(const Job& job, uint32_t to) {
    if (lane() / 2 * kFp8Block < job.bytes) copy_few_async<4>(to + lane() * 4, job.scales);
  }

  template <DType kType, int kQuads>
  static __device__ __forceinline__ void multiply(const Arrived& job,
                                                  const uint32_t (&inputs)[kQuads],
                                                  float (&products)[kQuads]) {
    const uint32_t scales = job.scales + product_row() / kHalfTile * 4,
                   others = job.rows + to_other_half();
    for_each_step<kQuads == 1 ? 4 : 1, kLineBytes>(job.bytes, [&](int at) {
      const Words w[2] = {load_shared<Words>(job.rows + at), load_shared<Words>(others + at)};
      const float scale =
          from_bits(load_shared<uint32_t>(scales + (at >> kFp8BlockShift) * 8)) * kFp8Boost<kType>;
      float sums[kQuads][4] = {};
      COREX_UNROLL
      for (int piece = 0; piece < 2; ++piece) {
        uint32_t wide[2][4];
        COREX_UNROLL
        for (int i = 0; i < 8; ++i)
          wide[i / 4][i % 4] =
              widen_fp8<kType>(w[i % 2].at[2 * piece + i / 4], 0, fp8_pair(i / 2 % 2));
        COREX_UNROLL
        for (int q = 0; q < kQuads; ++q) {
          const Words x = load_shared<Words>(inputs[q] + at * kInputRatio + piece * 16);
          warp_product<kType>(sums[q], wide[0], x.at[0], x.at[1]);
          warp_product<kType>(sums[q], wide[1], x.at[2], x.at[3]);
        }
      }
      const bool is_whole = at + kLineBytes <= job.bytes;
      COREX_UNROLL
      for (int q = 0; q < kQuads; ++q)
        products[q] = fmaf(of_low_half(sums[q]) + (is_whole ? of_high_half(sums[q]) : 0.0f), scale,
                           products[q]);
    });
    COREX_UNROLL
    for (float& product : products) product *= kFp8Boost<kType>;
  }
#endif
};

// The scales lie as (group, row of the tile), and then words of zero points as (group, half).
// A product must stay within a group, so the parts are the even and the odd 16-byte pieces.
// Two rows share banks. On an H100 that costs less than copies to a padding of 16 bytes do.
template <>
struct Policy<Format::int4> {
  static constexpr int kInputRatio = 4, kRowPadding = 32, kTokenPadding = 16;
  static constexpr int kMostGroups = 2 * kChunkBytes / 32, kZerosAt = kMostGroups * kTileRows * 2;
  static constexpr int kScaleBytes = kZerosAt + kMostGroups * 2 * 4;

#if __CUDA_ARCH__ >= 800
  static __device__ int row_offset(int pitch) { return lane() % 8 * pitch + lane() / 8 * 16; }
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
    for_each_step<kQuads == 1 && kStepIsGroup ? 4 : 1, kStepBytes>(job.bytes, [&](int at) {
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
