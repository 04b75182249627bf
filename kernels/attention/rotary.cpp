#include "attention/rotary.h"

#include "attention/rotation.h"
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
          const int64_t one = a.neox ? i : 2 * i, other = a.neox ? half + i : 2 * i + 1;
          const Rotated pair = rotate_pair<AnyRows>(x[one], x[other], a.cos_sin, position, i);
          x.set(one, pair.first);
          x.set(other, pair.second);
        }
      });
}

}  // namespace corex
