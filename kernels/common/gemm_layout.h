// The grouped GEMM's sizes, its tiles, and how a block lays out its shared memory.
#pragma once

#include "common/weight.h"

namespace corex {
namespace gemm {

constexpr int kBandRows = 16;  // a tile multiplies this many rows of x at a time
constexpr int kBoxRows = 128, kTileRows = 2 * kBoxRows;  // of the weights
constexpr int kMultiplyingWarps = 8, kStepBytes = 128, kMaxStages = 12;
constexpr int kTailBytes = 5504;  // of shared memory, after the stages and before any table

constexpr int kShortBands = 4, kTallBands = 16, kFewestTallBands = 3;
constexpr int kProducts = 4;  // numbered 2 · is_second + is_plain

// How weights meet x: as they are, widened to x's format in registers, or both in FP8.
struct Method {
  Format format = Format::plain;
  bool has_fp8_inputs = false;
  // Hopper's kernel for tiles of up to kShortBands. It leaves registers for its neighbours' blocks,
  // and has room for whole lines of any weights, which memory serves faster than half lines.
  bool is_short = false;
  // Hopper's kernel for a projection's tiles of half the weight rows, by up to kTallBands.
  bool is_tall = false;

  COREX_INLINE constexpr int box_rows() const { return is_tall ? kBoxRows / 2 : kBoxRows; }
  constexpr bool widens() const { return format != Format::plain && !has_fp8_inputs; }
  constexpr int ratio() const { return widens() ? traits_of(format).input_ratio : 1; }
  constexpr int panels() const { return is_short || ratio() < 2 ? ratio() : 2; }  // of x, in a step
  constexpr int step_bytes() const { return panels() * kStepBytes / ratio(); }  // of a weight's row
  constexpr int step_elements() const { return panels() * kStepBytes / (has_fp8_inputs ? 1 : 2); }

  // As many as leave registers for the rest.
  constexpr int most_bands(bool has_wgmma) const {
    return is_tall ? kTallBands : is_short ? kShortBands : !has_wgmma ? 6 : widens() ? 8 : 10;
  }
};

// Of a tile's sums in shared memory, in floats from one row of x to the next.
COREX_INLINE constexpr int sums_pitch(int weight_rows) { return weight_rows + 4; }

// A stage holds a step of one or two boxes of weight rows, then of the rows of x, then any scales.
struct StageLayout {
  int x_at, panel_bytes, scales_at, row_scales_at;
};

struct alignas(16) Tile {
  int steps;  // 0: there are no more tiles
  int product;
  int first_row, rows;  // this block's part of a share, which may be empty
  int group, column, first_step;
  int share;    // counted over the plain product and then all groups
  int partial;  // where its sums go, if other blocks take the other steps; else negative
  bool is_whole_group;

  COREX_INLINE bool is_second() const { return product >= 2; }
  COREX_INLINE bool is_plain() const { return product % 2; }
};

struct Tiling {
  Row sizes;  // no data: a dense product, or two of the same rows
  int groups, rows, plain_rows, plain_shares;
  int columns[kProducts], steps[kProducts];
  int most_rows;  // of a block's part of a share, a multiple of kBandRows
  int partners;   // how many blocks divide a share: 1, or a cluster of 2
  int lead;       // how many shares the first products stay ahead of the second

  COREX_INLINE int shares(int count) const {
    const uint32_t each = partners * most_rows;
    return static_cast<uint32_t>(count) <= each ? count > 0 : (count + each - 1) / each;
  }
  int most_grouped_shares() const { return rows / (partners * most_rows) + smaller(groups, rows); }
  int table_bytes() const { return sizes.data ? (groups + 1) * 2 * sizeof(int) : 0; }
};

// The order of a dense launch's tiles. The first are dealt out whole. The steps of the rest are one
// sequence, of which each block takes an equal span (stream-K).
struct DenseOrder {
  // Of each product. A pair of blocks has one number, and takes two shares or two columns.
  int shares[2], share_rows[2], columns[2];
  bool pairs_share_x;
  int stripe;              // its shares take each column together, so that L2 serves the weights
  int first_tiles, tiles;  // of the first product, and of both
  int whole_tiles, span;
  int cuts;  // if over 1, a cluster of so many blocks takes each tile, and divides its steps

