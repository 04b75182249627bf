// What the formats of four bits share on tensor cores. Sixteen bytes hold 32 elements, and pair a
// of word w is numbers 8a + 2w and 8a + 2w + 1. A format's row gives `widened(word, pair)`.
#pragma once

#include "formats/plain.cuh"

namespace corex {

template <DType kType>
__device__ __forceinline__ uint32_t pair_multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  if (kType == DType::bf16) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

template <DType kType>
__device__ __forceinline__ uint32_t scale_pair(uint32_t pair, uint16_t scale) {
  uint32_t both;
  asm("mov.b32 %0, {%1, %1};" : "=r"(both) : "h"(scale));
  return pair_multiply_add<kType>(pair, both, 0x80008000);
}

// The tensor cores' first operand for product i of eight, from a piece in each half.
template <typename Widen>
__device__ __forceinline__ void widen_nibbles(uint32_t (&to)[4], const Words& low,
                                              const Words& high, int i, Widen widen) {
  COREX_UNROLL
  for (int j = 0; j < 4; ++j)
    to[j] = widen(j % 2, (j % 2 ? high : low).at[i % 2 * 2 + j / 2], i / 2);
}

namespace stream {

// `row_at(piece)` gives the lane's row for that 16 bytes of the job.
template <typename Of, typename RowAt>
__device__ __forceinline__ void multiply_nibbles(const Arrived<Of>& job,
                                                 const Words (&x)[Of::kQuads][4 * Of::kLines],
                                                 RowAt row_at, float factor,
                                                 float (&products)[Of::kQuads]) {
  float sums[Of::kQuads][2][4] = {};
  COREX_UNROLL
  for (int line = 0; line < Of::kLines; ++line) {
    const Words low = job.piece(line, 0), high = job.piece(line, 1);
    const auto row = [&](int turn) { return row_at((2 * line + job.half(turn)) * 4 + lane() % 4); };
    const decltype(row(0)) rows[2] = {row(0), row(1)};
    COREX_UNROLL
    for (int i = 0; i < 8; ++i) {
      uint32_t wide[4];
      widen_nibbles(wide, low, high, i, [&](int turn, uint32_t word, int pair) {
        return rows[turn].widened(word, pair);
      });
      COREX_UNROLL
      for (int q = 0; q < Of::kQuads; ++q) {
        const Words& own = x[q][4 * line + i / 2];
        warp_product<Of::kType>(sums[q][i % 2], wide, own.at[i % 2 * 2], own.at[i % 2 * 2 + 1]);
      }
    }
  }
  COREX_UNROLL
  for (int q = 0; q < Of::kQuads; ++q)
    products[q] = (product_of(sums[q][0]) + product_of(sums[q][1])) * factor;
}

}  // namespace stream

namespace gemv {

template <DType kType>
struct NibbleLane {
  static constexpr int kPieces = 4;
  Words x[kPieces];

  __device__ void take_input(const Words* from) {
    COREX_UNROLL
    for (int i = 0; i < kPieces; ++i) x[i] = from[i];
  }

  template <typename Widen>
  __device__ __forceinline__ void multiply_widened(const Words& low, const Words& high,
                                                   float (&sums)[4], Widen widen) const {
    COREX_UNROLL
    for (int i = 0; i < 8; ++i) {
      uint32_t wide[4];
      widen_nibbles(wide, low, high, i, widen);
      warp_product<kType>(sums, wide, x[i / 2].at[i % 2 * 2], x[i / 2].at[i % 2 * 2 + 1]);
    }
  }
};

}  // namespace gemv

namespace gemm {

// A part has 32 columns of two halves, or in a tall tile 64 of one.
template <DType kType, typename Known>
class NibbleReader {
 public:
  static constexpr DType kOperand = kType;
  static constexpr int kPieces = 1 + Known::kIsTall;  // of a row, in a part
  static constexpr int kParts = 2 * Known::kPanels / kPieces;
  static constexpr bool kHasUnits = false;

 protected:
  __device__ explicit NibbleReader(const Work& work)
      : codes_(weight_place<Known::kWeightBytes>(work.row(lane() / 16, lane() % 16),
                                                 Known::kIsTall * lane() / 16)) {}

  static __device__ int lane() { return threadIdx.x % kWarpSize; }

  // For a step's parts in order. The next one's codes load during this one's products.
  template <typename Row>
  __device__ __forceinline__ void widen(Fragments& to, const Ring& ring, int part,
                                        const Row (&rows)[4]) {
    if (part == 0) load_matrices(words_, ring.stage() + codes_);
    const uint32_t words[] = {words_[0], words_[1], words_[2], words_[3]};
    if (part + 1 < kParts)
      load_matrices(words_, ring.stage() + (codes_ ^ (part + 1) * kPieces * 16));
    COREX_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int row = i % 4, pair = i / 4;
      to[pair / 2][row / 2][pair % 2 * 2 + row % 2] = rows[row].widened(words[row], pair);
    }
  }

 private:
  uint32_t codes_, words_[4];
};

}  // namespace gemm
}  // namespace corex
