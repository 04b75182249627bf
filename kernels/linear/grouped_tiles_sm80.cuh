// Cuts a grouped GEMM into tiles: 256 weight rows by an even share of one group's rows.
#pragma once

#include "common/team.cuh"

namespace corex {
namespace gemm {

constexpr int kSlab = 16;  // a tile multiplies this many rows of x at a time

// Tells the compiler that the whole warp agrees, so that it may use the warp's own registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0u, value, 0); }

struct Tile {
  bool is_plain, is_whole_group;
  int group, first_row, rows, column;
};

struct Tiling {
  Row sizes;  // no data: one group of all the rows
  int groups, rows, columns;
  int plain_rows, plain_columns;
  int most_rows;  // of a tile, a multiple of kSlab

  COREX_INLINE int shares(int count) const { return (count + most_rows - 1) / most_rows; }
  COREX_INLINE int plain_tiles() const { return shares(plain_rows) * plain_columns; }
  int table_bytes() const { return (groups + 1) * sizeof(int2); }
};

// Walks through a block's tiles, the plain product's first. Neighbouring blocks take the same rows
// and the same weights at the same time, so that each comes from memory once.
class Tiles {
 public:
  // Called by the whole block. `table` gets the first row (x) and first share (y) of each group.
  __device__ Tiles(const Tiling& tiling, int2* table) : tiling_(tiling), table_(table) {
    bool is_wrong = false;
    for (int g = threadIdx.x; g < tiling.groups; g += blockDim.x) {
      const int64_t size = tiling.sizes.data ? tiling.sizes.integer(g) : tiling.rows;
      is_wrong |= size < 0 || size > tiling.rows;
      table[g + 1] = {static_cast<int>(size), tiling.shares(size)};
    }
    is_wrong = __syncthreads_or(is_wrong);
    if (!is_wrong && threadIdx.x < kWarpSize) is_wrong = !accumulate(table);
    is_possible_ = uniform(!__syncthreads_or(is_wrong));
  }

  __device__ bool is_possible() const { return is_possible_; }
  __device__ int grouped_rows() const { return is_possible_ ? table_[tiling_.groups].x : 0; }

  // Called by whole warps.
  __device__ bool next(Tile& tile) {
    int index = index_;
    index_ += gridDim.x;
    tile.is_plain = index < tiling_.plain_tiles();
    if (!tile.is_plain) index -= tiling_.plain_tiles();
    const int columns = tile.is_plain ? tiling_.plain_columns : tiling_.columns;
    int share = index / columns, first = 0, size = tiling_.plain_rows;
    tile.column = index - share * columns;
    tile.group = 0;
    if (!tile.is_plain) {
      if (!is_possible_ || share >= uniform(table_[tiling_.groups].y)) return false;
      for (int passed = kWarpSize; passed == kWarpSize; group_ += passed) {
        const int later = smaller<int>(group_ + 1 + threadIdx.x % kWarpSize, tiling_.groups);
        passed = __popc(__ballot_sync(~0u, table_[later].y <= share));
      }
      tile.group = group_;
      first = table_[group_].x;
      size = table_[group_ + 1].x - first;
      share -= table_[group_].y;
    }
    const int shares = tiling_.shares(size);
    const int rows = ((size + shares - 1) / shares + kSlab - 1) / kSlab * kSlab;
    tile.is_whole_group = shares == 1;
    tile.first_row = first + share * rows;
    tile.rows = uniform(smaller(rows, size - share * rows));
    return true;
  }

 private:
  // Turns counts into running totals. False if they come to more rows than there are.
  __device__ bool accumulate(int2* table) const {
    const int lane = threadIdx.x, span = (tiling_.groups + kWarpSize - 1) / kWarpSize;
    const int first = 1 + lane * span, end = smaller(first + span, tiling_.groups + 1);
    int64_t own_rows = 0;
    uint32_t own_shares = 0;
    for (int g = first; g < end; ++g) own_rows += table[g].x, own_shares += table[g].y;
    int64_t rows = own_rows;
    uint32_t shares = own_shares;
    COREX_UNROLL
    for (int gap = 1; gap < kWarpSize; gap *= 2) {
      const int64_t earlier_rows = __shfl_up_sync(~0u, rows, gap);
      const uint32_t earlier_shares = __shfl_up_sync(~0u, shares, gap);
      if (lane >= gap) rows += earlier_rows, shares += earlier_shares;
    }
    if (rows > tiling_.rows) return false;
    int2 total = {static_cast<int>(rows - own_rows), static_cast<int>(shares - own_shares)};
    if (lane == 0) table[0] = total;
    for (int g = first; g < end; ++g)
      table[g] = total = {total.x + table[g].x, total.y + table[g].y};
    return true;
  }

  const Tiling& tiling_;
  const int2* table_;
  int index_ = blockIdx.x, group_ = 0;
  bool is_possible_;
};

}  // namespace gemm
}  // namespace corex
