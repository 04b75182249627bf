// Fills the stages of a grouped GEMM's ring: one warp fetches weights, and others rows of x.
// A stage's rows beyond the tile hold anything. Their results are dropped.
#pragma once

#include "formats/formats.cuh"
#include "linear/grouped_params_sm80.cuh"
#include "linear/grouped_queue_sm80.cuh"
#include "linear/grouped_row_scales_sm80.cuh"

namespace corex {
namespace gemm {

constexpr int kPieces = kStepBytes / sizeof(Words);

// Then the last of the gathering warps is a `Reporter` instead.
template <typename Known>
constexpr bool kHasReporter = Known::kIsShort && Layout<Known::kFormat>::kTraits.is_packed;
template <typename Known>
constexpr int kGatherThreads = kWarpgroup - (1 + kHasReporter<Known>)*kWarpSize;

#if __CUDA_ARCH__ >= 800

// Left to itself the compiler passes a row of copies' addresses through one pair of registers, so
// that each waits for the one before, and the copies become the limit.
__device__ __forceinline__ const char* row_of(const char* first, uint32_t row, uint32_t stride) {
  const char* address;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(stride), "l"(first));
  return address;
}

// Of a tile's steps, which have kBytes of each row of the weights.
template <int kBytes, int kBoxRows>
class WeightFetch {
 public:
#ifdef COREX_HAS_WGMMA
  // Partners fetch a box each, for both.
  __device__ WeightFetch(const Params& p, const Tile& tile, const TileRows& rows, int partners)
      : map_(rows.of.map),
        policy_(cache_policy(uniform(tile.is_whole_group))),
        group_(uniform(tile.group)),
        at_(uniform(tile.first_step * kBytes / 2)),
        is_shared_(partners > 1) {
    const int boxes = rows.boxes(p), partner = blockIdx.x & is_shared_;
    bytes_ = uniform(boxes * rows.of.box_rows * kBytes);
    copies_ = uniform(is_shared_ ? partner < boxes : boxes);
    place_ = partner * kBoxRows * kBytes;
    rows_[0] = uniform(rows.first + partner * rows.second);
    rows_[1] = uniform(rows.first + rows.second);
  }

  __device__ void step(const Ring& ring) {
    if (is_elected()) {
      const Barrier done = ring.has_weights();
      const uint32_t to = ring.stage() + place_;
      done.arrive_expecting(bytes_);
      if (copies_ > 0) copy_box(to, map_, at_, rows_[0], group_, done, policy_, is_shared_);
      if (copies_ > 1)
        copy_box(to + kBoxRows * kBytes, map_, at_, rows_[1], group_, done, policy_, false);
    }
    at_ += kBytes / 2;
  }

 private:
  const CUtensorMap& map_;
  uint64_t policy_;
  int group_, at_;
  bool is_shared_;
  int bytes_, copies_, place_, rows_[2];
#else
  __device__ WeightFetch(const Params& p, const Tile& tile, const TileRows& rows, int)
      : stride_(kept<uint32_t>(rows.of.weight_stride)),
        boxes_(kept(rows.boxes(p))),
        second_(kept(rows.second)) {
    const Operands& of = rows.of;
    const int own_row = threadIdx.x / kRowPieces, piece = threadIdx.x % kRowPieces;
    const int first = rows.first + own_row, at = tile.first_step * kBytes + piece * sizeof(Words);
    COREX_UNROLL
    for (int i = 0; i < 2; ++i)
      places_[i] = kept(weight_place<kBytes>(own_row + i * kRowsAtOnce, piece));
    column_ = kept(of.weight + tile.group * of.group_stride + first * of.weight_stride + at);
    rows_ = kept(of.weight_rows - first), left_ = kept(of.row_bytes - at);
  }

  __device__ void step(const Ring& ring) {
    uint32_t to = ring.stage();
    COREX_NO_UNROLL
    for (int batch = 0; batch < boxes_ * kBoxBatches; ++batch, to += kBatchRows * kBytes) {
      const int first = batch / kBoxBatches * second_ + batch % kBoxBatches * kBatchRows;
      const int rows = left_ > 0 ? rows_ - first : 0;
      const char* from[kBatch] = {row_of(column_, first, stride_)};
      COREX_UNROLL
      for (int i = 1; i < kBatch; ++i) from[i] = row_of(from[0], i * kRowsAtOnce, stride_);
      ring.wait_until_empty();  // It is, but the branch keeps the addresses ahead of the copies.
      COREX_UNROLL
      for (int i = 0; i < kBatch; ++i)
        copy_async(to + places_[i % 2] + i / 2 * 2 * kRowsAtOnce * kBytes, from[i],
                   i * kRowsAtOnce < rows);
    }
    column_ += kBytes, left_ -= kBytes;
  }

