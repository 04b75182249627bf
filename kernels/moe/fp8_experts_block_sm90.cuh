// What the warps of a block of fp8_experts.h agree on: the arguments, and the shared memory.
#pragma once

#include "common/team.cuh"
#include "linear/grouped_ring_sm80.cuh"
#include "moe/clusters_sm90.cuh"
#include "moe/fp8_experts.h"

namespace corex {
namespace fp8_experts {

constexpr int kMultiplyingWarps = kSlabs * kWarpgroup / kWarpSize;
constexpr int kBoxBytes = kTile * kTile, kSlabBytes = kSlabRows * kTile;
constexpr int kWeightStages = 4, kSlabStages = 3, kJobStages = 4;

struct Operands {
  CUtensorMap map;
  const float* scales;
  char* x;
  int steps, tiles;  // of one expert. Gate and up share a tile
};

struct Params : Fp8ExpertsPlan {
  Operands operands[gemm::kProducts];
  const float* token_scales;
  float* activated_scales;  // (M, kMostDownSteps)
  const int32_t* routes;
  uint32_t* counters;  // the next job's number, and then each share's finished jobs
  char* codes;
  uint16_t* code_scales;
  uint32_t slots, coded_rows;
};

struct alignas(16) Job {
  int stages;  // of weights. 0: there are no more jobs
  int product, group, first_tile, tiles, first_row, rows, share, is_whole_group;
  // Gate and up: what their sums are multiplied by before each step, and at the end. Down: the
  // scales of each tile's steps.
  alignas(16) float factors[2 * (kMostUpSteps + 1)];
  int sources[kMostRows];  // bytes into x, or -1
  float x_scales[kMostRows][kMostDownSteps];

  __device__ bool is_down() const { return product >= 2; }
};
static_assert(kMostDownTiles * kMostDownSteps <= 2 * kMostUpSteps);

template <int kStages>
struct Barriers {
  uint64_t full[kStages], empty[kStages];
};

// A stage of weights is two boxes: a step of gate and of up, or two steps of down.
struct Shared {
  char weights[kWeightStages][2 * kBoxBytes];
  char slabs[kSlabs][kSlabStages][kSlabBytes];
  Job jobs[kJobStages];
  Barriers<kWeightStages> of_weights;
  Barriers<kSlabStages> of_slabs[kSlabs];
  Barriers<kJobStages> of_jobs;
  uint64_t has_scales[kJobStages], wants_job;
};
static_assert(sizeof(Shared) <= kSharedBytes);

#ifdef COREX_HAS_WGMMA

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

// A warp's way round a ring of stages.
template <int kStages>
class Turn {
 public:
  __device__ explicit Turn(const Barriers<kStages>& barriers) : first_(shared_address(&barriers)) {}

  __device__ uint32_t at() const { return at_; }
  __device__ int parity() const { return parity_; }
  __device__ Barrier full() const { return {first_ + at() * 8}; }
  __device__ Barrier empty() const { return {first_ + (kStages + at()) * 8}; }
  __device__ void wait_until_full() const { full().wait(parity()); }
  __device__ void wait_until_empty() const { empty().wait(parity() ^ 1); }
  __device__ void advance() {
    if (++at_ == kStages) at_ = 0, parity_ ^= 1;
  }
  __device__ void release() { gemm::release(empty(), 1), advance(); }

 private:
  uint32_t first_, at_ = 0, parity_ = 0;
};

// By one thread.
__device__ __forceinline__ void init_barriers(Shared& s) {
  const auto init = [](const auto& barriers, int arrivals) {
    for (const uint64_t& word : barriers) barrier_at(word).init(arrivals);
  };
  init(s.of_weights.full, 1);
  init(s.of_weights.empty, kMultiplyingWarps * gemm::kArrivingLanes);
  for (const auto& slab : s.of_slabs) {
    init(slab.full, kWarpSize);
    init(slab.empty, kWarpgroup / kWarpSize * gemm::kArrivingLanes);
  }
  init(s.of_jobs.full, kWarpSize);
  init(s.of_jobs.empty, (kMultiplyingWarps + kSlabs) * gemm::kArrivingLanes);
  init(s.has_scales, kWarpSize);
  barrier_at(s.wants_job).init(1);
  publish_to_async_units();
}

#endif

}  // namespace fp8_experts
}  // namespace corex
