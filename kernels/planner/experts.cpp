// Plans the direct-routed experts.
#include "planner/operands.h"
#include "planner/stream.h"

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

bool is_dense(const View& view, DType type) {
  return view.dtype == type && view.stride[1] == 1 &&
         (view.size[0] == 1 || view.stride[0] == view.size[1]);
}

void plan_expert_queues(Plan& plan, const SharedPlan& shared, int warps, const Chip& chip) {
  StreamConfig& c = plan.stream;
  c.queues[0] = plan_queues(c, shared, plan.format, warps, kMostDepth, Company::alone, chip);
}

// It needs no groups of routes, and so starts sooner than the stream. Packed tiles are too small.
bool plan_gemv(Plan& plan, const ExpertsUpArgs& a, const Chip& chip) {
  const Tuning& tuning = tuning_for(chip);
  const bool is_plain = plan.format == Format::plain, is_packed = traits_of(plan.format).is_packed;
  const int most_tokens = is_plain || is_packed ? 1 : tuning.most_direct_moe_tokens;
  if (chip.code_arch < 90 || a.x.size[0] > most_tokens || a.invariant ||
      a.ids.size[1] > kWarpLanes || !is_dense(a.ids, DType::i32) || a.w13.matrices() == 0 ||
      !suits_gemv(a.w13)) {
    return false;
  }
  GemvConfig& c = plan.gemv;
  const int threads = gemv::threads_for(a.w13.row_bytes(), tuning.expert_gemv_threads);
  const gemv::Cut& cut = c.cuts[0] = gemv::Cut::for_block(
      a.w13, a.gated, threads, is_plain ? tuning.large_tile_bytes : tuning.small_tile_bytes);
  SharedPlan shared;
  shared.take(sizeof(gemv::Routing));
  c.sums_at = shared.take(cut.sums_bytes());
  c.rows_at = shared.take(2 * cut.half_bytes());
  c.shared_bytes = shared.used();
  c.blocks[0] = a.ids.size[1] * a.x.size[0];
  c.blocks[1] = cut.tiles();
  c.threads = threads + kWarpLanes;  // One warp routes.
  return cut.has_whole_runs() && cut.tiles() <= UINT16_MAX &&
         (is_packed ? is_resident : can_launch)(c, gemv::most_expert_threads(plan.format), chip);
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
    const int run = traits_of(stack.format()).is_packed ? gemv::kPackedRun : gemv::kDownHalf;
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

// The last warp takes the shared expert.
void lay_out_down(Plan& plan, const ExpertsDownArgs& a, int tokens, const Chip& chip) {
  const bool has_shared = static_cast<bool>(a.shared.activated);
  StreamConfig& c = plan.stream = {};
  c.tokens = tokens, c.quads = 1;
  c.chunk = a.w2.columns() <= kShortChunk ? kShortChunk : kLongChunk;
  c.warps = smaller(tuning_for(chip).expert_warps, most_stream_warps(c, chip));
  const int64_t tiles = ceil_div(ceil_div(a.out.size[1], kTileRows), chip.multiprocessors);
  c.block_tiles[0] = smaller<int64_t>(tiles, kMostDownTiles);
  const int64_t routes = tokens * (a.ids.size[1] + has_shared);
  const int64_t chunks = ceil_div(larger(a.w2.columns(), a.shared.w2.columns()), c.chunk);
  SharedPlan shared;
  c.routes_at = shared.take(sizeof(RouteTable));
  c.gates_at = shared.take(tokens * sizeof(float));
  c.products_at = shared.take(routes * chunks * c.block_tiles[0] * kTileRows * sizeof(float));
  const Format format = a.shared.w2.format();
  const int depth = format == Format::plain ? 1 : 2;
  c.queues[1] = {shared.take(has_shared * depth * job_bytes(format, c.chunk)),
                 shared.take(depth * kBarrierBytes), depth, true, false};
  plan_expert_queues(plan, shared, c.warps - 1, chip);
  c.queues[0].fills_in_turn = a.static_weights && chip.code_arch >= 90;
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
  if (why.empty() && a.w13.rows() > 2 * kWidestExpert)
    why = "the experts are wider than " + std::to_string(kWidestExpert);
  if (!why.empty() || (a.logits && !can_route_in_warp(a.logits))) return plan;
  if (plan_gemv(plan, a, chip)) {
    plan.kernel = Kernel::gemv;
  } else {
    StreamConfig& c = plan.stream;
    const int64_t row = a.x.size[1], tiles = ceil_div(a.w13.rows(), kTileRows);
    c.tokens = tokens_per_pass(tokens, slots), c.quads = 1, c.chunk = kLongChunk;
    SharedPlan shared;
    c.routes_at = shared.take(sizeof(RouteTable));
    c.release_at = shared.take(sizeof(uint64_t));
    lay_out_rounds(c, shared, row, tiles, tuning_for(chip).expert_warps, chip);
    // A round stays within an expert.
    int round = c.rounds.tiles.value;
    while (tiles % round != 0) --round;
    c.rounds.tiles = round;
    plan_expert_queues(plan, shared, c.warps, chip);
    plan.kernel = Kernel::stream;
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
  if (a.w2.format() != plan.format) {
    why = "only the shared expert is quantized";
    return plan;
  }
  for (int pass = tokens_per_pass(tokens, slots); pass > 0; pass /= 2) {
    lay_out_down(plan, a, pass, chip);
    if (plan.stream.shared_bytes > chip.shared_bytes_per_block) continue;
    plan.kernel = Kernel::stream;
    return plan;
  }
  why = "one token's products do not fit in this chip's shared memory";
  return plan;
}

}  // namespace corex
