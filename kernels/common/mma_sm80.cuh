// A warp's matrix products on tensor cores.
#pragma once

#include "common/copies_sm80.cuh"

namespace corex {

// Four 8 × 8 matrices. Lane l gives the shared address of row l % 8 of matrix l / 8.
template <bool kTransposed = false>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t row) {
#define COREX_LOAD(option)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                      \
               : "r"(row)                                                                \
               : "memory")
  if constexpr (kTransposed) {
    COREX_LOAD(".trans");
  } else {
    COREX_LOAD("");
  }
#undef COREX_LOAD
}

// sums (16 × 8) += a (16 × 16) · b (16 × 8). In FP8, which needs sm_89, the products are 32 long.
template <DType kType>
__device__ __forceinline__ void warp_product(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
#define COREX_MMA(depth, format)                                         \
  asm("mma.sync.aligned.m16n8k" #depth ".row.col.f32." format "." format \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"       \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == DType::bf16) {
    COREX_MMA(16, "bf16");
  } else if constexpr (kType == DType::e4m3) {
    COREX_MMA(32, "e4m3");
  } else {
    COREX_MMA(16, "f16");
  }
#undef COREX_MMA
}

}  // namespace corex
