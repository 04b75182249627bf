// Plans projections.
#include "planner/operands.h"

namespace corex {
namespace {

using namespace stream;

struct Totals {
  int64_t outputs = 0, rows = 0, bytes = 0, longest_row = 0;
  int64_t tiles[2] = {}, chunks[2] = {};  // of the plain weights, then of the quantized ones

  explicit Totals(const LinearArgs& a) {
    for (int i = 0; i < a.count; ++i) {
      const Projection& p = a.projections[i];
      const int part = p.weight.format() != Format::plain;
      outputs += p.out.size[1];
      rows += p.weight.rows();
      bytes += p.weight.rows() * p.weight.row_bytes();
      longest_row = larger(longest_row, p.weight.row_bytes());
      tiles[part] += ceil_div(p.out.size[1], p.gated ? kHalfTile : kTileRows);
      chunks[part] = ceil_div(p.weight.row_bytes(), kChunkBytes);
    }
  }

  int64_t jobs() const { return tiles[0] * chunks[0] + tiles[1] * chunks[1]; }
};

bool prefers_gemm(const LinearArgs& a, const Totals& totals, const Chip& chip) {
  const Tuning& tuning = tuning_for(chip);
  const int64_t tokens = a.x.size[0];
  if (a.invariant) return totals.outputs >= tuning.fewest_invariant_gemm_outputs;
  const Format format = a.projections[0].weight.format();
  const int64_t row = a.x.size[1], weights = totals.rows * row;
  if (tokens < tuning.fewest_gemm_tokens) {
    const bool has_long_rows = chip.has_wgmma && row >= tuning.shortest_gemm_row;
    return format != Format::plain && weights >= tuning.fewest_large_weights &&
           (traits_of(format).is_packed || (has_long_rows && tokens > 1));
  }
  return tokens > kMaxTokens ||
         weights * ceil_div(tokens, 2 * kQuad) >= 2 * tuning.fewest_gemm_weights;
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
  const Tuning& tuning = tuning_for(chip);
  GemvConfig& c = plan.gemv;
  c.threads = gemv::threads_for(totals.longest_row,
                                a.norm.weight ? tuning.norm_gemv_threads : tuning.gemv_threads);
  if (a.norm.weight && c.threads > kMaxWarps * kWarpLanes) return false;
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
  c.squares_at = shared.take_squares();
  c.barrier_at = shared.take(3 * sizeof(uint64_t));
  c.sums_at = shared.take(sums_bytes);
  c.rows_at = shared.take(rows_bytes);
  c.blocks[1] = 1;
  c.shared_bytes = shared.used();
  return is_resident(c, gemv::most_linear_threads(plan.format), chip);
}

// Each block repeats the norm. For more than a quad of tokens that pays only in a launch as small
// as a router's, where each quad can have blocks of its own.
bool norm_pays(int64_t tokens, int64_t rows, const Chip& chip) {
  const int64_t blocks = ceil_div(tokens, kMaxNormTokens) * ceil_div(rows, kTileRows);
  return tokens <= kMaxNormTokens || (tokens <= kMaxTokens && blocks <= 2 * chip.multiprocessors);
}

void plan_stream(Plan& plan, const LinearArgs& a, const Totals& totals, const Chip& chip) {
  const bool has_norm = static_cast<bool>(a.norm.weight);
  const bool is_in_quads = has_norm && a.x.size[0] > kQuad;
  if (has_norm && (a.invariant || !norm_pays(a.x.size[0], totals.rows, chip))) return;
  plan.stream.tokens = smaller<int64_t>(a.x.size[0], has_norm ? kMaxNormTokens : kMaxTokens);
  plan.stream.pitch = token_pitch(a.x.size[1] * 2, plan.format);
  plan.stream.is_long = totals.jobs() > 64 * kSmallBlockWarps * chip.multiprocessors;  // an LM head
  fit_stream(plan, [&](StreamConfig& c) {
    // Small blocks, several to a multiprocessor, hand over to the next kernel most smoothly. But
    // each block prepares all the tokens, so one large block wins where that is much of its work,
    // or where the launch is short and follows a kernel that leaves it room.
    const bool fills_chip = totals.jobs() > kMaxWarps * chip.multiprocessors;
    c.has_small_blocks =
        (has_norm || c.is_long) && (c.tokens == 1 || (c.tokens <= kQuad && fills_chip));
    const int capacity = token_capacity(c.tokens);
    SharedPlan shared;
    shared.take(int64_t{has_norm ? capacity : c.tokens} * c.pitch);
    c.squares_at = shared.take_squares();
    for (int part = 0; part < 2; ++part) {
      if (totals.tiles[part] == 0) continue;
      c.rounds[part] = shared.take_rounds(totals.chunks[part], ceil_div(capacity, kQuad),
                                          c.has_small_blocks && c.tokens == 1 ? 4 : INT32_MAX);
    }
    c.buffers = shared.buffers(plan.format);
    const int large = c.tokens > kQuad || has_norm ? kLargeBlockWarps : kMaxWarps;
    return shared.warps(chip, c.buffers,
                        c.has_small_blocks || is_in_quads ? kSmallBlockWarps : large);
  });
  if (is_in_quads && plan.stream.tokens < kQuad) plan.kernel = Kernel::portable;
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
    plan_stream(plan, a, totals, chip);
  }
  // Long rows may leave the stream no room for the tokens. A norm's own limit is no such case.
  const bool is_one_pass = plan.kernel == Kernel::stream && plan.stream.tokens == a.x.size[0];
  const bool lacks_room = plan.stream.tokens > 0 && !is_one_pass && !a.norm.weight;
  return lacks_room && !a.invariant && has_gemm() ? gemm : plan;
}

}  // namespace corex