 private:
  // This one warp issues every copy, so it can spare few instructions for each.
  static constexpr int kBatch = 16, kRowPieces = kBytes / sizeof(Words);
  static constexpr int kRowsAtOnce = kWarpSize / kRowPieces, kBatchRows = kBatch * kRowsAtOnce;
  static constexpr int kBoxBatches = kBoxRows / kBatchRows;

  const char* column_;
  uint32_t stride_, places_[2];
  int boxes_, second_, rows_, left_;
#endif
};

template <typename Known>
__device__ __forceinline__ void fetch_weights(const Params& p, Dealer dealer, const Tiles& groups,
                                              Ring ring) {
  int window = p.first_window;
  const Barrier first_x = ring.has_x();
  const auto fetch_tile = [&](int steps, auto fetch, auto fetch_scales) {
    // As late as hides the wait: tiles with neighbouring numbers then start together.
    const int drawing = smaller(steps, 2);
    COREX_NO_UNROLL
    for (int left = steps; left > 0; --left, ring.advance()) {
      if (left == drawing) dealer.draw();
      if (window != p.window && (ring.parity || first_x.has_completed(0))) window = p.window;
      ring.wait_for_weights(window);
      ring.wait_until_empty();
      fetch.step(ring);
      fetch_scales();
      if (!kHasWgmma || !Known::kIsPlain) ring.has_weights().arrive_after_copies();
    }
  };
  for (Tile tile{}; dealer.next(groups, tile);) {
    tile.product = uniform(tile.product), ring.at = uniform(ring.at);
    const TileRows rows(p.of(tile), tile, Known::kBoxRows);
    const int partners = Known::kIsTall ? 1 : ring.partners;
    const int steps = uniform(tile.steps);
    if constexpr (!Known::kIsPlain) {
      if (rows.of.is_quantized) {
        ring.layout.scales_at = kept(p.layouts[tile.product].scales_at);
        ScaleFetch<Known::kFormat> scales(rows, tile.first_step, Known::kStep);
        // Warpgroups that take turns start at different steps.
        int with_row_scales = has_row_scales<Known::kFormat>(rows.of) ? 1 + p.takes_turns : 0;
        fetch_tile(steps,
                   WeightFetch<Known::kWeightBytes, Known::kBoxRows>(p, tile, rows, partners), [&] {
                     scales.step(ring.scales());
                     if (with_row_scales == 0) return;
                     --with_row_scales;
                     fetch_row_scales(rows, ring.stage() + p.layouts[tile.product].row_scales_at);
                   });
        continue;
      }
    }
    fetch_tile(steps, WeightFetch<kStepBytes, Known::kBoxRows>(p, tile, rows, partners), [] {});
  }
  wait_for_copies();
}

template <typename Known, int kMostRows>
__device__ __forceinline__ void gather_tile(const Params& p, const Tile& tile, Ring& ring) {
  constexpr int kRowsAtOnce = kGatherThreads<Known> / kPieces;
  static_assert(2 * kRowsAtOnce % 8 == 0, "every other pass must be swizzled alike");
  constexpr int kPasses = (kMostRows + kRowsAtOnce - 1) / kRowsAtOnce;
  const int piece = threadIdx.x % kPieces, own_row = (threadIdx.x - kWarpSize) / kPieces;
  const Operands& from = p.of(tile);
  uint32_t sources[kPasses];
  COREX_UNROLL
  for (int i = 0; i < kPasses; ++i)
    sources[i] = tile.first_row + smaller(own_row + i * kRowsAtOnce, tile.rows - 1);
  const int own_rows = tile.rows - own_row;
  if (tile.is_second()) {
    if (__any_sync(~0u, own_rows > 0)) wait_for_reports(p, tile);
  } else if (p.routes && !tile.is_plain() && own_rows > 0) {
    COREX_UNROLL
    for (uint32_t& source : sources) source = __ldcg(p.routes + source);
    COREX_UNROLL
    for (uint32_t& source : sources) source /= p.slots;
  }
  const StageLayout& layout = p.layouts[tile.product];
  const uint32_t places[] = {kept(layout.x_at + swizzled(own_row, piece)),
                             kept(layout.x_at + swizzled(own_row + kRowsAtOnce, piece))};
  const uint32_t stride = kept<uint32_t>(from.x_stride), panel_bytes = kept(layout.panel_bytes);
  const int panels = Known::kWidens ? kept(from.is_quantized ? Known::kPanels : 1) : 1;
  const int before = tile.first_step * panels * kStepBytes + piece * sizeof(Words);
  const char* x = from.x + before;
  int own_bytes = from.x_bytes - before;
  const float* const scales = Known::kHasFp8Inputs && piece == 0 ? from.x_scales : nullptr;
  COREX_NO_UNROLL
  for (int left = tile.steps; left > 0; --left, ring.advance()) {
    const char* rows[kPasses];
    COREX_UNROLL
    for (int i = 0; i < kPasses; ++i) rows[i] = row_of(x, sources[i], stride);
    ring.wait_until_empty();
    COREX_UNROLL
    for (int panel = 0; panel < Known::kPanels; ++panel) {
      const uint32_t first = ring.stage() + panel * panel_bytes;
      COREX_UNROLL
      for (int i = 0; i < kPasses; ++i) {
        if (i * kRowsAtOnce >= own_rows || panel >= panels) continue;
        copy_async(first + places[i % 2] + i / 2 * 2 * kRowsAtOnce * kStepBytes,
                   rows[i] + panel * kStepBytes, own_bytes > panel * kStepBytes);
      }
    }
    if (scales && left == 1) {
      const uint32_t first = ring.stage() + layout.scales_at + kInputScalesAt;
      COREX_UNROLL
      for (int i = 0; i < kPasses; ++i) {
        if (i * kRowsAtOnce < own_rows)
          copy_few_async<4>(first + (own_row + i * kRowsAtOnce) * 4, scales + sources[i]);
      }
    }
    ring.has_x().arrive_after_copies();
    x += panels * kStepBytes, own_bytes -= panels * kStepBytes;
  }
}

template <typename Known>
__device__ __forceinline__ void gather_rows(const Params& p, Inbox inbox, Ring ring) {
  constexpr int kRowsAtOnce = kGatherThreads<Known> / kPieces;
  wait_for_earlier_kernels();
  while (inbox.next()) {
    const Tile& tile = inbox.tile();
    if (tile.rows <= kRowsAtOnce) {
      gather_tile<Known, kRowsAtOnce>(p, tile, ring);
    } else if (tile.rows <= kFewBands * kBandRows) {
      gather_tile<Known, kFewBands * kBandRows>(p, tile, ring);
    } else {
      gather_tile<Known, Known::kMostBands * kBandRows>(p, tile, ring);
    }
  }
  wait_for_copies();
}

#ifdef COREX_HAS_WGMMA

// By one warp, in a dense launch. Partners with tall tiles fetch half the rows each, for both.
template <typename Known>
__device__ __forceinline__ void fetch_rows(const Params& p, Inbox inbox, Ring ring) {
  const uint64_t policy = cache_policy(false);
  while (inbox.next()) {
    const Tile& tile = inbox.tile();
    const int product = uniform(tile.product), first_row = uniform(tile.first_row);
    const Operands& from = p.operands[product];
    const int panels = from.is_quantized ? Known::kPanels : 1;
    const bool is_shared = Known::kIsTall && ring.partners > 1;
    const int skipped = (blockIdx.x & is_shared) * p.x_box_rows(product);
    const int bytes = panels * p.x_box_rows(product) * (1 + is_shared) * kStepBytes;
    ring.layout = p.layouts[product], ring.at = uniform(ring.at);
    int at = uniform(tile.first_step) * panels * kStepBytes / 2, left = uniform(tile.steps);
    wait_for_earlier_kernels();
    COREX_NO_UNROLL
    for (; left > 0; --left, at += panels * kStepBytes / 2, ring.advance()) {
      ring.wait_until_empty();
      if (is_elected()) {
        ring.has_x().arrive_expecting(bytes);
        COREX_UNROLL
        for (int panel = 0; panel < Known::kPanels; ++panel) {
          if (panel >= panels) break;
          copy_box(ring.x() + panel * ring.layout.panel_bytes + skipped * kStepBytes, from.x_map,
                   at + panel * kStepBytes / 2, first_row + skipped, 0, ring.has_x(), policy,
                   is_shared);
        }
      }
      if (!Known::kHasFp8Inputs) continue;
      const int rows = left <= 1 + p.takes_turns && from.x_scales ? tile.rows : 0;
      COREX_NO_UNROLL
      for (int row = threadIdx.x % kWarpSize; row < rows; row += kWarpSize)
        copy_few_async<4>(ring.scales() + kInputScalesAt + row * 4,
                          from.x_scales + first_row + row);
      ring.has_x().arrive_after_copies();
    }
  }
  wait_for_copies();
}

#endif

template <typename Known>
__device__ __forceinline__ void init_stage(const Params& p, const Ring& ring) {
  ring.has_weights().init(!kHasWgmma ? kWarpSize : 1 + !Known::kIsPlain * kWarpSize);
  ring.has_x().init(p.gathers() ? kGatherThreads<Known> : 1 + Known::kHasFp8Inputs * kWarpSize);
  ring.empty().init(p.multiplying_warps() * (kArrivingLanes + p.tiling.partners - 1));
}

#endif

}  // namespace gemm
}  // namespace corex
