// The weight stream's sizes, and how a block lays out its shared memory.
#pragma once

#include "common/device.h"
#include "common/divisor.h"
#include "formats/formats.h"

namespace corex {

constexpr int kWarpLanes = 32;  // on every chip that has tuned kernels

namespace stream {

constexpr int kTileRows = 8, kHalfTile = 4;  // a gated tile: four gate rows, then their up rows
constexpr int kStepBytes = 64, kLineBytes = 2 * kStepBytes;
constexpr int kQuad = 4;                            // the tokens that one multiplication takes
constexpr int kShortChunk = 256, kLongChunk = 512;  // elements of a row, which one warp takes
constexpr int kMinWarps = 6, kMaxWarps = 16, kMostDepth = 32;
constexpr int kMaxTokens = 4 * kQuad;
constexpr int kMaxRoutes = kMinWarps * kWarpLanes;  // of one launch: a thread looks after each
constexpr int kMostDownTiles = 4;                   // of a block of the experts' down projection

// Of a thread. With TMA a block leaves half of them to its neighbours; without, it needs more.
constexpr int registers_for(int quads, int chunk, bool has_tma) {
  return !has_tma || quads * chunk > kLongChunk ? 128 : quads * chunk == kLongChunk ? 96 : 64;
}

// A job is a chunk of each row of a tile, and their scales.
constexpr int job_bytes(Format format, int chunk) {
  return kTileRows * 2 * chunk / traits_of(format).input_ratio + traits_of(format).scale_bytes;
}

// Each warp has `depth` places for jobs in shared memory, and a barrier for each.
constexpr int kBarrierBytes = 8;
struct Queues {
  int at, barriers_at, depth;
  bool reads_once;
  // Memory serves a multiprocessor in order, so a burst would hold up the kernel before this one.
  bool fills_in_turn;
};

// A block's warps stand in rows that take turns at the tiles, and columns that share out a tile's
// chunks, in as many passes as that takes. After each round of tiles, the columns' sums are added.
struct RoundsLayout {
  Divisor columns, rows, passes, tiles;
  int chunks;
  int sums_at;  // in shared memory, as (tile, quad, column, lane)
};

// A launch's routes, grouped by expert.
struct RouteTable {
  int32_t ids[kMaxRoutes];  // of each route; -1 and E stand for all that are no expert's
  float weights[kMaxRoutes];
  uint8_t members[kMaxRoutes][kQuad];  // the routes of each group, padded with kNoRoute
  uint8_t group_of[kMaxRoutes];        // of each route that leads one
  int32_t leaders[kMinWarps];          // counted by each warp
  int32_t changes[kMinWarps];          // of ids, seen by each warp
};

// Hands out a block's shared memory.
class SharedPlan {
 public:
  int take(int64_t bytes) {
    const int64_t offset = used_;
    used_ += ceil_div(bytes, kLineBytes) * kLineBytes;
    return static_cast<int>(offset);
  }

  int64_t used() const { return used_; }

 private:
  int64_t used_ = 0;
};

constexpr int kReservedBytes = 1024;  // of shared memory, for each block

inline int blocks_per_multiprocessor(const Chip& chip, size_t shared_bytes) {
  return chip.shared_bytes_per_multiprocessor / (shared_bytes + kReservedBytes);
}

}  // namespace stream
}  // namespace corex
