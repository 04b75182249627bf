#include "attention/rotary.h"

#include "common/rows.h"
#include "common/tasks.h"

namespace corex {

void rotary_embedding(const RotaryArgs& a, const Target& device) {
  const int64_t query_heads = a.query.size[1], heads = query_heads + a.key.size[1];
  const int64_t half = a.cos_sin.size[1] / 2;
  const Tasks tasks{a.query.size[0] * heads, half * kPack};
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        const TokenAndHead at(task, heads);
        const Row x = at.head < query_heads ? a.query.row(at.token, at.head)
                                            : a.key.row(at.token, at.head - query_heads);
        const int64_t position = a.positions.row().integer(at.token);
        COREX_FOR_LANE(i, team, half) {
          float cos = not_a_number(), sin = cos;
          if (position >= 0 && position < a.cos_sin.size[0]) {
            cos = a.cos_sin.row(position)[i];
            sin = a.cos_sin.row(position)[half + i];
          }
          const int64_t one = a.neox ? i : 2 * i, other = a.neox ? half + i : 2 * i + 1;
          const float first = x[one], second = x[other];
          x.set(one, first * cos - second * sin);
          x.set(other, second * cos + first * sin);
        }
      });
}

}  // namespace corex
