// Cuts a grouped GEMM into tiles and numbers them. A group's rows are divided into even shares, and
// a tile is one share by one column of weight rows.
#pragma once

#include "common/running_sum.cuh"

namespace corex {
namespace gemm {

constexpr int kBandRows = 16;  // a tile multiplies this many rows of x at a time

// Tells the compiler that the whole warp agrees, so that it may use the warp's own registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0u, value, 0); }

struct Tile {
  bool is_second, is_plain, is_whole_group;
  int group, column;
  int share;            // counted over the plain product and then all groups
  int first_row, rows;  // this block's part of it, which may be empty
};

struct Tiling {
  Row sizes;  // no data: one group of all the rows
  int groups, rows, plain_rows;
  int columns[2][2];  // [is_second][is_plain]
  int most_rows;      // of a block's part of a share, a multiple of kBandRows
  int partners;       // how many blocks divide a share: 1, or a cluster of 2
  int lead;           // how many shares the first products stay ahead of the second

  COREX_INLINE int shares(int count) const {
    return (count + partners * most_rows - 1) / (partners * most_rows);
  }
  int most_grouped_shares() const {
    return sizes.data ? rows / (partners * most_rows) + smaller(groups, rows) : shares(rows);
  }
  int table_bytes() const { return (groups + 1) * sizeof(int2); }
};

// The order of the numbers: the plain first product; the grouped ones, share by share, with the
// second trailing the first; the plain second product. Tiles that read the same rows or the same
// weights are neighbours, so that they run together and each byte comes from memory once.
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

  // Called by whole warps. False if there is no such tile.
  __device__ bool find(int number, Tile& tile) const {
    const int plain_shares = tiling_.shares(tiling_.plain_rows);
    if (!place(number, plain_shares, tile)) return false;
    int share = tile.share, first = 0, size = tiling_.plain_rows;
    tile.group = 0;
    if (!tile.is_plain) {
      tile.share += plain_shares;
      tile.group = group_of(share);
      first = table_[tile.group].x;
      size = table_[tile.group + 1].x - first;
      share -= table_[tile.group].y;
    }
    const int shares = tiling_.shares(size), parts = shares * tiling_.partners;
    const int part = share * tiling_.partners + blockIdx.x % 2 * (tiling_.partners - 1);
    const int rows = ((size + parts - 1) / parts + kBandRows - 1) / kBandRows * kBandRows;
    const int before = smaller(part * rows, size);
    tile.is_whole_group = shares == 1;
    tile.first_row = first + before;
    tile.rows = uniform(smaller(rows, size - before));
    return true;
  }

 private:
  // Gives the tile its product, column, and share within the product.
  __device__ bool place(int number, int plain_shares, Tile& tile) const {
    const auto(&columns)[2][2] = tiling_.columns;
    const int shares = is_possible_ ? uniform(table_[tiling_.groups].y) : 0;
    const int lead = smaller(tiling_.lead, shares);
    int first_columns, width;
    const auto lies_in = [&](int first_share, int count, int firsts, int seconds, bool is_plain) {
      first_columns = firsts, width = firsts + seconds;
      tile.share = first_share, tile.is_plain = is_plain;
      if (number < count * width) return true;
      number -= count * width;
      return false;
    };
    if (!(lies_in(0, plain_shares, columns[0][1], 0, true) ||
          lies_in(0, lead, columns[0][0], 0, false) ||
          lies_in(lead, shares - lead, columns[0][0], columns[1][0], false) ||
          lies_in(shares, lead, 0, columns[1][0], false) ||
          lies_in(lead, plain_shares, 0, columns[1][1], true))) {
      return false;
    }
    const int passed = static_cast<uint32_t>(number) / width, column = number - passed * width;
    tile.is_second = column >= first_columns;
    tile.share += passed - (tile.is_second ? lead : 0);
    tile.column = column - (tile.is_second ? first_columns : 0);
    return true;
  }

  // Each lane looks at one stretch of the table, and then at one entry of the right stretch.
  __device__ int group_of(int share) const {
    const int lane = threadIdx.x % kWarpSize;
    const auto count_passed = [&](int group) {
      return __popc(__ballot_sync(~0u, table_[smaller(group, tiling_.groups)].y <= share));
    };
    const int first = count_passed((lane + 1) * kWarpSize) * kWarpSize;
    return first + count_passed(first + lane + 1);
  }

  // Turns counts into running totals. False if they come to more rows than there are.
  __device__ bool accumulate(int2* table) const {
    const int lane = threadIdx.x, span = (tiling_.groups + kWarpSize - 1) / kWarpSize;
    const int first = 1 + lane * span, end = smaller(first + span, tiling_.groups + 1);
    int64_t own_rows = 0;
    uint32_t own_shares = 0;
    for (int g = first; g < end; ++g) own_rows += table[g].x, own_shares += table[g].y;
    const int64_t rows = running_sum(own_rows);
    const uint32_t shares = running_sum(own_shares);
    if (rows > tiling_.rows) return false;
    int2 total = {static_cast<int>(rows - own_rows), static_cast<int>(shares - own_shares)};
    if (lane == 0) table[0] = total;
    for (int g = first; g < end; ++g)
      table[g] = total = {total.x + table[g].x, total.y + table[g].y};
    return true;
  }

  const Tiling& tiling_;
  const int2* table_;
  bool is_possible_;
};

}  // namespace gemm
}  // namespace corex
