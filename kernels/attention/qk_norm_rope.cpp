#include "attention/qk_norm_rope.h"

#include "common/tasks.h"

namespace corex {

void qk_norm_rope(const QkNormRopeArgs& a, const Target& device) {
  const int64_t query_heads = a.query.size[1], heads = query_heads + a.key.size[1];
  const int64_t size = a.query.size[2];
  const int half = a.cos_sin.size[1] / 2;
  const Tasks tasks{a.query.size[0] * heads, size};
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        const int64_t token = task / heads, head = task % heads;
        const bool is_query = head < query_heads;
        const Row x = is_query ? a.query.row(token, head) : a.key.row(token, head - query_heads);
        const Row out =
            is_query ? a.query_out.row(token, head) : a.key_out.row(token, head - query_heads);
        const Row weight = is_query ? a.query_weight.row() : a.key_weight.row();
        const float inverse = inverse_sqrt(team.dot(x, x) / size + a.eps);

        for (int i = team.lane; i < half; i += team.width) {
          const int turn = a.positions.size[0] == 1 ? 0 : i % 3;
          const int axis =
              i / 3 < (turn == 1 ? a.height_frequencies : a.width_frequencies) ? turn : 0;
          const float first = x[i] * inverse * (1.0f + weight[i]);
          const float second = x[half + i] * inverse * (1.0f + weight[half + i]);
          const int64_t position = a.positions.row(axis).integer(token);
          float cos = not_a_number(), sin = cos;
          if (position >= 0 && position < a.cos_sin.size[0]) {
            cos = a.cos_sin.row(position)[i];
            sin = a.cos_sin.row(position)[half + i];
          }
          out.set(i, first * cos - second * sin);
          out.set(half + i, second * cos + first * sin);
        }

        const int64_t rest = size - 2 * half;
        COREX_FOR_PACK(i, team, rest) {
          Pack value = x.slice(2 * half, rest).load(i);
          const Pack scale = weight.slice(2 * half, rest).load(i);
          COREX_FOR_ELEMENT(j) value.at[j] = value.at[j] * inverse * (1.0f + scale.at[j]);
          out.slice(2 * half, rest).store(i, value);
        }
      });
}

}  // namespace corex
