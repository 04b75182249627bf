#include "moe/reduce.h"

#include "common/tasks.h"

namespace corex {
namespace {

// The level-by-level sum in one pass. Like the digits of a binary counter, `pending` holds the
// sums of the finished subtrees, largest first.
template <typename Term>
COREX_DEVICE float sum_as_tree(int count, Term term) {
  float pending[32];
  int depth = 0;
  for (int slot = 0; slot < count; ++slot) {
    float value = term(slot);
    for (int carry = slot; carry % 2; carry /= 2) value = pending[--depth] + value;
    pending[depth++] = value;
  }
  float total = pending[--depth];
  while (depth > 0) total = pending[--depth] + total;
  return total;
}

}  // namespace

void reduce_experts(const ReduceArgs& a, const Target& device) {
  const int64_t slots = a.outputs.size[1], hidden = a.outputs.size[2];
  const View by_column = a.outputs.swap(1, 2);
  const DType type = a.out.dtype, term_type = a.order == Order::unrounded ? DType::f32 : type;
  const DType sum_type = a.order == Order::serial_half ? type : DType::f32;
  for_each_task(
      device, {a.out.size[0] * hidden, 1}, COREX_TASK(int64_t task, const Team&) {
        const int64_t token = task / hidden, column = task % hidden;
        const Row outputs = by_column.row(token, column), weights = a.weights.row(token);
        const auto term = [&](int s) { return weighted_term(outputs[s], weights[s], term_type); };
        float total = 0;
        if (slots > 0 && a.order == Order::tree_float) {
          total = sum_as_tree(slots, term);
        } else {
          for (int s = 0; s < slots; ++s)
            total = round_to(s == 0 ? term(s) : total + term(s), sum_type);
        }
        a.out.row(token).set(column, total);
      });
}

}  // namespace corex
