// A block of the decode kernel: its sizes, its rows and its shared memory.
#pragma once

#include "attention/tensor_cores.cuh"

namespace corex::attention {

constexpr int kDecodeWarps = 8, kDecodeThreads = kDecodeWarps * kWarpSize;

template <DType kCacheType, int kHeadSize, int kRowCount>
struct Shape {
  static constexpr DType kCache = kCacheType;
  static constexpr int kSize = kHeadSize, kRows = kRowCount, kRowTiles = kRows / 16;
  static constexpr int kHeadBytes = kSize * kElementBytes<kCache>;
  static constexpr int kKeys = 128 / kElementBytes<kCache>;
  static constexpr int kKeyGroups = kDecodeWarps / kRowTiles;
  using Tile = HeadTile<kHeadBytes / 2, kKeys>;
  using Queries = HeadTile<kSize, kRows>;
  using Weights = HeadTile<kKeys, kRows>;  // take the queries' place once those are in registers

  // What the lanes that score a row tell each other.
  struct alignas(kKeyGroups < 4 ? 8 : 16) OfGroups {
    float at[kKeyGroups];
  };
  struct Exchange {
    OfGroups largest[kRows][4];
    float factor[kRows], inverse[kRows];
  };

  static constexpr int kSharedBytes = 2 * Tile::kBytes + Queries::kBytes + sizeof(Exchange);
  static_assert(kSharedBytes <= 99 << 10, "the most that every chip from Ampere on has");
};

#if __CUDA_ARCH__ >= 800

// A block's place in the grid, and its rows: the query heads of a KV head, token after token.
struct Place {
  int kv_head, share, first_row;

  __device__ int query(const Params& p, int row) const { return p.group.divide(first_row + row); }
  __device__ int head(const Params& p, int row) const {
    return (kv_head - query(p, row)) * p.group.value + first_row + row;
  }
};

template <typename S>
struct Shared {
  typename S::Tile keys, values;
  typename S::Queries queries;
  typename S::Weights weights;
  typename S::Exchange& exchange;
  typename S::OfGroups (*totals)[4];  // take the keys' place after the last tile

  __device__ explicit Shared(char* bytes)
      : keys{shared_address(bytes)},
        values{keys.address + keys.kBytes},
        queries{values.address + values.kBytes},
        weights{queries.address},
        exchange(
            *reinterpret_cast<typename S::Exchange*>(bytes + 2 * keys.kBytes + queries.kBytes)),
        totals(reinterpret_cast<decltype(totals)>(bytes)) {}
};

#endif

}  // namespace corex::attention
