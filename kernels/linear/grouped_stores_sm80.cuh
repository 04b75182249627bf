// Writes the sums of a grouped GEMM's tile, which lie transposed, as rows of the output.
#pragma once

#include "common/quick_math.cuh"
#include "linear/grouped_params_sm80.cuh"

namespace corex {
namespace gemm {

constexpr int kPanelOutputs = kStepBytes / 2;
constexpr int kStagingBytes = kWarpSize * sizeof(Words);  // of a warp

#if __CUDA_ARCH__ >= 800

#if __CUDA_ARCH__ >= 900
// Of four 8 × 8 matrices, a word each. Lane l says where column l % 8 of matrix l / 8 goes.
__device__ __forceinline__ void store_columns(uint32_t to, const Words& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to),
               "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3])
               : "memory");
}
#endif

// Takes a word of each of four 8 × 8 matrices. Lane l gets column l / 4 of matrix l % 4.
__device__ __forceinline__ Words transposed(const Words& words, char* staging) {
  const int lane = threadIdx.x % kWarpSize;
  const auto place = [&](int column, int matrix) {
    return staging + column * 64 + (matrix ^ column / 2) * 16;
  };
  __syncwarp();
#if __CUDA_ARCH__ >= 900
  store_columns(shared_address(place(lane % 8, lane / 8)), words);
#else
  COREX_UNROLL
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint32_t turned;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                 : "=r"(turned)
                 : "r"(words.at[matrix]));
    reinterpret_cast<uint32_t*>(place(lane / 4, matrix))[lane % 4] = turned;
  }
#endif
  __syncwarp();
  return *reinterpret_cast<const Words*>(place(lane / 4, lane % 4));
}

// A tile's part of the output.
struct Destination {
  char* data;
  uint32_t stride;  // bytes
  int rows, columns;

  __device__ Destination from(int row, int column, int element_bytes) const {
    return {data + uint64_t{stride} * row + column * element_bytes, stride,
            column < columns ? rows - row : 0, columns - column};
  }

  template <typename T>
  __device__ void store(int row, const T& value) const {
    if (row < rows) *reinterpret_cast<T*>(data + uint64_t{stride} * row) = value;
  }
};

__device__ __forceinline__ float activate(float gate, float up) { return quick_silu(gate) * up; }

// Rounds a warp's results. `put(row, words)` takes four 8 × 8 matrices from that row of x on: side
// by side as far as the warp's outputs go, and then for the next rows.
template <DType kType, int kMost, typename Put>
__device__ __forceinline__ void round_results(const Sums<kMost>& sums, int rows, bool gated,
                                              Put put) {
  const auto each = [&](int height, auto values_at) __attribute__((always_inline)) {
    COREX_UNROLL
    for (int row = 0; row < kMost * kBandRows; row += height) {
      if (row % kBandRows == 0 && row >= rows) break;
      const auto value = values_at(row / 8);
      Pack values;
      COREX_UNROLL
      for (int i = 0; i < 8; ++i) values.at[i] = value(i);
      put(row, encode_pack(values, kType));
    }
  };
  if constexpr (kMost == kTallBands) {  // These have been settled.
    if (!gated)
      return each(
          16, [&](int eight) { return [&, eight](int i) { return sums.half[0][eight * 4 + i]; }; });
    each(32, [&](int eight) {
      return [&, eight](int i) {
        const int gate = (eight + i / 2) * 4 + i % 2;
        return activate(sums.half[0][gate], sums.half[0][gate + 2]);
      };
    });
  } else if (gated) {
    each(16, [&](int eight) {
      return [first = sums.results(eight), second = sums.results(eight + 1)](int i) {
        return i < 4 ? activate(first.at[i % 4], first.at[4 + i % 4])
                     : activate(second.at[i % 4], second.at[4 + i % 4]);
      };
    });
  } else {
    each(8, [&](int eight) {
      return [results = sums.results(eight)](int i) {
        return results.at[i / 2 % 2 * 4 + i / 4 * 2 + i % 2];
      };
    });
  }
}

// Of a warp's eights of outputs, as a shift.
template <int kMost>
__device__ __forceinline__ int width_shift(bool gated) {
  return Sums<kMost>::kHalves - gated;
}

