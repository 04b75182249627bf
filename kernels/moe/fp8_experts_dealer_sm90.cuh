// The warp of fp8_experts.h that does all that waits on memory between jobs: it draws a job, waits
// for its inputs, looks up its rows and scales, and reports it when it is done.
#pragma once

#include "linear/fp8_rounding.cuh"
#include "linear/grouped_tiles_sm80.cuh"
#include "moe/fp8_experts_block_sm90.cuh"

namespace corex {
namespace fp8_experts {

#ifdef COREX_HAS_WGMMA

// A job waits only for jobs with lower numbers, which running blocks hold.
class Dealer {
 public:
  __device__ Dealer(const Params& p, Shared& shared) : p_(p), s_(shared) {}

  __device__ void run(const gemm::Tiles& groups) {
    for (;; ++posted_) {
      until([&] { return posted_ - reported_ < kJobStages; });
      gemm::Tile tile;
      const bool is_found = groups.find(next_number(), tile);
      const int at = posted_ % kJobStages;
      Job& job = s_.jobs[at];
      if (is_found) {
        describe(job, tile);
        job.is_down() ? prepare_down(job) : prepare_up(job);
      } else if (lane() == 0) {
        job.stages = 0;
      }
      barrier_at(s_.has_scales[at]).arrive_after_copies();
      barrier_at(s_.of_jobs.full[at]).arrive();
      if (!is_found) break;
    }
    until([&] { return reported_ == posted_; });
    wait_for_copies();
  }

 private:
  // Others may be waiting for this block's reports meanwhile.
  template <typename IsReady>
  __device__ __forceinline__ void until(IsReady is_ready) {
    while (!__all_sync(~0u, is_ready())) {
      const int at = reported_ % kJobStages;
      const Barrier done = barrier_at(s_.of_jobs.empty[at]);
      if (!__all_sync(~0u, done.has_completed(reported_ / kJobStages % 2))) {
        __nanosleep(100);
        continue;
      }
      if (lane() == 0 && !s_.jobs[at].is_down()) {
        asm volatile(
            "red.release.gpu.global.add.u32 [%0], 1;" ::"l"(p_.counters + 1 + s_.jobs[at].share)
            : "memory");
      }
      ++reported_;
    }
  }

  __device__ __forceinline__ int next_number() {
    until([&] { return barrier_at(s_.wants_job).has_completed((posted_ + 1) % 2); });
    return uniform(lane() == 0 ? atomicInc(p_.counters, INT32_MAX) : 0);
  }

  __device__ __forceinline__ void describe(Job& job, const gemm::Tile& tile) const {
    if (lane() == 0) {
      const Operands& of = p_.operands[tile.product];
      const int most = tile.is_second() ? p_.down_tiles : 1;
      job.first_tile = tile.column * most, job.tiles = smaller(most, of.tiles - job.first_tile);
      job.stages = tile.is_second() ? (of.steps + 1) / 2 * job.tiles : of.steps;
      job.product = tile.product, job.group = tile.group, job.share = tile.share;
      job.first_row = tile.first_row, job.rows = tile.rows;
      job.is_whole_group = tile.is_whole_group;
    }
    sync_threads(1, kWarpSize);  // As __syncwarp, which ptxas would drop and racecheck then miss.
  }

  __device__ __forceinline__ void prepare_up(Job& job) const {
    constexpr int kOwn = kMostRows / kWarpSize;
    const Operands& of = p_.operands[job.product];
    const bool is_routed = job.product == 0;
    uint32_t routes[kOwn];
    COREX_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const int row = i * kWarpSize + lane();
      routes[i] = job.first_row + row;
      if (is_routed && row < job.rows) routes[i] = __ldcg(p_.routes + routes[i]);
    }
    const float* scales =
        of.scales + ((job.group * 2 + lane() % 2) * of.tiles + job.first_tile) * of.steps;
    COREX_NO_UNROLL
    for (int step = lane() / 2 + 1; step <= of.steps; step += kWarpSize / 2) {
      const float before = scales[step - 1], next = step < of.steps ? scales[step] : 1;
      job.factors[2 * step + lane() % 2] =
          __fdividef(as_unit(before, kLeastFp8Unit), as_unit(next, kLeastFp8Unit));
    }
    COREX_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const int row = i * kWarpSize + lane();
      const int token = is_routed ? routes[i] / p_.slots : routes[i];
      job.sources[row] = row < job.rows ? token * of.steps * kTile : -1;
      if (row < job.rows)
        copy_few_async<4>(shared_address(job.x_scales[row]), p_.token_scales + token);
    }
  }

  __device__ __forceinline__ void prepare_down(Job& job) {
    const Operands& of = p_.operands[job.product];
    COREX_NO_UNROLL
    for (int i = lane(); i < job.tiles * kMostDownSteps; i += kWarpSize) {
      const int tile = job.group * of.tiles + job.first_tile + i / kMostDownSteps;
      copy_few_async<4>(shared_address(&job.factors[i]),
                        of.scales + tile * of.steps + smaller(i % kMostDownSteps, of.steps - 1));
    }
    until([&] {
      uint32_t reports;
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                   : "=r"(reports)
                   : "l"(p_.counters + 1 + job.share)
                   : "memory");
      return reports == of.steps;
    });
    const int64_t first = job.first_row + job.product % 2 * p_.tiling.rows;
    COREX_NO_UNROLL
    for (int row = lane(); row < kMostRows; row += kWarpSize) {
      job.sources[row] = row < job.rows ? (job.first_row + row) * of.steps * kTile : -1;
      if (row < job.rows)
        copy_async(shared_address(job.x_scales[row]),
                   p_.activated_scales + (first + row) * kMostDownSteps);
    }
  }

  const Params& p_;
  Shared& s_;
  uint32_t posted_ = 0, reported_ = 0;
};

#endif

}  // namespace fp8_experts
}  // namespace corex
