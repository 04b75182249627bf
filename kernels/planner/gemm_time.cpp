// A model of a projection's time in the GEMM.
#include <cmath>

#include "planner/gemm_tiles.h"

namespace corex {
namespace {

using namespace gemm;

// About the largest, and more where others come close.
template <typename... Times>
float slowest(Times... times) {
  return std::cbrt(((times * times * times) + ...));
}

float step_time(const GemmConfig& c, const Product& product, int rows, const GemmCosts& costs) {
  const Method method = product.method(c.method.is_short);
  const StepCosts& of = method.has_fp8_inputs ? costs.in_fp8
                        : method.widens()     ? costs.widened
                                              : costs.plain;
  const bool is_tall = c.method.is_tall, is_paired = c.tiling.partners > 1;
  const bool uses_mma = rows <= 2 * kBandRows && !is_tall && !method.has_fp8_inputs;
  const float panels = method.panels() * (is_tall ? 0.5f : 1);
  const float widening = method.widens() ? traits_of(method.format).widening_time : 0;
  const float own = panels * rows * (uses_mma ? costs.mma_row : of.row);
  const float products = own * (c.takes_turns ? 1 : c.boxes) * (is_tall ? of.tall : 1);
  const float wait = uses_mma ? costs.mma_wait : is_tall ? of.tall_wait : of.wait;
  const float chain = own * of.chain + panels * widening * costs.widening + wait;
  const float weights = smaller<int64_t>(product.weight.rows(), c.tile_rows());
  const float bytes = weights * method.step_bytes() + method.panels() * rows * kStepBytes;
  const float fetch = bytes * (1 / costs.fetch + c.blocks / costs.l2);
  return slowest(products, chain / (1 + c.takes_turns), fetch, costs.step) *
         (is_paired ? costs.paired : 1);
}

}  // namespace

float time_of(const GemmConfig& c, const GroupedGemmArgs& a, const Chip& chip,
              const GemmCosts& costs) {
  const DenseOrder& order = c.order;
  const int workers = c.blocks / c.cluster_blocks();
  const float rows = smaller(c.tiling.most_rows, c.tiling.rows);
  float steps[2] = {}, tile_bytes[2] = {}, bytes = 0;
  for (int i = 0; i < 2 && a.product(i).weight; ++i) {
    const Weight& weight = a.product(i).weight;
    const int share = ceil_div(smaller(order.share_rows[i], c.tiling.rows), 8) * 8;
    steps[i] = ceil_div(c.tiling.steps[i], order.cuts) * step_time(c, a.product(i), share, costs);
    tile_bytes[i] = smaller<int64_t>(weight.rows(), c.tile_rows()) * weight.row_bytes();
    bytes += weight.rows() * weight.row_bytes();
  }
  const float warp_rows = c.method.is_tall ? rows / 2 : rows;  // as if of two halves
  const float sums = rows * c.tile_rows() * sizeof(float);
  const float tile =
      steps[0] + costs.tile + warp_rows * (c.outbox_bytes ? costs.boxed_row : costs.stored_row);

  const int firsts = smaller(order.whole_tiles, order.first_tiles);
  float busiest = ceil_div(firsts, workers) * tile,
        memory = bytes * (1 / costs.memory + 1 / (costs.block_memory * c.blocks));
  float ending = warp_rows * (c.takes_turns ? costs.turns_row : costs.last_row) +
                 (c.outbox_bytes ? costs.outbox : 0);
  if (order.whole_tiles > firsts) {
    busiest = larger(busiest, (order.whole_tiles - 1) / workers * tile + steps[1] + costs.tile);
    memory += larger(tile_bytes[1] - tile_bytes[0], 0.0f) / order.cuts / costs.overload;
  }
  if (order.span) {
    const int spans = ceil_div(order.steps_before(c.tiling, order.tiles), order.span);
    const float straddled = c.tiling.steps[0] % order.span ? c.split_tiles() : 0;
    busiest +=
        steps[0] * order.span / c.tiling.steps[0] + (tile - steps[0]) * (1 + straddled / spans);
    const int rereaders = smaller(order.shares[0], order.stripe) - 1;
    memory *= 1 + costs.rereading * straddled / order.tiles * rereaders;
    ending += costs.sum + (spans + straddled) * sums / costs.partials +
              costs.straddling * straddled / spans;
  }
  // The busiest block gains some of what the others leave unused, in power and in L2.
  const float mean = c.tiling.rows / rows * c.tiling.columns[0] / chip.multiprocessors *
                     (tile + steps[0] * (order.cuts - 1));
  busiest += costs.sharing * (mean - busiest);
  if (order.cuts > 1) ending += costs.join + order.cuts * costs.cut + sums / costs.joined;
  if (c.tiling.partners > 1) ending += costs.pairing;
  ending += costs.crowding * c.blocks / chip.multiprocessors;
  if (!c.method.is_short) ending += costs.late_start;
  return slowest(busiest, memory) + costs.serial * smaller(busiest, memory) + ending;
}

}  // namespace corex
