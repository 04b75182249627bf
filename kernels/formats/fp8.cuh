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

// From Ada on, one instruction turns two FP8 numbers into fp16, where bf16 takes three. Earlier
// chips leave them too small by this.
constexpr float kHalvesBoost = __CUDA_ARCH__ >= 890 ? 1 : 256;

__device__ __forceinline__ void fp8_to_halves(uint32_t four, uint32_t& first, uint32_t& second) {
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
      : "=r"(first), "=r"(second)
      : "r"(four));
#else
  first = widen_fp8<DType::f16>(four, 0, fp8_pair(0));
  second = widen_fp8<DType::f16>(four, 0, fp8_pair(1));
#endif
}

// So a token in bf16 becomes fp16 too, scaled by a power of two that fits what kLanes neighbours
// hold: elements down to 2^-31 of the largest stay exact. Returns that scale's inverse.
template <DType kType, int kLanes, int kPieces>
__device__ __forceinline__ float narrow_to_halves(Words (&x)[kPieces]) {
  if (kType == DType::f16) return 1;
  uint32_t tops[2] = {0x08000800, 0x08000800};  // any lower, and the factor would be no float
  COREX_UNROLL
  for (int i = 0; i < 4 * kPieces; ++i) {
    const uint32_t pair = x[i / 4].at[i % 4];
#if __CUDA_ARCH__ >= 860
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(tops[i % 2]) : "r"(pair));
#else
    tops[i % 2] = __vmaxu2(tops[i % 2], pair & 0x7f807f80);
#endif
  }
  uint32_t top = __vmaxu2(tops[0] & 0x7f807f80, tops[1] & 0x7f807f80);
  top = larger(top << 16, top & 0xffff0000);
  COREX_UNROLL
  for (int gap = 1; gap < kLanes; gap *= 2) top = larger(top, __shfl_xor_sync(~0u, top, gap));
  constexpr uint32_t kFourteen = 14 << 23, kInverse = 254u << 23;  // as exponents
  const float factor = from_bits(kInverse - (top - kFourteen));
  COREX_UNROLL
  for (Words& words : x) {
    Pack values = decode_pack(words, kType);
    COREX_UNROLL
    for (float& value : values.at) value *= factor;
    words = encode_pack(values, DType::f16);
  }
  return from_bits(top - kFourteen);
}

// Adds the products of a piece of each of two rows with kQuads tokens' two pieces.
template <int kQuads, typename Input>
__device__ __forceinline__ void multiply_fp8(const Words& low, const Words& high, Input x,
                                             float (&sums)[kQuads][4]) {
  COREX_UNROLL
  for (int i = 0; i < 4; ++i) {
    uint32_t wide[4];
    fp8_to_halves(low.at[i], wide[0], wide[2]);
    fp8_to_halves(high.at[i], wide[1], wide[3]);
    COREX_UNROLL
    for (int q = 0; q < kQuads; ++q)
      warp_product<DType::f16>(sums[q], wide, x(q, i / 2).at[i % 2 * 2],
                               x(q, i / 2).at[i % 2 * 2 + 1]);
  }
}

namespace stream {

// The scales lie as (block, row of the tile). A line is a block.
template <>
struct Policy<Format::fp8> {
  static_assert(Layout<Format::fp8>::kTraits.scale_bytes == kWarpSize * sizeof(float));
  static_assert(kLineBytes == kFp8Block);

  template <DType kType, int kPieces>
  static __device__ float prepare(Words (&x)[kPieces]) {
    return __shfl_sync(~0u, narrow_to_halves<kType, 8>(x), 8 * product_token());
  }

  // Nothing meets the scales of lines past the row's end but zeros, so the last one's will do.
  class ScaleCopy {
   public:
    template <typename Of>
    __device__ void enter(const TiledMatrix& of, const Run& run) {
      const int group =
          smaller(run.chunk * Of::kLines + lane() / kTileRows % Of::kLines, of.groups - 1);
      first_ =
          kept(of.scales + (int64_t{run.matrix} * of.scales_per_matrix + group) * sizeof(float));
      pitch_ = kept<uint32_t>(of.groups * sizeof(float));
      offset_ = kept(lane() / kHalfTile % 2 * of.half_rows + lane() % kHalfTile);
    }

