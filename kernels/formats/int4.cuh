// Four-bit weights on tensor cores.
#pragma once

#include "formats/nibbles.cuh"

namespace corex {

// A code, put into the mantissa of this power of two, adds itself to it.
template <DType kType>
constexpr uint32_t kInt4Base = kType == DType::bf16 ? 0x43004300 : 0x64006400;

constexpr uint32_t kSymmetricZeros = 0x11111111u * kSymmetricZero;

// For `widen_int4`, from the zero point in the lowest four bits.
template <DType kType>
__device__ __forceinline__ uint32_t int4_offset(uint32_t zero) {
  return (zero & 15) * 0x10001 + (kInt4Base<kType> | 0x80008000);
}

// Nibbles `pair` and `pair` + 4, less their zero point. Exact.
template <DType kType>
__device__ __forceinline__ uint32_t widen_int4(uint32_t word, int pair, uint32_t offset) {
  constexpr uint32_t kOnes = kType == DType::bf16 ? 0x3f803f80 : 0x3c003c00;
  uint32_t raised;
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"  // (a & b) | c, which the compiler would split
      : "=r"(raised)
      : "r"(word >> 4 * pair), "r"(kInt4Base<kType>));
  return pair_multiply_add<kType>(raised, kOnes, offset);
}

// Widens the codes of one row, given its group's scale and zero point.
template <DType kType>
struct Int4Row {
  static constexpr float kBoost = 1;
  uint16_t scale;
  uint32_t offset;

  // Without zero points their place holds anything, which is masked.
  __device__ void enter(uint16_t group_scale, uint32_t zero, bool has_zeros) {
    scale = group_scale;
    offset = (zero & (has_zeros ? 15 : 0)) * 0x10001 +
             int4_offset<kType>(has_zeros ? 0 : kSymmetricZero);
  }

  __device__ uint32_t widened(uint32_t word, int pair) const {
    return scale_pair<kType>(widen_int4<kType>(word, pair, offset), scale);
  }
};

// In bf16 and without zero points one multiply-add gives the same digits. Either nibble of a low
// byte, masked, is a multiple of the least subnormal, 2^-133, and 8 · scale is exact.
struct SymmetricInt4Row {
  static constexpr float kBoost = 0x1p16f;
  uint32_t scales[2], offset;

  __device__ void enter(uint16_t scale, uint32_t, bool) {
    const auto two_to = [](int exponent) { return (127u + exponent) * 0x800080; };
    scales[0] = scale_pair<DType::bf16>(two_to(133 - 32), scale);
    scales[1] = scale_pair<DType::bf16>(two_to(129 - 32), scale);
    offset = scale_pair<DType::bf16>(two_to(3 - 32) | 0x80008000, scale);
  }

  __device__ uint32_t widened(uint32_t word, int pair) const {
    const uint32_t codes = word >> pair / 2 * 8 & 0x000f000f << pair % 2 * 4;
    return pair_multiply_add<DType::bf16>(codes, scales[pair % 2], offset);
  }
};

// Calls `run` with the cheapest of those that serves.
template <DType kType, typename Run>
__device__ __forceinline__ void with_int4_row(bool has_zeros, Run run) {
  if constexpr (kType == DType::bf16) {
    if (!has_zeros) return run(SymmetricInt4Row{});
  }
  run(Int4Row<kType>{});
}

namespace stream {

// The scales lie as (group, row of the tile), and then words of zero points as (group, half).
template <>
struct Policy<Format::int4> : AsTokensAre {
  static constexpr int kZerosAt = kWarpSize * 8;
  static_assert(Layout<Format::int4>::kTraits.scale_bytes == kZerosAt + kWarpSize * 4);

  // Nothing meets the codes past a row's end but zeros, so the last group's scale will do.
  class ScaleCopy {
   public:
    template <typename Of>
    __device__ void enter(const TiledMatrix& of, const Run& run) {
      const int groups = Of::kChunk >> of.group_shift;
      const int group = smaller(run.chunk * groups + (lane() / 2 & (groups - 1)), of.groups - 1);
      const int64_t index = int64_t{run.matrix} * of.scales_per_matrix + group * of.rows;
      scales_ = kept(of.scales + index * 2);
      zeros_ = kept(of.zeros ? of.zeros + index / 2 : nullptr);
      half_.enter(of);
    }

    __device__ void fetch(const TiledMatrix&, int copied, uint32_t to) const {
      const uint32_t row = half_.first_row(copied);
      copy_few_async<8>(to + lane() * 8, scales_ + uint64_t{row} * 2);
      if (zeros_) copy_few_async<4>(to + kZerosAt + lane() * 4, zeros_ + row / 8 * 4);
    }

   private:
    const char *scales_, *zeros_;
    HalfOfLane half_;
  };

  struct Reader {
    const TiledMatrix& of;
    const int group_shift = kept(of.group_shift), has_zeros = kept<int>(of.zeros != nullptr);

    __device__ explicit Reader(const TiledMatrix& of) : of(of) {}

    template <typename Of>
    __device__ __forceinline__ void multiply(const Arrived<Of>& job,
                                             const Words (&x)[Of::kQuads][4 * Of::kLines],
                                             float (&products)[Of::kQuads]) const {
      const int half = product_row() / kHalfTile;
      with_int4_row<Of::kType>(has_zeros, [&](auto kind) {
        const int row =
            job.tile * of.tile_outputs + half * of.half_rows + product_row() % kHalfTile;
        const auto row_at = [&](int piece) {
          const int group = piece * 32 >> group_shift;
          decltype(kind) own;
          own.enter(
              load_shared<uint16_t>(job.scales() + group * 16 + product_row() * 2),
              load_shared<uint32_t>(job.scales() + kZerosAt + group * 8 + half * 4) >> row % 8 * 4,
              has_zeros);
          return own;
        };
        multiply_nibbles(job, x, row_at, kind.kBoost * kind.kBoost, products);
      });
    }
  };
};

}  // namespace stream

