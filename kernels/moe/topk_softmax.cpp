#include "moe/topk_softmax.h"

#include "common/tasks.h"

namespace corex {

void topk_softmax(const TopkSoftmaxArgs& a, const Target& device) {
  const int64_t experts = a.logits.size[1];
  const Tasks tasks{a.logits.size[0], experts, experts, true};
  for_each_task(
      device, tasks, COREX_TASK(int64_t token, const Team& team) {
        Pack* scores = reinterpret_cast<Pack*>(team.scratch) + team.lane;
        int count = 0;
        COREX_FOR_PACK(i, team, experts) scores[count++ * team.width] = a.logits.row(token).load(i);
        route_token(team, scores, count, team.width, experts, a.ids.size[1], a.renormalize,
                    a.padding && a.padding.row().integer(token),
                    reinterpret_cast<int32_t*>(a.ids.row(token).data),
                    reinterpret_cast<float*>(a.weights.row(token).data));
      });
}

}  // namespace corex
