#include "norm/squares.h"

#include "common/tasks.h"

namespace corex {

void widen_and_square(const SquaresArgs& a, const Target& device) {
  const int64_t size = a.x.size[1];
  const Tasks tasks{a.x.size[0], size};
  // clang-format off: it misreads this lambda, and so all that follows.
  for_each_task(
      device, tasks, COREX_TASK(int64_t token, const Team& team) {
        COREX_FOR_PACK(i, team, size) {
          Pack value = a.x.row(token).load(i);
          a.wide.row(token).store(i, value);
          COREX_FOR_ELEMENT(j) value.at[j] *= value.at[j];
          a.squares.row(token).store(i, value);
        }
      });
}

}  // namespace corex
