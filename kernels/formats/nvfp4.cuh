// NVFP4 weights on tensor cores. A code times its block's scale is exact in bf16 and in fp16, and
// the row's scale goes on the sums.
#pragma once

#include "formats/nibbles.cuh"

namespace corex {

// Widens 32 codes of one row, given the bytes of their two scales.
template <DType kType>
class Nvfp4Row {
 public:
  Nvfp4Row() = default;

  // In bf16 the scales are 2^112 times larger, as the codes are smaller.
  static __device__ uint32_t widened_scales(uint32_t bytes) {
    return kType == DType::bf16 ? __byte_perm(bytes, 7, 0x4140) << 4
                                : __byte_perm(bytes, 0, 0x4140) << 7;
  }

  __device__ explicit Nvfp4Row(uint32_t bytes) { enter(widened_scales(bytes)); }

  __device__ void enter(uint32_t both) {
    asm("mov.b32 {%0, %1}, %2;" : "=h"(scales_[0]), "=h"(scales_[1]) : "r"(both));
  }

  __device__ uint32_t widened(uint32_t word, int pair) const {
    const uint32_t codes = e2m1_pair(word, pair);
    return scale_pair<kType>(kType == DType::bf16 ? codes : e2m1_halves(codes), scales_[pair / 2]);
  }

 private:
  uint16_t scales_[2];
};

// The bytes of four rows' scales for 32 columns, and of their own.
constexpr int kNvfp4GroupBytes = 8, kNvfp4RowScalesBytes = 4 * sizeof(float);

namespace stream {

// The scales lie as (32 columns, row of the tile), and then the rows' own.
template <>
struct Policy<Format::nvfp4> : AsTokensAre {
  static constexpr int kRowScalesAt = kWarpSize * kNvfp4GroupBytes;
  static_assert(Layout<Format::nvfp4>::kTraits.scale_bytes >= kRowScalesAt + kTileRows * 4);

  // Nothing meets the codes past a row's end but zeros, so the last group's scales will do.
  class ScaleCopy {
   public:
    template <typename Of>
    __device__ void enter(const TiledMatrix& of, const Run& run) {
      constexpr int kGroups = Of::kChunk / 32;
      const int group = smaller(run.chunk * kGroups + lane() / 2 % kGroups, of.groups - 1);
      first_ = kept(of.scales + int64_t{run.matrix} * of.scales_per_matrix * 4 +
                    group * kNvfp4GroupBytes);
      to_row_scales_ = kept((of.groups - group) * kNvfp4GroupBytes);
      half_.enter(of);
    }

    __device__ void fetch(const TiledMatrix& of, int row, uint32_t to) const {
      const uint32_t pitch = of.groups * kNvfp4GroupBytes + kNvfp4RowScalesBytes;
      const char* const from = first_ + uint64_t{pitch} * (half_.first_row(row) / 4);
      copy_few_async<kNvfp4GroupBytes>(to + lane() * kNvfp4GroupBytes, from);
      if (lane() < 2)
        copy_async(to + kRowScalesAt + lane() * kNvfp4RowScalesBytes, from + to_row_scales_);
    }

   private:
    const char* first_;
    int to_row_scales_;
    HalfOfLane half_;
  };

  struct Reader {
    __device__ explicit Reader(const TiledMatrix&) {}

    template <typename Of>
    __device__ __forceinline__ void multiply(const Arrived<Of>& job,
                                             const Words (&x)[Of::kQuads][4 * Of::kLines],
                                             float (&products)[Of::kQuads]) const {
      const auto row_at = [&](int piece) {
        return Nvfp4Row<Of::kType>(
            load_shared<uint16_t>(job.scales() + piece * 16 + product_row() * 2));
      };
      const float scale = load_shared<float>(job.scales() + kRowScalesAt + product_row() * 4);
      multiply_nibbles(job, x, row_at, scale, products);
    }
  };
};

}  // namespace stream

namespace gemv {

template <DType kType>
struct Lane<kType, Format::nvfp4> : NibbleLane<kType> {
  uint64_t scales[2];  // of the run's rows

  template <typename Cut>
  __device__ void load_scales(const Cut& cut, int matrix, const Place& place) {
    const uint64_t* all = reinterpret_cast<const uint64_t*>(cut.scales) +
                          int64_t{matrix} * (cut.scales_per_matrix / 2);
    const int pitch = cut.units.value * 4 + kNvfp4RowScalesBytes / kNvfp4GroupBytes;
    COREX_UNROLL
    for (int side = 0; side < 2; ++side)
      scales[side] = all[place.rows[side] / 4 * pitch + place.unit * 4 + threadIdx.x % 4];
  }

