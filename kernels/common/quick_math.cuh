// Functions from the GPU's approximate instructions.
#pragma once

namespace corex {

constexpr float kLog2E = 1.4426950408889634f;

// These two flush subnormal numbers to zero, which spares them a third of their instructions.
__device__ __forceinline__ float quick_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ __forceinline__ float quick_silu(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1.0f + quick_exp2(x * -kLog2E)));
  return x * inverse;
}

// silu(2 · half) in two instructions. Its absolute error is too large for fp16, but not for bf16.
__device__ __forceinline__ float silu_of_twice(float half) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half));
  return fmaf(half, tanh, half);
}

}  // namespace corex
