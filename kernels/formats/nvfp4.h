// NVFP4: bytes (N, K / 2) of e2m1 codes, and words of scales (N / 4, K / 16 + 4), rounded up.
//
// Of 32 elements, numbers 8a + 2w and 8a + 2w + 1 are pair a of word w. Four rows share a row of
// scales: for each 32 columns two bytes of each, and at its end a float for each.
#pragma once

#include "formats/plain.h"

namespace corex {

constexpr int kNvfp4Block = 16;

// A code's bits, put where a bf16 has its sign, the end of its exponent and the start of its
// mantissa, are its value times 2^-126. Three pairs lie so that a rotation takes them there. The
// fourth has the bits that are left, which one product moves with no carry.
constexpr uint32_t kE2m1Places = 0x81c081c0, kLeftBits = 0x001b001b, kLeftBitsMover = 0x4108;

COREX_INLINE uint32_t e2m1_pair(uint32_t word, int pair) {
  const uint32_t rotated = word >> 3 * pair | word << (32 - 3 * pair) % 32;
  return (pair == 3 ? (word & kLeftBits) * kLeftBitsMover : rotated) & kE2m1Places;
}

// The same in fp16, where they are the values times 2^-14.
COREX_INLINE uint32_t e2m1_halves(uint32_t pair) { return pair * 9 & 0x8e008e00; }

template <>
struct Layout<Format::nvfp4> {
  static constexpr FormatTraits kTraits{"nvfp4", 4, 384, 128, 512, 200, DType::u8, true, 32, true};

  static ScaleShape scale_shape(Extent of, Extent, DType) {
    return {5, DType::i32, ceil_div(of.rows, 4), of.columns / kNvfp4Block + 4};
  }

  static bool is_aligned(const View& scales, const View&) { return scales.has_aligned_rows(); }

  static RowScales row_scales(const View& scales, int) {
    return {scales.row(0, 0).address(scales.size[2] - 4), scales.stride_bytes(0),
            static_cast<int>(scales.stride_bytes(1))};
  }

  static COREX_INLINE void find_scales(StoredRow& row, const View& scales, const View&,
                                       int64_t matrix, int64_t i, int) {
    const Row four = scales.row(matrix, i / 4);
    row.scales = {four.address(four.size - 4 + i % 4), 1, four.stride, DType::f32};
    row.block_scales = four.address(i % 4 / 2) + i % 2 * 2;
    row.group_shift = kWholeRow;
  }

  static COREX_INLINE Pack pack(const StoredRow& row, int64_t i) {
    const float scale = block_scale(row, i);
    Pack pack;
    COREX_UNROLL
    for (int w = 0; w < 4; ++w) {
      uint32_t word = 0;
      COREX_UNROLL
      for (int b = 0; b < 4; ++b) word |= row.byte(row.values, i / 32 * 16 + 4 * w + b) << 8 * b;
      const uint32_t halves = e2m1_halves(e2m1_pair(word, i % 32 / kPack));
      pack.at[2 * w] = decode_f16(halves & 0xffff) * scale;
      pack.at[2 * w + 1] = decode_f16(halves >> 16) * scale;
    }
    return pack;
  }

  // A byte is the exponent and the first three digits of an fp16, and never a subnormal one.
  static COREX_INLINE float block_scale(const StoredRow& row, int64_t i) {
    const uint8_t byte = row.block_scales[i / 32 * 8 * row.scales.stride + i / kNvfp4Block % 2];
    return from_bits((byte << 20) + (112 << 23));
  }
};

#ifdef COREX_ISA_KERNELS
namespace {

template <>
struct VectorReader<Format::nvfp4> : FloatOperands {
  static constexpr int kStepBytes = kVectorStep / 2;
  static constexpr bool kHasGroups = true;
  float scales[2] = {};

  void enter(const StoredRow& row, int64_t i) {
    const float factor = row.scales[0] * 0x1p-14f;
    for (int block = 0; block < 2; ++block)
      scales[block] = Layout<Format::nvfp4>::block_scale(row, i + block * kNvfp4Block) * factor;
  }

  Floats part(const char* step, int p) const {
    static constexpr float kSizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const Bits element = Bits(lane_numbers() + p * kLanes), pair = element / 8;
    const Bits words = Bits(picked(repeated(load<Four>(step)), element % 8 / 2));
    const Bits turn = element % 2 * 16 + pair % 3 * 3;
    const Bits rotated = words >> turn | words << (-turn & 31);
    const Bits code = pair == 3 ? (rotated & kLeftBits) * kLeftBitsMover : rotated;
    const Bits size = Bits(picked(load(kSizes), code >> 6));
    return Floats(size | (code << 16 & 0x80000000)) * scales[p * kLanes / kNvfp4Block];
  }
};

}  // namespace
#endif

}  // namespace corex
