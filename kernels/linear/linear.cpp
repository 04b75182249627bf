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

}  // namespace

void linear(const LinearArgs& a, const Target& device) {
  if (a.x.size[0] == 0 || launch_planned(a, device)) return;
  if (a.norm.weight) {
    if (norm_and_project_in_fp8(a, device)) return;
    rms_norm(a.norm.args(a.x, a.normed), device);
    return linear(a.after_norm(), device);
  }
  for (int i = 0; i < a.count; ++i) project(a.x, a.projections[i], device);
}

}  // namespace corex