  COREX_INLINE int first_split_tiles() const { return larger(first_tiles - whole_tiles, 0); }

  COREX_INLINE int steps_before(const Tiling& tiling, int number) const {
    const int split = number - whole_tiles, firsts = smaller(split, first_split_tiles());
    return firsts * tiling.steps[0] + (split - firsts) * tiling.steps[1];
  }

  COREX_INLINE int tile_with_step(const Tiling& tiling, uint32_t step) const {
    const uint32_t firsts = first_split_tiles() * tiling.steps[0];
    return whole_tiles + (step < firsts ? step / tiling.steps[0]
                                        : first_split_tiles() + (step - firsts) / tiling.steps[1]);
  }

  COREX_INLINE int partial_of(int block, int number) const { return block + number - whole_tiles; }

  COREX_INLINE Tile tile(const Tiling& tiling, uint32_t number, int partner = 0) const {
    Tile tile{};
    tile.product = number >= static_cast<uint32_t>(first_tiles);
    if (tile.is_plain()) number -= first_tiles;
    const uint32_t count = shares[tile.product], most_rows = share_rows[tile.product];
    tile.column = number, tile.is_whole_group = count == 1;
    if (count > 1) {
      const uint32_t width = columns[tile.product];
      const uint32_t before = number / (stripe * width) * stripe;
      const uint32_t height = smaller<uint32_t>(stripe, count - before);
      number -= before * width;
      tile.column = number / height;
      tile.share = before + number % height;
    }
    if (pairs_share_x) {
      tile.column = tile.column * 2 + partner;
    } else {
      tile.share = tile.share * tiling.partners + partner;
    }
    tile.first_row = smaller<int>(tile.share * most_rows, tiling.rows);
    tile.rows = smaller<int>(most_rows, tiling.rows - tile.first_row);
    tile.steps = tiling.steps[tile.product];
    tile.partial = -1;
    return tile;
  }

  // A block's tile of this number, or else the next of its span, of which it has `taken` steps.
  COREX_INLINE bool find(const Tiling& tiling, int number, int block, int& taken,
                         Tile& found) const {
    const uint32_t cut = cuts > 1 ? static_cast<uint32_t>(block) % cuts : 0;
    if (cuts > 1) number = static_cast<uint32_t>(number) / cuts;
    const bool is_whole = number < whole_tiles;
    const int at = block * span + taken;
    if (!is_whole) {
      if (taken == span || at >= steps_before(tiling, tiles)) return false;
      number = tile_with_step(tiling, at);
    }
    found = tile(tiling, number, block & (tiling.partners - 1));
    if (cuts > 1) {
      found.first_step = found.steps * cut / cuts;
      found.steps = found.steps * (cut + 1) / cuts - found.first_step;
    }
    if (is_whole) return true;
    found.first_step = at - steps_before(tiling, number);
    const int steps = smaller(found.steps - found.first_step, span - taken);
    if (steps < found.steps) found.partial = partial_of(block, number);
    taken += found.steps = steps;
    return true;
  }
};

}  // namespace gemm

struct GemmConfig {
  gemm::Method method;
  gemm::Tiling tiling;
  gemm::DenseOrder order;
  gemm::StageLayout layouts[gemm::kProducts];
  int boxes;          // of weights in a stage, and as many warpgroups multiply
  bool takes_turns;   // with one box and one tile a block, two do: each every other step
  bool is_staggered;  // in tall FP8 tiles: one warpgroup starts each step after the other
  int blocks, stages, stage_bytes;
  int outbox_bytes;  // after the stages. If any, a tile's results wait there for TMA
  // Steps of weights that may be on their way: until earlier kernels end, and then. Memory serves
  // a multiprocessor in order, so more would delay its other loads.
  int first_window, window;

  COREX_INLINE int tile_rows() const { return boxes * method.box_rows(); }  // of the weights
  COREX_INLINE int cluster_blocks() const { return larger(tiling.partners, order.cuts); }
  int split_tiles() const { return order.tiles - order.whole_tiles; }
  int shared_bytes() const {
    return stages * stage_bytes + outbox_bytes + gemm::kTailBytes + tiling.table_bytes();
  }
};

}  // namespace corex
