#include "planner/stream.h"

namespace corex {
namespace {

using namespace stream;

// Of a warp.
int sums_bytes(const StreamConfig& c, const Chip& chip) {
  return c.quads > 1 || chip.shared_bytes_per_block > 128 << 10 ? 2048 : 1024;
}

}  // namespace

// Each needs room for a job of plain weights, and for its sums.
int most_stream_warps(const StreamConfig& c, const Chip& chip) {
  constexpr int kTables = 4096;
  const int each = job_bytes(Format::plain, c.chunk) + sums_bytes(c, chip);
  return smaller((chip.shared_bytes_per_block - kTables) / each, +kMaxWarps);
}

void lay_out_rounds(StreamConfig& c, SharedPlan& shared, int64_t columns, int64_t tiles, int warps,
                    const Chip& chip) {
  const int most = most_stream_warps(c, chip), tile_bytes = c.quads * kLineBytes;
  RoundsLayout& r = c.rounds;
  r.chunks = ceil_div(columns, c.chunk);
  r.passes = ceil_div(r.chunks, most);
  r.columns = ceil_div(r.chunks, r.passes.value);
  r.rows = larger(smaller(warps, most) / r.columns.value, 1);
  c.warps = r.columns.value * r.rows.value;
  const int each =
      smaller<int64_t>(ceil_div(tiles, r.rows.value), sums_bytes(c, chip) / tile_bytes);
  r.tiles = each * r.rows.value;
  r.sums_at = shared.take(c.warps * each * tile_bytes);
}

Queues plan_queues(StreamConfig& c, const SharedPlan& shared, Format format, int warps,
                   int64_t jobs, Company company, const Chip& chip) {
  const int at = shared.used(), job = job_bytes(format, c.chunk);
  const auto depth_in = [&](int room) { return (room - at) / (warps * (job + kBarrierBytes)); };
  const int half = chip.shared_bytes_per_multiprocessor / 2;
  // Deeper queues take longer to fill than they save, and crowd out the short launches between.
  const int wanted = company == Company::paired ? depth_in(half - kReservedBytes)
                                                : larger<int>(depth_in(half + kReservedBytes),
                                                              format == Format::plain ? 2 : 3);
  const int64_t most =
      smaller<int64_t>(smaller<int64_t>(depth_in(chip.shared_bytes_per_block), jobs), kMostDepth);
  const int depth = larger<int64_t>(smaller<int64_t>(wanted, most), 1);
  const int barriers_at = at + warps * depth * job;
  c.shared_bytes = larger<int>(c.shared_bytes, barriers_at + warps * depth * kBarrierBytes);
  if (company == Company::alone && chip.code_arch >= 90)
    c.shared_bytes = larger(c.shared_bytes, half);
  return {at, barriers_at, depth, true, false};
}

}  // namespace corex
