// How heads reach the tensor cores. An FP8 cache is widened to fp16, which takes one instruction
// for two elements, so its queries and weights are fp16 whatever the model's format.
#pragma once

#include "common/mma_sm80.cuh"
#include "common/pipeline_sm90.cuh"
#include "common/team.cuh"
#include "kv_cache/fp8.h"

namespace corex::attention {

// In shared memory a head is cut into panels of 64 16-bit elements, each a `swizzled` tile.
constexpr int kPanel = 64, kPanelRowBytes = 128;
constexpr unsigned kWholeWarp = ~0u;

template <DType kCache>
constexpr DType kOperand = kIsFp8<kCache> ? DType::f16 : kCache;

__device__ __forceinline__ int lane_index() { return threadIdx.x & (kWarpSize - 1); }

__device__ __forceinline__ const char* address_in_lane(const char* own, int lane) {
  return reinterpret_cast<const char*>(
      __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own), lane));
}

// Keeps the compiler from working out what follows from a value before a loop, and holding it all.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// As copy_async, and L2 lets the bytes go first.
__device__ __forceinline__ void copy_async_once(uint32_t to, const void* from, bool is_live) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(is_live ? 16 : 0), "l"(cache_policy(true))
               : "memory");
}

// Heads in shared memory, one to a row of 2 · kSize bytes.
template <int kSize, int kRows>
struct HeadTile {
  static constexpr int kPanelBytes = kRows * kPanelRowBytes, kBytes = kSize / kPanel * kPanelBytes;
  uint32_t address;

  // Of the bytes from 16 · piece on.
  __device__ uint32_t at(unsigned row, unsigned piece) const {
    return address + piece / 8 * kPanelBytes + swizzled(row, piece);
  }

  // A place from `at`, moved by whole eights of rows and by pieces whose bits its own piece lacks.
  // The compiler would keep each such address in a register. Tiles start at multiples of 128.
  static __device__ uint32_t moved(uint32_t place, int rows, int pieces) {
    return (place ^ pieces % 8 * 16) + (pieces / 8 * kPanelBytes + rows * kPanelRowBytes);
  }

  // A warp starts copying kCount rows, but none from `end_row` on. Lane r names the source of row
  // r, or null for zeros: a weight of zero would not stop a NaN that lies behind a sequence's end.
  template <int kCount, bool kIsReadOnce = false>
  __device__ void fetch(int first_row, const char* source, int end_row = INT32_MAX) const {
    const int piece = lane_index() % 8;
    COREX_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      const int row = i + lane_index() / 8;
      const char* from = address_in_lane(source, row);
      const uint32_t to = at(first_row + row, piece);
      if (first_row + row >= end_row) continue;
      COREX_UNROLL
      for (int panel = 0; panel < kSize / kPanel; ++panel) {
        const char* own = from + panel * kPanelRowBytes + piece * sizeof(Words);
        if (kIsReadOnce) {
          copy_async_once(to + panel * kPanelBytes, own, from != nullptr);
        } else {
          copy_async(to + panel * kPanelBytes, own, from != nullptr);
        }
      }
    }
  }
};

// Four FP8 numbers as two pairs of fp16.
template <DType kCache>
__device__ __forceinline__ uint2 widen(uint32_t four) {
  uint2 pairs{__byte_perm(four, 0, 0x1404), __byte_perm(four, 0, 0x3424)};
  if constexpr (kCache == DType::e4m3) {
#if __CUDA_ARCH__ >= 890
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2;"
        "cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(four));
#else
    const auto rebiased = [](uint32_t bytes) {
      // Only NaN's magnitude carries into the exponent's top bit, which makes that all ones.
      const uint32_t magnitude = bytes >> 1 & 0x3f803f80;
      uint32_t pair = (bytes & 0x80008000) | magnitude | ((magnitude + 0x00800080) & 0x40004000);
      asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));  // by 256
      return pair;
    };
    pairs = {rebiased(pairs.x), rebiased(pairs.y)};
#endif
  }
  return pairs;
}

// Of two pairs of bf16, with any signs.
__device__ __forceinline__ uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 860
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#elif __CUDA_ARCH__ >= 800
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b & 0x7fff7fff));
#endif
  return a;
}

