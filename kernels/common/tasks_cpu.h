// The CPU half of tasks.h.
#pragma once

#include <vector>

#define COREX_TASK [=]
#define COREX_DEVICE inline

namespace corex {

float dot_cpu(const Row& a, const Row& b);

struct CpuTeam {
  static constexpr int lane = 0, width = 1;
  float* scratch;

  float sum(float value) const { return value; }
  float max(float value) const { return value; }
  int32_t max(int32_t value) const { return value; }
  void sync() const {}
  float dot(const Row& a, const Row& b) const { return dot_cpu(a, b); }
};

using Target = Cpu;
using Team = CpuTeam;

inline void wait_for_inputs(const Team&, const Row&) {}

template <typename Body>
void for_each_task(const Cpu& device, const Tasks& tasks, const Body& body) {
  constexpr int64_t kElementsWorthAThread = 1 << 14;
  const int64_t grain = ceil_div(kElementsWorthAThread, larger<int64_t>(tasks.elements, 1));
  device.host.parallel_for(tasks.count, grain, [&](int64_t first, int64_t end) {
    std::vector<Pack> scratch(ceil_div(tasks.scratch_floats, kPack));
    const CpuTeam team{reinterpret_cast<float*>(scratch.data())};
    for (int64_t task = first; task < end; ++task) body(task, team);
  });
}

}  // namespace corex
