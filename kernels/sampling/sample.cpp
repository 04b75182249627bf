#include "sampling/draw.h"
#include "sampling/scan.h"

namespace corex {
namespace {

template <typename Memory>
Tasks tasks_with(int64_t count, int64_t tokens) {
  constexpr int64_t kFloats = sizeof(Memory) / sizeof(float), kWholeBlock = 2048;
  static_assert(kFloats <= kMaxGpuScratchFloats);
  return {count, larger(tokens, kWholeBlock), kFloats, false, true};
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
  for_each_task(
      device, tasks_with<DrawMemory>(a.rows(), a.tokens()),
      COREX_TASK(int64_t row, const Team& team) {
        DrawMemory& memory = *reinterpret_cast<DrawMemory*>(team.scratch);
        const Crew crew{team.lane, team.width};
        prepare_draw(a, crew, memory, row);
        Draw<AnyLogits>(a, crew, memory, row).run();
      });
}

}  // namespace corex
