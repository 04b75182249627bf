// Cuts a grouped GEMM into tiles, and lays out its stages.
#include <cmath>

#include "planner/operands.h"

namespace corex {
namespace {

using namespace gemm;

// Of the products that are not plain, which all have the same.
Method method_of(const GroupedGemmArgs& a) {
  for (int i = 0; i < kProducts; ++i) {
    if (const Method method = a.product(i).method(false); method.format != Format::plain)
      return method;
  }
  return {};
}

// Gives `c` its tiles' size, and all that follows from that. False if two stages do not fit.
bool lay_out(GemmConfig& c, const GroupedGemmArgs& a, int bands, int boxes, const Chip& chip) {
  constexpr int kAlignment = 1024;
  const int rows = c.tiling.most_rows = bands * kBandRows;
  c.boxes = boxes;
  c.method.is_short = chip.has_wgmma && bands <= kShortBands;
  c.stage_bytes = 0;
  // mma reads no more than eight rows of so few.
  const int panel_bytes = (c.tiling.rows <= 8 && !c.method.has_fp8_inputs ? 8 : rows) * kStepBytes;
  for (int i = 0; i < kProducts; ++i) {
    const Product& product = a.product(i);
    if (!product.weight) continue;
    const Method method = product.method(c.method.is_short);
    c.tiling.columns[i] = ceil_div(product.out.size[1], a.tile_outputs(i, boxes));
    c.tiling.steps[i] = ceil_div(product.weight.row_bytes(), method.step_bytes());
    const int x_at = boxes * kBoxRows * method.step_bytes();
    c.layouts[i] = {x_at, panel_bytes, x_at + method.panels() * panel_bytes, 0};
    const int groups = larger(method.step_elements() >> product.weight.group_shift, 1);
    c.layouts[i].row_scales_at = c.layouts[i].scales_at +
                                 groups * traits_of(method.format).group_bytes +
                                 method.has_fp8_inputs * rows * sizeof(float);
    const bool has_row_scales = product.weight.row_scales().data;
    const int end = c.layouts[i].row_scales_at + has_row_scales * kTileRows * sizeof(float);
    c.stage_bytes = larger<int>(c.stage_bytes, ceil_div(end, kAlignment) * kAlignment);
  }
  const int room = chip.shared_bytes_per_block - kTailBytes - c.tiling.table_bytes();
  c.stages = smaller(room / c.stage_bytes, +kMaxStages);
  return c.stages >= 2;
}

void plan_groups(GemmConfig& c, const GroupedGemmArgs& a, const Chip& chip) {
  Tiling& tiling = c.tiling;
  int most = c.method.most_bands(chip.has_wgmma);
  while (!lay_out(c, a, most, 2, chip) && most > 1) --most;
  // Short tiles leave room for more stages, and spread a small product over more multiprocessors.
  const int (&columns)[kProducts] = tiling.columns;
  const int64_t work = int64_t{tiling.rows} * columns[0] + int64_t{tiling.plain_rows} * columns[1];
  const int64_t rows = smaller<int64_t>(ceil_div(work, chip.multiprocessors),
                                        ceil_div(int64_t{4} * tiling.rows, tiling.groups));
  const int64_t bands = larger<int64_t>(ceil_div(rows, kBandRows), 2);
  lay_out(c, a, smaller<int64_t>(bands, most), 2, chip);

  // Where L2 would be the limit, pairs halve the reads of the weights.
  const bool has_long_groups = bands >= most && tiling.rows / tiling.groups >= tiling.most_rows;
  if (chip.has_wgmma && has_long_groups && !c.method.is_short && !c.method.widens())
    tiling.partners = 2;
  tiling.plain_shares = tiling.shares(tiling.plain_rows);

  // While one tile of the first product runs, the other blocks must find work that is ready.
  const int workers = chip.multiprocessors / tiling.partners;
  const int64_t second_work = a.second.grouped.x.size[1] * columns[2];
  const int64_t ahead = a.first.grouped.x.size[1] * workers * 3 / 2;
  tiling.lead = second_work ? smaller<int64_t>(ahead / second_work + 1, INT32_MAX) : 0;

  const int64_t tiles = int64_t{tiling.most_grouped_shares()} * (columns[0] + columns[2]) +
                        int64_t{tiling.plain_shares} * (columns[1] + columns[3]);
  c.blocks = smaller<int64_t>(tiles, workers) * tiling.partners;
}

// Deals out a dense launch's first `whole` tiles, and the steps of the rest in spans.
void deal(GemmConfig& c, const GroupedGemmArgs& a, int whole, int least_span, const Chip& chip) {
  const int (&steps)[kProducts] = c.tiling.steps;
  DenseOrder& order = c.order;
  order.whole_tiles = whole;
  const int rest = order.steps_before(c.tiling, order.tiles);
  order.span = rest ? larger<int>(ceil_div(rest, chip.multiprocessors), least_span) : 0;
  c.blocks =
      larger<int>(smaller(whole, chip.multiprocessors), rest ? ceil_div(rest, order.span) : 0);

  // Each warpgroup needs a step of the block's one tile, and two stages of its own.
  const bool has_one_tile =
      rest ? whole == 0 && order.span > 1 && steps[0] % order.span + steps[1] % order.span == 0
           : whole <= c.blocks && steps[0] > 1 && steps[1] != 1;
  c.takes_turns =
      c.boxes == 1 && has_one_tile && c.stages >= 4 && !a.invariant && !c.method.has_fp8_inputs;
}

float time_of(const GemmConfig& c, const GroupedGemmArgs& a, const Chip& chip) {
  const GemmCosts& costs = tuning_for(chip).costs;
  const DenseOrder& order = c.order;
  const int rows = smaller(c.tiling.most_rows, c.tiling.rows);
  const float share = c.boxes == 2 ? 1 : c.takes_turns ? 0.5f : costs.lone_warpgroup;
  float tile_time[2] = {}, tile_bytes[2] = {}, bytes = 0;
  for (int i = 0; i < 2 && a.product(i).weight; ++i) {
    const Weight& weight = a.product(i).weight;
    const Method method = a.product(i).method(c.method.is_short);
    const float widening = method.widens() ? traits_of(method.format).widening_time : 0;
    const float products =
        (costs.product * c.tiling.most_rows + widening) * method.panels() * share;
    const float fetch = (c.layouts[i].x_at + method.panels() * rows * kStepBytes) / costs.fetch;
    tile_time[i] = c.tiling.steps[i] * std::hypot(products, fetch, costs.step);
    tile_bytes[i] = smaller<int64_t>(weight.rows(), c.boxes * kBoxRows) * weight.row_bytes();
    bytes += weight.rows() * weight.row_bytes();
  }
  const float ending = costs.tile + costs.stored_row * rows;
  float busiest = ceil_div(order.whole_tiles, chip.multiprocessors) * (tile_time[0] + ending);
  float memory = bytes / costs.memory, sum = 0;
  if (order.whole_tiles > order.first_tiles) {
    busiest += larger(tile_time[1] - tile_time[0], 0.0f);
    memory += larger(tile_bytes[1] - tile_bytes[0], 0.0f) / costs.overload;
  }
  if (order.span) {
    const int spans = ceil_div(order.steps_before(c.tiling, order.tiles), order.span);
    const float straddled = c.tiling.steps[0] % order.span ? order.tiles - order.whole_tiles : 0;
    busiest += tile_time[0] * order.span / c.tiling.steps[0] + ending * (1 + straddled / spans);
    memory *=
        1 + costs.rereading * straddled / order.tiles * (smaller(order.shares, order.stripe) - 1);
    sum = costs.sum +
          (spans + straddled) * rows * c.boxes * kBoxRows * sizeof(float) / costs.partials;
  }
  return std::hypot(busiest, memory) + sum;
}

// Tries each size of tile: whole, with the last one or two rounds in spans, and with the last
// round's tiles cut evenly.
void plan_dense(GemmConfig& best, const GroupedGemmArgs& a, const Chip& chip) {
  const Tuning& tuning = tuning_for(chip);
  GemmConfig c = best;
  DenseOrder& order = c.order;
  float least = INFINITY;
  const auto consider = [&](int whole, int cuts) {
    deal(c, a, whole, ceil_div(c.tiling.steps[0], cuts), chip);
    if (const float time = time_of(c, a, chip); time < least) best = c, least = time;
  };
  const int all_bands = ceil_div(c.tiling.rows, kBandRows);
  for (int bands = smaller(c.method.most_bands(chip.has_wgmma), all_bands); bands >= 1; --bands) {
    for (int boxes = 2; boxes >= 1 + a.gated; --boxes) {
      if (!lay_out(c, a, bands, boxes, chip)) continue;
      order.shares = c.tiling.shares(c.tiling.rows);
      const int stripes = ceil_div(c.tiling.rows, tuning.stripe_rows);
      order.stripe = ceil_div(order.shares, stripes);
      const int64_t columns = c.tiling.columns[0] + c.tiling.columns[1];
      if (order.shares * columns > INT32_MAX / 2) continue;
      order.first_tiles = order.shares * c.tiling.columns[0];
      order.tiles = order.shares * columns;
      consider(order.tiles, 1);
      const int left = order.tiles % chip.multiprocessors, whole = order.tiles - left;
      if (a.invariant || left == 0) continue;
      consider(whole, tuning.most_partials);
      if (whole > 0) consider(whole - chip.multiprocessors, 1);
      int cuts = smaller(chip.multiprocessors / left, tuning.most_partials);
      while (c.tiling.steps[0] % cuts != 0) --cuts;
      for (const int even : {cuts, cuts / 2}) {
        if (even > 1) consider(whole, even);
      }
    }
  }
  if (best.takes_turns) best.stages &= ~1;
}

}  // namespace

GemmConfig plan_gemm(const GroupedGemmArgs& a, const Chip& chip) {
  const Product &grouped = a.first.grouped, &plain = a.first.plain;
  GemmConfig c{};
  c.method = method_of(a);
  c.tiling.sizes = a.sizes.row(), c.tiling.groups = grouped.weight.matrices();
  c.tiling.rows = grouped.out.size[0], c.tiling.plain_rows = plain.out.size[0];
  c.tiling.partners = 1;
  a.sizes ? plan_groups(c, a, chip) : plan_dense(c, a, chip);
  const auto steps_of = [&](int bytes) { return smaller(bytes / c.layouts[0].x_at, c.stages); };
  const Tuning& tuning = tuning_for(chip);
  c.window = steps_of(tuning.bytes_in_flight);
  c.first_window = a.reads_early ? steps_of(tuning.first_bytes_in_flight) : c.window;
  return c;
}

}  // namespace corex
