// The arithmetic of a grouped GEMM's tile, by wgmma on Hopper and by mma elsewhere. The weights are
// the left operand, so that the work follows the number of rows of x, in slabs of 16.
#pragma once

#include "common/mma_sm80.cuh"
#include "common/wgmma_sm90.cuh"
#include "linear/grouped_tiles_sm80.cuh"

namespace corex {
namespace gemm {

constexpr int kMultiplyingWarps = 8, kBoxRows = 128, kStepBytes = 128;
constexpr int kBoxBytes = kBoxRows * kStepBytes;
constexpr int kStagingBytes = kWarpSize * sizeof(Words);  // of a warp

// As many as leave registers for the rest.
constexpr int kSlabsWithWgmma = 10, kSlabsWithMma = 6;
#ifdef COREX_HAS_WGMMA
constexpr int kMaxSlabs = kSlabsWithWgmma;
#else
constexpr int kMaxSlabs = kSlabsWithMma;
#endif

// The stages of shared memory through which a tile's steps pass. Each holds 128 bytes of one or two
// boxes of weight rows, and then of the rows of x, all `swizzled`.
struct Ring {
  uint32_t first_stage, barriers;
  int stages, stage_bytes, weight_bytes, partners;
  int at = 0, parity = 0;

  __device__ uint32_t stage() const { return first_stage + at * stage_bytes; }
  __device__ uint32_t x() const { return stage() + weight_bytes; }
  __device__ Barrier full() const { return {barriers + at * 16}; }
  __device__ Barrier empty() const { return {barriers + at * 16 + 8}; }

  __device__ void advance() {
    if (++at == stages) at = 0, parity ^= 1;
  }
};

#if __CUDA_ARCH__ >= 800

// A warp has two halves of 16 weight rows. Gated, they are the gate and up rows of 16 outputs.
// Otherwise they take turns, eight rows each, through 32 outputs: 64 bytes of each result row.
struct Sums {
  float half[2][kMaxSlabs * 8];
};

__device__ __forceinline__ int weight_row(bool gated, int warp, int half, int row) {
  return gated ? half * kBoxRows + warp * 16 + row : warp * 32 + row / 8 * 16 + half * 8 + row % 8;
}

// A partner's weights land in this block's stage too.
__device__ __forceinline__ void release(Barrier empty, int partners) {
  const int lane = threadIdx.x % kWarpSize;
  __syncwarp();
  if (lane == 0) empty.arrive();
#ifdef COREX_HAS_WGMMA
  if (lane == 1 && partners > 1) empty.arrive_in_block(blockIdx.x % 2 ^ 1);
#endif
}

#ifdef COREX_HAS_WGMMA

template <DType kType, int kSlabs = kMaxSlabs>
__device__ __forceinline__ void multiply(Sums& sums, Ring& ring, int warp, bool gated, int slabs,
                                         int steps) {
  if constexpr (kSlabs > 1) {
    if (slabs < kSlabs) return multiply<kType, kSlabs - 1>(sums, ring, warp, gated, slabs, steps);
  }
  const auto half_of_weights = [&](int half) {
    const int first = weight_row(gated, warp / 4 * 4, half, 0);
    return SharedOperand(ring.first_stage + first * kStepBytes)
        .with_eight_rows_every(weight_row(gated, 0, 0, 8) * kStepBytes);
  };
  // Where the tensor cores are the limit, they get a step before the last has finished. That holds
  // one stage more, which costs where memory is the limit.
  constexpr bool kOverlaps = kSlabs >= 7;
  Barrier held{};
  COREX_NO_UNROLL
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const uint32_t stage = ring.at * ring.stage_bytes;
    const SharedOperand low = half_of_weights(0) + stage, high = half_of_weights(1) + stage;
    const SharedOperand x = SharedOperand(ring.first_stage + ring.weight_bytes) + stage;
    ring.full().wait(ring.parity);
    publish_to_async_units();
    begin_products();
    COREX_UNROLL
    for (int at = 0; at < kStepBytes; at += 32) {
      group_product<kType, kSlabs * kSlab>(sums.half[0], low + at, x + at, step + at > 0);
      group_product<kType, kSlabs * kSlab>(sums.half[1], high + at, x + at, step + at > 0);
    }
    close_product_group();
    wait_for_product_groups<kOverlaps>();
    if (!kOverlaps || step > 0) release(kOverlaps ? held : ring.empty(), ring.partners);
    held = ring.empty();
  }
  if (kOverlaps) {
    wait_for_product_groups<0>();
    release(held, ring.partners);
  }
  pin(sums.half[0]);
  pin(sums.half[1]);
}

#else

template <DType kType>
__device__ __forceinline__ void multiply(Sums& sums, Ring& ring, int warp, bool gated, int slabs,
                                         int steps) {
  const int lane = threadIdx.x % kWarpSize;
  sums = {};
  COREX_NO_UNROLL
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.full().wait(ring.parity);
    COREX_UNROLL
    for (int piece = 0; piece < kStepBytes / 16; piece += 2) {
      uint32_t weights[2][4], x[4];
      COREX_UNROLL
      for (int h = 0; h < 2; ++h) {
        const int row = weight_row(gated, warp, h, lane % 16);
        load_matrices(weights[h], ring.stage() + swizzled(row, piece + lane / 16));
      }
      COREX_UNROLL
      for (int slab = 0; slab < kMaxSlabs; ++slab) {
        if (slab >= slabs) break;
        const int row = slab * kSlab + lane / 16 * 8 + lane % 8;
        load_matrices(x, ring.x() + swizzled(row, piece + lane / 8 % 2));
        COREX_UNROLL
        for (int i = 0; i < 4; ++i) {
          float (&four)[4] = reinterpret_cast<float (&)[4]>(sums.half[i / 2][slab * 8 + i % 2 * 4]);
          warp_product<kType>(four, weights[i / 2], x[i % 2 * 2], x[i % 2 * 2 + 1]);
        }
      }
    }
    release(ring.empty(), 1);
  }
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
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                   shared_address(place(lane % 8, lane / 8))),
               "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3])
               : "memory");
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
  int64_t stride;  // bytes
  int rows, columns;

  __device__ void store(int row, int column, const Words& eight) const {
    if (row < rows && column < columns)
      *reinterpret_cast<Words*>(data + row * stride + column * 2) = eight;
  }
};

