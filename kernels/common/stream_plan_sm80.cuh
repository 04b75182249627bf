// The host's side of the weight stream: shared memory, warps and the launch.
#pragma once

#include "common/divisor.cuh"
#include "common/launch.cuh"
#include "common/stream_formats_sm80.cuh"

namespace corex {
namespace stream {

constexpr int kMinWarps = 6, kSmallBlockWarps = 8, kLargeBlockWarps = 12, kMaxWarps = 16;
constexpr int kMaxTokens = 4 * kQuad;

inline int whole_lines(int bytes) { return ceil_div(bytes, kLineBytes) * kLineBytes; }

// How far apart tokens lie in shared memory. A product reads whole lines of a weight's row.
inline int token_pitch(int row_bytes, Format format) {
  return with_format(format, [&](auto known) {
    constexpr int kRatio = Policy<known>::kInputRatio;
    return whole_lines(ceil_div(row_bytes, kRatio)) * kRatio + Policy<known>::kTokenPadding;
  });
}

// Each warp has one in shared memory: a tile's rows, a barrier, and the scales.
struct Buffers {
  static constexpr int kBarrierBytes = 16;
  int at, row_pitch, bytes;
};

// Lays out a block's shared memory: what `take` hands out, then the buffers.
class SharedPlan {
 public:
  int take(int64_t bytes) {
    const int64_t offset = used_;
    used_ += ceil_div(bytes, 128) * 128;
    return static_cast<int>(offset);
  }

  size_t used() const { return used_; }

  Buffers buffers(Format format, int longest_row = kChunkBytes) const {
    const int row = format == Format::plain ? kChunkBytes : smaller(longest_row, +kChunkBytes);
    return with_format(format, [&](auto known) {
      const int pitch = whole_lines(row) + Policy<known>::kRowPadding;
      const int bytes = kTileRows * pitch + Buffers::kBarrierBytes + Policy<known>::kScaleBytes;
      return Buffers{static_cast<int>(used_), pitch, whole_lines(bytes)};
    });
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

// Halves the tokens of a launch until `plan`, which gives the warps, finds room for them.
template <typename Plan>
int fit_tokens(int& tokens, Plan plan) {
  while (plan() == 0 && tokens > 1) tokens = (tokens + 1) / 2;
  return plan();
}

template <typename Params>
void launch_streamed(const Cuda& device, void (*kernel)(Params), const Params& params, dim3 blocks,
                     int warps, bool starts_early) {
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), device.chip.shared_bytes_per_block);
  const size_t shared_bytes = params.buffers.at + warps * params.buffers.bytes;
  launch(device, {blocks, warps * kWarpSize, shared_bytes, starts_early}, kernel, params);
}

}  // namespace stream
}  // namespace corex
