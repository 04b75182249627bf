// Cuts a grouped GEMM into tiles and numbers them. A group's rows are divided into even shares, and
// a tile is one share by one column of weight rows.
#pragma once

#include "common/running_sum.cuh"
#include "linear/grouped_ring_sm80.cuh"

namespace corex {
namespace gemm {

// The order of the numbers: the plain first product; the grouped ones, share by share, with the
// second trailing the first; and among the last of those, the plain second product. Tiles that read
// the same rows or the same weights are neighbours, so that each byte comes from memory once.
class Tiles {
 public:
  __device__ Tiles(const Tiling& tiling, int2* table) : tiling_(tiling), table_(table) {}

  // By one warp. The table gets the first row (x) and first share (y) of each group. A rehearsal
  // takes each group for one row.
  __device__ void make_table(bool is_rehearsal) const {
    constexpr int kOwn = 8;  // groups of a lane
    const int lane = threadIdx.x % kWarpSize;
    int64_t rows_before = 0;
    uint32_t shares_before = 0;
    bool is_wrong = false;
    // As __syncwarp, which ptxas would drop and racecheck then miss.
    const auto meet = [] { sync_threads(2, kWarpSize); };
    meet();
    COREX_NO_UNROLL
    for (int first = lane * kOwn; first - lane * kOwn < tiling_.groups; first += kOwn * kWarpSize) {
      int64_t sizes[kOwn], rows = 0;
      uint32_t shares[kOwn], all_shares = 0;
      COREX_UNROLL
      for (int i = 0; i < kOwn; ++i)
        sizes[i] = tiling_.sizes.integer(smaller(first + i, tiling_.groups - 1));
      COREX_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        sizes[i] = first + i >= tiling_.groups ? 0 : is_rehearsal ? 1 : sizes[i];
        is_wrong |= sizes[i] < 0 || sizes[i] > tiling_.rows;
        rows += sizes[i], all_shares += shares[i] = tiling_.shares(sizes[i]);
      }
      rows_before += running_sum(rows), shares_before += running_sum(all_shares);
      int2 total = {static_cast<int>(rows_before - rows),
                    static_cast<int>(shares_before - all_shares)};
      COREX_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        total.x += sizes[i], total.y += shares[i];
        if (first + i < tiling_.groups) table_[first + i + 1] = total;
      }
      rows_before = __shfl_sync(~0u, rows_before, kWarpSize - 1);
      shares_before = __shfl_sync(~0u, shares_before, kWarpSize - 1);
    }
    is_wrong = __any_sync(~0u, !is_rehearsal && (is_wrong || rows_before > tiling_.rows));
    meet();
    if (lane == 0) table_[0] = {-is_wrong, 0};
    if (lane == 0 && is_wrong) table_[tiling_.groups] = {};
    meet();
  }

  __device__ bool is_possible() const { return table_[0].x == 0; }
  __device__ int grouped_rows() const { return table_[tiling_.groups].x; }

  // Called by a whole warp. False if there is no such tile.
  __device__ bool find(int number, Tile& tile) const {
    if (!place(number, tile)) return false;
    int share = tile.share, first = 0, size = tiling_.plain_rows, shares = tiling_.plain_shares;
    tile.group = 0;
    if (!tile.is_plain()) {
      tile.share += tiling_.plain_shares;
      tile.group = group_of(share);
      const int2 start = table_[tile.group], end = table_[tile.group + 1];
      first = start.x, size = end.x - first, share -= start.y, shares = end.y - start.y;
    }
    tile.is_whole_group = shares == 1;
    tile.first_row = first, tile.rows = size;
    if (const uint32_t parts = shares * tiling_.partners; parts > 1) {
      const int part = share * tiling_.partners + blockIdx.x % 2 * (tiling_.partners - 1);
      const int rows = ((size + parts - 1) / parts + kBandRows - 1) / kBandRows * kBandRows;
      const int before = smaller(part * rows, size);
      tile.first_row += before, tile.rows = smaller(rows, size - before);
    }
    tile.first_step = 0, tile.partial = -1;
    tile.steps = tiling_.steps[tile.product];
    return true;
  }

 private:
  // Gives the tile its product, column, and share within the product.
  __device__ bool place(int number, Tile& tile) const {
    const auto(&columns)[kProducts] = tiling_.columns;
    const int shares = table_[tiling_.groups].y, plain_shares = tiling_.plain_shares;
    const int lead = smaller(tiling_.lead, shares);
    int first_columns, width;
    const auto lies_in = [&](int first_share, int count, int firsts, int seconds, bool is_plain) {
      first_columns = firsts, width = firsts + seconds;
      tile.share = first_share, tile.product = is_plain;
      if (number < count * width) return true;
      number -= count * width;
      return false;
    };
    if (!(lies_in(0, plain_shares, columns[1], 0, true) || lies_in(0, lead, columns[0], 0, false) ||
          lies_in(lead, shares - lead, columns[0], columns[2], false) ||
          lies_in(shares, lead / 2, 0, columns[2], false) ||
          lies_in(lead, plain_shares, 0, columns[3], true) ||
          lies_in(shares + lead / 2, lead - lead / 2, 0, columns[2], false))) {
      return false;
    }
    const int passed = static_cast<uint32_t>(number) / width, column = number - passed * width;
    const bool is_second = column >= first_columns;
    tile.product += 2 * is_second;
    tile.share += passed - (is_second ? lead : 0);
    tile.column = column - (is_second ? first_columns : 0);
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

  const Tiling& tiling_;
  int2* table_;
};

}  // namespace gemm
}  // namespace corex
