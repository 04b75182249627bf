// A warp's matrix products at nearly the precision of fp32: in TF32, with each factor that has more
// digits split in two. Lane 4g + t holds rows g and g + 8 of the sums, in columns 2t and 2t + 1.
#pragma once

#include "common/scalar.h"

namespace corex::tf32 {

__device__ inline float high(float x) { return from_bits(to_bits(x) & 0xffffe000); }
__device__ inline float low(float x) { return x - high(x); }

// sums (16 × 8) += a (16 × 8) · b (8 × 8). `a` is the lane's two rows at depth t, and then at depth
// t + 4. b0 and b1 are column g at those depths.
__device__ inline void multiply(float (&sums)[4], const float (&a)[4], float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(to_bits(a[0])), "r"(to_bits(a[1])), "r"(to_bits(a[2])), "r"(to_bits(a[3])),
        "r"(to_bits(b0)), "r"(to_bits(b1)));
}

// The same for factors that came from these formats, of which those of 16 bits are exact in TF32.
template <DType kA, DType kB>
__device__ void multiply(float (&sums)[4], const float (&a)[4], float b0, float b1) {
  if constexpr (kA != DType::f32) {
    static_assert(kB != DType::f32);
    multiply(sums, a, b0, b1);
  } else {
    const float highs[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
    if constexpr (kB == DType::f32) {
      multiply(sums, highs, low(b0), low(b1));
      b0 = high(b0), b1 = high(b1);
    }
    multiply(sums, {low(a[0]), low(a[1]), low(a[2]), low(a[3])}, b0, b1);
    multiply(sums, highs, b0, b1);
  }
}

}  // namespace corex::tf32
