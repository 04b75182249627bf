// Adds the sums of a tile whose steps were divided: between a block's two warpgroups, or among the
// blocks of a cluster. A block has no other tile then, so the sums pass through its stages.
#pragma once

#include "linear/grouped_stores_sm80.cuh"

namespace corex {
namespace gemm {

#if __CUDA_ARCH__ >= 800

// Gives the first warpgroup the total of both, which are settled.
template <int kMost>
__device__ __forceinline__ void join_turns(Sums<kMost>& sums, const Ring& ring, int rows,
                                           bool is_second_turn) {
  constexpr int kHalves = Sums<kMost>::kHalves;
  const auto each_four = [&](auto visit) {
    COREX_UNROLL
    for (int i = 0; i < 2 * kMost * kHalves; ++i) {
      if (i % (2 * kHalves) == 0 && i / kHalves * 8 >= rows) break;
      visit(sums.half[i % kHalves] + i / kHalves * 4,
            ring.first_stage + (i * kWarpgroup + threadIdx.x % kWarpgroup) * sizeof(float4));
    }
  };
  sync_threads(1, 2 * kWarpgroup);
  if (is_second_turn) {
    each_four(
        [&](float* own, uint32_t at) { store_shared(at, float4{own[0], own[1], own[2], own[3]}); });
  }
  sync_threads(1, 2 * kWarpgroup);
  if (is_second_turn) return;
  each_four([&](float* own, uint32_t at) {
    const float4 other = load_shared<float4>(at);
    own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
  });
}

#endif

#ifdef COREX_HAS_WGMMA

__device__ __forceinline__ float4 load_from_block(int rank, uint32_t address) {
  float4 four;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
               : "r"(in_block(rank, address))
               : "memory");
  return four;
}

// Leaves settled sums for `join_cuts`, as (row of x, row of the tile's weights).
template <int kMost>
__device__ __forceinline__ void lay_down(const Sums<kMost>& sums, const Params& p, const Ring& ring,
                                         const Work& work) {
  const int lane = threadIdx.x % kWarpSize, pitch = sums_pitch(p.tile_rows()) * sizeof(float);
  uint32_t places[2 * Sums<kMost>::kHalves];
  COREX_UNROLL
  for (int i = 0; i < 2 * sums.kHalves; ++i)
    places[i] = ring.first_stage + lane % 4 * 2 * pitch + work.row(i / 2, i % 2 * 8 + lane / 4) * 4;
  sync_threads(4, p.multiplying_warps() * kWarpSize);
  COREX_UNROLL
  for (int eight = 0; eight < 2 * kMost; ++eight) {
    if (eight % 2 == 0 && eight * 8 >= work.rows) break;
    COREX_UNROLL
    for (int i = 0; i < 4 * sums.kHalves; ++i)
      store_shared(places[i / 2] + (eight * 8 + i % 2) * pitch,
                   sums.half[i / 4][eight * 4 + i % 4]);
  }
}

// By all multiplying warps, between two meetings of the cluster. Each block takes every few rows
// of x, and adds the cuts in their order. A thread has kAtOnce fours under way from kSources.
template <DType kType>
__device__ __forceinline__ void join_cuts(const Params& p, const Tile& tile, uint32_t first_stage) {
  constexpr int kAtOnce = 4, kSources = 4;
  const Operands& of = p.of(tile);
  const int cuts = p.order.cuts, thread = threadIdx.x - kWarpgroup;
  const int pitch = sums_pitch(p.tile_rows()) * sizeof(float);
  const int shift = __ffs(of.tile_outputs / 4) - 1, column = (thread & ((1 << shift) - 1)) * 4;
  const int stride = (kMultiplyingWarps * kWarpSize >> shift) * cuts;
  const int output = tile.column * of.tile_outputs + column;
  const int rows = output < of.outputs ? tile.rows : 0;
  COREX_NO_UNROLL
  for (int first = (thread >> shift) * cuts + blockIdx.x % cuts; first < rows;
       first += (kAtOnce >> of.gated) * stride) {
    const auto row_of = [&](int i) { return first + (i >> of.gated) * stride; };
    float sums[kAtOnce][4] = {};
    COREX_NO_UNROLL
    for (int source = 0; source < cuts; source += kSources) {
      float4 terms[kSources][kAtOnce] = {};
      COREX_UNROLL
      for (int i = 0; i < kSources * kAtOnce; ++i) {
        const int block = source + i / kAtOnce, row = row_of(i % kAtOnce);
        const uint32_t at =
            first_stage + row * pitch + (column + (i & of.gated) * of.tile_outputs) * 4;
        if (block < cuts && row < rows)
          terms[i / kAtOnce][i % kAtOnce] = load_from_block(block, at);
      }
      COREX_UNROLL
      for (int i = 0; i < kSources * kAtOnce * 4; ++i)
        sums[i / 4 % kAtOnce][i % 4] += (&terms[i / 4 / kAtOnce][i / 4 % kAtOnce].x)[i % 4];
    }
    COREX_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (row_of(i) >= rows || (i & of.gated)) continue;
      Pack values{};
      COREX_UNROLL
      for (int j = 0; j < 4; ++j)
        values.at[j] = i % 2 == 0 && of.gated ? activate(sums[i][j], sums[i | 1][j]) : sums[i][j];
      const Words words = encode_pack(values, kType);
      *reinterpret_cast<uint2*>(of.out + (tile.first_row + row_of(i)) * of.out_stride +
                                output * 2) = {words.at[0], words.at[1]};
    }
  }
}

#endif

}  // namespace gemm
}  // namespace corex
