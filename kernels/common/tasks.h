// Portable kernels. A source file that includes this is compiled twice, for Target = Cpu and for
// Target = Cuda. It cuts its job into independent tasks, each run by a Team: one thread of the
// CPU, or a few lanes of the GPU.
#pragma once

#include "common/device.h"

namespace corex {

struct Tasks {
  int64_t count;
  int64_t elements;            // that a task goes through; sets a team's width and a thread's share
  int64_t scratch_floats = 0;  // for each team, aligned for packs
  bool within_warp = false;    // for tasks that reduce often
  bool syncs = false;          // the task calls team.sync()
  bool waits_itself = false;   // the task calls wait_for_inputs() before it reads or writes
};

// On a GPU a team's scratch is shared memory, of which every chip gives a block 32 KiB.
constexpr int64_t kMaxGpuScratchFloats = 8000;

}  // namespace corex

#ifdef __CUDACC__
#include "common/tasks_cuda.cuh"
#else
#include "common/tasks_cpu.h"
#endif

// A lane's share of `size` elements: one at a time, or a pack at a time.
#define COREX_FOR_LANE(i, team, size) \
  COREX_NO_UNROLL for (int64_t i = (team).lane; i < (size); i += (team).width)
#define COREX_FOR_PACK(i, team, size) \
  COREX_NO_UNROLL for (int64_t i = (team).lane * kPack; i < (size); i += (team).width * kPack)
#define COREX_FOR_ELEMENT(j) COREX_UNROLL for (int j = 0; j < kPack; ++j)
