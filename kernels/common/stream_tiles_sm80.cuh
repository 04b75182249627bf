// The weight stream's unit of work. A job is a tile of eight weight rows, 1 KiB of each.
#pragma once

#include "common/stream_layout.h"
#include "common/team.cuh"
#include "common/weight.h"

namespace corex {
namespace stream {

static_assert(kWarpLanes == kWarpSize);

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
__device__ __forceinline__ int warps() { return blockDim.x / kWarpSize; }

// A lane gets the product of one token of a quad with one row of the tile.
__device__ __forceinline__ int product_token() { return lane() % kQuad; }
__device__ __forceinline__ int product_row() { return lane() / kQuad; }

// A tile as one lane sees it: the lane copies from rows lane / 8 and lane / 8 + 4.
struct Job {
  const char* rows[2];
  int bytes;  // of each row; zero or less for a job with nothing to do
  // The rest is for quantized weights. Half lane % 2 of the tile, from group lane / 2 on:
  const char *scales, *zeros;
  int group_shift;  // zero for plain weights
  int weight_rows;
  int zero_shift;  // of the product's row, within a word of zero points
};

template <Format kFormat>
struct Policy;  // in formats/

// A matrix, or each of a stack, whose rows or pairs of gate and up rows become outputs.
struct TiledMatrix {
  const char* data;
  int64_t row_stride, matrix_stride;  // bytes
  int row_bytes, outputs;
  bool gated;
  const char *scales, *zeros;
  int group_shift, groups, scales_per_matrix;

  static TiledMatrix of(const Weight& stack, bool gated) {
    const View &values = stack.values, &scales = stack.scales;
    return {values.data,
            values.stride_bytes(1),
            values.stride_bytes(0),
            static_cast<int>(stack.row_bytes()),
            static_cast<int>(stack.rows() >> gated),
            gated,
            scales.data,
            stack.zeros.data,
            stack.group_shift,
            static_cast<int>(ceil_div(stack.columns(), 1 << stack.group_shift)),
            static_cast<int>(scales.size[1] * scales.size[2])};
  }

  COREX_INLINE int outputs_per_tile() const { return gated ? kHalfTile : kTileRows; }
  int tiles() const { return ceil_div(outputs, outputs_per_tile()); }
  int chunks() const { return ceil_div(row_bytes, kChunkBytes); }

  // A tile that overhangs the matrix repeats its last row.
  template <Format kFormat>
  __device__ Job job(int tile, int chunk, int matrix = 0) const {
    const int first = tile * outputs_per_tile(), own = first + lane() / 8;
    const int low = smaller(own, outputs - 1);
    const int high = gated ? outputs + low : smaller(own + kHalfTile, outputs - 1);
    const char* start = data + matrix * matrix_stride + chunk * kChunkBytes;
    Job job{{start + low * row_stride, start + high * row_stride},
            smaller(row_bytes - chunk * kChunkBytes, +kChunkBytes)};
    if constexpr (kFormat != Format::plain) {
      const int within = smaller(first, outputs - 1) & -kHalfTile;
      const auto first_of = [&](int half) { return within + half * (gated ? outputs : kHalfTile); };
      const int64_t before = int64_t{matrix} * scales_per_matrix;
      job.group_shift = group_shift;
      job.weight_rows = outputs << gated;
      const int row = smaller(first_of(lane() % 2), (job.weight_rows - 1) & -kHalfTile);
      const int own_row = first_of(product_row() / kHalfTile) + product_row() % kHalfTile;
      Policy<kFormat>::find_scales(job, *this, before, chunk, row, own_row);
    }
    return job;
  }
};

}  // namespace stream
}  // namespace corex
