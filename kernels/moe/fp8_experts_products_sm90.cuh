// A warpgroup's part in a job of fp8_experts.h. Its slab of x is the left operand, so a thread has
// two rows and their scales to itself. It waits for each step's products, and changes its sums'
// units while the other warpgroups have the tensor cores.
#pragma once

#include "common/mma_sm80.cuh"
#include "common/quick_math.cuh"
#include "linear/fp8_rounding.cuh"
#include "moe/fp8_experts_block_sm90.cuh"
#include "moe/quad_exchange.cuh"

namespace corex {
namespace fp8_experts {

#ifdef COREX_HAS_WGMMA

using SlabStep = uint32_t[kTile / 32][4];

using Sums = float[kTile / 2];

// Runs `start` and waits for the products that it has started.
template <typename Start, typename... Each>
__device__ __forceinline__ void multiply(Start start, Each&... sums) {
  (pin(sums), ...);
  begin_products();
  start();
  close_product_group();
  wait_for_product_groups<0>();
  (pin(sums), ...);
}

// Number i of the 32 sums that a thread has in a tile of one of its rows.
__device__ __forceinline__ int sum_at(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }

// The largest size among those. NaN wins.
__device__ __forceinline__ float top_of(const Sums& sums, int half) {
  float tops[2] = {};
  COREX_UNROLL
  for (int i = 0; i < kTile / kParts; ++i)
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(tops[i % 2]) : "f"(fabsf(sums[sum_at(half, i)])));
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(tops[0]) : "f"(tops[1]));
  return tops[0];
}

class Multiplier {
 public:
  __device__ Multiplier(const Params& p, Shared& shared, int slab)
      : p_(p), s_(shared), slab_(slab), weights_(shared.of_weights), x_(shared.of_slabs[slab]) {}

  __device__ __forceinline__ void run() {
    for (Turn turn(s_.of_jobs);; turn.release()) {
      turn.wait_until_full();
      const Job& job = s_.jobs[turn.at()];
      if (uniform(job.stages) == 0) return;
      barrier_at(s_.has_scales[turn.at()]).wait(turn.parity());
      if (uniform(job.rows) <= slab_ * kSlabRows) {
        COREX_NO_UNROLL
        for (int left = uniform(job.stages); left > 0; --left, weights_.release())
          weights_.wait_until_full();
      } else if (uniform(job.is_down())) {
        down(job);
      } else {
        gate_and_up(job);
      }
    }
  }

 private:
  __device__ static int row_of_warp() { return threadIdx.x % kWarpgroup / kWarpSize * 16; }
  __device__ int own_row() const { return slab_ * kSlabRows + row_of_warp() + lane() / 4; }

  __device__ SharedOperand await_weights() const {
    weights_.wait_until_full();
    return SharedOperand(shared_address(s_.weights[weights_.at()]));
  }

  __device__ __forceinline__ void take(SlabStep& x) {
    const uint32_t own = swizzled(row_of_warp() + lane() % 16, lane() / 16);
    x_.wait_until_full();
    COREX_UNROLL
    for (int i = 0; i < kTile / 32; ++i)
      load_matrices(x[i], shared_address(s_.slabs[slab_][x_.at()]) + (own ^ i * 32));
    x_.release();
  }

  // Beside these sums ptxas has no registers for x. Undefined, they would stay live through `down`.
  __device__ __forceinline__ void gate_and_up(const Job& job) {
    const float2* const factors = reinterpret_cast<const float2*>(job.factors);
    const int steps = uniform(job.stages);
    Sums sums = {}, up = {};
    COREX_NO_UNROLL
    for (int step = 0;;) {
      x_.wait_until_full();
      publish_to_async_units();
      const SharedOperand x(shared_address(s_.slabs[slab_][x_.at()])), weights = await_weights();
      multiply(
          [&] {
            COREX_UNROLL
            for (int at = 0; at < kTile; at += 32) {
              group_product<DType::e4m3, kTile>(sums, x + at, weights + at);
              group_product<DType::e4m3, kTile>(up, x + at, weights + (kBoxBytes + at));
            }
          },
          sums, up);
      x_.release();
      weights_.release();
      if (++step == steps) break;
      const float2 ratios = factors[step];
      COREX_UNROLL
      for (int i = 0; i < kTile / 2; ++i) sums[i] *= ratios.x, up[i] *= ratios.y;
    }
    store_activated(job, sums, up, factors[steps]);
  }

