#include "moe/grouped_linear.h"

#include "common/plan.h"
#include "common/search.h"
#include "common/tasks.h"
#include "linear/grouped_gemm.h"

namespace corex {
namespace {

constexpr int64_t kColumnsPerTask = 16;
constexpr int64_t kBadSizes = -1;

COREX_DEVICE int64_t expert_of(int64_t row, const int64_t* firsts, int64_t experts) {
  return run_holding(row, experts, [&](int64_t expert) { return firsts[expert]; });
}

}  // namespace

void grouped_linear(const GroupedLinearArgs& a, const Target& device) {
  const int64_t rows = a.out.size[0], columns = a.out.size[1], experts = a.weight.matrices();
  if (rows * columns == 0 || grouped_linear_in_vectors(a, device)) return;
#ifdef COREX_TUNED_KERNELS
  GroupedGemmArgs tuned{{{a.x, a.weight, a.out}}, a.sizes};
  tuned.fills_rest = true;
  if (why_no_gemm(tuned, device.chip).empty()) return grouped_gemm(tuned, device);
#endif
  int64_t* const firsts =
      reinterpret_cast<int64_t*>(device.host.scratch(DType::i64, {experts + 1}).data);
  for_each_task(
      device, {1, 1}, COREX_TASK(int64_t, const Team&) {
        int64_t total = 0;
        for (int64_t expert = 0; expert < experts && total != kBadSizes; ++expert) {
          const int64_t size = a.sizes.row().integer(expert);
          firsts[expert] = total;
          total = size < 0 || size > rows - total ? kBadSizes : total + size;
        }
        firsts[experts] = total;
      });

  // Rows vary fastest, so that a group's share of the weights comes from memory once.
  const Tasks tasks{rows * ceil_div(columns, kColumnsPerTask), a.x.size[1], 0, true};
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        const int64_t row = task % rows, first = task / rows * kColumnsPerTask;
        const int64_t total = firsts[experts], end = smaller(columns, first + kColumnsPerTask);
        const int64_t expert = row < total ? expert_of(row, firsts, experts) : -1;
        for (int64_t column = first; column < end; ++column) {
          float value = total == kBadSizes ? not_a_number() : 0.0f;
          if (expert >= 0) value = a.weight.row(expert, column).dot(team, a.x.row(row));
          if (team.lane == 0) a.out.row(row).set(column, value);
        }
      });
}

}  // namespace corex
