// The arithmetic of a grouped GEMM's tile by wgmma, in bands of 16 rows of x.
#pragma once

#include "formats/formats.cuh"
#include "linear/grouped_ring_sm80.cuh"

namespace corex {
namespace gemm {

#ifdef COREX_HAS_WGMMA

// Calls `run` with the number of bands as a constant.
template <int kFewest, int kMost, typename Run>
__device__ __forceinline__ void with_bands(int bands, Run run) {
  if constexpr (kMost > kFewest) {
    if (bands < kMost) return with_bands<kFewest, kMost - 1>(bands, run);
  }
  run(std::integral_constant<int, kMost>{});
}

// Where the tensor cores are the limit, a warp goes on to a step before the last has finished. That
// holds one stage more, which costs where memory is the limit.
template <int kBands>
constexpr bool kOverlaps = kBands >= 7;

// The operands of the ring's current step, if the weights need no widening.
struct StepOperands {
  SharedOperand weights[2], x;

  __device__ StepOperands(const Ring& ring, const Work& work)
      : weights{half(ring, work, 0), half(ring, work, 1)},
        x(SharedOperand(ring.first_stage + ring.layout.x_at) + ring.at * ring.stage_bytes) {}

 private:
  static __device__ SharedOperand half(const Ring& ring, const Work& work, int half) {
    const int first = weight_row(work.gated, work.warp / 4 * 4, half, 0);
    return SharedOperand(ring.first_stage + first * kStepBytes)
               .with_eight_rows_every(weight_row(work.gated, 0, 0, 8) * kStepBytes) +
           ring.at * ring.stage_bytes;
  }
};

template <DType kType, int kBands, int kMost>
__device__ __forceinline__ void multiply_plain(Sums<kMost>& sums, Ring& ring, const Work& work) {
  Barrier held{};
  COREX_NO_UNROLL
  for (int step = 0; step < work.steps; ++step, ring.advance()) {
    const StepOperands of(ring, work);
    ring.full().wait(ring.parity);
    publish_to_async_units();
    begin_products();
    COREX_UNROLL
    for (int at = 0; at < kStepBytes; at += 32) {
      group_product<kType, kBands * kBandRows>(sums.half[0], of.weights[0] + at, of.x + at,
                                               step + at > 0);
      group_product<kType, kBands * kBandRows>(sums.half[1], of.weights[1] + at, of.x + at,
                                               step + at > 0);
    }
    close_product_group();
    wait_for_product_groups<kOverlaps<kBands>>();
    if (!kOverlaps<kBands> || step > 0)
      release(kOverlaps<kBands> ? held : ring.empty(), ring.partners);
    held = ring.empty();
  }
  if (kOverlaps<kBands>) {
    wait_for_product_groups<0>();
    release(held, ring.partners);
  }
  pin<kBands * 8>(sums.half[0]);
  pin<kBands * 8>(sums.half[1]);
}

// One half changes its units while the tensor cores have the other. ptxas allows that only if no
// product is in flight from one turn of the loop to the next.
template <int kBands, int kMost>
__device__ __forceinline__ void multiply_in_fp8(Sums<kMost>& sums, Ring& ring, const Work& work) {
  const auto arrive = [&] {
    ring.full().wait(ring.parity);
    publish_to_async_units();
    return UnitChange<kBands * 8>(sums, ring, work);
  };
  UnitChange<kBands * 8> change = arrive();
  const auto start_step = [&](int step) {
    const StepOperands of(ring, work);
    COREX_UNROLL
    for (int h = 0; h < 2; ++h) {
      if (h == 1) change.apply(sums, 1);
      pin<kBands * 8>(sums.half[h]);
      begin_products();
      COREX_UNROLL
      for (int at = 0; at < kStepBytes; at += 32)
        group_product<DType::e4m3, kBands * kBandRows>(sums.half[h], of.weights[h] + at, of.x + at,
                                                       step + at > 0);
      close_product_group();
    }
    sums.hold(ring);
    ring.advance();
  };
  const auto finish_step = [&] {
    wait_for_product_groups<0>();
    pin<kBands * 8>(sums.half[0]);
    pin<kBands * 8>(sums.half[1]);
  };
  COREX_NO_UNROLL
  for (int step = 0; step + 1 < work.steps; ++step) {
    start_step(step);
    if (!kOverlaps<kBands>) finish_step(), release(sums.held, ring.partners);
    change = arrive();
    wait_for_product_groups<1>();
    pin<kBands * 8>(sums.half[0]);
    change.apply(sums, 0);
    pin<kBands * 8>(sums.half[0]);
    if (kOverlaps<kBands>) finish_step(), release(sums.held, ring.partners);
  }
  start_step(work.steps - 1);
  finish_step();
}

// A part is widened while the tensor cores have the one before.
template <int kBands, typename Reader, int kMost>
__device__ __forceinline__ void multiply_widened(Sums<kMost>& sums, Ring& ring, const Work& work,
                                                 Reader& reader) {
  COREX_NO_UNROLL
  for (int step = 0; step < work.steps; ++step, ring.advance()) {
    ring.full().wait(ring.parity);
    publish_to_async_units();
    COREX_UNROLL
    for (int part = 0; part < 4; ++part) {
      Fragments weights;
      reader.weights(weights, ring, part);
      const SharedOperand x(ring.x() + part / 2 * ring.layout.panel_bytes);
      begin_products();
      COREX_UNROLL
      for (int i = 0; i < 4; ++i) {
        group_product<Reader::kOperand, kBands * kBandRows>(sums.half[i % 2], weights[i / 2][i % 2],
                                                            x + (part % 2 * 64 + i / 2 * 32));
      }
      close_product_group();
      wait_for_product_groups<1>();
    }
    wait_for_product_groups<0>();
    pin<kBands * 8>(sums.half[0]);
    pin<kBands * 8>(sums.half[1]);
    release(ring.empty(), ring.partners);
  }
}

template <int kFewest, int kMost, typename Reader>
__device__ __forceinline__ void multiply_by_warpgroup(Sums<kMost>& sums, Ring& ring,
                                                      const Work& work, Reader& reader) {
  with_bands<kFewest, kMost>((work.rows + kBandRows - 1) / kBandRows, [&](auto bands) {
    constexpr int kBands = decltype(bands)::value;
    if constexpr (Reader::kMethod == Method::all_fp8) {
      multiply_in_fp8<kBands>(sums, ring, work);
    } else if constexpr (Reader::kMethod == Method::plain) {
      multiply_plain<Reader::kOperand, kBands>(sums, ring, work);
    } else {
      multiply_widened<kBands>(sums, ring, work, reader);
    }
  });
}

#endif

}  // namespace gemm
}  // namespace corex
