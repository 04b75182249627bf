// FP8 weights on tensor cores.
#pragma once

#include "formats/plain.cuh"

namespace corex {

// An FP8 number's bits are only moved into place, which leaves it too small by the square of this.
// The sums make up for it, in two steps so that neither overflows.
template <DType kType>
constexpr float kFp8Boost = kType == DType::bf16 ? 0x1p60f : 0x1p4f;

// For `widen_fp8`: bytes 2 · pair and 2 · pair + 1 of eight, each followed by copies of its sign.
__device__ __forceinline__ uint32_t fp8_pair(int pair) { return 0x9180 + 0x2222 * pair; }

template <DType kType>
__device__ __forceinline__ uint32_t widen_fp8(uint32_t low, uint32_t high, uint32_t pair) {
  uint32_t extended;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(extended) : "r"(low), "r"(high), "r"(pair));
  return kType == DType::bf16 ? extended << 4 & 0x87f087f0 : extended << 7 & 0xbf80bf80;
}

namespace stream {

// The scales lie as (block, half of the tile). A line is a block.
template <>
struct Policy<Format::fp8> : InLines {
  static constexpr int kInputRatio = Layout<Format::fp8>::kTraits.input_ratio;
  static_assert(Layout<Format::fp8>::kTraits.scale_bytes == kChunkBytes / kFp8Block * 2 * 4);
  static_assert(kLineBytes == kFp8Block);

  static __device__ int input_offset() { return lane() % 8 * 32; }

  static __device__ void find_scales(Job& job, const TiledMatrix& of, int64_t before, int chunk,
                                     int row, int) {
    const int group = chunk * (kChunkBytes / kFp8Block) + lane() / 2;
    job.scales = of.scales + (before + (row >> kFp8BlockShift) * of.groups + group) * sizeof(float);
  }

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
};

}  // namespace stream

namespace gemv {

// One instruction turns FP8 into fp16, where bf16 takes three. So a token in bf16 becomes fp16 too,
// scaled by a power of two that fits its unit: elements down to 2^-31 of the largest stay exact.
template <DType kType>
struct Lane<kType, Format::fp8> {
  static constexpr int kPieces = 2;
  Words x[kPieces];
  float scales[2], unscale = 1;

  template <typename Cut>
  __device__ void load_scales(const Cut& cut, int matrix, const Place& place) {
    const float* all =
        reinterpret_cast<const float*>(cut.scales) + int64_t{matrix} * cut.scales_per_matrix;
    COREX_UNROLL
    for (int side = 0; side < 2; ++side)
      scales[side] =
          all[(place.rows[side] >> kFp8BlockShift) * ((cut.units.value + 1) / 2) + place.unit / 2];
  }

  __device__ void take_input(const Words* from) {
    x[0] = from[0], x[1] = from[1];
    if (kType == DType::f16) return;
    uint32_t top = 0x08000800;  // any lower, and the factor would be no float
    COREX_UNROLL
    for (int i = 0; i < 8; ++i) top = __vmaxu2(top, x[i / 4].at[i % 4] & 0x7f807f80);
    top = larger(top << 16, top & 0xffff0000);
    top = larger(top, __shfl_xor_sync(~0u, top, 1));
    top = larger(top, __shfl_xor_sync(~0u, top, 2));
    constexpr uint32_t kFourteen = 14 << 23, kInverse = 254u << 23;  // as exponents
    unscale = from_bits(top - kFourteen);
    const float factor = from_bits(kInverse - (top - kFourteen));
    COREX_UNROLL
    for (Words& words : x) {
      Pack values = decode_pack(words, kType);
      COREX_UNROLL
      for (float& value : values.at) value *= factor;
      words = encode_pack(values, DType::f16);
    }
  }

  __device__ float scale(int, int side) const { return scales[side] * unscale; }

  __device__ void multiply(int, const Words& low, const Words& high, float (&sums)[4]) const {
    COREX_UNROLL
    for (int i = 0; i < 4; ++i) {
      uint32_t wide[4];
      widen(low.at[i], wide[0], wide[2]);
      widen(high.at[i], wide[1], wide[3]);
      warp_product<DType::f16>(sums, wide, x[i / 2].at[i % 2 * 2], x[i / 2].at[i % 2 * 2 + 1]);
    }
  }

