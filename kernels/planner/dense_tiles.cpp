// Chooses a projection's tiles, and how the blocks share them.
#include <cmath>

#include "planner/gemm_tiles.h"

namespace corex {
namespace {

using namespace gemm;

bool gives_floats(const GroupedGemmArgs& a) { return a.first.grouped.out.dtype == DType::f32; }

// Holds the quickest of the ways that it has been shown.
class Search {
 public:
  Search(GemmConfig& best, const GroupedGemmArgs& a, const Chip& chip, const Clusters& clusters)
      : best_(best), c_(best), a_(a), chip_(chip), clusters_(clusters), tuning_(tuning_for(chip)) {}

  void try_tiles(bool is_tall, int bands, int boxes, bool has_outbox) {
    c_.method.is_tall = is_tall;
    const int outputs = (a_.gated ? 1 : boxes) * c_.method.box_rows();
    // Each warpgroup sends whole panels.
    const bool suits_outbox = chip_.has_wgmma && bands > kShortBands && boxes == 2 &&
                              outputs >= kBoxRows && !gives_floats(a_);
    if (has_outbox && !suits_outbox) return;
    c_.outbox_bytes = has_outbox * bands * kBandRows * outputs * 2;
    if (!lay_out(c_, a_, bands, boxes, chip_) || ((is_tall || has_outbox) && c_.stages < 3)) return;
    if (!number_tiles(1, 1)) return;
    consider(c_.order.tiles, 1);
    if (!a_.invariant && !is_tall) try_spans();
    if (!a_.invariant && !has_outbox && !gives_floats(a_)) try_cuts();
    const bool has_pair = is_tall || c_.tiling.rows > c_.tiling.most_rows;
    if (!c_.method.is_short && boxes == 2 && has_pair && clusters_.of[2] && number_tiles(2, 1))
      consider(c_.order.tiles, 1);
  }

 private:
  // The last one or two rounds in equal spans, and the last round's tiles in equal parts.
  void try_spans() {
    const int blocks = chip_.multiprocessors;
    const int left = c_.order.tiles % blocks, whole = c_.order.tiles - left;
    if (left == 0) return;
    consider(whole, tuning_.most_partials);
    if (whole > 0) consider(whole - blocks, 1);
    int parts = smaller(blocks / left, tuning_.most_partials);
    while (c_.tiling.steps[0] % parts != 0) --parts;
    for (const int even : {parts, parts / 2}) {
      if (even > 1) consider(whole, even);
    }
  }

  // A cluster to each tile, if all are resident at once and the sums fit the stages.
  void try_cuts() {
    const int sums_bytes = c_.tiling.most_rows * sums_pitch(c_.tile_rows()) * sizeof(float);
    if (sums_bytes > (c_.stages & ~1) * c_.stage_bytes) return;
    for (int cuts = 2; cuts <= smaller(fewest_steps(), +kMostClusterBlocks); ++cuts) {
      if (clusters_.of[cuts] && number_tiles(1, cuts) && c_.order.tiles <= workers())
        consider(c_.order.tiles, 1);
    }
  }

  int fewest_steps() const {
    const int (&steps)[kProducts] = c_.tiling.steps;
    return steps[1] ? smaller(steps[0], steps[1]) : steps[0];
  }

  int workers() const {
    const int size = c_.cluster_blocks();
    const int most = chip_.multiprocessors / size;
    return size > 1 ? smaller(clusters_.of[size], most) : most;
  }

