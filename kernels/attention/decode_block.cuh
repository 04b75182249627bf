// A block of the decode kernel: its sizes, its rows and its shared memory.
#pragma once

#include "attention/decode_plan.cuh"

namespace corex::attention {

constexpr int kDecodeWarps = 8, kDecodeThreads = kDecodeWarps * kWarpSize;

// Either warps multiply, or Hopper's warpgroups.
template <DType kCacheType, int kHeadSize, int kRowCount, bool kByWarpgroups = false>
struct Shape {
  static constexpr DType kCache = kCacheType;
  static constexpr bool kByGroups = kByWarpgroups;
  static constexpr int kSize = kHeadSize, kRows = kRowCount, kRowTiles = kRows / 16;
  static constexpr int kHeadBytes = kSize * kElementBytes<kCache>;
  static constexpr int kKeys = 128 / kElementBytes<kCache>;
  using Tile = HeadTile<kHeadBytes / 2, kKeys>;
  using Queries = HeadTile<kSize, kRows>;
  using Weights = HeadTile<kKeys, kRows>;

  // What the warps that score a row tell each other, through this many lanes of each.
  static constexpr int kKeyGroups = kByGroups ? kKeys / 16 : kDecodeWarps / kRowTiles;
  static constexpr int kTellers = kByGroups ? 1 : 4;
  struct alignas(kKeyGroups < 4 ? 8 : 16) OfGroups {
    float at[kKeyGroups];
  };
  struct Exchange {
    OfGroups largest[kRows][kTellers];
    float factor[kRows], inverse[kRows];
    float divisor[kRows];  // that brought a query into fp16's range
  };

  // Warps keep their queries in registers, and the weights then take their place.
  static constexpr int kWeightsOffset = kByGroups ? Queries::kBytes : 0;
  static constexpr int kExchangeOffset =
      2 * Tile::kBytes + Queries::kBytes + (kByGroups ? Weights::kBytes : 0);
  static constexpr int kSharedBytes = kExchangeOffset + sizeof(Exchange);
  static_assert(kByGroups || kSharedBytes <= 99 << 10,
                "the most that every chip from Ampere on has");
};

#if __CUDA_ARCH__ >= 800

// A block's place in the grid, and its rows: the query heads of a KV head, token after token.
struct Place {
  int kv_head, share, first_row, most_rows;

  // If tiles are so few that blocks would be idle, several blocks divide the rows of each.
  template <typename S>
  static __device__ Place of(const Params& p, const Line& line) {
    const auto fits = [&](int blocks) { return line.length * blocks <= p.decode_shares.value; };
    const int cuts = S::kRows > 16 && line.quota == 1 ? fits(2) + fits(4) : 0,
              rows = S::kRows >> cuts;
    const int slice = blockIdx.z & ((1 << cuts) - 1);
    return {static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.z >> cuts),
            static_cast<int>(blockIdx.y) * S::kRows + slice * rows, rows};
  }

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
  typename S::OfGroups (*totals)[S::kTellers];  // take the keys' place after the last tile

  __device__ explicit Shared(char* bytes)
      : keys{shared_address(bytes)},
        values{keys.address + keys.kBytes},
        queries{values.address + values.kBytes},
        weights{queries.address + S::kWeightsOffset},
        exchange(*reinterpret_cast<typename S::Exchange*>(bytes + S::kExchangeOffset)),
        totals(reinterpret_cast<decltype(totals)>(bytes)) {}
};

#endif

}  // namespace corex::attention