  static __device__ void widen(uint32_t four, uint32_t& first, uint32_t& second) {
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2;"
        "cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
        : "=r"(first), "=r"(second)
        : "r"(four));
  }
};

}  // namespace gemv

namespace gemm {

// Keeps the sums in units of the current block's FP8 scale, so that the tensor cores can add to
// them in place. A second set of sums would halve the tile.
template <int kUsed>
class UnitChange {
 public:
  // To the units of the step that has arrived.
  template <int kMost>
  __device__ UnitChange(Sums<kMost>& sums, const Ring& ring, const Work& work) {
    constexpr float kSmallest = 0x1p-50f;  // stands in for zero, which has no ratio
    const float2 both = load_shared<float2>(ring.scales() + work.warp * sizeof(float2));
    COREX_UNROLL
    for (int h = 0; h < 2; ++h) {
      const float given = h ? both.y : both.x, unit = fabsf(given) < kSmallest ? kSmallest : given;
      ratios_[h] = __fdividef(sums.units[h], unit);
      sums.units[h] = unit;
    }
  }

  template <int kMost>
  __device__ void apply(Sums<kMost>& sums, int half) const {
    // The branch also keeps ptxas from moving these to where the tensor cores would be idle.
    if (__all_sync(~0u, ratios_[half] == 1)) return;
    COREX_UNROLL
    for (int i = 0; i < kUsed; ++i) sums.half[half][i] *= ratios_[half];
  }

 private:
  float ratios_[2];
};

// One for each half.
template <>
class ScaleFetch<Format::fp8> {
 public:
  static_assert(Layout<Format::fp8>::kTraits.group_bytes == 2 * kMultiplyingWarps * sizeof(float));

  __device__ ScaleFetch(const TileRows& rows, int first_step, int) {
    const Operands& of = rows.of;
    const int row = smaller(rows.row(threadIdx.x, 0), of.weight_rows - 1);
    const int columns = (of.row_bytes + kFp8Block - 1) >> kFp8BlockShift;
    next_ = reinterpret_cast<const float*>(of.scales) + int64_t{rows.group} * of.scales_per_matrix +
            ((row >> kFp8BlockShift) * columns + first_step);
  }

  __device__ void step(uint32_t to) {
    if (threadIdx.x < 2 * kMultiplyingWarps) copy_few_async<4>(to + threadIdx.x * 4, next_++);
  }

 private:
  const float* next_;
};

// wgmma takes x in order, so a lane needs two bytes of every eight.
template <DType kType>
class Fp8Reader {
 public:
  static constexpr DType kOperand = kType;
  static constexpr int kParts = 4;
  static constexpr bool kHasUnits = true;
  static constexpr float kBoost = kFp8Boost<kType>;

  __device__ explicit Fp8Reader(const Work& work)
      : own_(swizzled(work.row(0, threadIdx.x % kWarpSize / 4), 0) + threadIdx.x % 4 * 2),
        to_eight_((work.row(0, 8) - work.row(0, 0)) * kStepBytes),
        to_half_((work.row(1, 0) - work.row(0, 0)) * kStepBytes) {}

  __device__ void weights(Fragments& to, const Ring& ring, int part) const {
    COREX_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int row = i % 4, pair = i / 4;
      const uint32_t place = (own_ ^ (2 * part + pair / 2) * 16) + pair % 2 * 8;
      const uint32_t first = ring.stage() + row % 2 * to_eight_ + row / 2 * to_half_;
      to[pair / 2][row / 2][pair % 2 * 2 + row % 2] =
          widen_fp8<kType>(load_shared<uint16_t>(first + place), 0, fp8_pair(0));
    }
  }

 private:
  uint32_t own_, to_eight_, to_half_;
};

template <DType kType, bool kInFp8, bool kShort, typename Run>
__device__ __forceinline__ void with_reader(Known<Format::fp8, kInFp8, kShort>, const Work& work,
                                            Run run) {
  run(std::conditional_t<kInFp8, DirectReader<DType::e4m3>, Fp8Reader<kType>>(work));
}

}  // namespace gemm
}  // namespace corex
