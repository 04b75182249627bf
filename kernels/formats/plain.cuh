// Plain weights on tensor cores, and what each format supplies to the three tuned engines.
#pragma once

#include "common/mma_sm80.cuh"
#include "common/stream_tiles_sm80.cuh"
#include "linear/grouped_params_sm80.cuh"

namespace corex {
namespace stream {

// A job that has arrived in shared memory.
struct Arrived {
  uint32_t rows;  // plus this lane's row_offset
  uint32_t scales;
  int bytes, group_shift, zero_shift;
};

// The tensor cores' 16 × 16 operand is one part of a tile's rows over another, and their 8 columns
// are four tokens split the same way. So a row's product is the sum of two of the results.
// A format's Policy has:
//   row_offset       where in a buffer this lane starts to read
//   supplied_token   whose address this lane supplies, and input_offset, what it adds to that
//   find_scales      of a job whose half starts at `row`; fetch_scales copies them
//   multiply         a job that has arrived

// Copies to padded rows slow memory down by 6% on an H100, so these rows all start in one bank.
// Four lanes read half a line of a row. Odd rows take the high half first, so two use all banks.
struct InLines {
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
};

template <>
struct Policy<Format::plain> : InLines {
  static constexpr int kInputRatio = 1;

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

}  // namespace stream

namespace gemv {

// Where a lane's run starts in each half, and which unit it has.
struct Place {
  int rows[2], unit;
};

// Each format has:
//   kPieces       of the token, for each piece of a weight's row
//   load_scales   for the lane's run
//   take_input    the lane's pieces of the token
//   multiply      a piece of a row in each half, to the tensor cores' sums
//   scale         of that row's sum
template <DType kType, Format kFormat>
struct Lane;

template <DType kType>
struct Lane<kType, Format::plain> {
  static constexpr int kPieces = 1;
  Words x[kPieces];

  template <typename Cut>
  __device__ void load_scales(const Cut&, int, const Place&) {}
  __device__ void take_input(const Words* from) { x[0] = *from; }
  __device__ float scale(int, int) const { return 1; }

  __device__ void multiply(int, const Words& low, const Words& high, float (&sums)[4]) const {
    COREX_UNROLL
    for (int i = 0; i < 4; i += 2)
      warp_product<kType>(sums, {low.at[i], high.at[i], low.at[i + 1], high.at[i + 1]}, x[0].at[i],
                          x[0].at[i + 1]);
  }
};

}  // namespace gemv

namespace gemm {

// A step is read in parts, each enough for two products. These are a part's left operands, as
// [product][half].
using Fragments = uint32_t[2][2][4];

// A quantized format has a ScaleFetch. It is made for a tile, and one warp's calls of `step` copy
// each step's scales, in the order of the multiplying warps and their rows.
// Its `with_reader` calls a function with a reader, which has:
//   weights     a part, widened to kOperand. A lane's rows are numbered 2 · half + their eight
//   kHasUnits   the scales go on the sums, by UnitChange, and not on the weights
//   kBoost      the root of what the widened weights are short of
template <Format kFormat>
class ScaleFetch;

// Weights and x are both in kType.
template <DType kType>
class DirectReader {
 public:
  static constexpr DType kOperand = kType;
  static constexpr int kParts = 2;
  static constexpr bool kHasUnits = kType == DType::e4m3;
  static constexpr float kBoost = 1;

  __device__ explicit DirectReader(const Work& work) : work_(work) {}

  __device__ void weights(Fragments& to, const Ring& ring, int part) const {
    const int lane = threadIdx.x % kWarpSize;
    COREX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int piece = part * 4 + i / 2 * 2 + lane / 16;
      load_matrices(to[i / 2][i % 2], ring.stage() + swizzled(work_.row(i % 2, lane % 16), piece));
    }
  }

 private:
  const Work& work_;
};

}  // namespace gemm
}  // namespace corex
