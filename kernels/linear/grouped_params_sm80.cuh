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
  int box_rows;  // Rows outside a tensor map are slow to fill with zeros, so a small weight has
                 // few.
};

struct Params : GemmConfig {
  Operands operands[kProducts];
  const int32_t* routes;
  uint32_t* counters;
  float4* partials;
  uint32_t slots;
  bool has_second, gives_floats, fills_rest, reads_early;
  CUtensorMap out_maps[2];  // with an outbox

  __device__ const Operands& of(const Tile& tile) const { return operands[tile.product]; }
  __device__ bool gathers() const { return !kHasWgmma || tiling.sizes.data; }
  __device__ int multiplying_warps() const { return boxes * kWarpgroup / kWarpSize; }
  COREX_INLINE int x_box_rows(int product) const {
    const int rows = order.share_rows[product];
    return order.pairs_share_x ? rows / 2 : smaller(tiling.rows, rows);
  }
};

// Partial sums lie as the lanes hold them: (partial, eight rows of x, warp, eight of its rows,
// lane). A float4 has both halves for two rows of x.
constexpr int kFloat4sOfEight = kMultiplyingWarps * 2 * kWarpSize;

using Entry = void (*)(Params);

// Each type is compiled in a file of its own, for the sake of the build's time.
template <DType kType>
Entry kernel_for(Method method);
template <DType kType>
Entry tall_kernel_for(Method method);

// A tile's rows of the weights.
struct TileRows {
  const Operands& of;
  int box_rows;
  int group, first, second;  // the second box's distance

  __device__ TileRows(const Operands& of, const Tile& tile, int box_rows)
      : of(of),
        box_rows(box_rows),
        group(tile.group),
        first(tile.column * of.tile_outputs),
        second(of.gated ? of.outputs : box_rows) {}

  __device__ int boxes(const Params& p) const {
    return first + second < of.weight_rows ? p.boxes : first < of.outputs;
  }

  // Of the warps' halves, counted through.
  __device__ int row(int half, int row) const {
    const int place = weight_row(box_rows, of.gated, half / 2, half % 2, row);
    return first + place / box_rows * second + place % box_rows;
  }
};

}  // namespace gemm
}  // namespace corex
