// What the warpgroups of a block of Hopper's scan share, and how they keep in step.
#pragma once

#include "gdn/prefill_sm90.cuh"

namespace corex::warpgroups {

constexpr int kRows = kHeadSize / kPair, kStages = 3;
constexpr int kLaneTokens = kTile * (kRows / kPack) / kLanes;  // in the norm

struct alignas(kOperandAlignment) Stage {
  KeyPanels panels;
  PlainTile triangles[kTriangles][kChunkTiles]
                     [kChunkTiles];  // by columns; zeros above the diagonal
  ChunkFactors factors;
};

struct ScanMemory {
  Stage stages[kStages];
  Panel values[2], outputs[2];
  float4 squares[2][kChunk / kLaneTokens];  // the other block's
  uint64_t filled[kStages], squares_landed[2][kGroupWarps];
};

#ifdef COREX_HAS_WGMMA

// The serving warpgroup's first warp copies. Its others do chores.
constexpr int kChoreThreads = kWarpgroup - kLanes;

struct Work {
  Sequence sequence;
  int place, chunks;

  __device__ int64_t first_token(int chunk) const { return sequence.first + chunk * kChunk; }

  // The chunk's values and the last one's outputs are shared, and the last one's stage is free.
  // There is one more meeting than there are chunks, and the chores attend only the first.
  __device__ void meet(int chunk) const {
    sync_threads(chunk ? 1 : 2, chunk ? kThreads - kChoreThreads : kThreads);
  }
};

__device__ __forceinline__ int own_head() { return blockIdx.x / kPair; }
__device__ __forceinline__ int own_half() { return blockIdx.x % kPair; }

// The sequences of the block's row of the grid. A lane looks at one, since most may be decodes.
template <typename Visit>
__device__ __forceinline__ void for_each_work(const Args& a, const Visit& visit) {
  const Batch& batch = a.batch;
  COREX_NO_UNROLL
  for (int base = blockIdx.y; base < batch.count; base += kLanes * gridDim.y) {
    const int own = base + lane_index() * gridDim.y;
    const Sequence found = batch[smaller(own, batch.count - 1)];
    uint32_t taken = __ballot_sync(~0u, own < batch.count && a.prefill.takes(found));
    COREX_NO_UNROLL
    for (; taken; taken &= taken - 1) {
      const int lane = __ffs(taken) - 1;
      const auto its = [&](int value) { return __shfl_sync(~0u, value, lane); };
      const Sequence sequence{its(found.first),
                              its(found.end),
                              its(found.slot),
                              its(found.has_state) != 0,
                              true,
                              0,
                              its(found.checkpoint_offset),
                              its(found.checkpoint_slot)};
      const int first = sequence.first, length = sequence.end - first;
      visit(Work{sequence,
                 static_cast<int>(PrefillArgs::first_place(base + lane * gridDim.y, first)),
                 (length + kChunk - 1) / kChunk});
    }
  }
}

// Goes round the stages, across sequences too.
struct Cursor {
  int index = 0, parity = 0;

  __device__ Barrier filled(ScanMemory& shared) const {
    return {shared_address(shared.filled + index)};
  }
  __device__ void step() {
    if (++index == kStages) index = 0, parity ^= 1;
  }
};

#endif

}  // namespace corex::warpgroups
