// Fills the stages of a grouped GEMM's ring: one warp fetches weights, and three gather rows of x.
// A stage's rows beyond the tile hold anything. Their results are dropped.
#pragma once

#include "common/weight.h"
#include "linear/grouped_params_sm80.cuh"
#include "linear/grouped_queue_sm80.cuh"

namespace corex {
namespace gemm {

constexpr int kGatherThreads = kWarpgroup - kWarpSize, kPieces = kStepBytes / sizeof(Words);

#if __CUDA_ARCH__ >= 800

template <Method kMethod>
class WeightFetch {
 public:
  __device__ WeightFetch(const Params& p, const Tile& tile)
      : from_(p.of(tile)),
        method_(from_.method == kMethod ? kMethod : Method::plain),
        first_(tile.column * from_.tile_outputs),
        second_(from_.gated ? from_.outputs : kBoxRows),
        boxes_(first_ + second_ < from_.weight_rows ? p.boxes : 1),
        group_(tile.group),
        is_shared_(p.tiling.partners > 1),
        policy_(cache_policy(tile.is_whole_group)) {
    const int lane = threadIdx.x;
    const int64_t before = int64_t{group_} * from_.scales_per_matrix;
    if (method_ == Method::widen_int4) {
      const int row = row_of(lane / 2, lane % 2 * 8);
      scale_ = before + row;
      scales_end_ = row < from_.weight_rows ? before + from_.scales_per_matrix : 0;
    } else if (method_ != Method::plain) {
      scale_ = before +
               (smaller(row_of(lane, 0), from_.weight_rows - 1) >> kFp8BlockShift) * from_.steps;
    }
  }

#ifdef COREX_HAS_WGMMA
  // Partners fetch a box each, for both.
  __device__ void step(const Ring& ring, int step) {
    const int bytes = weight_step_bytes(method_);
    if (kMethod != Method::plain || threadIdx.x == 0) ring.empty().wait(ring.parity ^ 1);
    if (threadIdx.x == 0) {
      ring.full().arrive_expecting(boxes_ * from_.box_rows() * bytes);
      COREX_UNROLL
      for (int box = 0; box < 2; ++box) {
        if (box >= boxes_ || (is_shared_ && box != blockIdx.x % 2)) continue;
        copy_box(ring.stage() + box * kBoxRows * bytes, from_.map, step * bytes / 2,
                 first_ + box * second_, group_, ring.full(), policy_, is_shared_);
      }
    }
    __syncwarp();
    if (kMethod == Method::plain) return;
    fetch_scales(ring.scales());
    ring.full().arrive_after_copies();
  }
#else
  __device__ void step(const Ring& ring, int step) {
    const int bytes = weight_step_bytes(method_), pieces = bytes / sizeof(Words);
    const int piece = threadIdx.x % pieces, own_row = threadIdx.x / pieces;
    const int at = step * bytes + piece * sizeof(Words);
    const int64_t stride = from_.weight_stride;
    ring.empty().wait(ring.parity ^ 1);
    COREX_NO_UNROLL
    for (int box = 0; box < boxes_; ++box) {
      const int first = first_ + box * second_ + own_row;
      const int rows = at < from_.row_bytes ? from_.weight_rows - first : 0;
      const char* weight = from_.weight + group_ * from_.group_stride + first * stride + at;
#pragma unroll 16
      for (int row = 0; row < kBoxRows; row += kWarpSize / pieces) {
        copy_async(
            ring.stage() + box * kBoxRows * bytes + weight_place(method_, own_row + row, piece),
            weight + row * stride, row < rows);
      }
    }
    fetch_scales(ring.scales());
    ring.full().arrive_after_copies();
  }
#endif

 private:
  // Of the warps' halves, counted through.
  __device__ int row_of(int half, int row) const {
    const int place = weight_row(from_.gated, half / 2, half % 2, row);
    return first_ + place / kBoxRows * second_ + place % kBoxRows;
  }

  __device__ void fetch_scales(uint32_t to) {
    const int lane = threadIdx.x;
    if (method_ == Method::widen_int4) {
      COREX_NO_UNROLL
      for (int left = 128 >> from_.group_shift; left > 0;
           --left, to += kGroupBytes, scale_ += from_.weight_rows) {
        const bool is_live = scale_ < scales_end_;
        copy_async(to + lane * 16, from_.scales + scale_ * 2, is_live);
        if (from_.zeros)
          copy_few_async<4>(to + kZerosAt + lane * 4, from_.zeros + (scale_ >> 1), is_live);
      }
    } else if (method_ != Method::plain && lane < 2 * kMultiplyingWarps) {
      copy_few_async<4>(to + lane * 4, from_.scales + scale_++ * sizeof(float));
    }
  }

