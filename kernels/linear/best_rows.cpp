#include "linear/best_rows.h"

#include "common/tasks.h"

namespace corex {
namespace {

struct alignas(8) Best {
  float score = -INFINITY;
  int32_t index = INT32_MAX;

  COREX_DEVICE void consider(float other, int32_t at) {
    other = other == other ? other : -INFINITY;
    if (other > score || (other == score && at < index)) score = other, index = at;
  }

  COREX_DEVICE Best of_all(const Team& team) const {
    const float top = team.max(score);
    return {top, -team.max(score == top ? -index : -INT32_MAX)};
  }
};

}  // namespace

void best_rows(const BestRowsArgs& a, const Target& device) {
  const int64_t tokens = a.x.size[0], rows = a.weight.rows();
  const int32_t stride = a.rough.size[1], groups = smaller<int64_t>(stride, rows);
  const Weight weight = a.weight.as_stack();
  Best* const found =
      reinterpret_cast<Best*>(device.host.scratch(DType::i64, {tokens, groups}).data);
  // Wide teams make fewer trips to memory, but only a few tokens' fit on a GPU at once.
  constexpr int kMostWideTokens = 4;
  const Tasks rescoring{tokens * groups, a.x.size[1], 0, tokens > kMostWideTokens};
  for_each_task(
      device, rescoring, COREX_TASK(int64_t task, const Team& team) {
        const int64_t token = task / groups;
        const int32_t group = task - token * groups;
        const Row rough = a.rough.row(token, group);
        Best best;
        COREX_FOR_PACK(i, team, rough.size) {
          const Pack pack = rough.load(i);
          COREX_FOR_ELEMENT(j) {
            if (const int64_t row = (i + j) * stride + group; row < rows)
              best.consider(pack.at[j], row);
          }
        }
        const int32_t row = best.of_all(team).index;
        const float score = weight.row(0, row).dot(team, a.x.row(token));
        if (team.lane == 0) found[task] = {score, row};
      });
  // Each lane makes one trip to memory.
  for_each_task(
      device, Tasks{tokens, groups * kPack}, COREX_TASK(int64_t token, const Team& team) {
        Best best;
        COREX_FOR_LANE(group, team, groups) {
          const Best own = found[token * groups + group];
          best.consider(own.score, own.index);
        }
        best = best.of_all(team);
        if (team.lane != 0) return;
        reinterpret_cast<int64_t*>(a.rows.data)[token] = best.index;
        a.scores.row().set(token, best.score);
      });
}

}  // namespace corex
