// How a GEMV divides its weights between blocks.
#pragma once

#include "common/stream_layout.h"
#include "common/weight.h"

namespace corex {
namespace gemv {

constexpr int kUnitLanes = 4, kUnitBytes = kUnitLanes * sizeof(Words);  // a unit of a row
constexpr int kSumBytes = 2 * sizeof(float);                            // of a unit, in both halves
constexpr int kShortestRun = 2, kPackedRun = 4;
constexpr int kMaxDownRoutes = 16;  // in the experts' sum, a lane looks after each
constexpr int kMostNormWarps = 16;
constexpr int kDownHalf = 8;  // rows

// Few registers leave room for the next kernels, so that they start early.
constexpr int most_linear_threads(Format format) { return traits_of(format).is_packed ? 512 : 640; }
constexpr int most_expert_threads(Format format) { return traits_of(format).is_packed ? 512 : 576; }

// The shared memory of the experts' gate and up projections starts with this.
struct Routing {
  uint64_t barrier;
  int32_t id;  // of the block's slot
  int32_t ids[kWarpLanes];
  float weights[kWarpLanes];
};

// A stack of matrices, cut into tiles. A tile has two halves: gate rows and their up rows, or
// neighbouring rows. Four lanes take one unit of a run of rows, in both halves.
struct Cut {
  const char *data, *scales, *zeros;
  int64_t matrix_bytes;
  int scales_per_matrix, rows, outputs;
  Divisor units;
  int half, run;  // rows
  bool gated;
  int row_shift;
  RowScales row_scales;

  // `run` is a power of two, which keeps a run within one block of FP8's scales.
  static Cut of(const Weight& stack, bool gated, int half, int run) {
    const int rows = stack.rows();
    return {stack.values.data,
            stack.scales.data,
            stack.zeros.data,
            stack.values.stride_bytes(0),
            static_cast<int>(stack.scales.size[1] * stack.scales.size[2]),
            rows,
            rows >> gated,
            stack.row_bytes() / kUnitBytes,
            half,
            run,
            gated,
            stack.row_shift,
            stack.row_scales()};
  }

  // For a block of `threads`, with tiles of about `bytes`.
  static Cut for_block(const Weight& stack, bool gated, int threads, int bytes) {
    const int runs = threads * sizeof(Words) / stack.row_bytes();
    int run = kShortestRun;
    while (run < 16 && 4 * run * runs * stack.row_bytes() <= bytes) run *= 2;
    if (traits_of(stack.format()).is_packed) run = kPackedRun;
    return of(stack, gated, runs * run, run);
  }

  bool has_whole_runs() const { return !scales || !gated || outputs % run == 0; }
  int tiles() const { return ceil_div(outputs, tile_outputs()); }
  int threads() const {
    return ceil_div(half / run * units.value * kUnitLanes, kWarpLanes) * kWarpLanes;
  }
  COREX_INLINE int tile_outputs() const { return gated ? half : 2 * half; }
  COREX_INLINE int half_bytes() const { return half * units.value * kUnitBytes; }
  // Any scales of the rows follow the sums, as (row of a half, half).
  COREX_INLINE int row_scales_at() const { return half * units.value * kSumBytes; }
  int sums_bytes() const { return row_scales_at() + (row_scales.data ? half * kSumBytes : 0); }
};

// The threads that take whole rows of `row_bytes`: about `wanted`, and at least one row's.
inline int threads_for(int64_t row_bytes, int wanted) {
  const int64_t lanes = row_bytes / sizeof(Words);
  return ceil_div(larger<int64_t>(wanted / lanes, 1) * lanes, kWarpLanes) * kWarpLanes;
}

}  // namespace gemv
}  // namespace corex
