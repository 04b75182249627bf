// Plans projections.
#include <algorithm>

#include "planner/operands.h"
#include "planner/stream.h"

namespace corex {
namespace {

using namespace stream;

constexpr int kHalfOfRegisters = 32 << 10;  // of a multiprocessor

int64_t tiles_of(const Projection& p) { return ceil_div(p.weight.rows(), kTileRows); }

struct Totals {
  int64_t outputs = 0, rows = 0, bytes = 0, longest_row = 0;

  explicit Totals(const LinearArgs& a) {
    for (int i = 0; i < a.count; ++i) {
      const Projection& p = a.projections[i];
      outputs += p.out.size[1];
      rows += p.weight.rows();
      bytes += p.weight.rows() * p.weight.row_bytes();
      longest_row = larger(longest_row, p.weight.row_bytes());
    }
  }
};

bool prefers_gemm(const LinearArgs& a, const Totals& totals, const Chip& chip) {
  const Tuning& tuning = tuning_for(chip);
  const int64_t tokens = a.x.size[0];
  if (a.invariant) return totals.outputs >= tuning.fewest_invariant_gemm_outputs;
  const Format format = a.projections[0].weight.format();
  const bool is_packed = traits_of(format).is_packed;
  const int64_t row = a.x.size[1], weights = totals.rows * row;
  if (is_packed && weights >= tuning.fewest_large_weights) return tokens > kQuad;
  // Whether the stream's third and fourth quads are slow. A pass over a long row, or a short row,
  // leaves some of its warps idle.
  constexpr int kPass = kMaxWarps * kShortChunk;
  const bool is_wide = totals.rows > tuning.most_narrow_rows;
  bool is_slow = is_wide && row < kPass / 2;
  if (format == Format::plain) {
    is_slow |= (row > kPass && row % kPass != 0) || totals.outputs >= tuning.fewest_head_outputs;
  } else {
    is_slow |= row > kPass || (is_packed ? is_wide : weights > tuning.fewest_middling_weights);
  }
  return tokens > (is_slow ? 2 * kQuad : kMaxTokens);
}

bool is_bound_by_widening(const LinearArgs& a, const Totals& totals, const Chip& chip) {
  const Tuning& tuning = tuning_for(chip);
  return traits_of(a.projections[0].weight.format()).is_packed && a.x.size[0] <= kQuad &&
         totals.rows * a.x.size[1] >= tuning.fewest_widening_weights &&
         totals.outputs < tuning.fewest_head_outputs && !a.invariant && chip.has_wgmma;
}

// For the GEMV and the weight stream alike.
Why why_not_read(const LinearArgs& a, const Totals& totals, const Chip& chip, Format& format) {
  const DType type = a.x.dtype;
  Why why = why_no_tensor_cores(chip, type);
  bool is_aligned = can_stream(a.x, type) && totals.outputs > 0 && totals.outputs <= (1 << 23);
  for (int i = 0; i < a.count && why.empty(); ++i) {
    const Projection& p = a.projections[i];
    why = why_not_streamed(p.weight, type, format, p.gated);
    is_aligned &= p.out.stride[1] == 1 && (p.out.dtype == type || p.out.dtype == DType::f32);
  }
  for (const View* view : {&a.norm.weight, &a.norm.residual, &a.norm.sum_out, &a.normed})
    is_aligned &= !a.norm.weight || !*view || can_stream(*view, type);
  return why.empty() && !is_aligned ? kUnaligned : why;
}

bool plan_gemv(Plan& plan, const LinearArgs& a, const Totals& totals, const Chip& chip) {
  if (chip.code_arch < 90 || a.x.size[0] != 1 || a.invariant) return false;
  if (is_bound_by_widening(a, totals, chip)) return false;
  const Tuning& tuning = tuning_for(chip);
  GemvConfig& c = plan.gemv;
  c.threads = gemv::threads_for(totals.longest_row,
                                a.norm.weight ? tuning.norm_gemv_threads : tuning.gemv_threads);
  if (a.norm.weight && c.threads > gemv::kMostNormWarps * kWarpLanes) return false;
  const bool is_large = totals.bytes > 2 * tuning.small_tile_bytes * chip.multiprocessors;
  int sums_bytes = 0, rows_bytes = 0;
  for (int i = 0; i < a.count; ++i) {
    const Projection& p = a.projections[i];
    if (!suits_gemv(p.weight)) return false;
    const gemv::Cut& cut = c.cuts[i] =
        gemv::Cut::for_block(p.weight.as_stack(), p.gated, c.threads,
                             is_large ? tuning.large_tile_bytes : tuning.small_tile_bytes);
    if (!cut.has_whole_runs()) return false;
    c.blocks[0] += cut.tiles();
    sums_bytes = larger(sums_bytes, cut.sums_bytes());
    rows_bytes = larger(rows_bytes, 2 * cut.half_bytes());
  }
  SharedPlan shared;
  shared.take(a.norm.weight ? 2 * a.x.size[1] : 0);
  c.squares_at = shared.take(gemv::kMostNormWarps * sizeof(float));
  c.barrier_at = shared.take(3 * sizeof(uint64_t));
  c.sums_at = shared.take(sums_bytes);
  c.rows_at = shared.take(rows_bytes);
  c.blocks[1] = 1;
  c.shared_bytes = shared.used();
  const int most_threads = gemv::most_linear_threads(plan.format);
  const bool takes_waves = a.norm.weight && a.x.size[1] <= tuning.longest_gemv_row &&
                           totals.bytes <= tuning.most_gemv_bytes;
  return (takes_waves ? can_launch : is_resident)(c, most_threads, chip);
}

// Gives each projection's blocks as few bytes as lets `blocks` take them all. Returns the most
// tiles of a block.
int deal_tiles(StreamConfig& c, const LinearArgs& a, const Totals& totals, int64_t blocks) {
  const auto needed = [&](int64_t bytes) {
    int64_t count = 0;
    for (int i = 0; i < a.count; ++i) {
      const Projection& p = a.projections[i];
      const int64_t most = larger<int64_t>(bytes / (kTileRows * p.weight.row_bytes()), 1);
      const int64_t own = larger<int64_t>(ceil_div(tiles_of(p), most), 1);
      c.block_tiles[i] = larger<int64_t>(ceil_div(tiles_of(p), own), 1);
      count += own;
    }
    return count;
  };
  int64_t low = totals.bytes / blocks,
          high = 2 * low + kMaxProjections * kTileRows * totals.longest_row;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    needed(middle) <= blocks ? high = middle : low = middle + 1;
  }
  needed(low);
  return *std::max_element(c.block_tiles, c.block_tiles + a.count);
}

// A row of blocks takes each few quads. In a small launch that beats loading all tokens in each.
int quads_for(const LinearArgs& a, const Totals& totals, const Tuning& tuning) {
  const int64_t tokens = a.x.size[0];
  const bool is_small =
      larger(totals.rows * a.x.size[1], totals.bytes) < tuning.fewest_middling_weights;
  return tokens <= kQuad ? 1 : tokens <= 2 * kQuad || (is_small && tokens <= kMaxTokens) ? 2 : 4;
}

void plan_stream(Plan& plan, const LinearArgs& a, const Totals& totals, const Chip& chip) {
  const Tuning& tuning = tuning_for(chip);
  const int64_t tokens = a.x.size[0], row = a.x.size[1];
  const bool is_head = totals.outputs >= tuning.fewest_head_outputs;
  StreamConfig& c = plan.stream;
  c.tokens = smaller<int64_t>(tokens, kMaxTokens);
  // The order of a sum follows from the chunk and the warps that fit, so invariance fixes both.
  c.quads = larger(quads_for(a, totals, tuning), a.invariant ? 2 : 1);
  c.chunk = kShortChunk;
  const bool widens = is_bound_by_widening(a, totals, chip);
  const bool is_long = is_head || widens || row > most_stream_warps(c, chip) * kShortChunk;
  if (!a.invariant && c.quads <= 2 && is_long) c.chunk = kLongChunk;
  const bool is_doubled = widens && totals.rows >= larger<int64_t>(tuning.fewest_paired_rows, row);

  // Short-lived blocks even out the multiprocessors' speeds. Widening takes a second block's warps.
  const int64_t block_rows = ceil_div(tokens, c.quads * kQuad);
  const int64_t blocks = !is_head ? (1 + is_doubled) * chip.multiprocessors / block_rows
                         : plan.format == Format::plain
                             ? totals.rows / (tuning.head_block_tiles * kTileRows)
                             : 2 * chip.multiprocessors;
  const int tiles = deal_tiles(c, a, totals, larger<int64_t>(blocks, kMaxProjections));
  const int registers = registers_for(c.quads, c.chunk, chip.code_arch >= 90);
  const int64_t warps = kHalfOfRegisters / (registers * kWarpLanes);
  SharedPlan shared;
  lay_out_rounds(c, shared, row, tiles, smaller(warps, tiles * ceil_div(row, c.chunk)), chip);
  const Company company = is_head || a.is_urgent || is_doubled ? Company::paired : Company::alone;
  for (int i = 0; i < a.count; ++i) {
    const Format format = a.projections[i].weight.format();
    const int64_t jobs = ceil_div(c.block_tiles[i], c.rounds.rows.value) * c.rounds.passes.value;
    const int64_t most_depth = is_doubled ? smaller<int64_t>(jobs, 2) : jobs;
    Queues own = plan_queues(c, shared, format, c.warps, most_depth, company, chip);
    own.reads_once = block_rows == 1;
    own.fills_in_turn = a.static_weights && (company == Company::alone || is_doubled) &&
                        jobs > own.depth && chip.code_arch >= 90;
    Queues& queues = c.queues[format != Format::plain];
    if (own.depth > queues.depth) queues = own;
  }
  plan.kernel = Kernel::stream;
}

}  // namespace

Plan plan_for(const LinearArgs& a, const Chip& chip) {
  const Totals totals(a);
  const auto has_gemm = [&] {
    LinearArgs after_norm = a;
    after_norm.norm = {};
    return why_no_gemm(after_norm, chip).empty();
  };
  const Plan gemm{a.norm.weight ? Kernel::portable : Kernel::gemm};
  if (prefers_gemm(a, totals, chip) && has_gemm()) return gemm;
  Plan plan;
  plan.why_portable = why_not_read(a, totals, chip, plan.format);
  if (plan.why_portable.empty()) {
    if (plan_gemv(plan, a, totals, chip)) {
      plan.kernel = Kernel::gemv;
      return plan;
    }
    // A launch for the norm costs less than each block's repeating it for several tokens.
    if (!a.norm.weight) plan_stream(plan, a, totals, chip);
  }
  return plan;
}

}  // namespace corex