    __device__ void fetch(const TiledMatrix& of, int first_row, uint32_t to) const {
      const uint32_t row = smaller(first_row + offset_, of.rows - 1);
      copy_few_async<4>(to + lane() * 4, first_ + uint64_t{pitch_} * (row >> of.row_shift));
    }

   private:
    const char* first_;
    uint32_t pitch_;
    int offset_;
  };

  struct Reader {
    __device__ explicit Reader(const TiledMatrix&) {}

    template <typename Of>
    __device__ __forceinline__ void multiply(const Arrived<Of>& job,
                                             const Words (&x)[Of::kQuads][2 * Of::kLines],
                                             float (&products)[Of::kQuads]) const {
      COREX_UNROLL
      for (int line = 0; line < Of::kLines; ++line) {
        const float scale =
            load_shared<float>(job.scales() + (line * kTileRows + product_row()) * 4) *
            kHalvesBoost;
        float sums[Of::kQuads][4] = {};
        multiply_fp8(
            job.piece(line, 0), job.piece(line, 1),
            [&](int q, int i) { return x[q][2 * line + i]; }, sums);
        COREX_UNROLL
        for (int q = 0; q < Of::kQuads; ++q) products[q] += product_of(sums[q]) * scale;
      }
    }
  };
};

}  // namespace stream

namespace gemv {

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
      scales[side] = cut.row_scales.data
                         ? 1
                         : all[(place.rows[side] >> cut.row_shift) * ((cut.units.value + 1) / 2) +
                               place.unit / 2];
  }

  __device__ void take_input(const Words* from) {
    x[0] = from[0], x[1] = from[1];
    unscale = narrow_to_halves<kType, 4>(x);
  }

  __device__ float scale(int, int side) const { return scales[side] * unscale; }

  __device__ void multiply(int, const Words& low, const Words& high, float (&sums)[4]) const {
    multiply_fp8(
        low, high, [&](int, int i) { return x[i]; }, reinterpret_cast<float (&)[1][4]>(sums));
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
    float2 both = {1, 1};
    if (work.group_shift != kWholeRow)
      both = load_shared<float2>(ring.scales() + work.warp * sizeof(float2));
    COREX_UNROLL
    for (int h = 0; h < sums.kHalves; ++h) {
      const float given = h ? both.y : both.x, unit = fabsf(given) < kSmallest ? kSmallest : given;
      ratios_[h] = __fdividef(sums.units[h], unit);
      sums.units[h] = unit;
      if (sums.kHalves == 1) asm volatile("" : "+f"(ratios_[h]));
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

// One for each half. Where the rows have their own scales, nothing reads what this fetches.
template <>
class ScaleFetch<Format::fp8> {
 public:
  static_assert(Layout<Format::fp8>::kTraits.group_bytes == 2 * kMultiplyingWarps * sizeof(float));

  __device__ ScaleFetch(const TileRows& rows, int first_step, int) {
    const Operands& of = rows.of;
    const int row = smaller(rows.row(threadIdx.x, 0), of.weight_rows - 1);
    const int columns = (of.row_bytes + kFp8Block - 1) >> kFp8BlockShift;
    next_ = reinterpret_cast<const float*>(of.scales) + int64_t{rows.group} * of.scales_per_matrix +
            ((row >> of.row_shift) * columns + first_step);
    stride_ = kept<int>(!of.row_scales.data);
    if (!stride_) next_ = reinterpret_cast<const float*>(of.scales);
  }

  __device__ void step(uint32_t to) {
    if (threadIdx.x < 2 * kMultiplyingWarps) copy_few_async<4>(to + threadIdx.x * 4, next_);
    next_ += stride_;
  }

 private:
  const float* next_;
  int stride_;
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

template <DType kType, bool kInFp8, bool kShort, bool kTall, typename Run>
__device__ __forceinline__ void with_reader(Known<Format::fp8, kInFp8, kShort, kTall>,
                                            const Work& work, Run run) {
  run(std::conditional_t<kInFp8, DirectReader<DType::e4m3>, Fp8Reader<kType>>(work));
}

}  // namespace gemm
}  // namespace corex
