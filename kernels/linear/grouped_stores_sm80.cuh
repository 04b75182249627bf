// Writes the sums of a grouped GEMM's tile, which lie transposed, as rows of the output.
#pragma once

#include "linear/grouped_params_sm80.cuh"

namespace corex {
namespace gemm {

constexpr int kStagingBytes = kWarpSize * sizeof(Words);  // of a warp

#if __CUDA_ARCH__ >= 800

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

// As silu(gate) · up. Flushing denormals changes no result, and halves the instructions.
__device__ __forceinline__ float activate(float gate, float up) {
  float sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1; add.f32 %0, %0, 0f3f800000; rcp.approx.ftz.f32 %0, %0;"
      : "=f"(sigmoid)
      : "f"(gate * -1.4426950216293335f));
  return gate * sigmoid * up;
}

template <DType kType, int kMost>
__device__ __forceinline__ void store_gated(const Sums<kMost>& sums, const Destination& to,
                                            int warp, char* staging) {
  const int lane = threadIdx.x % kWarpSize;
  const Destination own = to.from(lane % 4 / 2 * 8 + lane / 4, warp * 16 + lane % 2 * 8, 2);
  COREX_UNROLL
  for (int band = 0; band < kMost; ++band) {
    if (band * kBandRows >= to.rows) break;
    const Pack eights[] = {sums.results(2 * band), sums.results(2 * band + 1)};
    Pack values;
    COREX_UNROLL
    for (int i = 0; i < 8; ++i)
      values.at[i] = activate(eights[i / 4].at[i % 4], eights[i / 4].at[4 + i % 4]);
    own.store(band * kBandRows, transposed(encode_pack(values, kType), staging));
  }
}

template <DType kType, int kMost>
__device__ __forceinline__ void store_rounded(const Sums<kMost>& sums, const Destination& to,
                                              int warp, char* staging) {
  const int lane = threadIdx.x % kWarpSize;
  const Destination own = to.from(lane / 4, warp * 32 + lane % 4 * 8, 2);
  COREX_UNROLL
  for (int band = 0; band < kMost; ++band) {
    if (band * kBandRows >= to.rows) break;
    Words words[2];
    COREX_UNROLL
    for (int eight = 0; eight < 2; ++eight) {
      const Pack results = sums.results(2 * band + eight);
      Pack values;
      COREX_UNROLL
      for (int i = 0; i < 8; ++i) values.at[i] = results.at[i / 2 % 2 * 4 + i / 4 * 2 + i % 2];
      words[eight] = encode_pack(values, kType);
    }
    COREX_UNROLL
    for (int eight = 0; eight < 2; ++eight)
      own.store(band * kBandRows + eight * 8, transposed(words[eight], staging));
  }
}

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
