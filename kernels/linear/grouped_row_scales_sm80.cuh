// Gives a grouped GEMM's sums the scales of a weight's rows.
#pragma once

#include "linear/grouped_params_sm80.cuh"

namespace corex {
namespace gemm {

#if __CUDA_ARCH__ >= 800

// Made before a tile's products, which hide the loads. A tall tile has no registers for the scales,
// so they wait in L1.
template <Format kFormat, int kMost>
class RowScaling {
 public:
  __device__ RowScaling(const Operands& of, const Tile& tile, int warp)
      : of_(of), tile_(tile), warp_(warp) {
    if (!is_wanted()) return;
    COREX_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (kKeeps) {
        asm volatile("ld.global.f32 %0, [%1];" : "=f"(scales_[i]) : "l"(address(i)));
      } else {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(address(i)));
      }
    }
  }

  __device__ void apply(Sums<kMost>& sums) const {
    if (!is_wanted()) return;
    COREX_UNROLL
    for (int i = 0; i < 4; ++i) sums.row_scales[i] = kKeeps ? scales_[i] : *address(i);
  }

 private:
  static constexpr bool kKeeps = kMost <= kShortBands;

  __device__ bool is_wanted() const {
    return Layout<kFormat>::kTraits.may_scale_rows && of_.row_scales.data;
  }

  __device__ const float* address(int i) const {
    const int row =
        TileRows(of_, tile_).row(2 * warp_ + i / 2, i % 2 * 8 + threadIdx.x % kWarpSize / 4);
    return of_.row_scales.of(tile_.group, smaller(row, of_.weight_rows - 1));
  }

  const Operands& of_;
  const Tile& tile_;
  int warp_;
  float scales_[4] = {};
};

#endif

}  // namespace gemm
}  // namespace corex
