#include "norm/rms_norm.h"

#include "common/tasks.h"

namespace corex {

void rms_norm(const RmsNormArgs& a, const Target& device) {
  const int64_t heads = a.x.size[1], size = a.x.size[2];
  for_each_task(
      device, {a.x.size[0] * heads, size}, COREX_TASK(int64_t task, const Team& team) {
        const int64_t token = task / heads, head = task % heads;
        const Row x = a.x.row(token, head), sum = a.sum_out ? a.sum_out.row(token, head) : x;
        float squares = 0;
        COREX_FOR_PACK(i, team, size) {
          Pack value = x.load(i);
          if (a.residual) {
            const Pack residual = a.residual.row(token, head).load(i);
            COREX_FOR_ELEMENT(j) value.at[j] = round_to(value.at[j] + residual.at[j], sum.dtype);
          }
          if (a.sum_out) sum.store(i, value);
          COREX_FOR_ELEMENT(j) squares += value.at[j] * value.at[j];
        }
        const float inverse = inverse_sqrt(team.sum(squares) / size + a.eps);
        COREX_FOR_PACK(i, team, size) {
          Pack value = sum.load(i);
          const Pack weight = a.weight.row().load(i);
          COREX_FOR_ELEMENT(j)
          value.at[j] = value.at[j] * inverse * (a.weight_offset + weight.at[j]);
          if (a.gate) {
            const Pack gate = a.gate.row(token, head).load(i);
            COREX_FOR_ELEMENT(j) value.at[j] *= silu(gate.at[j]);
          }
          a.out.row(token, head).store(i, value);
        }
      });
}

}  // namespace corex
