// The threads that sample one row: a thread of the CPU, a block, or a cluster of blocks.
#pragma once

#include "common/tasks.h"

namespace corex {

#ifdef __CUDACC__

constexpr int kWarpLanes = kWarpSize;

COREX_DEVICE uint32_t add_to(uint32_t* shared, uint32_t value) { return atomicAdd(shared, value); }
COREX_DEVICE void set_bits(uint32_t* word, uint32_t bits) { atomicOr(word, bits); }
template <typename T>
COREX_DEVICE void raise_to(T* place, T value) {
  atomicMax(place, value);
}
COREX_DEVICE void lower_to(int32_t* place, int32_t value) { atomicMin(place, value); }
COREX_DEVICE int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }
COREX_DEVICE void sync_block() { __syncthreads(); }

COREX_DEVICE uint32_t from_lane_across(uint32_t value, int gap) {
  return __shfl_xor_sync(~0u, value, gap, kWarpSize);
}

#else

constexpr int kWarpLanes = 1;

template <typename T, typename Change>
void change_atomically(T* place, Change change) {
  T old = __atomic_load_n(place, __ATOMIC_RELAXED);
  while (change(old) != old && !__atomic_compare_exchange_n(place, &old, change(old), true,
                                                            __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

inline uint32_t add_to(uint32_t* shared, uint32_t value) { return (*shared += value) - value; }
inline void set_bits(uint32_t* word, uint32_t bits) {
  change_atomically(word, [&](uint32_t old) { return old | bits; });
}
template <typename T>
void raise_to(T* place, T value) {
  change_atomically(place, [&](T old) { return larger(old, value); });
}
inline void lower_to(int32_t* place, int32_t value) {
  change_atomically(place, [&](int32_t old) { return smaller(old, value); });
}
inline int lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }
inline void sync_block() {}
inline uint32_t from_lane_across(uint32_t value, int) { return value; }

#endif

COREX_DEVICE uint32_t warp_max(uint32_t value) {
#if COREX_NVIDIA_ARCH >= 800
  return __reduce_max_sync(~0u, value);
#else
  for (int gap = kWarpLanes / 2; gap > 0; gap /= 2) {
    value = larger(value, from_lane_across(value, gap));
  }
  return value;
#endif
}

COREX_DEVICE uint32_t warp_sum(uint32_t value) {
#if COREX_NVIDIA_ARCH >= 800
  return __reduce_add_sync(~0u, value);
#else
  for (int gap = kWarpLanes / 2; gap > 0; gap /= 2) value += from_lane_across(value, gap);
  return value;
#endif
}

// Returns the sum over the lower lanes, and leaves that over all in `value`.
COREX_DEVICE uint64_t warp_scan(uint64_t& value, int in_warp) {
  uint64_t before = 0;
  COREX_UNROLL
  for (int gap = 1; gap < kWarpLanes; gap *= 2) {
    const uint64_t other =
        uint64_t{from_lane_across(value >> 32, gap)} << 32 | from_lane_across(value, gap);
    before += in_warp & gap ? other : 0;
    value += other;
  }
  return before;
}

// The two reductions of 64 bits over a warp, each from reductions of 32.
struct Largest {
  COREX_DEVICE static uint64_t of(uint64_t a, uint64_t b) { return larger(a, b); }
  COREX_DEVICE static uint64_t in_warp(uint64_t value) {
    const uint32_t high = warp_max(value >> 32);
    return uint64_t{high} << 32 | warp_max(value >> 32 == high ? static_cast<uint32_t>(value) : 0);
  }
};

struct Sum {
  COREX_DEVICE static uint64_t of(uint64_t a, uint64_t b) { return a + b; }
  COREX_DEVICE static uint64_t in_warp(uint64_t value) {
    uint64_t total = 0;
    COREX_UNROLL
    for (int shift = 0; shift < 64; shift += 24) {
      total += uint64_t{warp_sum(value >> shift & 0xffffff)} << shift;
    }
    return total;
  }
};

constexpr int kMostWarps = 16, kMostBlocks = 8;

struct Crew {
  int lane, width;  // in this block
  int block = 0, blocks = 1;

  COREX_DEVICE int in_warp() const { return lane & (kWarpLanes - 1); }

  // This block, as if it had no others beside it.
  COREX_DEVICE Crew alone() const { return {lane, width}; }

  COREX_DEVICE void sync() const {
#if COREX_NVIDIA_ARCH >= 900
    if (blocks > 1) {
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
      return;
    }
#endif
    sync_block();
  }

  // Another block's copy of something in shared memory.
  template <typename T>
  COREX_DEVICE T* in_block([[maybe_unused]] int other, T* shared) const {
#if COREX_NVIDIA_ARCH >= 900
    if (blocks > 1) return static_cast<T*>(__cluster_map_shared_rank(shared, other));
#endif
    return shared;
  }

  // Every lane gets the result. `of_warps` is shared, with room for kMostWarps.
  template <typename Reduction>
  COREX_DEVICE uint64_t reduce(uint64_t value, uint64_t* of_warps) const {
    value = Reduction::in_warp(value);
    if (in_warp() == 0) of_warps[lane / kWarpLanes] = value;
    sync();
    value = 0;
    if (in_warp() < width / kWarpLanes) {
      COREX_UNROLL
      for (int other = 0; other < kMostBlocks; ++other) {
        if (other < blocks) value = Reduction::of(value, in_block(other, of_warps)[in_warp()]);
      }
    }
    sync();
    return Reduction::in_warp(value);
  }

  // Calls `take(i, place)` for each of `count` items, where `place` counts the j with
  // `is_ahead(j, i)`. Each block does so for itself, with several lanes to an item if it can.
  template <typename IsAhead, typename Take>
  COREX_DEVICE void place_each(int count, IsAhead is_ahead, Take take) const {
    int shift = 0;
    while (2 << shift <= smaller(kWarpLanes, 8) && count << (shift + 1) <= width) ++shift;
    const int lanes = 1 << shift, part = lane & (lanes - 1);
    COREX_NO_UNROLL
    for (int i = lane >> shift; i - (in_warp() >> shift) < count; i += width >> shift) {
      const int item = smaller(i, count - 1);
      uint32_t place = 0;
      int j = part;
      COREX_NO_UNROLL
      for (; j + 3 * lanes < count; j += 4 * lanes) {
        COREX_UNROLL
        for (int step = 0; step < 4; ++step) place += is_ahead(j + step * lanes, item);
      }
      COREX_NO_UNROLL
      for (; j < count; j += lanes) place += is_ahead(j, item);
      COREX_NO_UNROLL
      for (int gap = 1; gap < lanes; gap *= 2) place += from_lane_across(place, gap);
      if (part == 0 && i < count) take(i, static_cast<int>(place));
    }
  }
};

#define COREX_FOR_CREW(i, crew, count) \
  COREX_NO_UNROLL for (int i = (crew).lane; i < (count); i += (crew).width)

}  // namespace corex
