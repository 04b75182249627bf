// A GEMV's residual addition and norm, which each of its blocks works out for itself.
#pragma once

#include "common/gemv_layout.h"
#include "norm/token_norm.cuh"

namespace corex {
namespace gemv {

#if __CUDA_ARCH__ >= 900

// Before the wait for earlier kernels. Returns the thread's first pack of the weight.
__device__ __forceinline__ Words prepare_norm(const TokenNorm& norm, float* squares) {
  // The sums of the warps that this block lacks.
  if (threadIdx.x < kMostNormWarps && threadIdx.x >= blockDim.x / kWarpSize)
    squares[threadIdx.x] = 0;
  return threadIdx.x < norm.weight.packs ? norm.weight.row(0)[threadIdx.x] : Words{};
}

// Leaves the normalised token in `token`. `weight` is from `prepare_norm`.
template <DType kType>
__device__ void add_and_normalize(const TokenNorm& norm, const Words* x, Words weight, Words* token,
                                  float* squares) {
  constexpr uint32_t kZeros = 0x80008000;  // negative ones, which leave every sum as it is
  using Part = RowPart<kType, 1, 0>;
  const int packs = norm.weight.packs;
  float own = 0;
  COREX_NO_UNROLL
  for (int i = threadIdx.x; i < packs; i += blockDim.x) {
    Part sum{{x[i]}};
    sum.add(
        {{norm.residual.data ? norm.residual.row(0)[i] : Words{{kZeros, kZeros, kZeros, kZeros}}}});
    for (const float value : decode_pack(sum.packs[0], kType).at) own += value * value;
    token[i] = sum.packs[0];
    if (blockIdx.x == 0) norm.sum_out.row(0)[i] = sum.packs[0];
  }
  own = this_warp().sum(own);
  if (threadIdx.x % kWarpSize == 0) squares[threadIdx.x / kWarpSize] = own;
  __syncthreads();
  float all = 0;
  COREX_UNROLL
  for (int warp = 0; warp < kMostNormWarps; warp += 4) {
    const float4 part = *reinterpret_cast<const float4*>(squares + warp);
    all += (part.x + part.y) + (part.z + part.w);
  }
  const float inverse = inverse_sqrt(all * norm.inverse_size + norm.eps);
  COREX_NO_UNROLL
  for (int i = threadIdx.x; i < packs; i += blockDim.x) {
    if (i != threadIdx.x) weight = norm.weight.row(0)[i];
    const Words scaled = token[i] = norm.scaled(token[i], inverse, weight, kType);
    if (blockIdx.x == 0) norm.out.row(0)[i] = scaled;
  }
}

#endif

}  // namespace gemv
}  // namespace corex
