// Plain weights on tensor cores, and what each format supplies to the three tuned engines.
#pragma once

#include "common/mma_sm80.cuh"
#include "common/pipeline_sm90.cuh"
#include "common/stream_tiles_sm80.cuh"
#include "linear/grouped_params_sm80.cuh"

namespace corex {
namespace stream {

// A job in shared memory. Its rows all start in one bank, since padding would slow the copies. So
// odd rows read the high half of each line first.
template <typename Of>
struct Arrived {
  uint32_t rows;
  int tile;

  static __device__ int half(int turn) { return turn ^ product_row() % 2; }
  __device__ uint32_t scales() const { return rows + kTileRows * Of::kChunkBytes; }
  __device__ Words piece(int line, int turn) const {
    return load_shared<Words>(
        rows + (product_row() * Of::kChunkBytes + half(turn) * kStepBytes + lane() % 4 * 16) +
        line * kLineBytes);
  }
};

// The tensor cores' 16 × 16 operand is one half of each of a tile's lines over the other, and
// their 8 columns are four tokens split the same way. So a product is the sum of two results.
__device__ __forceinline__ float product_of(const float (&sums)[4]) {
  return product_row() % 2 ? sums[1] + sums[2] : sums[0] + sums[3];
}

// A format's Policy has:
//   prepare       a lane's pieces of a token, and give the factor that its product then needs
//   ScaleCopy     which enters a run, and then fetches this lane's part of each job's scales. It is
//                 told the tile's first row
//   Reader        which multiplies a job that has arrived
struct AsTokensAre {
  template <DType kType, int kPieces>
  static __device__ float prepare(Words (&)[kPieces]) {
    return 1;
  }
};

template <>
struct Policy<Format::plain> : AsTokensAre {
  struct ScaleCopy {
    template <typename Of>
    __device__ void enter(const TiledMatrix&, const Run&) {}
    __device__ void fetch(const TiledMatrix&, int, uint32_t) const {}
  };

  struct Reader {
    __device__ explicit Reader(const TiledMatrix&) {}

    template <typename Of>
    __device__ __forceinline__ void multiply(const Arrived<Of>& job,
                                             const Words (&x)[Of::kQuads][Of::kLines],
                                             float (&products)[Of::kQuads]) const {
      float sums[Of::kQuads][2][4] = {};
      COREX_UNROLL
      for (int line = 0; line < Of::kLines; ++line) {
        const Words low = job.piece(line, 0), high = job.piece(line, 1);
        COREX_UNROLL
        for (int n = 0; n < 2 * Of::kQuads; ++n) {
          const int q = n / 2, i = n % 2 * 2;
          warp_product<Of::kType>(sums[q][n % 2],
                                  {low.at[i], high.at[i], low.at[i + 1], high.at[i + 1]},
                                  x[q][line].at[i], x[q][line].at[i + 1]);
        }
      }
      COREX_UNROLL
      for (int q = 0; q < Of::kQuads; ++q)
        products[q] = product_of(sums[q][0]) + product_of(sums[q][1]);
    }
  };
};

// For a ScaleCopy. Odd lanes serve a tile's second half. One that overhangs gets the last scales.
class HalfOfLane {
 public:
  __device__ void enter(const TiledMatrix& of) {
    offset_ = kept(lane() % 2 * of.half_rows), last_ = kept((of.rows - 1) & -kHalfTile);
  }
  __device__ uint32_t first_row(int copied) const { return smaller(copied + offset_, last_); }

 private:
  int offset_, last_;
};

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