  const Operands& from_;
  int64_t scale_, scales_end_;  // the index of this lane's next scale, and of the matrix's end
  Method method_;
  int first_, second_, boxes_, group_;
  bool is_shared_;
  uint64_t policy_;
};

template <Method kMethod>
__device__ __forceinline__ void fetch_weights(const Params& p, Tiles tiles, Queue queue, Ring ring,
                                              int number) {
  for (Tile tile;;) {
    if (queue.is_drawer()) queue.post(number);
    __syncwarp();
    if (!tiles.find(queue.take(), tile)) break;
    if (kMethod != Method::plain) ring.layout = p.of(tile).layout;
    WeightFetch<kMethod> fetch(p, tile);
    // As late as hides the wait: tiles with neighbouring numbers then start together.
    const int steps = p.of(tile).steps, drawing_step = larger(steps - 2, 0);
    COREX_NO_UNROLL
    for (int step = 0; step < steps; ++step, ring.advance()) {
      if (step == drawing_step && queue.is_drawer()) number = queue.draw();
      fetch.step(ring, step);
    }
  }
  wait_for_copies();
}

// The first tile's copies take some microseconds to start. Meanwhile one warp of each block brings
// a few groups' weights to L2.
__device__ __forceinline__ void fetch_early_groups(const Params& p) {
  const int lane = threadIdx.x % kWarpSize;
  const int own = lane < p.early_count ? __ldcg(p.early_groups + lane) : -1;
  COREX_NO_UNROLL
  for (int i = 0; i < p.early_count; ++i) {
    const int group = __shfl_sync(~0u, own, i);
    if (group < 0) continue;
    p.early_part.moved_by(group * p.operands[0][0].group_stride)
        .fetch_at_pace(blockIdx.x, gridDim.x, [] { return true; });
  }
}

constexpr int kRowsAtOnce = kGatherThreads / kPieces;
static_assert(2 * kRowsAtOnce % 8 == 0, "every other pass must be swizzled alike");

template <Method kMethod, int kBands>
__device__ __forceinline__ void gather_tile(const Params& p, const Tile& tile, const Queue& queue,
                                            Ring& ring) {
  constexpr int kPasses = (kBands * kBandRows + kRowsAtOnce - 1) / kRowsAtOnce;
  const int piece = threadIdx.x % kPieces, own_row = (threadIdx.x - kWarpSize) / kPieces;
  uint32_t places[] = {swizzled(own_row, piece), swizzled(own_row + kRowsAtOnce, piece)};
  // Recomputed at each use, these would make the copies the limit.
  asm volatile("" : "+r"(places[0]), "+r"(places[1]));
  const Operands& from = p.of(tile);
  uint32_t sources[kPasses];
  COREX_UNROLL
  for (int i = 0; i < kPasses; ++i)
    sources[i] = tile.first_row + smaller(own_row + i * kRowsAtOnce, tile.rows - 1);
  if (tile.is_second) {
    const int blocks = p.tiling.columns[0][tile.is_plain] * p.tiling.partners;
    queue.wait_for_reports(tile, blocks * p.multiplying_warps());
  } else if (p.routes && !tile.is_plain) {
    COREX_UNROLL
    for (uint32_t& source : sources) source = __ldcg(p.routes + source);
    COREX_UNROLL
    for (uint32_t& source : sources) source /= p.slots;
  }
  const int own_rows = tile.rows - own_row, own_bytes = piece * sizeof(Words);
  const uint32_t stride = from.x_stride;
  const char* x = from.x + own_bytes;
  if (kMethod != Method::plain) ring.layout = from.layout;
  const int panels = widens(kMethod) && from.method == kMethod ? 2 : 1;
  const float* const scales = kMethod == Method::all_fp8 && piece == 0 ? from.x_scales : nullptr;
  COREX_NO_UNROLL
  for (int left = from.x_bytes, panel = 0; left > 0 || panel > 0;
       left -= kStepBytes, x += kStepBytes) {
    // Left to itself the compiler passes all the addresses through one pair of registers, so that
    // each copy waits for the one before, and the copies become the limit.
    const char* rows[kPasses];
    COREX_UNROLL
    for (int i = 0; i < kPasses; ++i)
      asm volatile("mad.wide.u32 %0, %1, %2, %3;"
                   : "=l"(rows[i])
                   : "r"(sources[i]), "r"(stride), "l"(x));
    const uint32_t first = ring.x() + panel * ring.layout.panel_bytes;
    const uint32_t to[] = {first + places[0], first + places[1]};
    if (panel == 0) ring.empty().wait(ring.parity ^ 1);
    COREX_UNROLL
    for (int i = 0; i < kPasses; ++i) {
      if (i * kRowsAtOnce < own_rows)
        copy_async(to[i % 2] + i / 2 * 2 * kRowsAtOnce * kStepBytes, rows[i], own_bytes < left);
    }
    if (scales && left <= kStepBytes) {
      COREX_UNROLL
      for (int i = 0; i < kPasses; ++i) {
        const uint32_t place = kInputScalesAt + (own_row + i * kRowsAtOnce) * sizeof(float);
        if (i * kRowsAtOnce < own_rows)
          copy_few_async<4>(ring.scales() + place, scales + sources[i]);
      }
    }
    if (widens(kMethod) && ++panel < panels) continue;
    panel = 0;
    ring.full().arrive_after_copies();
    ring.advance();
  }
}

template <Method kMethod>
__device__ __forceinline__ void gather_rows(const Params& p, Tiles tiles, Queue queue, Ring ring) {
  for (Tile tile; tiles.find(queue.take(), tile);) {
    if (tile.rows <= kFewBands * kBandRows) {
      gather_tile<kMethod, kFewBands>(p, tile, queue, ring);
    } else {
      gather_tile<kMethod, kMostBands<kMethod>>(p, tile, queue, ring);
    }
  }
  wait_for_copies();
}

#endif

}  // namespace gemm
}  // namespace corex
