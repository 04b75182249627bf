// What the warps of a grouped GEMM's block agree on: the stages of shared memory, and whose sums
// are whose.
#pragma once

#include "common/wgmma_sm90.cuh"
#include "linear/grouped_tiles_sm80.cuh"

namespace corex {
namespace gemm {

constexpr int kMultiplyingWarps = 8, kBoxRows = 128, kStepBytes = 128;

// How weights meet x: as they are, both in FP8, or widened to x's format in registers.
enum class Method : int32_t { plain, all_fp8, widen_fp8, widen_int4 };

COREX_INLINE constexpr bool widens(Method method) { return method >= Method::widen_fp8; }

// Up to here a step of wgmma takes as long as its waits, and mma is quicker.
constexpr int kFewBands = 2;

// As many as leave registers for the rest.
COREX_INLINE constexpr int most_bands(Method method, bool has_wgmma) {
  return !has_wgmma || method == Method::widen_fp8 ? 6 : widens(method) ? 8 : 10;
}

#ifdef COREX_HAS_WGMMA
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

template <Method kMethod>
constexpr int kMostBands = most_bands(kMethod, kHasWgmma);

// Hopper's mma has no FP8 of its own.
template <Method kMethod>
constexpr bool kUsesMma = !kHasWgmma || kMethod != Method::all_fp8;

// A quantized step is 128 elements of each row.
COREX_INLINE int weight_step_bytes(Method method) {
  return method == Method::widen_int4 ? kStepBytes / 2 : kStepBytes;
}

// A stage holds a step of one or two boxes of weight rows, then of the rows of x, then any scales.
// Beside widened weights, x takes two panels of 128 bytes a row.
struct StageLayout {
  int x_at, panel_bytes, scales_at;
};

// Scales lie in the order of the multiplying warps and their rows.
// FP8: one for each half, then one for each row of x, in a tile's last step only.
constexpr int kHalfRows = 16, kInputScalesAt = 2 * kMultiplyingWarps * sizeof(float);
// Four bits, for each group of the step: one for each weight row, then their zero points.
constexpr int kZerosAt = 2 * kBoxRows * 2, kGroupBytes = kZerosAt + kBoxRows;

__device__ __forceinline__ uint32_t weight_place(Method method, int row, int piece) {
  return method == Method::widen_int4 ? swizzled_narrow(row, piece) : swizzled(row, piece);
}

// The stages through which a tile's steps pass.
struct Ring {
  uint32_t first_stage, barriers;
  int stages, stage_bytes, partners;
  StageLayout layout;
  int at = 0, parity = 0;

  __device__ uint32_t stage() const { return first_stage + at * stage_bytes; }
  __device__ uint32_t x() const { return stage() + layout.x_at; }
  __device__ uint32_t scales() const { return stage() + layout.scales_at; }
  __device__ Barrier full() const { return {barriers + at * 16}; }
  __device__ Barrier empty() const { return {barriers + at * 16 + 8}; }

  __device__ void advance() {
    if (++at == stages) at = 0, parity ^= 1;
  }
};

#if __CUDA_ARCH__ >= 800

// A warp has two halves of 16 weight rows. Gated, they are the gate and up rows of 16 outputs.
// Otherwise they take turns, eight rows each, through 32 outputs: 64 bytes of each result row.
template <int kMost>
struct Sums {
  float half[2][kMost * 8];
  // With FP8 weights, what the sums are still to be multiplied by. If the rows of x have scales,
  // their stage is held until the sums are stored.
  float units[2] = {1, 1};
  uint32_t input_scales = 0;
  Barrier held{};

  __device__ void hold(const Ring& ring) {
    input_scales = ring.scales() + kInputScalesAt, held = ring.empty();
  }

  // The lane's results for eight rows of x, as (half, eight of its rows, row of x).
  __device__ Pack results(int eight) const {
    float2 inputs = {1, 1};
    if (input_scales) inputs = load_shared<float2>(input_scales + threadIdx.x % 4 * 8 + eight * 32);
    Pack pack;
    COREX_UNROLL
    for (int i = 0; i < 8; ++i)
      pack.at[i] = half[i / 4][eight * 4 + i % 4] * (units[i / 4] * (i % 2 ? inputs.y : inputs.x));
    return pack;
  }
};

__device__ __forceinline__ int weight_row(bool gated, int warp, int half, int row) {
  return gated ? half * kBoxRows + warp * 16 + row : warp * 32 + row / 8 * 16 + half * 8 + row % 8;
}

// A multiplying warp's part in a tile.
struct Work {
  int warp, rows, steps;  // rows of x
  bool gated;
  bool takes_turns, is_second_turn;  // the warpgroups have the same rows, and every other step

  __device__ int row(int half, int row) const { return weight_row(gated, warp, half, row); }
};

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

#endif

}  // namespace gemm
}  // namespace corex
