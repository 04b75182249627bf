// The scales of a weight's rows in a grouped GEMM. They come with a tile's first step, since a load
// by the multiplying warps would wait behind the next tile's weights.
#pragma once

#include "linear/grouped_params_sm80.cuh"

namespace corex {
namespace gemm {

#if __CUDA_ARCH__ >= 800

template <Format kFormat>
__device__ __forceinline__ bool has_row_scales(const Operands& of) {
  return Layout<kFormat>::kTraits.may_scale_rows && of.row_scales.data;
}

// By one warp, in the order of the tile's rows.
__device__ __forceinline__ void fetch_row_scales(const TileRows& rows, uint32_t to) {
  COREX_UNROLL
  for (int box = 0; box < 2 && threadIdx.x * 4 < rows.box_rows; ++box) {
    const int row = rows.first + box * rows.second + threadIdx.x * 4;
    copy_async(to + (box * rows.box_rows + threadIdx.x * 4) * sizeof(float),
               rows.of.row_scales.of(rows.group, row), row < rows.of.weight_rows);
  }
}

// The stage will be gone when the sums are ready, and registers are short. So a lane's four wait
// at `aside`, in shared memory.
__device__ __forceinline__ void put_row_scales_aside(const Ring& ring, const Work& work,
                                                     uint32_t aside) {
  ring.has_weights().wait(ring.parity);
  Words own;
  COREX_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int row = work.row(i / 2, i % 2 * 8 + threadIdx.x % kWarpSize / 4);
    own.at[i] = load_shared<uint32_t>(ring.stage() + ring.layout.row_scales_at + row * 4);
  }
  __syncwarp();
  store_shared(aside, own);
}

template <int kMost>
__device__ __forceinline__ void take_row_scales(Sums<kMost>& sums, uint32_t aside) {
  const Words own = load_shared<Words>(aside);
  COREX_UNROLL
  for (int i = 0; i < 4; ++i) sums.row_scales[i] = from_bits(own.at[i]);
}

#endif

}  // namespace gemm
}  // namespace corex