  // In FP8, with a scale for each row of the tile.
  __device__ __forceinline__ void store_activated(const Job& job, Sums& sums, const Sums& up,
                                                  const float2& units) const {
    const Operands& next = p_.operands[job.product + 2];
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = own_row() + half * 8;
      const float x_scale = job.x_scales[row][0], to_half_gate = units.x * x_scale * 0.5f;
      COREX_UNROLL
      for (int i = 0; i < kTile / kParts; ++i) {
        const int at = sum_at(half, i);
        sums[at] = silu_of_twice(sums[at] * to_half_gate) * up[at];
      }
      float range = fmaxf(top_of(sums, half), kLeastFp8Range);
      range = fmaxf(range, __shfl_xor_sync(~0u, range, 1));
      range = fmaxf(range, __shfl_xor_sync(~0u, range, 2));
      const float factor = __fdividef(kLargestFp8, range);
      const int64_t own = job.first_row + row;
      char* const out = next.x + (own * next.steps + job.first_tile) * kTile + lane() % 4 * 16;
      COREX_UNROLL
      for (int piece = 0; piece < 2; ++piece) {
        Words words;
        COREX_UNROLL
        for (int w = 0; w < 4; ++w) {
          const auto at = [&](int i) {
            return sums[sum_at(half, piece * 16 + w * 4 + i)] * factor;
          };
          words.at[w] = four_in_fp8(at(0), at(1), at(2), at(3));
        }
        const auto [a, b, c, d] = exchanged_in_quad(words).at;
        if (row < job.rows) {
          *reinterpret_cast<Words*>(out + piece * 64) = {
              {__byte_perm(a, b, 0x5410), __byte_perm(c, d, 0x5410), __byte_perm(a, b, 0x7632),
               __byte_perm(c, d, 0x7632)}};
        }
      }
      if (row < job.rows && lane() % 4 == 0) {
        p_.activated_scales[(own + job.product * p_.tiling.rows) * kMostDownSteps +
                            job.first_tile] = range * (1 / kLargestFp8) * (units.y * x_scale);
      }
    }
  }

  // Of one of the thread's rows, whose sums are in `unit`s.
  __device__ __forceinline__ static void store_coded(const Sums& sums, int half, float unit,
                                                     char* codes, uint16_t* scale, bool is_live) {
    // Rounded, the scale may be 0.4% short, which leaves a code within its byte.
    const uint32_t bits = encode_bf16(top_of(sums, half) * unit * (1.0f / 127));
    const float factor = __fdividef(unit, decode(bits, DType::bf16));
    COREX_UNROLL
    for (int piece = 0; piece < 2; ++piece) {
      Words words;
      COREX_UNROLL
      for (int w = 0; w < 4; ++w) {
        // The bytes above a code are zero, up to the exponent's.
        const auto code = [&](int i) {
          return to_bits(
              fmaf(sums[sum_at(half, piece * 16 + w * 4 + i)], factor, 0x1p23f + kCodeOfZero));
        };
        words.at[w] = __byte_perm(code(1) * 256 + code(0), code(3) * 256 + code(2), 0x5410);
      }
      if (is_live) *reinterpret_cast<Words*>(codes + piece * 64) = words;
    }
    if (is_live) *scale = bits;
  }

  // The slab stays in registers while the tiles pass.
  __device__ __forceinline__ void down(const Job& job) {
    constexpr float kLeastUnit = 0x1p-80f;
    const int steps = uniform(p_.operands[job.product].steps), tiles = uniform(job.tiles);
    const int row_bytes = p_.operands[2].tiles * kTile, live = job.rows - own_row();
    const int64_t row = job.first_row + own_row() + job.product % 2 * p_.tiling.rows;
    char* codes = p_.codes + row * row_bytes + job.first_tile * kTile + lane() % 4 * 16;
    uint16_t* const first_scales = p_.code_scales + row * kRowScales + lane() % 4;
    SlabStep x[kMostDownSteps] = {};
    const auto do_tile = [&](int tile, bool is_first) {
      Sums sums;
      float units[2];
      SharedOperand weights(0);
      COREX_UNROLL
      for (int step = 0; step < kMostDownSteps; ++step) {
        if (step > 0 && step >= steps) break;
        if (is_first) take(x[step]);
        COREX_UNROLL
        for (int half = 0; half < 2; ++half) {
          const float unit = as_unit(
              job.factors[tile * kMostDownSteps + step] * job.x_scales[own_row() + half * 8][step],
              kLeastUnit);
          if (step > 0) {
            const float ratio = units[half] * inverse_of_normal(unit);
            COREX_UNROLL
            for (int i = 0; i < kTile / kParts; ++i) sums[sum_at(half, i)] *= ratio;
          }
          units[half] = unit;
        }
        weights = step % 2 ? weights + kBoxBytes : await_weights();
        multiply(
            [&] {
              COREX_UNROLL
              for (int i = 0; i < kTile / 32; ++i)
                group_product<DType::e4m3, kTile>(sums, x[step][i], weights + i * 32, step + i > 0);
            },
            sums);
        if (step % 2 || step + 1 == steps) weights_.release();
      }
      uint16_t* const scales =
          first_scales + scales_of_tile(uniform(job.first_tile) + tile, p_.coded_rows);
      COREX_UNROLL
      for (int half = 0; half < 2; ++half) {
        store_coded(sums, half, units[half], codes + half * 8 * row_bytes,
                    scales + half * 8 * kRowScales, half * 8 < live);
      }
      codes += kTile;
    };
    do_tile(0, true);
    COREX_NO_UNROLL
    for (int tile = 1; tile < tiles; ++tile) do_tile(tile, false);
  }

  const Params& p_;
  Shared& s_;
  const int slab_;
  Turn<kWeightStages> weights_;
  Turn<kSlabStages> x_;
};

#endif

}  // namespace fp8_experts
}  // namespace corex