template <DType kType>
__device__ __forceinline__ void store_gated(const Sums& sums, const Destination& to, int warp,
                                            char* staging) {
  const int lane = threadIdx.x % kWarpSize, column = warp * 16 + lane % 2 * 8;
  COREX_UNROLL
  for (int slab = 0; slab < kMaxSlabs; ++slab) {
    if (slab * kSlab >= to.rows) break;
    Pack values;
    COREX_UNROLL
    for (int i = 0; i < 8; ++i)
      values.at[i] = silu(sums.half[0][slab * 8 + i]) * sums.half[1][slab * 8 + i];
    const Words words = transposed(encode_pack(values, kType), staging);
    const int row = slab * kSlab + lane % 4 / 2 * 8 + lane / 4;
    to.store(row, column, words);
  }
}

template <DType kType>
__device__ __forceinline__ void store_rounded(const Sums& sums, const Destination& to, int warp,
                                              char* staging) {
  const int lane = threadIdx.x % kWarpSize, column = warp * 32 + lane % 4 * 8;
  COREX_UNROLL
  for (int eight = 0; eight < 2 * kMaxSlabs; ++eight) {
    if (eight / 2 * kSlab >= to.rows) break;
    Pack values;
    COREX_UNROLL
    for (int i = 0; i < 8; ++i) values.at[i] = sums.half[i / 2 % 2][eight * 4 + i / 4 * 2 + i % 2];
    const Words words = transposed(encode_pack(values, kType), staging);
    const int row = eight * 8 + lane / 4;
    to.store(row, column, words);
  }
}

__device__ __forceinline__ void store_floats(const Sums& sums, const Destination& to, int warp) {
  const int lane = threadIdx.x % kWarpSize;
  COREX_UNROLL
  for (int i = 0; i < 4 * kMaxSlabs; ++i) {
    const int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (i / 4 * kSlab >= to.rows) break;
    float* out = reinterpret_cast<float*>(to.data + row * to.stride);
    COREX_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int column = warp * 32 + j * 8 + lane / 4;
      if (row < to.rows && column < to.columns)
        out[column] = sums.half[j % 2][i / 2 * 4 + j / 2 * 2 + i % 2];
    }
  }
}

#endif  // __CUDA_ARCH__ >= 800

}  // namespace gemm
}  // namespace corex