// A 16-bit head in the registers of kLanes neighbouring lanes, which take its pieces in turn.
template <int kSize, int kLanes = 8>
struct Head {
  static constexpr int kPieces = kSize / kPack / kLanes;
  Words pieces[kPieces];

  static __device__ int piece(int i) { return kLanes * i + lane_index() % kLanes; }

  __device__ void load(const char* source) {
    COREX_UNROLL
    for (int i = 0; i < kPieces; ++i) pieces[i] = reinterpret_cast<const Words*>(source)[piece(i)];
  }

  // From bf16, for a whole warp. Returns the power of two that the head has been divided by to fit.
  __device__ float turn_into_f16() {
    constexpr uint32_t kLeastTooLarge = 0x47800000;  // 2^16
    uint32_t largest = 0;                            // in each half
    COREX_UNROLL
    for (int i = 0; i < 4 * kPieces; ++i)
      largest = larger_magnitudes(largest, pieces[i / 4].at[i % 4]);
    largest = larger(largest << 16 & 0x7f800000, largest & 0x7f800000);
    float divisor = 1;
    if (__builtin_expect(__any_sync(kWholeWarp, largest >= kLeastTooLarge), false)) {
      largest =
          GpuTeam{lane_index() % kLanes, kLanes, nullptr, true}.max(static_cast<int>(largest));
      if (largest >= kLeastTooLarge) divisor = from_bits(largest - (15 << 23));
      const float inverse = from_bits(0x7f000000 - to_bits(divisor));
      COREX_UNROLL
      for (Words& words : pieces) {
        Pack x = decode_pack(words, DType::bf16);
        COREX_UNROLL
        for (float& value : x.at) value *= inverse;
        words = encode_pack(x, DType::bf16);
      }
    }
    COREX_UNROLL
    for (Words& words : pieces) words = encode_pack(decode_pack(words, DType::bf16), DType::f16);
    return divisor;
  }
};

template <DType kCache>
constexpr int kElementBytes = kIsFp8<kCache> ? 1 : 2;

// Where the cache's bytes for a 16-bit tile arrive: in all of it, or in its later panels.
template <DType kCache, int kSize, int kRows>
__device__ __forceinline__ auto landing_of(HeadTile<kSize, kRows> tile) {
  using Landing = HeadTile<kSize * kElementBytes<kCache> / 2, kRows>;
  return Landing{tile.address + tile.kBytes - Landing::kBytes};
}

// A warp widens kCount rows that have arrived, in place. Each eight lanes take half a panel of two
// rows, so that neither their loads nor their stores meet in a bank.
template <DType kCache, int kCount, int kSize, int kRows>
__device__ __forceinline__ void widen_rows(HeadTile<kSize, kRows> tile, int first_row) {
  if constexpr (kIsFp8<kCache>) {
    constexpr int kPanels = kSize / kPanelRowBytes, kLoads = kCount / 4 * kPanels, kAhead = 6;
    const int lane = lane_index(), own_row = (lane / 4 + lane / 8) % 2 + lane / 16 * 2;
    const auto landing = landing_of<kCache>(tile);
    const uint32_t from = opaque(landing.at(first_row + own_row, lane % 8));
    const uint32_t to = opaque(tile.at(first_row + own_row, lane % 8 * 2));
    // Four rows on, the swizzle is that of four pieces on.
    const auto at = [&](uint32_t first, int i, int panel_bytes, int piece) {
      const int row = i / kPanels * 4;
      return tile.moved(first, row, row % 8 + piece) + i % kPanels * panel_bytes;
    };
    uint4 bytes[kLoads];
    const auto load = [&](int i) {
      if (i < kLoads) bytes[i] = load_shared<uint4>(at(from, i, tile.kPanelBytes, 0));
    };
    __syncwarp();
    COREX_UNROLL
    for (int i = 0; i < kAhead; ++i) load(i);
    COREX_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const auto store = [&](int half, uint32_t first, uint32_t second) {
        const uint2 low = widen<kCache>(first), high = widen<kCache>(second);
        store_shared(at(to, i, 2 * tile.kPanelBytes, half), uint4{low.x, low.y, high.x, high.y});
      };
      __syncwarp();
      store(0, bytes[i].x, bytes[i].y);
      store(1, bytes[i].z, bytes[i].w);
      load(i + kAhead);
    }
  }
}

}  // namespace corex::attention