  __device__ float scale(int, int) const { return 1; }

  __device__ void multiply(int row, const Words& low, const Words& high, float (&sums)[4]) const {
    const Nvfp4Row<kType> rows[2] = {Nvfp4Row<kType>(scales[0] >> 16 * row),
                                     Nvfp4Row<kType>(scales[1] >> 16 * row)};
    this->multiply_widened(low, high, sums, [&](int side, uint32_t word, int pair) {
      return rows[side].widened(word, pair);
    });
  }
};

}  // namespace gemv

namespace gemm {

// A step's scales lie as in memory: (four rows of the tile, 32 columns, row).
template <>
class ScaleFetch<Format::nvfp4> {
 public:
  static_assert(Layout<Format::nvfp4>::kTraits.group_bytes == kTileRows / 4 * kNvfp4GroupBytes);

  __device__ ScaleFetch(const TileRows& rows, int first_step, int step_elements)
      : pieces_(step_elements / 64), copies_(pieces_ * rows.box_rows / kBoxRows) {
    const Operands& of = rows.of;
    const int four = rows.first / 4 + threadIdx.x / pieces_;
    const int at = (first_step * pieces_ + threadIdx.x % pieces_) * sizeof(Words);
    pitch_ = kept<uint32_t>(of.row_bytes / 2 + kNvfp4RowScalesBytes);
    next_ =
        of.scales + int64_t{rows.group} * of.scales_per_matrix * 4 + uint64_t{pitch_} * four + at;
    left_ = of.row_bytes / 2 - at, second_ = kept(rows.second / 4);
    fours_ = kept((of.weight_rows + 3) / 4 - four);
    has_second_ = kept<int>(of.gated || of.tile_outputs > rows.box_rows);
  }

  __device__ void step(uint32_t to) {
    const int fours = left_ > 0 ? fours_ : 0;
    COREX_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (i >= 2 * copies_ || (i == copies_ && !has_second_)) break;
      const uint32_t four = i / copies_ * second_ + i % copies_ * (kWarpSize / pieces_);
      copy_async(to + (i * kWarpSize + threadIdx.x) * sizeof(Words),
                 next_ + uint64_t{pitch_} * four, static_cast<int>(four) < fours);
    }
    next_ += pieces_ * sizeof(Words), left_ -= pieces_ * sizeof(Words);
  }

 private:
  const int pieces_;  // of four rows, in a step
  const int copies_;  // of a box
  const char* next_;
  uint32_t pitch_;
  int left_, fours_, second_, has_second_;
};

template <DType kType, typename Known>
class Nvfp4Reader : public NibbleReader<kType, Known> {
 public:
  static constexpr float kBoost = 1;

  __device__ explicit Nvfp4Reader(const Work& work)
      : NibbleReader<kType, Known>(work),
        own_(place(work.row(0, threadIdx.x % kWarpSize / 4)) + threadIdx.x % 4 * kNvfp4GroupBytes),
        to_eight_(place(work.row(0, 8) - work.row(0, 0))),
        to_half_(place(work.row(1, 0) - work.row(0, 0))) {}

  // The four lanes of a row each widen the scales of one piece in four.
  __device__ void weights(Fragments& to, const Ring& ring, int part) {
    Nvfp4Row<kType> rows[4];
    COREX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t first = ring.scales() + own_ + i % 2 * to_eight_ + i / 2 * to_half_;
      const int piece = part * this->kPieces;
      if (piece % 4 == 0)
        scales_[i] =
            rows[i].widened_scales(load_shared<uint16_t>(first + piece * kNvfp4GroupBytes));
      rows[i].enter(__shfl_sync(~0u, scales_[i], piece % 4 + Known::kIsTall * i / 2, 4));
    }
    this->widen(to, ring, part, rows);
  }

 private:
  static __device__ uint32_t place(uint32_t row) {
    return row / 4 * (Known::kStep / 32 * kNvfp4GroupBytes) + row % 4 * 2;
  }

  uint32_t own_, to_eight_, to_half_, scales_[4];
};

template <DType kType, bool kShort, bool kTall, typename Run>
__device__ __forceinline__ void with_reader(Known<Format::nvfp4, false, kShort, kTall> known,
                                            const Work& work, Run run) {
  run(Nvfp4Reader<kType, decltype(known)>(work));
}

}  // namespace gemm
}  // namespace corex
