// The residual addition and norm of one token by one block, which holds the row in registers.
// The sums are in the portable kernel's order, so that the bits are too.
#pragma once

#include "common/launch.cuh"
#include "common/team.cuh"
#include "norm/rms_norm.h"

namespace corex {

// A thread's packs of a row, with zeros past its end.
template <DType kFormat, int kCount, int kBlock>
struct RowPart {
  static constexpr DType kType = kFormat;
  static constexpr int kPacks = kCount, kThreads = kBlock;
  Words packs[kPacks];

  // The row is a whole block's, or one warp's.
  __device__ static uint32_t first_pack() {
    return kThreads == kWarpSize ? threadIdx.x % kWarpSize : threadIdx.x;
  }

  __device__ void add(const RowPart& other) {
#if __CUDA_ARCH__ >= 800
    constexpr uint32_t kOnes = 0x3f803f80;  // Ampere has no plain addition in bf16.
    COREX_UNROLL
    for (int i = 0; i < 4 * kPacks; ++i) {
      uint32_t &a = packs[i / 4].at[i % 4], b = other.packs[i / 4].at[i % 4];
      if (kType == DType::f16) asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
      if (kType == DType::bf16) asm("fma.rn.bf16x2 %0, %0, %2, %1;" : "+r"(a) : "r"(b), "r"(kOnes));
    }
#endif
  }
};

// Aligned rows in a 16-bit format, or none.
struct PackedRows {
  char* data;
  int64_t stride;  // bytes
  int packs;       // of a row

  PackedRows(const View& view)
      : data(view.data),
        stride(view.stride_bytes(0)),
        packs(view ? view.size[view.rank - 1] / kPack : 0) {}

  __device__ Words* row(int64_t i) const { return reinterpret_cast<Words*>(data + i * stride); }

  // As far as L2, where a late write would still be seen. A sector is two packs.
  template <int kThreads>
  __device__ void fetch(int64_t i = 0) const {
    COREX_NO_UNROLL
    for (int j = 2 * threadIdx.x; j < packs; j += 2 * kThreads) fetch_to_l2(row(i) + j);
  }

  template <typename Part>
  __device__ Part load(int64_t i = 0) const {
    Part part{};
    const uint32_t own = Part::first_pack();
    const Words* from = row(i) + own;
    COREX_UNROLL
    for (int j = 0; j < Part::kPacks; ++j) {
      if (own + j * Part::kThreads < packs) part.packs[j] = from[j * Part::kThreads];
    }
    return part;
  }

  template <typename Part>
  __device__ void store(int64_t i, const Part& part) const {
    const uint32_t own = Part::first_pack();
    Words* to = row(i) + own;
    COREX_UNROLL
    for (int j = 0; j < Part::kPacks; ++j) {
      if (own + j * Part::kThreads < packs) to[j * Part::kThreads] = part.packs[j];
    }
  }
};

// The dot product of two rows, in shared memory. The block syncs between the two calls.
struct alignas(16) BlockDot {
  float of_warp[kMaxTeamWidth / kWarpSize];

  // In a smaller block, a thread stands for several lanes of the portable kernel's team.
  template <typename Part>
  __device__ void gather(const Part& a, const Part& b) {
    constexpr int kLanes = kMaxTeamWidth / Part::kThreads;
    float sums[kLanes] = {};
    COREX_UNROLL
    for (int i = 0; i < Part::kPacks; ++i) {
      const Pack left = decode_pack(a.packs[i], Part::kType);
      const Pack right = decode_pack(b.packs[i], Part::kType);
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) sums[i % kLanes] += left.at[j] * right.at[j];
    }
    COREX_UNROLL
    for (float& sum : sums) sum = this_warp().sum(sum);
    COREX_UNROLL
    for (int i = 0; i < kLanes && threadIdx.x % kWarpSize == 0; ++i)
      of_warp[(i * Part::kThreads + threadIdx.x) / kWarpSize] = sums[i];
  }

  __device__ float total() const {
    float sum = of_warp[0];
    COREX_UNROLL
    for (int warp = 1; warp < kMaxTeamWidth / kWarpSize; ++warp) sum += of_warp[warp];
    return sum;
  }
};

struct TokenNorm {
  PackedRows residual, sum_out, weight, out;
  float weight_offset, eps, inverse_size;

  static TokenNorm of(const RmsNormArgs& a) {
    const float inverse_size = 1.0 / a.x.size[2];
    return {a.residual, a.sum_out, a.weight, a.out, a.weight_offset, a.eps, inverse_size};
  }

  __device__ float inverse_of(const BlockDot& squares) const {
    return inverse_sqrt(squares.total() * inverse_size + eps);
  }

  __device__ Words scaled(const Words& sum, float inverse, const Words& gains, DType type) const {
    Pack value = decode_pack(sum, type);
    const Pack gain = decode_pack(gains, type);
    COREX_UNROLL
    for (int j = 0; j < kPack; ++j)
      value.at[j] = value.at[j] * inverse * (gain.at[j] + weight_offset);
    return encode_pack(value, type);
  }

  // Stores a token's sum and its norm.
  template <typename Part>
  __device__ void finish(int64_t token, const Part& sum, const Part& gains) const {
    __shared__ BlockDot squares;
    sum_out.store(token, sum);
    squares.gather(sum, sum);
    __syncthreads();
    const float inverse = inverse_of(squares);
    Words* const to = out.row(token) + threadIdx.x;
    COREX_UNROLL
    for (int i = 0; i < Part::kPacks; ++i) {
      if (threadIdx.x + i * Part::kThreads >= out.packs) return;
      // A zero that ptxas cannot see. It would keep a long row's floats from the squares, and
      // spill.
      Words words = sum.packs[i];
      COREX_UNROLL
      for (uint32_t& word : words.at) word ^= Part::kPacks > 2 ? blockIdx.y : 0;
      to[i * Part::kThreads] = scaled(words, inverse, gains.packs[i], Part::kType);
    }
  }
};

// By the block of a token, before its wait. Prefetches of one line queue up in L2, and later blocks
// have no wait to fill.
__device__ __forceinline__ void fetch_ahead(const TokenNorm& norm) {
  if (blockIdx.x < 4) norm.weight.fetch<kNormThreads>();
  if (blockIdx.x < 256) norm.residual.fetch<kNormThreads>(blockIdx.x);
}

}  // namespace corex
