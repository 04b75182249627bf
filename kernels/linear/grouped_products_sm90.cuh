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

__device__ __forceinline__ void wait_for_step(const Ring& ring, const Work& work) {
  ring.wait_until_full();
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p fence.proxy.async.shared::cta; }" ::"r"(
                   int{work.is_gathered})
               : "memory");
}

__device__ __forceinline__ void meet_other_warpgroup_if(bool is_due) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p bar.sync 3, 256; }" ::"r"(int{is_due})
               : "memory");
}

// The operands of the ring's current step, if the weights need no widening.
struct StepOperands {
  SharedOperand weights[2], x;

  __device__ StepOperands(const Ring& ring, const Work& work)
      : StepOperands(uniform(ring.stage()), ring.layout, work) {}

 private:
  __device__ StepOperands(uint32_t stage, const StageLayout& layout, const Work& work)
      : weights{half(stage, work, 0), half(stage, work, 1)}, x(stage + layout.x_at) {}

  static __device__ SharedOperand half(uint32_t stage, const Work& work, int half) {
    const int first = weight_row(work.box_rows, work.gated, work.warp / 4 * 4, half, 0);
    return SharedOperand(stage + first * kStepBytes)
        .with_eight_rows_every(weight_row(work.box_rows, work.gated, 0, 0, 8) * kStepBytes);
  }
};

template <DType kType, int kBands, int kMost>
__device__ __forceinline__ void multiply_plain(Sums<kMost>& sums, Ring& ring, const Work& work) {
  constexpr bool kHolds = kType == DType::e4m3, kGoesOn = kHolds || kOverlaps<kBands>;
  Barrier held{};
  COREX_NO_UNROLL
  for (int step = 0; step < work.steps; ++step, ring.advance()) {
    const StepOperands of(ring, work);
    wait_for_step(ring, work);
    begin_products();
    COREX_UNROLL
    for (int at = 0; at < kStepBytes; at += 32) {
      COREX_UNROLL
      for (int h = 0; h < Sums<kMost>::kHalves; ++h)
        group_product<kType, kBands * kBandRows>(sums.half[h], of.weights[h] + at, of.x + at,
                                                 step + at > 0);
    }
    close_product_group();
    wait_for_product_groups<kGoesOn>();
    if (!kGoesOn || step > 0) release(kGoesOn ? held : ring.empty(), ring.partners);
    held = ring.empty();
    if (kHolds) sums.hold(ring);
  }
  if (kGoesOn) {
    wait_for_product_groups<0>();
    if (!kHolds) release(held, ring.partners);
  }
  sums.template pin_all<kBands>();
}

