#include "moe/experts.h"

#include "common/plan.h"
#include "common/tasks.h"

namespace corex {

void experts_up(const ExpertsUpArgs& a, const Target& device) {
  if (launch_planned(a, device)) return;
  if (a.logits) {
    topk_softmax({a.logits, a.weights, a.ids, a.renormalize, a.padding, a.own()}, device);
    ExpertsUpArgs routed = a;
    routed.logits = {};
    return experts_up(routed, device);
  }
  if (experts_up_in_vectors(a, device)) return;
  const int64_t slots = a.ids.size[1], outputs = a.out.size[2];
  const Tasks tasks{a.x.size[0] * slots * outputs, a.x.size[1], 0, true};
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        const int64_t column = task % outputs, slot = task / outputs % slots;
        const int64_t token = task / outputs / slots, id = a.ids.row(token).integer(slot);
        float value = result_without_expert(id);
        if (id >= 0 && id < a.w13.matrices()) {
          value = a.w13.row(id, column).dot(team, a.x.row(token));
          if (a.gated)
            value = silu(value) * a.w13.row(id, outputs + column).dot(team, a.x.row(token));
        }
        if (team.lane == 0) a.out.row(token, slot).set(column, value);
      });
}

void experts_down(const ExpertsDownArgs& a, const Target& device) {
  if (launch_planned(a, device) || experts_down_in_vectors(a, device)) return;
  const int64_t slots = a.ids.size[1], hidden = a.out.size[1];
  const Weight shared_w2 = a.shared.w2.as_stack();
  const Tasks tasks{a.out.size[0] * hidden, a.w2.columns(), 0, true};
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        const int64_t token = task / hidden, column = task % hidden;
        float total = 0;
        for (int64_t slot = 0; slot < slots; ++slot) {
          const int64_t id = a.ids.row(token).integer(slot);
          if (id < 0 || id >= a.w2.matrices()) {
            total += result_without_expert(id);
            continue;
          }
          const float product = a.w2.row(id, column).dot(team, a.activated.row(token, slot));
          total += route_term(product, a.weights.row(token)[slot], a.out.dtype);
        }
        if (a.shared.activated) {
          total += sigmoid(a.shared.gate.row(token)[0]) *
                   shared_w2.row(0, column).dot(team, a.shared.activated.row(token));
        }
        if (team.lane == 0) a.out.row(token).set(column, total);
      });
}

}  // namespace corex
