// Hands tiles to the blocks of a grouped GEMM and to their warps, and lets a second product wait
// for the first.
#pragma once

#include "linear/grouped_params_sm80.cuh"
#include "linear/grouped_tiles_sm80.cuh"

namespace corex {
namespace gemm {

// There are more places than stages, so the ring of stages also keeps a place from being
// overwritten too soon.
struct Mailbox {
  static constexpr int kPlaces = 16;
  Tile tiles[kPlaces];
  uint64_t has_tile[kPlaces], has_number[kPlaces];
  int numbers[kPlaces];  // from the partner that draws them
  uint64_t is_stored, is_taken;
  int stored_share;

  __device__ Barrier barrier(const uint64_t (&of)[kPlaces], uint32_t turn) const {
    return {shared_address(&of[turn % kPlaces])};
  }
};

#if __CUDA_ARCH__ >= 800

// By each warp. The launch after a grouped one counts on all before that having ended.
__device__ __forceinline__ void start(const Params& p) {
  if (!p.reads_early) wait_for_earlier_kernels();
  let_next_kernel_start();
}

// A warp's way through its block's tiles.
class Inbox {
 public:
  __device__ explicit Inbox(const Mailbox& mailbox) : mailbox_(mailbox) {}

  __device__ bool next() {
    ++turn_;
    mailbox_.barrier(mailbox_.has_tile, turn_).wait(turn_ / Mailbox::kPlaces % 2);
    return uniform(tile().steps) > 0;
  }

  __device__ const Tile& tile() const { return mailbox_.tiles[turn_ % Mailbox::kPlaces]; }

 private:
  const Mailbox& mailbox_;
  uint32_t turn_ = UINT32_MAX;
};

// The one warp that finds a block's tiles. With counters, it draws the next number when it is ready
// for it. A tile then waits only for tiles that some running block holds. Without, the numbers are
// dealt out in turn.
class Dealer {
 public:
  __device__ Dealer(const Params& p, Mailbox& mailbox) : p_(p), mailbox_(mailbox) {}

  // Some time before `next`. The compiler would pool a plain addition over the warp, and wait for
  // the result at once.
  __device__ void draw() {
    if (p_.counters && threadIdx.x == 0 && partner() == 0)
      drawn_ = atomicInc(p_.counters, INT32_MAX);
  }

  // A grouped launch can start only once earlier kernels have ended, and memory then idles until
  // its first tile is known. So the first turn is a rehearsal, which brings the code and the
  // arguments to their caches.
  __device__ bool next(const Tiles& groups, Tile& tile) {
    const bool is_grouped = p_.tiling.sizes.data;
    COREX_NO_UNROLL
    for (int passes = turn_ == 0 && is_grouped ? 2 : 1; passes > 0; --passes) {
      const bool is_rehearsal = passes > 1;
      if (turn_ == 0 && !is_rehearsal) {
        start(p_);
        draw();
      }
      if (turn_ == 0 && is_grouped) groups.make_table(is_rehearsal);
      const int number =
          is_rehearsal ? p_.tiling.plain_shares * p_.tiling.columns[1] : next_number();
      const bool is_found = is_grouped ? groups.find(number, tile)
                                       : p_.order.find(p_.tiling, number, blockIdx.x, taken_, tile);
      if (!is_found) tile.steps = 0;
      asm volatile("" ::"r"(tile.steps), "r"(tile.rows), "r"(tile.column));
    }
    if (threadIdx.x == 0) {
      mailbox_.tiles[turn_ % Mailbox::kPlaces] = tile;
      mailbox_.barrier(mailbox_.has_tile, turn_).arrive();
    }
    ++turn_;
    return uniform(tile.steps) > 0;
  }

 private:
  __device__ int partner() const { return blockIdx.x & (p_.tiling.partners - 1); }

  __device__ int next_number() const {
    if (!p_.counters) return (blockIdx.x + turn_ * gridDim.x) >> (p_.tiling.partners - 1);
#ifdef COREX_HAS_WGMMA
    if (p_.tiling.partners > 1) {
      const int& place = mailbox_.numbers[turn_ % Mailbox::kPlaces];
      const Barrier arrival = mailbox_.barrier(mailbox_.has_number, turn_);
      if (partner() == 1) return arrival.wait(turn_ / Mailbox::kPlaces % 2), uniform(place);
      if (threadIdx.x == 0) send_to_block(1, shared_address(&place), drawn_, arrival);
    }
#endif
    return uniform(drawn_);
  }

  const Params& p_;
  Mailbox& mailbox_;
  uint32_t turn_ = 0;
  int drawn_ = 0, taken_ = 0;  // steps of this block's span
};

// `counters` holds the next number, and then the reports of each share. Each warp that has stored
// its part of a first product's tile reports.
__device__ __forceinline__ void report(const Params& p, int share, int warps = 1) {
  __syncwarp();
  asm volatile(
      "{ .reg .pred first; setp.eq.b32 first, %1, 0; @first red.release.gpu.global.add.u32 [%0], "
      "%2; }" ::"l"(p.counters + 1 + share),
      "r"(threadIdx.x % kWarpSize), "r"(warps)
      : "memory");
}

// A report waits for a trip to memory. Warps that widen four bits for short tiles would never make
// that up, so they hand it to a warp that does nothing else.
class Reporter {
 public:
  __device__ explicit Reporter(Mailbox& mailbox) : mailbox_(mailbox) {}

  __device__ void init(const Params& p) const {
    is_stored().init(p.multiplying_warps() * kArrivingLanes);
    is_taken().init(kArrivingLanes);
  }

  // By each multiplying warp. A negative share is the last.
  __device__ void hand_over(int share) {
    is_taken().wait(parity_ ^= 1);
    if (threadIdx.x == kWarpgroup) mailbox_.stored_share = share;
    release(is_stored(), 1);
  }

  __device__ void run(const Params& p) {
    for (;; parity_ ^= 1) {
      is_stored().wait(parity_);
      const int share = uniform(mailbox_.stored_share);
      if (share < 0) return;
      release(is_taken(), 1);
      report(p, share, p.multiplying_warps());
    }
  }

 private:
  __device__ Barrier is_stored() const { return {shared_address(&mailbox_.is_stored)}; }
  __device__ Barrier is_taken() const { return {shared_address(&mailbox_.is_taken)}; }

  Mailbox& mailbox_;
  int parity_ = 0;
};

__device__ __forceinline__ void wait_for_reports(const Params& p, const Tile& tile) {
  const int blocks = p.tiling.columns[tile.is_plain()] * p.tiling.partners;
  for (uint32_t reports = 0; reports < blocks * p.multiplying_warps();) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(reports)
                 : "l"(p.counters + 1 + tile.share)
                 : "memory");
  }
}

#endif

}  // namespace gemm
}  // namespace corex
