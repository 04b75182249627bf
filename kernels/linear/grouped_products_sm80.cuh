// The arithmetic of a grouped GEMM's tile. The weights are the left operand, so that the work
// follows the number of rows of x.
#pragma once

#include "linear/grouped_products_sm90.cuh"

namespace corex {
namespace gemm {

#if __CUDA_ARCH__ >= 800

// For up to kEights eights of rows of x.
template <int kEights, int kMost, typename Reader>
__device__ __forceinline__ void multiply_by_warp(Sums<kMost>& sums, Ring& ring, const Work& work,
                                                 Reader& reader) {
  constexpr bool kHolds = Reader::kOperand == DType::e4m3;
  const uint32_t own = swizzled(threadIdx.x % 8, threadIdx.x % kWarpSize / 8);
  COREX_NO_UNROLL
  for (int left = work.steps; left > 0; --left, ring.advance()) {
    ring.wait_until_full();
    if (Reader::kHasUnits) {
      const UnitChange<kEights * 4> change(sums, ring, work);
      change.apply(sums, 0);
      change.apply(sums, 1);
    }
    COREX_UNROLL
    for (int part = 0; part < Reader::kParts; ++part) {
      Fragments weights;
      reader.weights(weights, ring, part);
      const uint32_t first = ring.x() + part / 2 * ring.layout.panel_bytes + (own ^ part % 2 * 64);
      COREX_UNROLL
      for (int eight = 0; eight < kEights; ++eight) {
        if (eight > 2 * kFewBands && eight % 4 == 0 && eight * 8 >= work.rows) break;
        uint32_t x[4];
        load_matrices(x, first + eight * 8 * kStepBytes);
        COREX_UNROLL
        for (int i = 0; i < 4; ++i) {
          float (&four)[4] = reinterpret_cast<float (&)[4]>(sums.half[i % 2][eight * 4]);
          warp_product<Reader::kOperand>(four, weights[i / 2][i % 2], x[i / 2 * 2],
                                         x[i / 2 * 2 + 1]);
        }
      }
    }
    if (kHolds) sums.hold(ring);
    if (!kHolds || left > 1) release(ring.empty(), ring.partners);
  }
}

// For a warp whose rows are all beyond the weight's.
__device__ __forceinline__ void pass_steps(Ring& ring, int steps) {
  COREX_NO_UNROLL
  for (; steps > 0; --steps, ring.advance()) {
    ring.wait_until_full();
    release(ring.empty(), ring.partners);
  }
}

template <typename Known, int kMost, typename Reader>
__device__ __forceinline__ void multiply(Sums<kMost>& sums, Ring& ring, const Work& work,
                                         Reader reader) {
  if constexpr (kMost <= kFewBands) {
    if (work.rows <= 8) {
      multiply_by_warp<1>(sums, ring, work, reader);
    } else if (work.rows <= 16) {
      multiply_by_warp<2>(sums, ring, work, reader);
    } else {
      multiply_by_warp<2 * kMost>(sums, ring, work, reader);
    }
  } else {
#ifdef COREX_HAS_WGMMA
    constexpr int kFewest = Known::kIsTall ? kFewestTallBands : Known::kUsesMma ? kFewBands + 1 : 1;
    multiply_by_warpgroup<kFewest>(sums, ring, work, reader);
#else
    multiply_by_warp<2 * kMost>(sums, ring, work, reader);
#endif
  }
  if constexpr (Reader::kBoost != 1) {
    COREX_UNROLL
    for (int i = 0; i < kMost * 8 * sums.kHalves; ++i)
      sums.half[i % sums.kHalves][i / sums.kHalves] *= Reader::kBoost;
    COREX_UNROLL
    for (float& unit : sums.units) unit *= Reader::kBoost;
  }
}

#endif

}  // namespace gemm
}  // namespace corex
