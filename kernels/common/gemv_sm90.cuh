// The engine of the projections and experts for one token. A tile is a few whole rows of a weight,
// which TMA brings to shared memory before the token exists. A lane keeps its few
// elements of the token in registers, and goes down one column of the tile.
//
// The lane's weights are its part of the tensor cores' first operand, and its elements are its part
// of the second. So the result's diagonal holds the sums of each four lanes.
#pragma once

#include "common/pipeline_sm90.cuh"
#include "common/stream_plan_sm80.cuh"
#include "formats/formats.cuh"

namespace corex {
namespace gemv {

template <typename Params>
void launch_tiles(const Cuda& device, void (*kernel)(Params), const Params& params,
                  const GemvConfig& c, bool starts_early) {
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), device.chip.shared_bytes_per_block);
  const size_t shared_bytes = c.shared_bytes;
  launch(device, {dim3(c.blocks[0], c.blocks[1]), c.threads, shared_bytes, starts_early}, kernel,
         params);
}

#if __CUDA_ARCH__ >= 900

// Tile number `index` of a matrix. Its sums lie as (row of a half, unit, half).
struct Tile {
  const Cut& cut;
  int index;
  uint32_t rows_at, sums_at;  // shared addresses

  __device__ int first_output() const { return index * cut.tile_outputs(); }
  __device__ int first_row(int side) const {
    return first_output() + side * (cut.gated ? cut.outputs : cut.half);
  }

  // Called by one thread, for bytes `from` to `to` of each half. A negative matrix brings nothing.
  // Nor does what overhangs a matrix, and the sums of either mean nothing.
  __device__ void fetch(int matrix, Barrier done, int from = 0, int to = INT32_MAX) const {
    const int row_bytes = cut.units.value * kUnitBytes;
    const int left = matrix < 0 ? 0 : cut.outputs - first_output();
    const int low = smaller(left, cut.half), high = cut.gated ? low : smaller(left - low, cut.half);
    const auto bytes_of = [&](int rows) { return larger(smaller(rows * row_bytes, to) - from, 0); };
    const int bytes[2] = {bytes_of(low), bytes_of(high)};
    const char* source = cut.data + matrix * cut.matrix_bytes + from;
    done.arrive_expecting(bytes[0] + bytes[1]);
    COREX_UNROLL
    for (int side = 0; side < 2; ++side) {
      if (bytes[side] == 0) continue;
      copy_bytes(rows_at + side * cut.half_bytes() + from,
                 source + int64_t{first_row(side)} * row_bytes, bytes[side], done,
                 cache_policy(true));
    }
  }
};

// A lane's share of a tile. Whole warps take part, and of their threads this is number `thread`.
template <DType kType, Format kFormat>
class Share {
 public:
  __device__ Share(const Tile& tile, int thread) : tile_(tile) {
    const Cut& cut = tile.cut;
    const int number = cut.units.quotient(thread / kUnitLanes);
    const bool is_spare = number * cut.run >= cut.half;
    unit_ = thread / kUnitLanes - number * cut.units.value;
    first_ = is_spare ? 0 : number * cut.run;
    is_spare_ = is_spare;
    has_sums_ = !is_spare && thread % kUnitLanes == thread % kWarpSize / 8;
  }

  __device__ void load_scales(int matrix) {
    if (!is_quantized()) return;
    const int last_run = (tile_.cut.rows - 1) & -tile_.cut.run;
    const auto row = [&](int side) { return smaller(tile_.first_row(side) + first_, last_run); };
    lane_.load_scales(tile_.cut, larger(matrix, 0), {{row(0), row(1)}, unit_});
    if (has_row_scales()) fetch_row_scales(larger(matrix, 0));
  }

  // `x` is the token, in global or shared memory.
  __device__ void take_input(const char* x) {
    const int piece = unit_ * kUnitLanes + threadIdx.x % kUnitLanes;
    const Words* pieces = reinterpret_cast<const Words*>(x);
    if (is_quantized()) return lane_.take_input(pieces + piece * lane_.kPieces);
    lane_.x[0] = pieces[piece];
  }

  __device__ void multiply() const {
    if (!is_quantized()) return multiply(Lane<kType, Format::plain>{{lane_.x[0]}});
    multiply(lane_);
    if (has_row_scales()) wait_for_copies();
  }

 private:
  __device__ bool is_quantized() const { return kFormat != Format::plain && tile_.cut.scales; }
  __device__ bool has_row_scales() const {
    return Layout<kFormat>::kTraits.may_scale_rows && tile_.cut.row_scales.data;
  }