  // False if there are too many.
  bool number_tiles(int partners, int cuts) {
    Tiling& tiling = c_.tiling;
    DenseOrder& order = c_.order;
    tiling.partners = partners, order.cuts = cuts;
    order.pairs_share_x = partners > 1 && c_.method.is_tall;
    const int across = order.pairs_share_x ? 2 : 1;
    const auto count = [&](int product, int rows) {
      order.share_rows[product] = rows;
      order.shares[product] = ceil_div(tiling.rows, rows * partners / across);
      order.columns[product] = ceil_div(tiling.columns[product], across);
      return int64_t{order.shares[product]} * order.columns[product];
    };
    const int64_t first = count(0, tiling.most_rows);
    // A second weight is mostly a narrow plain one, with more steps than a quantized first. Its
    // tiles take fewer rows of x, as far as the last round has idle blocks.
    int64_t second = count(1, tiling.most_rows);
    if (second > 0 && first + second <= INT32_MAX / 16) {
      const int64_t room = ceil_div(first + second, workers()) * workers() - first;
      const int64_t shares = room / order.columns[1] * partners / across;
      second = count(1, ceil_div(ceil_div(tiling.rows, shares), kBandRows) * kBandRows);
    }
    order.stripe = ceil_div(order.shares[0], ceil_div(tiling.rows, tuning_.stripe_rows));
    order.first_tiles = first, order.tiles = first + second;
    return first + second <= INT32_MAX / 16;
  }

  // Deals out the first `whole` tiles, and the steps of the rest in spans.
  void consider(int whole, int most_parts) {
    const int (&steps)[kProducts] = c_.tiling.steps;
    DenseOrder& order = c_.order;
    order.whole_tiles = whole;
    const int rest = order.steps_before(c_.tiling, order.tiles);
    order.span = rest ? larger<int>(ceil_div(rest, workers()), ceil_div(steps[0], most_parts)) : 0;
    c_.blocks = c_.cluster_blocks() *
                larger<int>(smaller(whole, workers()), rest ? ceil_div(rest, order.span) : 0);

    // Each warpgroup needs a step of the block's one tile, and two stages of its own.
    const bool has_one_tile =
        rest ? whole == 0 && order.span > 1 && steps[0] % order.span + steps[1] % order.span == 0
             : whole <= workers() && fewest_steps() / order.cuts > 1;
    c_.takes_turns = c_.boxes == 1 && has_one_tile && c_.stages >= 4 && !a_.invariant &&
                     (chip_.has_wgmma || !c_.method.has_fp8_inputs);
    c_.is_staggered = c_.method.is_tall && c_.method.has_fp8_inputs && c_.boxes == 2;
    if (c_.method.is_tall && c_.boxes == 1 && !c_.takes_turns) return;
    const float time = time_of(c_, a_, chip_, tuning_.costs);
    if (time < least_) best_ = c_, least_ = time;
  }

  GemmConfig &best_, c_;
  const GroupedGemmArgs& a_;
  const Chip& chip_;
  const Clusters& clusters_;
  const Tuning& tuning_;
  float least_ = INFINITY;
};

bool has_tall_kernel(const GroupedGemmArgs& a, const Method& method, const Chip& chip) {
  // wgmma cannot take gate rows and up rows in turn from shared memory.
  const bool is_widened = a.product(0).method(false).widens() && !a.first.plain.weight;
  return chip.has_wgmma && (traits_of(method.format).is_packed || method.has_fp8_inputs) &&
         (!a.gated || is_widened) && !gives_floats(a);
}

}  // namespace

void plan_dense(GemmConfig& c, const GroupedGemmArgs& a, const Chip& chip,
                const Clusters& clusters) {
  const int all_bands = ceil_div(c.tiling.rows, kBandRows);
  const int most_bands = c.method.most_bands(chip.has_wgmma);
  const bool may_be_tall = has_tall_kernel(a, c.method, chip);
  Search search(c, a, chip, clusters);
  for (int bands = smaller(may_be_tall ? kTallBands : most_bands, all_bands); bands >= 1; --bands) {
    // With as many shares, fewer bands would do.
    if (bands > kFewestTallBands && ceil_div(all_bands, bands) == ceil_div(all_bands, bands - 1))
      continue;
    for (int boxes = 2; boxes >= 1 + a.gated; --boxes) {
      for (const bool has_outbox : {false, true}) {
        if (bands <= most_bands) search.try_tiles(false, bands, boxes, has_outbox);
        if (may_be_tall && bands >= kFewestTallBands)
          search.try_tiles(true, bands, boxes, has_outbox);
      }
    }
  }
  if (c.takes_turns) c.stages &= ~1;
}

}  // namespace corex
