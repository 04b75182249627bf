// Hands tiles' numbers to the blocks of a grouped GEMM, and lets a second product wait for the
// first.
#pragma once

#include "common/pipeline_sm90.cuh"
#include "linear/grouped_tiles_sm80.cuh"

namespace corex {
namespace gemm {

// The numbers drawn, on their way to a block's warps. There are more places than stages, so the
// ring of stages also keeps a number from being overwritten too soon.
struct Mailbox {
  static constexpr int kPlaces = 16;
  uint64_t barriers[kPlaces];
  int numbers[kPlaces];
};

#if __CUDA_ARCH__ >= 800

// With counters, a block draws the next number when it is ready for it. A tile then waits only for
// tiles that some running block holds. Without, the numbers are dealt out in turn.
class Queue {
 public:
  __device__ Queue(uint32_t* counters, Mailbox& mailbox, int partners)
      : counters_(counters), mailbox_(mailbox), partners_(partners) {}

  __device__ void init(int place) const { barrier(place).init(1); }

  // Called by whole warps.
  __device__ int take() {
    const uint32_t turn = turn_++, place = turn % Mailbox::kPlaces;
    int number = (blockIdx.x + turn * gridDim.x) >> (partners_ - 1);
    if (counters_) {
      barrier(place).wait(turn / Mailbox::kPlaces % 2);
      number = mailbox_.numbers[place];
    }
    __syncwarp();
    return uniform(number);
  }

  // One thread draws, and some time later posts, the number that all take next.
  __device__ bool is_drawer() const {
    return counters_ && threadIdx.x == 0 && (blockIdx.x & (partners_ - 1)) == 0;
  }

  // The compiler would pool a plain addition over the warp, and wait for the result at once.
  __device__ int draw() const { return atomicInc(counters_, INT32_MAX); }

  __device__ void post(int number) const {
    const int place = turn_ % Mailbox::kPlaces;
    mailbox_.numbers[place] = number;
    barrier(place).arrive();
#ifdef COREX_HAS_WGMMA
    if (partners_ > 1) {
      send_to_block(1, shared_address(&mailbox_.numbers[place]), number, barrier(place));
    }
#endif
  }

  // By each warp that has stored its part of a first product's tile.
  __device__ void report(const Tile& tile) const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred first; setp.eq.b32 first, %1, 0; @first red.release.gpu.global.add.u32 [%0], "
        "1; }" ::"l"(counters_ + 1 + tile.share),
        "r"(threadIdx.x % kWarpSize)
        : "memory");
  }

  __device__ void wait_for_reports(const Tile& tile, uint32_t count) const {
    for (uint32_t reports = 0; reports < count;) {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                   : "=r"(reports)
                   : "l"(counters_ + 1 + tile.share)
                   : "memory");
    }
  }

 private:
  __device__ Barrier barrier(int place) const {
    return {shared_address(&mailbox_.barriers[place])};
  }

  uint32_t* counters_;  // the next number, and then the reports of each share
  Mailbox& mailbox_;
  int partners_;
  uint32_t turn_ = 0;
};

#endif

}  // namespace gemm
}  // namespace corex