  // The lanes of a run share out its rows.
  __device__ void fetch_row_scales(int matrix) const {
    const Cut& cut = tile_.cut;
    COREX_NO_UNROLL
    for (int i = unit_ * kUnitLanes + threadIdx.x % kUnitLanes; !is_spare_ && i < 2 * cut.run;
         i += cut.units.value * kUnitLanes) {
      const int row = smaller(tile_.first_row(i % 2) + first_ + i / 2, cut.rows - 1);
      copy_few_async<4>(tile_.sums_at + cut.row_scales_at() + (2 * first_ + i) * sizeof(float),
                        cut.row_scales.of(matrix, row));
    }
  }

  template <typename Own>
  __device__ __forceinline__ void multiply(const Own& own) const {
    constexpr int kAtOnce = Own::kPieces == 4 ? 1 : kShortestRun;
    const int units = tile_.cut.units.value, half_bytes = tile_.cut.half_bytes(),
              run = tile_.cut.run;
    const int unit = first_ * units + unit_;
    uint32_t from = tile_.rows_at + unit * kUnitBytes + threadIdx.x % kUnitLanes * sizeof(Words);
    uint32_t to = tile_.sums_at + unit * sizeof(float2);
    const bool is_odd = threadIdx.x & kUnitLanes;
    COREX_NO_UNROLL
    for (int row = 0; row < run; row += kAtOnce) {
      float2 both[kAtOnce];
      COREX_UNROLL
      for (int i = 0; i < kAtOnce; ++i, from += units * kUnitBytes) {
        float sums[4] = {};
        own.multiply(row + i, load_shared<Words>(from), load_shared<Words>(from + half_bytes),
                     sums);
        both[i] = {(is_odd ? sums[1] : sums[0]) * own.scale(row + i, 0),
                   (is_odd ? sums[3] : sums[2]) * own.scale(row + i, 1)};
      }
      COREX_UNROLL
      for (int i = 0; i < kAtOnce; ++i, to += units * sizeof(float2)) {
        if (has_sums_) store_shared(to, both[i]);
      }
    }
  }

  Tile tile_;
  int unit_, first_;
  bool is_spare_, has_sums_;
  Lane<kType, kFormat> lane_;
};

// After a barrier: what the sum of a row in one half of a tile is still to be multiplied by.
template <Format kFormat>
__device__ __forceinline__ float row_scale(const Cut& cut, uint32_t sums_at, int row, int side) {
  if (!Layout<kFormat>::kTraits.may_scale_rows || !cut.row_scales.data) return 1;
  return load_shared<float>(sums_at + cut.row_scales_at() + (2 * row + side) * sizeof(float));
}

// After a barrier. The whole block adds up the sums, and calls emit(output, value) for each.
template <Format kFormat, typename Emit>
__device__ __forceinline__ void finish(const Tile& tile, int threads, Emit emit) {
  constexpr int kLanes = 8;  // for each row
  const Cut& cut = tile.cut;
  const int side = threadIdx.x / kLanes % 2;
  const GpuTeam team{static_cast<int>(threadIdx.x % kLanes), kLanes, nullptr, true};
  COREX_NO_UNROLL
  for (int row = threadIdx.x / (2 * kLanes); (row & ~1) < cut.half; row += threads / (2 * kLanes)) {
    const uint32_t sums =
        tile.sums_at + (2 * smaller(row, cut.half - 1) * cut.units.value + side) * sizeof(float);
    const float scale = row_scale<kFormat>(cut, tile.sums_at, smaller(row, cut.half - 1), side);
    float value = 0;
    COREX_NO_UNROLL
    for (int first = team.lane; first < cut.units.value; first += 4 * kLanes) {
      COREX_UNROLL
      for (int unit = first; unit < first + 4 * kLanes; unit += kLanes)
        value += unit < cut.units.value ? load_shared<float>(sums + unit * sizeof(float2)) : 0.0f;
    }
    value = team.sum(value) * scale;
    if (cut.gated) value = silu(value) * __shfl_down_sync(~0u, value, kLanes);
    const int output = tile.first_row(side) + row;
    if (team.lane == 0 && row < cut.half && output < cut.outputs) emit(output, value);
  }
}

__device__ __forceinline__ void start_barrier(Barrier barrier) {
  barrier.init(1);
  publish_to_async_units();
}

#endif  // __CUDA_ARCH__ >= 900

}  // namespace gemv
}  // namespace corex
