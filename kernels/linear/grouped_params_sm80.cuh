// The arguments of the grouped GEMM's kernel.
#pragma once

#include "common/prefetch.cuh"
#include "linear/grouped_ring_sm80.cuh"

namespace corex {
namespace gemm {

struct Operands {
  CUtensorMap map;  // of the weights, with wgmma
  const char *weight, *x;
  char* out;
  int64_t group_stride, weight_stride, x_stride, out_stride;  // bytes
  int row_bytes, x_bytes, outputs, weight_rows;
  int steps, tile_outputs;
  bool gated;
  Method method;
  StageLayout layout;
  const char *scales, *zeros;
  const float* x_scales;
  int group_shift, scales_per_matrix;

  // Rows outside a tensor map are slow to fill with zeros, so a small weight gets a small box.
  COREX_INLINE int box_rows() const { return smaller(weight_rows, +kBoxRows); }
};

struct Params {
  Operands operands[2][2];  // [is_second][is_plain]
  Tiling tiling;
  const int32_t* routes;
  uint32_t* counters;
  uint32_t slots;
  const int32_t* early_groups;
  int early_count;
  Upcoming early_part;  // of group 0
  int boxes;            // of weights in a stage, and as many warpgroups multiply
  int stages, stage_bytes;
  bool takes_turns;  // with one box, one tile a block and an even number of stages
  bool has_second, gives_floats, fills_rest, reads_early;

  __device__ const Operands& of(const Tile& tile) const {
    return operands[tile.is_second][tile.is_plain];
  }
  __device__ int multiplying_warps() const { return boxes * kWarpgroup / kWarpSize; }
};

}  // namespace gemm
}  // namespace corex