template <DType kType, int kMost>
__device__ __forceinline__ void store_rounded(const Sums<kMost>& sums, const Destination& to,
                                              bool gated, int warp, char* staging) {
  const int lane = threadIdx.x % kWarpSize, shift = width_shift<kMost>(gated);
  const int down = lane % 4 >> shift, across = lane % 4 - (down << shift);
  const Destination own = to.from(down * 8 + lane / 4, ((warp << shift) + across) * 8, 2);
  round_results<kType>(sums, to.rows, gated, [&](int row, const Words& words) {
    own.store(row, transposed(words, staging));
  });
}

#ifdef COREX_HAS_WGMMA

__device__ __forceinline__ void store_box(const CUtensorMap& map, int x, int y, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(x), "r"(y), "r"(from)
      : "memory");
}

__device__ __forceinline__ void wait_until_boxes_are_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// By a warpgroup, which goes on to its next tile while TMA copies. All blocks end their tiles at
// about the same time, so plain stores would wait for L2.
template <DType kType, int kMost>
__device__ __forceinline__ void store_by_outbox(const Sums<kMost>& sums, const Params& p,
                                                const Tile& tile, bool gated, int warp,
                                                uint32_t first_stage) {
  const int lane = threadIdx.x % kWarpSize, shift = width_shift<kMost>(gated), group = warp / 4;
  const int down = lane / 8 >> shift, piece = (warp % 4 << shift) + lane / 8 - (down << shift);
  const int panel_bytes = p.tiling.most_rows * kStepBytes, panels = shift;
  const uint32_t box = first_stage + p.stages * p.stage_bytes + group * panels * panel_bytes;
  const uint32_t own = box + piece / 8 * panel_bytes + swizzled(down * 8 + lane % 8, piece);
  const bool is_sender = threadIdx.x % kWarpgroup == 0;
  if (is_sender) wait_until_boxes_are_read();
  sync_threads(5 + group, kWarpgroup);
  round_results<kType>(sums, tile.rows, gated, [&](int row, const Words& words) {
    store_columns(own + row * kStepBytes, words);
  });
  publish_to_async_units();
  sync_threads(5 + group, kWarpgroup);
  if (!is_sender || tile.rows == 0) return;
  const int first = tile.column * p.of(tile).tile_outputs + group * panels * kPanelOutputs;
  for (int i = 0; i < panels; ++i)
    store_box(p.out_maps[tile.product], first + i * kPanelOutputs, tile.first_row,
              box + i * panel_bytes);
}

#endif

template <int kMost>
__device__ __forceinline__ void store_floats(const Sums<kMost>& sums, const Destination& to,
                                             int warp) {
  const int lane = threadIdx.x % kWarpSize;
  const Destination own = to.from(lane % 4 * 2, warp * 32 + lane / 4, sizeof(float));
  COREX_UNROLL
  for (int eight = 0; eight < 2 * kMost; ++eight) {
    if (eight / 2 * kBandRows >= to.rows) break;
    const Pack results = sums.results(eight);
    COREX_UNROLL
    for (int i = 0; i < 8; ++i)
      own.from(0, i / 2 % 2 * 16 + i / 4 * 8, sizeof(float))
          .store(eight * 8 + i % 2, results.at[i]);
  }
}

template <int kMost>
__device__ __forceinline__ void store_partial(const Sums<kMost>& sums, float4* to, int rows,
                                              int warp) {
  const int lane = threadIdx.x % kWarpSize;
  to += warp * 2 * kWarpSize + lane;
  COREX_UNROLL
  for (int eight = 0; eight < 2 * kMost; ++eight, to += kFloat4sOfEight) {
    if (eight * 8 + lane % 4 * 2 >= rows) break;
    const Pack results = sums.results(eight);
    to[0] = {results.at[0], results.at[1], results.at[4], results.at[5]};
    to[kWarpSize] = {results.at[2], results.at[3], results.at[6], results.at[7]};
  }
}

#endif  // __CUDA_ARCH__ >= 800

}  // namespace gemm
}  // namespace corex
