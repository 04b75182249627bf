// What the weight stream reads. A tile is eight rows of a weight, and a line 128 bytes of each.
#pragma once

#include "common/pipeline_sm90.cuh"
#include "common/stream_layout.h"
#include "common/team.cuh"
#include "common/weight.h"

namespace corex {
namespace stream {

static_assert(kWarpLanes == kWarpSize);

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
__device__ __forceinline__ int warps() { return blockDim.x / kWarpSize; }

// A lane supplies a part of one token of a quad, and gets the product of another with one row.
__device__ __forceinline__ int supplied_token() { return lane() / 8; }
__device__ __forceinline__ int product_token() { return lane() % kQuad; }
__device__ __forceinline__ int product_row() { return lane() / kQuad; }

template <Format kFormat>
struct Policy;  // in formats/

// A matrix, or each of a stack, whose rows or pairs of gate and up rows become outputs.
struct TiledMatrix {
  CUtensorMap map;  // with TMA: (word, row of a half, half, matrix), with a job as its box
  const char* data;
  int64_t matrix_stride, half_stride, row_stride;  // bytes
  int row_bytes, outputs, rows;
  int tile_outputs, half_rows;  // the second: how far a tile's second half is from its first
  bool gated;
  const char *scales, *zeros;
  int group_shift, row_shift, groups, scales_per_matrix;

  static TiledMatrix of(const Weight& stack, bool gated, int chunk, const Chip& chip) {
    const View &values = stack.values, &scales = stack.scales;
    const int rows = stack.rows(), half_rows = gated ? rows / 2 : kHalfTile;
    CUtensorMap map{};
    if (rows > 0 && stack.matrices() > 0 && chip.code_arch >= 90) {
      map = word_map(values.data,
                     {{stack.row_bytes() / 4, 0, chunk / 2 / traits_of(stack.format()).input_ratio},
                      {rows >> gated, values.stride_bytes(1), kTileRows >> gated},
                      {1 + gated, half_rows * values.stride_bytes(1), 1 + gated},
                      {values.size[0], values.stride_bytes(0), 1}});
    }
    return {map,
            values.data,
            values.stride_bytes(0),
            half_rows * values.stride_bytes(1),
            values.stride_bytes(1),
            static_cast<int>(stack.row_bytes()),
            rows >> gated,
            rows,
            kTileRows >> gated,
            half_rows,
            gated,
            scales.data,
            stack.zeros.data,
            stack.group_shift,
            stack.row_shift,
            static_cast<int>(ceil_div(stack.columns(), 1 << stack.group_shift)),
            static_cast<int>(scales.size[1] * scales.size[2])};
  }

  int tiles() const { return ceil_div(outputs, tile_outputs); }
};

// Jobs that follow one another in a warp: one chunk of `count` tiles that are `step` apart.
struct Run {
  int matrix, chunk, tile, step, count;
};

}  // namespace stream
}  // namespace corex
