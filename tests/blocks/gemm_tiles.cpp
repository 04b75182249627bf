// Plans the dense GEMMs that stdin describes, walks their blocks, and prints what is wrong.
#include <iostream>
#include <map>
#include <set>

#include "planner/operands.h"

using namespace corex;
using namespace corex::gemm;

Weight weight_of(Format format, int64_t rows, int64_t columns, int group_shift) {
  const FormatTraits traits = traits_of(format);
  const DType type = format == Format::plain ? DType::bf16 : traits.dtype;
  return {dense_view(type, {1, rows, columns >> traits.is_packed}), {}, {}, group_shift, format};
}

const char* fault_of(const GemmConfig& c, const GroupedGemmArgs& a, const Chip& chip) {
  if (c.blocks < 1 || c.blocks > chip.multiprocessors) return "blocks";
  if (c.stages < 2 || c.shared_bytes() > chip.shared_bytes_per_block) return "stages";
  if (smaller(c.window, c.first_window) < 1 || larger(c.window, c.first_window) > c.stages)
    return "window";
  if (c.takes_turns && (c.stages % 2 || c.stages < 4)) return "stages of turns";
  const int cuts = c.order.cuts, partners = c.tiling.partners;
  if (a.invariant && (c.takes_turns || c.split_tiles() || cuts > 1)) return "invariance";
  if (c.blocks % c.cluster_blocks() || (cuts > 1 && partners > 1)) return "clusters";
  if (c.split_tiles() && (c.cluster_blocks() > 1 || c.method.is_tall)) return "spans";
  if (cuts > 1 && c.tiling.most_rows * sums_pitch(c.tile_rows()) * 4 > c.stages * c.stage_bytes)
    return "no room for the sums";
  std::map<std::tuple<int, int, int>, std::map<int, int>> pieces;
  std::set<int> partials;
  for (int block = 0; block < c.blocks; ++block) {
    Tile tile;
    for (int turn = 0, taken = 0;
         c.order.find(c.tiling, (block + turn * c.blocks) / partners, block, taken, tile); ++turn) {
      const int first = tile.column * a.tile_outputs(tile.product, c);
      const bool is_spare = tile.rows == 0 || first >= a.product(tile.product).out.size[1];
      if (is_spare && block % partners == 1) continue;
      if (tile.rows > c.tiling.most_rows) return "too tall a tile";
      if (cuts > 1 && turn > 0) return "a second tile of a cluster";
      if (tile.rows < 1 || tile.steps < 1) return "an empty tile";
      if (c.takes_turns && (turn > 0 || tile.steps < 2)) return "turns";
      if (!pieces[{tile.product, tile.first_row, tile.column}]
               .emplace(tile.first_step, tile.steps)
               .second)
        return "a step twice";
      if ((tile.partial >= 0) != (cuts == 1 && tile.steps < c.tiling.steps[tile.product]))
        return "partial";
      if (tile.partial >= c.blocks + c.split_tiles()) return "a partial outside the scratch";
      if (tile.partial >= 0 && !partials.insert(tile.partial).second) return "a partial twice";
    }
  }
  for (int product = 0; product < 2; ++product) {
    const int64_t outputs = a.product(product).out.size[1];
    for (int row = 0; outputs && row < c.tiling.rows; row += c.order.share_rows[product]) {
      for (int column = 0; column * (a.gated ? 1 : c.boxes) * c.method.box_rows() < outputs;
           ++column) {
        int next = 0;
        for (const auto& [first, steps] : pieces[{product, row, column}]) {
          if (first != next) return "a gap";
          next += steps;
        }
        const int bytes = a.product(product).method(c.method.is_short).step_bytes();
        if (next != ceil_div(a.product(product).weight.row_bytes(), bytes)) return "steps";
        pieces.erase({product, row, column});
      }
    }
  }
  return pieces.empty() ? "" : "a tile too many";
}

int main() {
  Chip chip{};
  std::string name;
  int64_t tokens, outputs, columns, second, shift;
  bool gated, invariant, in_fp8;
  while (std::cin >> chip.code_arch >> chip.multiprocessors >> chip.shared_bytes_per_block >>
         name >> shift >> in_fp8 >> tokens >> outputs >> columns >> second >> gated >> invariant) {
    chip.has_wgmma = chip.code_arch == 90;
    const auto product = [&](Format format, int64_t count) {
      return Product{dense_view(DType::bf16, {tokens, columns}),
                     weight_of(format, count << gated, columns, shift),
                     dense_view(DType::bf16, {tokens, count})};
    };
    GroupedGemmArgs a{{product(*format_named(name), outputs)}, {}, gated};
    if (second) a.first.plain = product(Format::plain, second);
    if (in_fp8) a.first.grouped.x_scales = dense_view(DType::f32, {tokens});
    a.invariant = invariant, a.reads_early = true;
    // As if the multiprocessors came in groups of 16. The driver counts all of a card's, also where
    // COREX_MULTIPROCESSORS allows fewer.
    Clusters clusters;
    const int all = chip.multiprocessors < 78 ? 132 : chip.multiprocessors;
    for (int blocks = 2; chip.has_wgmma && blocks <= kMostClusterBlocks; ++blocks)
      clusters.of[blocks] = all / 16 * (16 / blocks) + all % 16 / blocks;
    const GemmConfig c = plan_gemm(a, chip, clusters);
    for (const int count : {c.split_tiles(), int{c.takes_turns}, c.blocks, c.order.cuts,
                            c.tiling.partners, int{c.method.is_tall}, c.outbox_bytes})
      std::cout << count << ' ';
    std::cout << fault_of(c, a, chip) << std::endl;
  }
}
