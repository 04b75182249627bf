// The CUDA half of tasks.h.
#pragma once

#include "common/launch.cuh"
#include "common/team.cuh"

#define COREX_TASK [=] __device__
#define COREX_DEVICE __device__ __forceinline__

namespace corex {

using Target = Cuda;
using Team = GpuTeam;

// Meanwhile `weight` comes as far as L2, where a late write to it would still be seen.
COREX_DEVICE void wait_for_inputs(const Team& team, const Row& weight) {
#if COREX_NVIDIA_ARCH >= 900
  if (const int first = team.lane * kPack; first < weight.size) fetch_to_l2(weight.address(first));
#endif
  wait_for_earlier_kernels();
}

template <typename Body>
__global__ void __launch_bounds__(kMaxTeamWidth)
    run_tasks(int64_t count, int width, int scratch_packs, bool waits_itself, Body body) {
  extern __shared__ Pack team_scratch[];
  let_next_kernel_start();
  if (!waits_itself) wait_for_earlier_kernels();
  const int shift = __ffs(width) - 1, teams = blockDim.x >> shift, index = threadIdx.x >> shift;
  const GpuTeam team{static_cast<int>(threadIdx.x) & (width - 1), width,
                     reinterpret_cast<float*>(team_scratch + index * scratch_packs)};
  const int64_t task = int64_t{blockIdx.x} * teams + index;
  if (task < count) body(task, team);
}

// The width depends on a task's size and never on their count, so neither do a task's sums.
template <typename Body>
void for_each_task(const Cuda& device, const Tasks& tasks, const Body& body) {
  if (tasks.count == 0) return;
  const int scratch_packs = ceil_div(tasks.scratch_floats, kPack);
  int width = 1;
  while (width < (tasks.within_warp ? kWarpSize : kMaxTeamWidth) &&
         width * kPack < tasks.elements) {
    width *= 2;
  }
  const bool needs_block = width > kWarpSize || (tasks.syncs && !kWarpOrdersMemory);
  int teams = needs_block ? 1 : kMaxTeamWidth / width;
  while (teams > 1 && int64_t{teams} * scratch_packs * kPack > kMaxGpuScratchFloats) teams /= 2;
  const int64_t blocks = ceil_div(tasks.count, teams);
  if (blocks > INT32_MAX) throw std::invalid_argument("corex: too many rows for one launch");
  launch(device, {dim3(blocks), teams * width, sizeof(Pack) * teams * scratch_packs, true},
         run_tasks<Body>, tasks.count, width, scratch_packs, tasks.waits_itself, body);
}

}  // namespace corex
