#include "attention/qk_norm_rope.h"

#include "common/rows.h"
#include "common/tasks.h"

namespace corex {
namespace {

template <typename Rows>
void rotate(Rows, const QkNormRopeArgs& a, const Target& device) {
  const int64_t query_heads = a.query.size[1], heads = query_heads + a.key.size[1];
  const int64_t size = a.query.size[2];
  const int half = a.cos_sin.size[1] / 2;
  const float inverse_size = 1.0 / size;
  const Tasks tasks{a.query.size[0] * heads, size};
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        const TokenAndHead at(task, heads);
        const bool is_query = at.head < query_heads;
        const auto row = [&](const View& query, const View& key) {
          return is_query ? Rows::of(query, at.token, at.head)
                          : Rows::of(key, at.token, at.head - query_heads);
        };
        const auto x = row(a.query, a.key), out = row(a.query_out, a.key_out);
        const auto weight = is_query ? Rows::of(a.query_weight) : Rows::of(a.key_weight);
        float squares = 0;
        COREX_FOR_PACK(i, team, size) {
          const Pack value = x.load(i);
          COREX_FOR_ELEMENT(j) squares += value.at[j] * value.at[j];
        }
        const float inverse = inverse_sqrt(team.sum(squares) * inverse_size + a.eps);

        COREX_NO_UNROLL
        for (int i = team.lane; i < half; i += team.width) {
          const int turn = a.positions.size[0] == 1 ? 0 : i % 3;
          const int axis =
              i / 3 < (turn == 1 ? a.height_frequencies : a.width_frequencies) ? turn : 0;
          const int64_t position = a.positions.row(axis).integer(at.token);
          const float first = x[i] * inverse * (1.0f + weight[i]);
          const float second = x[half + i] * inverse * (1.0f + weight[half + i]);
          float cos = not_a_number(), sin = cos;
          if (position >= 0 && position < a.cos_sin.size[0]) {
            cos = Rows::of(a.cos_sin, position)[i];
            sin = Rows::of(a.cos_sin, position)[half + i];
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

}  // namespace

void qk_norm_rope(const QkNormRopeArgs& a, const Target& device) {
  with_rows({a.query, a.key, a.query_out, a.key_out, a.query_weight, a.key_weight, a.cos_sin},
            [&](auto rows) { rotate(rows, a, device); });
}

}  // namespace corex