// One half changes its units while the tensor cores have the other. ptxas allows that only if no
// product is in flight from one turn of the loop to the next.
template <int kBands, int kMost>
__device__ __forceinline__ void multiply_in_fp8(Sums<kMost>& sums, Ring& ring, const Work& work) {
  const auto arrive = [&] {
    wait_for_step(ring, work);
    return UnitChange<kBands * 8>(sums, ring, work);
  };
  wait_for_product_groups<0>();  // None is in flight, but ptxas would wait in the loop to be sure.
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
    sums.template pin_all<kBands>();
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

// With one half, a warpgroup changes its units while the tensor cores have the other's step.
// Left alone, the two would multiply together and then both leave the tensor cores idle.
template <int kBands>
__device__ __forceinline__ void multiply_tall_in_fp8(Sums<kTallBands>& sums, Ring& ring,
                                                     const Work& work) {
  StepOperands of(ring, work);
  const auto arrive = [&] {
    of = StepOperands(ring, work);
    wait_for_step(ring, work);
    return UnitChange<kBands * 8>(sums, ring, work);
  };
  const auto start_step = [&](int step) {
    meet_other_warpgroup_if(work.is_staggered && work.warp >= 4);
    sums.template pin_all<kBands>();
    begin_products();
    COREX_UNROLL
    for (int at = 0; at < kStepBytes; at += 32)
      group_product<DType::e4m3, kBands * kBandRows>(sums.half[0], of.weights[0] + at, of.x + at,
                                                     step + at > 0);
    close_product_group();
    meet_other_warpgroup_if(work.is_staggered && work.warp < 4);
    sums.hold(ring);
    ring.advance();
  };
  const auto finish_step = [&] {
    wait_for_product_groups<0>();
    sums.template pin_all<kBands>();
  };
  wait_for_product_groups<0>();  // as above
  arrive();
  COREX_NO_UNROLL
  for (int step = 0; step + 1 < work.steps; ++step) {
    start_step(step);
    const UnitChange<kBands * 8> change = arrive();
    ring.has_x().wait(ring.parity);  // Its branch keeps ptxas from waiting before it divides.
    finish_step();
    release(sums.held, ring.partners);
    change.apply(sums, 0);
  }
  start_step(work.steps - 1);
  finish_step();
}

// A part is widened while the tensor cores have the one before.
template <int kBands, typename Reader, int kMost>
__device__ __forceinline__ void multiply_widened(Sums<kMost>& sums, Ring& ring, const Work& work,
                                                 Reader& reader) {
  // ptxas lets no such product stay in flight from one turn of the loop to the next. So the next
  // step's first part is widened in this turn, unless memory is the limit and needs the stage.
  constexpr bool kLooksAhead = !Reader::kHasUnits;
  constexpr int kHalves = Sums<kMost>::kHalves;
  Fragments weights[2];
  SharedOperand x(0);
  const auto start_step = [&] {
    x = SharedOperand(uniform(ring.x()));
    wait_for_step(ring, work);
    reader.weights(weights[0], ring, 0);
  };
  if (kLooksAhead) start_step();
  COREX_NO_UNROLL
  for (int left = work.steps; left > 0; --left) {
    if (!kLooksAhead) wait_for_step(ring, work);
    if constexpr (Reader::kHasUnits) {
      const UnitChange<kBands * 8> change(sums, ring, work);
      change.apply(sums, 0);
      change.apply(sums, 1);
      sums.template pin_all<kBands>();
    }
    if (!kLooksAhead) x = SharedOperand(uniform(ring.x()));
    const Barrier held = ring.empty();
    if (!kLooksAhead) reader.weights(weights[0], ring, 0);
    COREX_UNROLL
    for (int part = 0; part < Reader::kParts; ++part) {
      begin_products();
      COREX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int product = kHalves == 2 ? i / 2 : i % 2, side = kHalves == 2 ? i % 2 : i / 2;
        const int piece = kHalves == 2 ? part : 2 * part + side;
        group_product<Reader::kOperand, kBands * kBandRows>(
            sums.half[side % kHalves], weights[part % 2][product][side],
            x + (piece / 2 * ring.layout.panel_bytes + piece % 2 * 64 + product * 32));
      }
      close_product_group();
      wait_for_product_groups<1>();
      if (part + 1 < Reader::kParts) reader.weights(weights[(part + 1) % 2], ring, part + 1);
    }
    if (left > 1) ring.advance();
    if (kLooksAhead) {
      start_step();
      COREX_UNROLL
      for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(weights[0][i / 4 % 2][i / 8][i % 4]));
      ring.has_x().wait(ring.parity);  // Its branch keeps ptxas from waiting before it widens.
    }
    wait_for_product_groups<0>();
    sums.template pin_all<kBands>();
    release(held, ring.partners);
  }
  ring.advance();
}

template <int kFewest, int kMost, typename Reader>
__device__ __forceinline__ void multiply_by_warpgroup(Sums<kMost>& sums, Ring& ring,
                                                      const Work& work, Reader& reader) {
  with_bands<kFewest, kMost>((work.rows + kBandRows - 1) / kBandRows, [&](auto bands) {
    constexpr int kBands = decltype(bands)::value;
    if constexpr (Reader::kOperand == DType::e4m3 && kMost == kTallBands) {
      if (work.group_shift == kWholeRow)
        return multiply_plain<DType::e4m3, kBands>(sums, ring, work);
      multiply_tall_in_fp8<kBands>(sums, ring, work);
    } else if constexpr (Reader::kOperand == DType::e4m3) {
      multiply_in_fp8<kBands>(sums, ring, work);
    } else if constexpr (std::is_same_v<Reader, DirectReader<Reader::kOperand>>) {
      multiply_plain<Reader::kOperand, kBands>(sums, ring, work);
    } else {
      multiply_widened<kBands>(sums, ring, work, reader);
    }
  });
}

#endif

}  // namespace gemm
}  // namespace corex
