#include "sampling/draw.h"
#include "sampling/offers.h"
#include "sampling/scan.h"

namespace corex {
namespace {

template <typename Memory>
Tasks tasks_with(int64_t count, int64_t tokens) {
  constexpr int64_t kFloats = sizeof(Memory) / sizeof(float), kWholeBlock = 2048;
  static_assert(kFloats <= kMaxGpuScratchFloats);
  return {count, larger(tokens, kWholeBlock), kFloats, false, true};
}

template <typename Step>
void on_each_row(const SampleArgs& a, const Target& device, bool starts_requests = false) {
  Tasks tasks = tasks_with<DrawMemory>(a.rows(), a.tokens());
  tasks.waits_itself = a.static_inputs;
  for_each_task(
      device, tasks, COREX_TASK(int64_t row, const Team& team) {
        DrawMemory& memory = *reinterpret_cast<DrawMemory*>(team.scratch);
        const Crew crew{team.lane, team.width};
        prepare_draw(a, crew, memory, row);
        wait_for_inputs(team, {});
        if (starts_requests && team.lane == 0) start_request(a, row);
        Step(a, crew, memory, row).run();
      });
}

}  // namespace

void sample(SampleArgs a, const Target& device) {
  if (a.rows() == 0) return;
  a.bounds =
      reinterpret_cast<Bounds*>(device.host.scratch(DType::i64, {a.rows(), a.groups()}).data);
  a.edits = reinterpret_cast<Edits*>(
      device.host.scratch(DType::i64, {a.rows(), a.groups(), kGroupWords}).data);
  if (sample_in_clusters(a, device)) return;

  const int parts = ceil_div(a.groups(), kMostPartGroups);
  for_each_task(
      device, tasks_with<ScanMemory>(int64_t{a.rows()} * parts, a.tokens() / parts),
      COREX_TASK(int64_t task, const Team& team) {
        ScanMemory& memory = *reinterpret_cast<ScanMemory*>(team.scratch);
        const Scan scan(a, {team.lane, team.width}, memory, task / parts, task % parts,
                        kMostPartGroups);
        scan.prepare();
        scan.run<AnyLogits, 1>();
      });
  if (a.offered.data) return on_each_row<Offer<AnyLogits>>(a, device);
  on_each_row<Draw<Candidates<AnyLogits>>>(a, device);
}

void sample_offers(const SampleArgs& a, const Target& device) {
  // A request's rows share its counts. Without drafts each row starts its own, to spare a launch.
  const bool has_drafts = a.starts.data != nullptr;
  if (has_drafts) {
    for_each_task(
        device, {a.slots.size, 1},
        COREX_TASK(int64_t request, const Team&) { start_request(a, request); });
  }
  on_each_row<Draw<Offered>>(a, device, !has_drafts);
}

}  // namespace corex
