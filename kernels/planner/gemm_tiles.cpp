// Cuts a grouped GEMM into tiles, and lays out its stages.
#include "planner/gemm_tiles.h"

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

}  // namespace

bool lay_out(GemmConfig& c, const GroupedGemmArgs& a, int bands, int boxes, const Chip& chip) {
  constexpr int kAlignment = 1024;
  const int rows = c.tiling.most_rows = bands * kBandRows;
  c.boxes = boxes;
  c.method.is_short = chip.has_wgmma && !c.method.is_tall && bands <= kShortBands;
  c.stage_bytes = 0;
  // mma reads no more than eight rows of so few.
  const int panel_bytes = (c.tiling.rows <= 8 && !c.method.has_fp8_inputs ? 8 : rows) * kStepBytes;
  for (int i = 0; i < kProducts; ++i) {
    const Product& product = a.product(i);
    if (!product.weight) continue;
    const Method method = product.method(c.method.is_short);
    c.tiling.columns[i] = ceil_div(product.out.size[1], a.tile_outputs(i, c));
    c.tiling.steps[i] = ceil_div(product.weight.row_bytes(), method.step_bytes());
    const int x_at = c.tile_rows() * method.step_bytes();
    c.layouts[i] = {x_at, panel_bytes, x_at + method.panels() * panel_bytes, 0};
    const int groups = larger(method.step_elements() >> product.weight.group_shift, 1);
    c.layouts[i].row_scales_at = c.layouts[i].scales_at +
                                 groups * traits_of(method.format).group_bytes +
                                 method.has_fp8_inputs * rows * sizeof(float);
    const bool has_row_scales = product.weight.row_scales().data;
    const int end = c.layouts[i].row_scales_at + has_row_scales * kTileRows * sizeof(float);
    c.stage_bytes = larger<int>(c.stage_bytes, ceil_div(end, kAlignment) * kAlignment);
  }
  const int room =
      chip.shared_bytes_per_block - kTailBytes - c.outbox_bytes - c.tiling.table_bytes();
  c.stages = smaller(room / c.stage_bytes, +kMaxStages);
  return c.stages >= 2;
}

GemmConfig plan_gemm(const GroupedGemmArgs& a, const Chip& chip, const Clusters& clusters) {
  const Product &grouped = a.first.grouped, &plain = a.first.plain;
  GemmConfig c{};
  c.method = method_of(a);
  c.tiling.sizes = a.sizes.row(), c.tiling.groups = grouped.weight.matrices();
  c.tiling.rows = grouped.out.size[0], c.tiling.plain_rows = plain.out.size[0];
  c.tiling.partners = 1;
  a.sizes ? plan_groups(c, a, chip) : plan_dense(c, a, chip, clusters);
  const auto steps_of = [&](int bytes) { return smaller(bytes / c.layouts[0].x_at, c.stages); };
  const Tuning& tuning = tuning_for(chip);
  // Whole tiles of a projection may leave memory to a few blocks, which the limit would slow.
  c.window = a.sizes || c.order.span ? steps_of(tuning.bytes_in_flight) : c.stages;
  c.first_window = a.reads_early ? steps_of(tuning.first_bytes_in_flight) : c.window;
  return c;
}

}  // namespace corex
