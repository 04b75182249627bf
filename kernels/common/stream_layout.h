// The weight stream's sizes, and how a block lays out its shared memory.
#pragma once

#include "common/device.h"
#include "common/divisor.h"
#include "formats/formats.h"

namespace corex {

constexpr int kWarpLanes = 32;  // on every chip that has tuned kernels

namespace stream {

constexpr int kTileRows = 8, kHalfTile = 4;  // a gated tile: four gate rows, then their up rows
constexpr int kChunkBytes = 1024, kStepBytes = 64, kLineBytes = 2 * kStepBytes;
constexpr int kQuad = 4;  // the tokens that one multiplication takes
constexpr int kMinWarps = 6, kSmallBlockWarps = 8, kLargeBlockWarps = 12, kMaxWarps = 16;
constexpr int kMaxTokens = 4 * kQuad;
constexpr int kMaxNormTokens = kQuad;               // of a block. Each row of blocks has its own
constexpr int kMaxRoutes = kMinWarps * kWarpLanes;  // of one launch: a thread looks after each
constexpr int kMostDownTiles = 4,
              kMostDownWarps = 18;  // of a block of the experts' down projection

inline int token_capacity(int tokens) {
  return tokens == 1 ? 1 : tokens <= kQuad ? kQuad : kMaxTokens;
}

// Each warp has one in shared memory: a tile's rows, a barrier, and the scales.
struct Buffers {
  static constexpr int kBarrierBytes = 16;
  int at, row_pitch, bytes;
};

// A block takes its tiles in rounds: the warps leave their chunks' products in shared memory, and
// then add them up in the order of the chunks.
struct RoundsLayout {
  Divisor chunks;
  int tiles_per_round;
  int products_at;  // in shared memory
};

// A launch's routes, grouped by expert.
struct RouteTable {
  int32_t ids[kMaxRoutes];  // of each route; -1 and E stand for all that are no expert's
  float weights[kMaxRoutes];
  uint8_t members[kMaxRoutes][kQuad];  // the routes of each group, padded with kNoRoute
  uint8_t group_of[kMaxRoutes];        // of each route that leads one
  int32_t leaders[kMinWarps];          // counted by each warp
};

inline int whole_lines(int bytes) { return ceil_div(bytes, kLineBytes) * kLineBytes; }

// How far apart tokens lie in shared memory. A product reads whole lines of a weight's row.
inline int token_pitch(int row_bytes, Format format) {
  const FormatTraits traits = traits_of(format);
  return whole_lines(ceil_div(row_bytes, traits.input_ratio)) * traits.input_ratio +
         traits.token_padding;
}

// Hands out a block's shared memory: what `take` is asked for, then the buffers.
class SharedPlan {
 public:
  int take(int64_t bytes) {
    const int64_t offset = used_;
    used_ += ceil_div(bytes, 128) * 128;
    return static_cast<int>(offset);
  }

  int take_squares() { return take(kMaxNormTokens * kMaxWarps * sizeof(float)); }  // of a norm

  RoundsLayout take_rounds(int chunks, int quads, int most_tiles = INT32_MAX) {
    const int tiles = larger(1, smaller((quads == 1 ? 48 : 24) / chunks, most_tiles));
    return {chunks, tiles, take(tiles * chunks * quads * kWarpLanes * sizeof(float))};
  }

  int64_t used() const { return used_; }

  Buffers buffers(Format format, int longest_row = kChunkBytes) const {
    const int row = format == Format::plain ? kChunkBytes : smaller(longest_row, +kChunkBytes);
    const int pitch = whole_lines(row) + traits_of(format).row_padding;
    const int bytes = kTileRows * pitch + Buffers::kBarrierBytes + traits_of(format).scale_bytes;
    return {static_cast<int>(used_), pitch, whole_lines(bytes)};
  }

  // As many as `wanted`, if their buffers fit. Zero if too few do to cover memory's latency.
  int warps(const Chip& chip, const Buffers& buffers, int wanted) const {
    const int64_t room = (chip.shared_bytes_per_block - used_) / buffers.bytes;
    return room >= kMinWarps ? smaller<int64_t>(room, wanted) : 0;
  }

 private:
  int64_t used_ = 0;
};

inline int blocks_per_multiprocessor(const Chip& chip, size_t shared_bytes) {
  constexpr int kReservedPerBlock = 1024;
  return chip.shared_bytes_per_multiprocessor / (shared_bytes + kReservedPerBlock);
}

}  // namespace stream
}  // namespace corex
