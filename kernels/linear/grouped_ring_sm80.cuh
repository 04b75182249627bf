// What the warps of a grouped GEMM's block agree on: the stages of shared memory, and whose sums
// are whose.
#pragma once

#include "common/gemm_layout.h"
#include "common/wgmma_sm90.cuh"

namespace corex {
namespace gemm {

// Up to here a step of wgmma takes as long as its waits, and mma is quicker.
constexpr int kFewBands = 2;

#ifdef COREX_HAS_WGMMA
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// A kernel's Method, as constants.
template <Format kWeights, bool kInFp8, bool kShort, bool kTall = false>
struct Known {
  static constexpr Format kFormat = kWeights;
  static constexpr bool kHasFp8Inputs = kInFp8, kIsShort = kShort, kIsTall = kTall;
  static constexpr Method kMethod{kFormat, kInFp8, kShort, kTall};
  static constexpr int kBoxRows = kMethod.box_rows();
  static constexpr bool kIsPlain = kFormat == Format::plain, kWidens = kMethod.widens();
  static constexpr int kPanels = kMethod.panels(), kWeightBytes = kMethod.step_bytes();
  static constexpr int kStep = kMethod.step_elements(), kMostBands = kMethod.most_bands(kHasWgmma);
  // Hopper's mma has no FP8 of its own.
  static constexpr bool kUsesMma = !kHasWgmma || !(kInFp8 || kTall);
};

template <int kRowBytes>
__device__ __forceinline__ uint32_t weight_place(int row, int piece) {
  return kRowBytes == kStepBytes ? swizzled(row, piece) : swizzled_narrow(row, piece);
}

// With FP8 inputs, a tile's last step has a scale for each row of x after those of the weights.
constexpr int kInputScalesAt = Layout<Format::fp8>::kTraits.group_bytes;
constexpr int kHalfRows = 16;

__device__ __forceinline__ int weight_row(int box_rows, bool gated, int warp, int half, int row) {
  if (box_rows < kBoxRows) return gated ? row / 8 * box_rows + warp * 8 + row % 8 : warp * 16 + row;
  return gated ? half * kBoxRows + warp * 16 + row : warp * 32 + row / 8 * 16 + half * 8 + row % 8;
}

// The stages through which a tile's steps pass.
struct Ring {
  static constexpr int kBarrierBytes = 24;  // of a stage
  uint32_t first_stage, barriers;
  int stages, stage_bytes, partners;
  StageLayout layout;
  int at = 0, parity = 0, stride = 1;

  __device__ uint32_t stage() const { return first_stage + at * stage_bytes; }
  __device__ uint32_t x() const { return stage() + layout.x_at; }
  __device__ uint32_t scales() const { return stage() + layout.scales_at; }
  __device__ Barrier has_weights() const { return {barriers + at * kBarrierBytes}; }
  __device__ Barrier has_x() const { return {barriers + at * kBarrierBytes + 8}; }
  __device__ Barrier empty() const { return {barriers + at * kBarrierBytes + 16}; }

  __device__ void wait_until_full() const { has_weights().wait(parity), has_x().wait(parity); }
  __device__ void wait_until_empty() const { empty().wait(parity ^ 1); }

  // For those of an earlier step, up to `stages` back. Before the first step, all have come.
  __device__ void wait_for_weights(int back) const {
    const bool wraps = at < back;
    Barrier{barriers + (at - back + wraps * stages) * kBarrierBytes}.wait(parity ^ wraps);
  }

  __device__ void advance() {
    if ((at += stride) >= stages) at -= stages, parity ^= 1;
  }
};

#if __CUDA_ARCH__ >= 800

// ptxas drops a __syncwarp that a converged warp does not need. racecheck then cannot see that lane
// 0 speaks for the others, so in its build they all arrive.
#ifdef COREX_RACECHECK
constexpr int kArrivingLanes = kWarpSize;
#else
constexpr int kArrivingLanes = 1;
#endif

// A partner's weights land in this block's stage too.
__device__ __forceinline__ void release(Barrier empty, int partners) {
  const int lane = threadIdx.x % kWarpSize;
  __syncwarp();
  if (lane < kArrivingLanes) empty.arrive();
#ifdef COREX_HAS_WGMMA
  if (lane == 1 && partners > 1) empty.arrive_in_block(blockIdx.x % 2 ^ 1);
#endif
}

// A warp has two halves of 16 weight rows. Gated, they are the gate and up rows of 16 outputs.
// Otherwise they take turns, eight rows each, through 32 outputs: 64 bytes of each result row.
// In a tall tile it has one half, which is eight gate rows and eight up rows if gated.
template <int kMost>
struct Sums {
  static constexpr int kHalves = kMost == kTallBands ? 1 : 2;
  float half[kHalves][kMost * 8];
  // With FP8 weights, what the sums are still to be multiplied by. If the rows of x have scales,
  // their stage is held until the sums are stored.
  float units[2] = {1, 1};
  float row_scales[4] = {1, 1, 1, 1};  // of the lane's rows of the weights
  uint32_t input_scales = 0;
  Barrier held{};

  __device__ void hold(const Ring& ring) {
    input_scales = ring.scales() + kInputScalesAt, held = ring.empty();
  }

  // The lane's results for eight rows of x, as (half, eight of its rows, row of x).
  __device__ Pack results(int eight) const {
    float2 inputs = {1, 1};
    if (input_scales) inputs = load_shared<float2>(input_scales + threadIdx.x % 4 * 8 + eight * 32);
    Pack pack{};
    COREX_UNROLL
    for (int i = 0; i < 4 * kHalves; ++i)
      pack.at[i] = half[i / 4][eight * 4 + i % 4] *
                   (units[i / 4] * row_scales[i / 2] * (i % 2 ? inputs.y : inputs.x));
    return pack;
  }

  // Turns the sums into the results, in place.
  __device__ __forceinline__ void settle(int rows, int partners) {
    COREX_UNROLL
    for (int eight = 0; eight < 2 * kMost; ++eight) {
      if (eight % 4 == 0 && eight * 8 >= rows) break;
      const Pack pack = results(eight);
      COREX_UNROLL
      for (int i = 0; i < 4 * kHalves; ++i) half[i / 4][eight * 4 + i % 4] = pack.at[i];
    }
    if (input_scales) release(held, partners);
    input_scales = 0;
    COREX_UNROLL
    for (int i = 0; i < 4; ++i) units[i / 2] = row_scales[i] = 1;
  }

  template <int kBands>
  __device__ __forceinline__ void pin_all() {
    COREX_UNROLL
    for (int h = 0; h < kHalves; ++h) pin<kBands * 8>(half[h]);
  }
};

// A multiplying warp's part in a tile.
struct Work {
  int warp, rows, steps;  // rows of x
  bool gated;
  bool is_gathered;  // x comes by cp.async, and not by TMA
  bool has_zeros;
  int group_shift, box_rows;
  bool is_staggered;

  __device__ int row(int half, int row) const {
    return weight_row(box_rows, gated, warp, half, row);
  }
};

#endif

}  // namespace gemm
}  // namespace corex
