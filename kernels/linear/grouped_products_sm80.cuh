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
  constexpr Method kMethod = Reader::kMethod;
  if (work.is_second_turn) ring.advance();
  COREX_NO_UNROLL
  for (int step = work.is_second_turn; step < work.steps; ++step, ring.advance()) {
    ring.full().wait(ring.parity);
    if (kMethod == Method::all_fp8 || kMethod == Method::widen_fp8) {
      const UnitChange<kEights * 4> change(sums, ring, work);
      change.apply(sums, 0);
      change.apply(sums, 1);
    }
    COREX_UNROLL
    for (int part = 0; part < (widens(kMethod) ? 4 : 2); ++part) {
      Fragments weights;
      reader.weights(weights, ring, part);
      COREX_UNROLL
      for (int eight = 0; eight < kEights; ++eight) {
        if (eight > 2 * kFewBands && eight % 4 == 0 && eight * 8 >= work.rows) break;
        uint32_t x[4];
        reader.inputs(x, ring, part, eight);
        COREX_UNROLL
        for (int i = 0; i < 4; ++i) {
          float (&four)[4] = reinterpret_cast<float (&)[4]>(sums.half[i % 2][eight * 4]);
          warp_product<Reader::kOperand>(four, weights[i / 2][i % 2], x[i / 2 * 2],
                                         x[i / 2 * 2 + 1]);
        }
      }
    }
    if (kMethod == Method::all_fp8) sums.hold(ring);
    if (kMethod != Method::all_fp8 || step + 1 < work.steps) release(ring.empty(), ring.partners);
    if (work.takes_turns) ++step, ring.advance();
  }
  if constexpr (kMethod == Method::widen_fp8) {
    COREX_UNROLL
    for (int i = 0; i < kEights * 8; ++i) sums.half[i % 2][i / 2] *= kFp8Boost<Reader::kOperand>;
    COREX_UNROLL
    for (float& unit : sums.units) unit *= kFp8Boost<Reader::kOperand>;
  }
}

// Gives the first warpgroup the sum of both. Nothing follows in the ring, so its stages are free.
template <int kMost>
__device__ __forceinline__ void join_turns(Sums<kMost>& sums, const Ring& ring, const Work& work) {
  const auto each_eight = [&](auto visit) {
    COREX_UNROLL
    for (int eight = 0; eight < 2 * kMost; ++eight) {
      if (eight * 8 >= work.rows) break;
      visit(eight,
            ring.first_stage + (eight * kWarpgroup + threadIdx.x % kWarpgroup) * sizeof(Pack));
    }
  };
  sync_threads(1, 2 * kWarpgroup);
  if (work.is_second_turn)
    each_eight([&](int eight, uint32_t at) { store_shared(at, sums.results(eight)); });
  sync_threads(1, 2 * kWarpgroup);
  each_eight([&](int eight, uint32_t at) {
    const Pack own = sums.results(eight), other = load_shared<Pack>(at);
    COREX_UNROLL
    for (int i = 0; i < 8; ++i) sums.half[i / 4][eight * 4 + i % 4] = own.at[i] + other.at[i];
  });
  sums.units[0] = sums.units[1] = 1;
}

// kMethod is the launch's. The order in which FP8 is widened does not suit wgmma.
template <Method kMethod, int kMost, typename Reader>
__device__ __forceinline__ void multiply(Sums<kMost>& sums, Ring& ring, const Work& work,
                                         Reader reader) {
  if constexpr (kMost == kFewBands) {
    if (work.rows <= 8) return multiply_by_warp<1>(sums, ring, work, reader);
    if (work.rows <= 16) return multiply_by_warp<2>(sums, ring, work, reader);
    multiply_by_warp<4>(sums, ring, work, reader);
#ifdef COREX_HAS_WGMMA
  } else if constexpr (kMethod != Method::widen_fp8) {
    multiply_by_warpgroup<kUsesMma<kMethod> ? kFewBands + 1 : 1>(sums, ring, work, reader);
#endif
  } else {
    multiply_by_warp<2 * kMost>(sums, ring, work, reader);
  }
}

#endif

}  // namespace gemm
}  // namespace corex
