// The arguments of the grouped GEMM's kernel.
#pragma once

#include "common/launch.cuh"
#include "common/team.cuh"
#include "linear/grouped_ring_sm80.cuh"

namespace corex {
namespace gemm {

constexpr int kThreads = kWarpgroup + kMultiplyingWarps * kWarpSize;

struct Operands {
  CUtensorMap map, x_map;  // with wgmma; the second in a dense launch
  const char *weight, *x;
  char* out;
  int64_t group_stride, weight_stride, x_stride, out_stride;  // bytes
  int row_bytes, x_bytes, outputs, weight_rows;
  int tile_outputs;
  bool gated, is_quantized;
  const char *scales, *zeros;
  const float* x_scales;
  int group_shift, row_shift, scales_per_matrix;
  RowScales row_scales;

  // Rows outside a tensor map are slow to fill with zeros, so a small weight gets a small box.
  COREX_INLINE int box_rows() const { return smaller(weight_rows, +kBoxRows); }
};

struct Params : GemmConfig {
  Operands operands[kProducts];
  const int32_t* routes;
  uint32_t* counters;
  float4* partials;
  uint32_t slots;
  bool has_second, gives_floats, fills_rest, reads_early;

  __device__ const Operands& of(const Tile& tile) const { return operands[tile.product]; }
  __device__ bool gathers() const { return !kHasWgmma || tiling.sizes.data; }
  __device__ int multiplying_warps() const { return boxes * kWarpgroup / kWarpSize; }
  COREX_INLINE int x_box_rows() const { return smaller(tiling.rows, tiling.most_rows); }
};

// Partial sums lie as the lanes hold them: (partial, eight rows of x, warp, eight of its rows,
// lane). A float4 has both halves for two rows of x.
constexpr int kFloat4sOfEight = kMultiplyingWarps * 2 * kWarpSize;

using Entry = void (*)(Params);

// Each type is compiled in a file of its own, for the sake of the build's time.
template <DType kType>
Entry kernel_for(Method method);

// A tile's rows of the weights.
struct TileRows {
  const Operands& of;
  int group, first, second;  // the second box's distance

  __device__ TileRows(const Operands& of, const Tile& tile)
      : of(of),
        group(tile.group),
        first(tile.column * of.tile_outputs),
        second(of.gated ? of.outputs : kBoxRows) {}

  __device__ int boxes(const Params& p) const {
    return first + second < of.weight_rows ? p.boxes : 1;
  }

  // Of the warps' halves, counted through.
  __device__ int row(int half, int row) const {
    const int place = weight_row(of.gated, half / 2, half % 2, row);
    return first + place / kBoxRows * second + place % kBoxRows;
  }
};

}  // namespace gemm
}  // namespace corex
