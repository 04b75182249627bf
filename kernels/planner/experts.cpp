// Plans the direct-routed experts.
#include "planner/operands.h"

namespace corex {
namespace {

using namespace stream;

constexpr int kMostExperts = 1 << 30;
constexpr int kWidestExpert = 13000;  // keeps a Divisor exact for every tile of a launch

Why why_not_routed(int64_t slots, const Weight& stack) {
  if (slots > 0 && slots <= kMaxRoutes && stack.matrices() <= kMostExperts) return {};
  return "a token has over " + std::to_string(kMaxRoutes) + " routes";
}

int tokens_per_pass(int64_t tokens, int64_t slots) {
  return smaller(tokens, smaller<int64_t>(kMaxTokens, kMaxRoutes / slots));
}

bool is_dense(const View& view, DType type) { return view.dtype == type && view.stride[1] == 1; }

bool plan_gemv(Plan& plan, const ExpertsUpArgs& a, const Chip& chip) {
  if (chip.code_arch < 90 || a.x.size[0] != 1 || a.invariant || a.ids.size[1] > kWarpLanes ||
      !is_dense(a.ids, DType::i32) || a.w13.matrices() == 0 || !suits_gemv(a.w13)) {
    return false;
  }
  const Tuning& tuning = tuning_for(chip);
  GemvConfig& c = plan.gemv;
  const int threads = gemv::threads_for(a.w13.row_bytes(), tuning.expert_gemv_threads);
  const gemv::Cut& cut = c.cuts[0] =
      gemv::Cut::for_block(a.w13, a.gated, threads, tuning.small_tile_bytes);
  SharedPlan shared;
  shared.take(sizeof(gemv::Routing));
  c.sums_at = shared.take(cut.sums_bytes());
  c.rows_at = shared.take(2 * cut.half_bytes());
  c.shared_bytes = shared.used();
  c.blocks[0] = a.ids.size[1];
  c.blocks[1] = cut.tiles();
  c.threads = threads + kWarpLanes;  // One warp routes.
  return cut.has_whole_runs() && is_resident(c, gemv::most_expert_threads(plan.format), chip);
}

bool plan_gemv(Plan& plan, const ExpertsDownArgs& a, const Chip& chip) {
  const bool has_shared = static_cast<bool>(a.shared.activated);
  if (chip.code_arch < 90 || a.out.size[0] != 1 || a.invariant ||
      a.ids.size[1] >= gemv::kMaxDownRoutes || !is_dense(a.ids, DType::i32) ||
      !is_dense(a.weights, DType::f32) || a.w2.matrices() == 0 || !suits_gemv(a.w2) ||
      (has_shared && (!suits_gemv(a.shared.w2) || a.shared.gate.dtype != DType::f32))) {
    return false;
  }
  const auto cut_of = [](const Weight& stack) {
    const int run = stack.format() == Format::int4 ? gemv::kInt4Run : gemv::kDownHalf;
    return gemv::Cut::of(stack, false, gemv::kDownHalf, run);
  };
  GemvConfig& c = plan.gemv;
  c.cuts[0] = cut_of(a.w2);
  if (has_shared) c.cuts[1] = cut_of(a.shared.w2.as_stack());
  const gemv::Cut &routed = c.cuts[0], &last = c.cuts[has_shared];
  const int64_t routes = a.ids.size[1] + has_shared;
  c.threads = (routes - 1) * routed.threads() + last.threads();
  // The lanes of a sum read a route each, so the routes lie one bank apart.
  c.sums_pitch = larger(routed.sums_bytes(), last.sums_bytes()) + gemv::kSumBytes;
  SharedPlan shared;
  shared.take(gemv::kMaxDownRoutes * sizeof(uint64_t));
  c.sums_at = shared.take(routes * c.sums_pitch);
  c.rows_at = shared.take(2 * ((routes - 1) * routed.half_bytes() + last.half_bytes()));
  c.shared_bytes = shared.used();
  c.blocks[0] = routed.tiles();
  c.blocks[1] = 1;
  return is_resident(c, gemv::most_expert_threads(plan.format), chip);
}

}  // namespace

Plan plan_for(const ExpertsUpArgs& a, const Chip& chip) {
  const DType type = a.out.dtype;
  const int64_t tokens = a.x.size[0], slots = a.ids.size[1], outputs = a.out.size[2];
  Plan plan;
  Why& why = plan.why_portable = why_no_tensor_cores(chip, type);
  if (why.empty()) why = why_not_streamed(a.w13, type, plan.format, a.gated);
  if (why.empty()) why = why_not_routed(slots, a.w13);
  if (why.empty() && !(can_stream(a.x, type) && tokens * outputs > 0)) why = kUnaligned;
  if (!why.empty() || (a.logits && !can_route_in_warp(a.logits))) return plan;
  if (plan_gemv(plan, a, chip)) {
    plan.kernel = Kernel::gemv;
  } else if (a.w13.rows() > 2 * kWidestExpert) {
    why = "the experts are wider than " + std::to_string(kWidestExpert);
  } else {
    plan.stream.tokens = tokens_per_pass(tokens, slots);
    plan.stream.pitch = token_pitch(a.x.size[1] * 2, plan.format);
    fit_stream(plan, [&](StreamConfig& c) {
      SharedPlan shared;
      shared.take(int64_t{c.tokens} * c.pitch);
      c.routes_at = shared.take(sizeof(RouteTable));
      c.release_at = shared.take(sizeof(uint64_t));
      c.rounds[0] = shared.take_rounds(ceil_div(a.w13.row_bytes(), kChunkBytes), 1);
      c.buffers = shared.buffers(plan.format, a.w13.row_bytes());
      return shared.warps(chip, c.buffers, kSmallBlockWarps);
    });
  }
  return plan;
}

Plan plan_for(const ExpertsDownArgs& a, const Chip& chip) {
  const DType type = a.out.dtype;
  const int64_t tokens = a.out.size[0], slots = a.ids.size[1], hidden = a.out.size[1];
  const bool has_shared = static_cast<bool>(a.shared.activated);
  const bool evenly_spaced = tokens == 1 || a.activated.stride[0] == slots * a.activated.stride[1];
  const bool is_aligned = can_stream(a.activated, type) && evenly_spaced && tokens * hidden > 0 &&
                          hidden <= (1 << 23) &&
                          (!has_shared || can_stream(a.shared.activated, type));
  Plan plan;
  Why& why = plan.why_portable = why_no_tensor_cores(chip, type);
  if (why.empty()) why = why_not_streamed(a.w2, type, plan.format);
  if (why.empty() && has_shared) why = why_not_streamed(a.shared.w2, type, plan.format);
  if (why.empty()) why = why_not_routed(slots, a.w2);
  if (why.empty() && !is_aligned) why = kUnaligned;
  if (!why.empty()) return plan;
  if (plan_gemv(plan, a, chip)) {
    plan.kernel = Kernel::gemv;
    return plan;
  }
  const int longest_row = larger(a.w2.row_bytes(), a.shared.w2.row_bytes());
  plan.stream.tokens = tokens_per_pass(tokens, slots);
  plan.stream.pitch = token_pitch(larger(a.w2.columns(), a.shared.w2.columns()) * 2, plan.format);
  plan.stream.tiles_per_block =
      smaller<int>(ceil_div(ceil_div(hidden, kTileRows), chip.multiprocessors), kMostDownTiles);
  fit_stream(plan, [&](StreamConfig& c) {
    const int64_t rows = c.tokens * (slots + has_shared);
    SharedPlan shared;
    shared.take(rows * c.pitch);
    c.routes_at = shared.take(sizeof(RouteTable));
    c.gates_at = shared.take(c.tokens * sizeof(float));
    c.products_at = shared.take(rows * ceil_div(longest_row, kChunkBytes) * c.tiles_per_block *
                                kTileRows * sizeof(float));
    c.buffers = shared.buffers(plan.format, longest_row);
    if (plan.format == Format::int4) return shared.warps(chip, c.buffers, kMaxWarps);
    const bool has_room = c.buffers.row_pitch <= kChunkBytes / 2 || c.tokens <= kQuad;
    return shared.warps(chip, c.buffers, has_room ? kMostDownWarps : kLargeBlockWarps);
  });
  return plan;
}

}  // namespace corex
