#include "attention/qk_norm_rope.h"

#include "attention/rotation.h"
#include "common/rows.h"
#include "common/tasks.h"

namespace corex {
namespace {

// A decode step waits for one task's chain of loads, and so loads early. A prefill gains more from
// few registers, which let twice as many tasks run. The bits are the same.
template <bool kIsDecode, typename Rows>
void rotate(Rows, const QkNormRopeArgs& a, const Target& device) {
  const int64_t query_heads = a.query.size[1], heads = query_heads + a.key.size[1];
  const int64_t size = a.query.size[2];
  const int half = a.cos_sin.size[1] / 2;
  const float inverse_size = 1.0 / size;
  Tasks tasks{a.query.size[0] * heads, size};
  tasks.waits_itself = kIsDecode;
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        const TokenAndHead at(task, heads);
        const bool is_query = at.head < query_heads;
        const auto row = [&](const View& query, const View& key) {
          return is_query ? Rows::of(query, at.token, at.head)
                          : Rows::of(key, at.token, at.head - query_heads);
        };
        const auto x = row(a.query, a.key);
        const auto out = row(a.query_out, a.key_out);
        const auto weight = is_query ? Rows::of(a.query_weight) : Rows::of(a.key_weight);
        if (kIsDecode) wait_for_inputs(team, is_query ? a.query_weight.row() : a.key_weight.row());

        const auto position_of = [&](int i) {
          const int turn = a.positions.size[0] == 1 ? 0 : i % 3;
          const bool has_turn = i / 3 < (turn == 1 ? a.height_frequencies : a.width_frequencies);
          return a.positions.row(has_turn ? turn : 0).integer(at.token);
        };
        const auto rotated = [&](int i, int64_t position) {
          const float first = x[i] * (1.0f + weight[i]);
          const float second = x[half + i] * (1.0f + weight[half + i]);
          return rotate_pair<Rows>(first, second, a.cos_sin, position, i);
        };
        // A lane mostly has one pair. Its loads go before the sum, to travel with the others.
        const int64_t own_position = kIsDecode ? position_of(team.lane) : 0;
        const int64_t rest = size - 2 * half, own_first = team.lane * kPack;
        const auto scales = weight.slice(2 * half, rest);
        Pack scale = kIsDecode && own_first < rest ? scales.load(own_first) : Pack{};
        float squares = 0;
        COREX_FOR_PACK(i, team, size) {
          const Pack value = x.load(i);
          COREX_FOR_ELEMENT(j) squares += value.at[j] * value.at[j];
        }
        Rotated pair = kIsDecode && team.lane < half ? rotated(team.lane, own_position) : Rotated{};
        const float inverse = inverse_sqrt(team.sum(squares) * inverse_size + a.eps);

        COREX_NO_UNROLL
        for (int i = team.lane; i < half; i += team.width) {
          if (!kIsDecode || i != team.lane) pair = rotated(i, position_of(i));
          out.set(i, pair.first * inverse);
          out.set(half + i, pair.second * inverse);
        }

        COREX_FOR_PACK(i, team, rest) {
          Pack value = x.slice(2 * half, rest).load(i);
          if (!kIsDecode || i != own_first) scale = scales.load(i);
          COREX_FOR_ELEMENT(j) value.at[j] = value.at[j] * inverse * (1.0f + scale.at[j]);
          out.slice(2 * half, rest).store(i, value);
        }
      });
}

}  // namespace

void qk_norm_rope(const QkNormRopeArgs& a, const Target& device) {
  constexpr int kMostDecodeTokens = 128;  // about one round of tasks on an H100
  const bool is_decode = a.query.size[0] <= kMostDecodeTokens;
  with_rows({a.query, a.key, a.query_out, a.key_out, a.query_weight, a.key_weight, a.cos_sin},
            [&](auto rows) {
              if (is_decode) return rotate<true>(rows, a, device);
              rotate<false>(rows, a, device);
            });
}

}  // namespace corex
