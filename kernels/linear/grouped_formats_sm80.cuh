// How each format of weights gets from a grouped GEMM's stage to the tensor cores.
#pragma once

#include "common/mma_sm80.cuh"
#include "common/widen_sm80.cuh"
#include "linear/grouped_ring_sm80.cuh"

namespace corex {
namespace gemm {

#if __CUDA_ARCH__ >= 800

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

// A step is read in parts, each enough for two products. A reader gives a part's left operands,
// as [product][half], and the right ones for eight rows of x.
using Fragments = uint32_t[2][2][4];

struct InputsInOrder {
  static __device__ void inputs(uint32_t (&to)[4], const Ring& ring, int part, int eight) {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t panel = ring.x() + part / 2 * ring.layout.panel_bytes;
    load_matrices(to, panel + swizzled(lane % 8, part % 2 * 4 + lane / 8) + eight * 8 * kStepBytes);
  }
};

// Weights and x are both in kType.
template <DType kType>
struct DirectReader : InputsInOrder {
  static constexpr DType kOperand = kType;
  static constexpr Method kMethod = kType == DType::e4m3 ? Method::all_fp8 : Method::plain;

  const Work& work;

  __device__ explicit DirectReader(const Work& work) : work(work) {}

  __device__ void weights(Fragments& to, const Ring& ring, int part) const {
    const int lane = threadIdx.x % kWarpSize;
    COREX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int piece = part * 4 + i / 2 * 2 + lane / 16;
      load_matrices(to[i / 2][i % 2], ring.stage() + swizzled(work.row(i % 2, lane % 16), piece));
    }
  }
};

// The order of a sum's terms is free. So a lane takes whole pieces of the weights, and the same
// elements of x, in an order that spares both any conflict of banks.
// Here and below, a lane's rows are numbered 2 · half + the eight that they are in.
template <DType kType>
class Fp8Reader {
 public:
  static constexpr DType kOperand = kType;
  static constexpr Method kMethod = Method::widen_fp8;

  __device__ explicit Fp8Reader(const Work& work) : work_(work) {}

  __device__ void weights(Fragments& to, const Ring& ring, int part) {
    COREX_UNROLL
    for (int row = 0; row < 4; ++row) {
      if (part % 2 == 0) {
        const uint32_t place = swizzled(work_.row(row / 2, row % 2 * 8 + own_row()), piece(part));
        pieces_[row] = load_shared<Words>(ring.stage() + place);
      }
      COREX_UNROLL
      for (int i = 0; i < 4; ++i) {
        to[i / 2][row / 2][i % 2 * 2 + row % 2] =
            widen_fp8<kType>(pieces_[row].at[part % 2 * 2 + i / 2], 0, fp8_pair(i % 2));
      }
    }
  }

  static __device__ void inputs(uint32_t (&to)[4], const Ring& ring, int part, int eight) {
    const uint32_t panel = ring.x() + piece(part) / 4 * ring.layout.panel_bytes;
    const uint32_t place = swizzled(own_row(), 2 * piece(part) + part % 2) + eight * 8 * kStepBytes;
    const Words words = load_shared<Words>(panel + place);
    COREX_UNROLL
    for (int i = 0; i < 4; ++i) to[i] = words.at[i];
  }

 private:
  static __device__ int own_row() { return threadIdx.x % kWarpSize / 4; }
  static __device__ int piece(int part) {
    return threadIdx.x % 4 * 2 + (part / 2 ^ threadIdx.x % 4 / 2);
  }

  const Work& work_;
  Words pieces_[4];
};

template <DType kType>
class Int4Reader : public InputsInOrder {
 public:
  static constexpr DType kOperand = kType;
  static constexpr Method kMethod = Method::widen_int4;

  __device__ Int4Reader(const Work& work, int group_shift, bool has_zeros)
      : work_(work), part_shift_(group_shift - 5), has_zeros_(has_zeros) {}

  __device__ void weights(Fragments& to, const Ring& ring, int part) {
    const int lane = threadIdx.x % kWarpSize;
    if (part == 0 || (part & ((1 << part_shift_) - 1)) == 0) {
      const uint32_t group = ring.scales() + (part >> part_shift_) * kGroupBytes;
      COREX_UNROLL
      for (int i = 0; i < 4; ++i) {
        scales_[i] =
            load_shared<uint16_t>(group + work_.warp * 64 + lane / 4 * 2 + i * 16) * 0x10001u;
        const uint32_t zeros =
            has_zeros_ ? load_shared<uint32_t>(group + kZerosAt + work_.warp * 16 + i * 4)
                       : kSymmetricZeros;
        offsets_[i] = int4_offset<kType>(zeros >> lane / 4 * 4);
      }
    }
    uint32_t words[4];
    load_matrices(words, ring.stage() + swizzled_narrow(work_.row(lane / 16, lane % 16), part));
    COREX_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int row = i % 4, pair = i / 4;
      to[pair / 2][row / 2][pair % 2 * 2 + row % 2] =
          scale_pair<kType>(widen_int4<kType>(words[row], pair, offsets_[row]), scales_[row]);
    }
  }

 private:
  const Work& work_;
  int part_shift_;
  bool has_zeros_;
  uint32_t scales_[4], offsets_[4];
};

#endif

}  // namespace gemm
}  // namespace corex
