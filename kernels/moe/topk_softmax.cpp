#include "moe/topk_softmax.h"

#include "common/tasks.h"

namespace corex {

void topk_softmax(const TopkSoftmaxArgs& a, const Target& device) {
  if (topk_softmax_in_warps(a, device)) return;
  const int64_t experts = a.logits.size[1];
  const Tasks tasks{a.logits.size[0], experts, experts, true};
  for_each_task(
      device, tasks, COREX_TASK(int64_t token, const Team& team) {
        const Row logits = a.logits.row(token);
        const OwnExperts own = a.own.unless(a.padding && a.padding.row().integer(token));
        int32_t* ids = reinterpret_cast<int32_t*>(a.ids.row(token).data);
        float* weights = reinterpret_cast<float*>(a.weights.row(token).data);
        if (experts <= team.width * kPack) {
          Pack in_registers = logits.load(team.lane * kPack);
          return route_token(team, &in_registers, 1, 1, experts, a.ids.size[1], a.renormalize, own,
                             ids, weights);
        }
        Pack* scores = reinterpret_cast<Pack*>(team.scratch) + team.lane;
        int count = 0;
        COREX_FOR_PACK(i, team, experts) scores[count++ * team.width] = logits.load(i);
        route_token(team, scores, count, team.width, experts, a.ids.size[1], a.renormalize, own,
                    ids, weights);
      });
}

}  // namespace corex
