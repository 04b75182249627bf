#include "linear/linear.h"

#include "common/tasks.h"
#include "linear/grouped_gemm.h"

namespace corex {
namespace {

void project(const View& x, const Projection& p, const Target& device) {
  if (project_in_vectors(x, p, device)) return;
  const int64_t tokens = x.size[0], outputs = p.out.size[1];
  const Weight weight = p.weight.as_stack();
  // Tokens vary fastest, so that a weight row comes from memory once.
  const Tasks tasks{tokens * outputs, x.size[1], 0, true};
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        const int64_t token = task % tokens, column = task / tokens;
        float value = weight.row(0, column).dot(team, x.row(token));
        if (p.gated) value = silu(value) * weight.row(0, outputs + column).dot(team, x.row(token));
        if (p.bias) value += p.bias.row()[column];
        if (team.lane == 0) p.out.row(token).set(column, value);
      });
}

// The weight stream makes a pass for each 16 tokens, and slows from 5 on. The GEMM makes one, but
// in tiles so large that it fills the chip only if there are many.
bool multiply_in_tiles(const LinearArgs& a, const Target& device) {
  // Measured on an H100. The outputs are counted over all the passes.
  constexpr int kFewestTiledTokens = 5, kFewestTiledOutputs = 8192, kFewestInvariantOutputs = 2048;
  const bool gated = a.projections[0].gated;
  if (a.norm.weight || a.count > 2) return false;
  // With plain weights, a library's GEMM serves gated projections of many tokens.
  const bool is_plain = a.projections[0].weight.format() == Format::plain;
  if (!a.invariant && ((gated && is_plain) || a.x.size[0] < kFewestTiledTokens)) return false;
  Product products[2];
  int64_t outputs = 0;
  for (int i = 0; i < a.count; ++i) {
    const Projection& p = a.projections[i];
    if (p.gated != gated || p.bias) return false;
    products[i] = {a.x, p.weight.as_stack(), p.out};
    outputs += p.out.size[1];
  }
  const bool is_wide = a.invariant ? outputs >= kFewestInvariantOutputs
                                   : ceil_div(a.x.size[0], 16) * outputs >= kFewestTiledOutputs ||
                                         (!is_plain && a.x.size[0] > 16);
  GroupedGemmArgs args{{products[0], products[1]}, {}, gated};
  args.reads_early = a.static_weights;
  args.invariant = a.invariant;
  args.fp8_inputs = a.fp8_inputs && !a.invariant;
  if (!is_wide || !grouped_gemm_takes(args, device)) return false;
  grouped_gemm(args, device);
  return true;
}

}  // namespace

void linear(const LinearArgs& a, const Target& device) {
  if (a.x.size[0] == 0 || multiply_in_tiles(a, device)) return;
  if (linear_in_slabs(a, device) || linear_streamed(a, device)) return;
  if (a.norm.weight) {
    rms_norm(a.norm.args(a.x, a.normed), device);
    LinearArgs rest = a;
    rest.x = a.normed;
    rest.norm = {};
    return linear(rest, device);
  }
  for (int i = 0; i < a.count; ++i) project(a.x, a.projections[i], device);
}

}  // namespace corex
