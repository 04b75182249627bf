#include "linear/gate.h"

#include "common/tasks.h"

namespace corex {

void apply_gate(const GateArgs& a, const Target& device) {
  const int64_t heads = a.x.size[1], size = a.x.size[2];
  for_each_task(
      device, {a.x.size[0] * heads, size}, COREX_TASK(int64_t task, const Team& team) {
        const int64_t token = task / heads, head = task % heads;
        COREX_FOR_PACK(i, team, size) {
          Pack value = a.x.row(token, head).load(i);
          const Pack gate = a.gate.row(token, head).load(i);
          COREX_FOR_ELEMENT(j) {
            const float scale = a.activation == Activation::silu ? gate.at[j] : 1.0f;
            value.at[j] *= scale * sigmoid(gate.at[j]);
          }
          a.out.row(token, head).store(i, value);
        }
      });
}

}  // namespace corex
