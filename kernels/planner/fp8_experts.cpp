// Plans the narrow FP8 experts of many tokens.
#include "moe/fp8_experts.h"

#include "moe/router.h"
#include "planner/operands.h"

namespace corex {

using namespace fp8_experts;

bool has_fp8_experts(const FusedMoeArgs& a, const Chip& chip) {
  const auto has_blocks = [](const Weight& weight, int most_steps) {
    return weight.format() == Format::fp8 && weight.group_shift == kFp8BlockShift &&
           weight.row_shift == kFp8BlockShift && weight.columns() % kTile == 0 &&
           weight.columns() <= most_steps * kTile;
  };
  const auto suits = [&](const Weight& w13, const Weight& w2) {
    return has_blocks(w13, kMostUpSteps) && has_blocks(w2, kMostDownSteps);
  };
  const int64_t shared_bytes = kSharedBytes + (a.w13.matrices() + 1) * 2 * sizeof(int);
  const int64_t x_bytes =
      a.x.size[0] * larger<int64_t>(a.x.size[1], a.top_k * kMostDownSteps * kTile);
  return x_bytes <= INT32_MAX && chip.has_wgmma && shared_bytes <= chip.shared_bytes_per_block &&
         a.fp8_inputs && !a.invariant && a.top_k <= kRouterSlots && suits(a.w13, a.w2) &&
         (!a.shared_w2 || suits(a.shared_w13, a.shared_w2));
}

Fp8ExpertsPlan plan_fp8_experts(const FusedMoeArgs& a, const View& sizes, const Chip& chip) {
  const int64_t tokens = a.x.size[0], hidden_tiles = a.x.size[1] / kTile;
  Fp8ExpertsPlan plan{};
  gemm::Tiling& tiling = plan.tiling;
  tiling.sizes = sizes.row(), tiling.groups = a.w13.matrices(), tiling.most_rows = kMostRows;
  tiling.rows = tokens * a.top_k, tiling.plain_rows = a.shared_w2 ? tokens : 0;
  tiling.partners = 1;
  tiling.plain_shares = tiling.shares(tiling.plain_rows);
  const Tuning& tuning = tuning_for(chip);
  const int64_t rows = tiling.rows / a.router.rows();
  plan.down_tiles = rows < tuning.fewest_middling_expert_rows ? kMostDownTiles / 4
                    : rows < tuning.fewest_long_expert_rows   ? kMostDownTiles / 2
                                                              : kMostDownTiles;
  int (&columns)[gemm::kProducts] = tiling.columns;
  columns[0] = a.w2.columns() / kTile, columns[1] = a.shared_w2.columns() / kTile;
  columns[2] = columns[3] = ceil_div(hidden_tiles, plan.down_tiles);

  // Down stays four rounds of gate and up behind: those are drawn early, and reported late.
  const int workers = chip.multiprocessors;
  tiling.lead = 4 * workers / columns[0];
  const int64_t jobs = int64_t{tiling.most_grouped_shares()} * (columns[0] + columns[2]) +
                       int64_t{tiling.plain_shares} * (columns[1] + columns[3]);
  plan.blocks = smaller<int64_t>(jobs, workers);
  return plan;
}

}  // namespace corex