namespace gemv {

template <DType kType>
struct Lane<kType, Format::int4> : NibbleLane<kType> {
  uint64_t scales[2];  // of the run's rows
  uint16_t zeros[2];

  template <typename Cut>
  __device__ void load_scales(const Cut& cut, int matrix, const Place& place) {
    COREX_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int64_t run =
          (int64_t{matrix} * cut.scales_per_matrix + place.unit * cut.rows + place.rows[side]) >> 2;
      scales[side] = reinterpret_cast<const uint64_t*>(cut.scales)[run];
      zeros[side] =
          cut.zeros ? reinterpret_cast<const uint16_t*>(cut.zeros)[run] : kSymmetricZeros & 0xffff;
    }
  }

  __device__ float scale(int row, int side) const {
    return decode(scales[side] >> 16 * row & 0xffff, kType);
  }

  __device__ void multiply(int row, const Words& low, const Words& high, float (&sums)[4]) const {
    const uint32_t offsets[2] = {int4_offset<kType>(zeros[0] >> 4 * row),
                                 int4_offset<kType>(zeros[1] >> 4 * row)};
    this->multiply_widened(low, high, sums, [&](int side, uint32_t word, int pair) {
      return widen_int4<kType>(word, pair, offsets[side]);
    });
  }
};

}  // namespace gemv

namespace gemm {

// For each group of a step: a scale for each row, then their zero points.
constexpr int kInt4ZerosAt = kTileRows * 2, kInt4GroupBytes = kInt4ZerosAt + kTileRows / 2;
static_assert(Layout<Format::int4>::kTraits.group_bytes == kInt4GroupBytes);

template <>
class ScaleFetch<Format::int4> {
 public:
  __device__ ScaleFetch(const TileRows& rows, int first_step, int step_elements)
      : rows_(kept(rows.of.weight_rows)), groups_(kept(step_elements >> rows.of.group_shift)) {
    const Operands& of = rows.of;
    const int row = rows.row(threadIdx.x / 2, threadIdx.x % 2 * 8);
    const int before = first_step * groups_ * rows_;
    const int64_t first = int64_t{rows.group} * of.scales_per_matrix + before + row;
    scales_ = of.scales + first * 2, zeros_ = of.zeros + (first >> 1);
    has_zeros_ = kept<int>(of.zeros != nullptr);
    left_ = row < rows_ ? of.scales_per_matrix - before : 0;
  }

  __device__ void step(uint32_t to) {
    int groups = groups_;
    COREX_NO_UNROLL
    do {
      copy_async(to + threadIdx.x * 16, scales_, left_ > 0);
      if (has_zeros_) copy_few_async<4>(to + kInt4ZerosAt + threadIdx.x * 4, zeros_, left_ > 0);
      to += kInt4GroupBytes, scales_ += rows_ * 2, zeros_ += rows_ / 2, left_ -= rows_;
    } while (--groups > 0);
  }

 private:
  const char *scales_, *zeros_;
  uint32_t rows_;
  int groups_, has_zeros_, left_;  // of the matrix's scales
};

// Looks up the scales for every kPiecesOfGroup pieces of 32 columns.
template <DType kType, typename Known, typename Row, int kPiecesOfGroup>
class Int4Reader : public NibbleReader<kType, Known> {
  using Base = NibbleReader<kType, Known>;
  using Base::lane;

 public:
  static constexpr float kBoost = Row::kBoost;

  __device__ explicit Int4Reader(const Work& work) : Base(work), work_(work) {}

  __device__ void weights(Fragments& to, const Ring& ring, int part) {
    const int piece = part * Base::kPieces;
    COREX_UNROLL
    for (int i = 0; i < 4 && piece % kPiecesOfGroup == 0; ++i) {
      const int own = piece + Known::kIsTall * i / 2, row = Known::kIsTall ? i % 2 : i;
      const int group = kPiecesOfGroup > 1 ? own / kPiecesOfGroup : own * 32 >> work_.group_shift;
      const uint32_t scales = ring.scales() + group * kInt4GroupBytes;
      const Words zeros = load_shared<Words>(scales + kInt4ZerosAt + work_.warp * 16);
      rows_[i].enter(load_shared<uint16_t>(scales + work_.warp * 64 + lane() / 4 * 2 + row * 16),
                     zeros.at[row] >> lane() / 4 * 4, work_.has_zeros);
    }
    this->widen(to, ring, part, rows_);
  }

 private:
  const Work& work_;
  Row rows_[4];
};

template <DType kType, bool kShort, bool kTall, typename Run>
__device__ __forceinline__ void with_reader(Known<Format::int4, false, kShort, kTall> known,
                                            const Work& work, Run run) {
  with_int4_row<kType>(work.has_zeros, [&](auto row) __attribute__((always_inline)) {
    // A tall tile hides the lookups well, and each reader takes long to compile.
    if constexpr (!kTall || std::is_same_v<decltype(row), SymmetricInt4Row>) {
      if (work.group_shift == 7)
        return run(Int4Reader<kType, decltype(known), decltype(row), 4>(work));
    }
    run(Int4Reader<kType, decltype(known), decltype(row), 1>(work));
  });
}

}  // namespace gemm
}  // namespace corex
