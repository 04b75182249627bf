#include "moe/sort_routes.h"

#include "common/tasks.h"

namespace corex {

// The routes are cut into runs. A route's position is the sum of three counts: the routes of lower
// experts, its own expert's in earlier runs, and its own expert's earlier in its run.
void sort_routes(const SortRoutesArgs& a, const Target& device) {
  if (sort_by_scanning(a, device)) return;
  const int64_t count = a.ids.size[0], experts = a.sizes.size[0];
  // One thread walks along a run and one across the runs, so this keeps both walks short.
  const int64_t run_length = larger<int64_t>(32, sqrt(static_cast<double>(count)));
  const int64_t runs = ceil_div(count, run_length);
  const Row ids = a.ids.row();
  int32_t* const positions = int32s(a.positions);
  int32_t* const routes = int32s(a.routes);
  int32_t* const sizes = int32s(a.sizes);
  int32_t* const by_run = int32s(device.host.scratch(DType::i32, {runs, experts}));
  int32_t* const firsts = int32s(device.host.scratch(DType::i32, {experts + 1}));

  int32_t* const cleared = int32s(a.cleared);
  for_each_task(
      device, {a.cleared.size[0], 1}, COREX_TASK(int64_t i, const Team&) { cleared[i] = 0; });

  const Tasks each_run{runs, experts, 0, true, true};
  for_each_task(
      device, each_run, COREX_TASK(int64_t run, const Team& team) {
        int32_t* const seen = by_run + run * experts;
        COREX_FOR_LANE(expert, team, experts) seen[expert] = 0;
        team.sync();
        if (team.lane != 0) return;
        for (int64_t i = run * run_length; i < smaller(count, (run + 1) * run_length); ++i) {
          const int64_t id = ids.integer(i);
          positions[i] = id >= 0 && id < experts ? seen[id]++ : -1;
        }
      });

  for_each_task(
      device, {experts, 1}, COREX_TASK(int64_t expert, const Team&) {
        int32_t total = 0;
        for (int64_t run = 0; run < runs; ++run) {
          const int32_t in_run = by_run[run * experts + expert];
          by_run[run * experts + expert] = total;
          total += in_run;
        }
        sizes[expert] = total;
      });
  if (count == 0) return;

  for_each_task(
      device, {1, 1}, COREX_TASK(int64_t, const Team&) {
        int32_t total = 0;
        for (int64_t expert = 0; expert < experts; ++expert) {
          firsts[expert] = total;
          total += sizes[expert];
        }
        firsts[experts] = total;
      });

  for_each_task(
      device, {count, 1}, COREX_TASK(int64_t i, const Team&) {
        if (i >= firsts[experts]) routes[i] = -1;
        if (positions[i] < 0) return;
        const int64_t id = ids.integer(i);
        positions[i] += firsts[id] + by_run[i / run_length * experts + id];
        routes[positions[i]] = i;
      });
}

}  // namespace corex
