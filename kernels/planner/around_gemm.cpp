// Plans the short launches between the GEMMs: norms, and the grouped MoE block's router and sort.
#include "moe/router.h"
#include "moe/sum_routes.h"
#include "planner/operands.h"

namespace corex {
namespace {

// Zero unless all are absent or aligned rows in the first one's 16-bit format.
int64_t packs_of_thread(int threads, std::initializer_list<View> views) {
  const View& first = *views.begin();
  for (const View& view : views) {
    if (view && (view.dtype != first.dtype || !view.has_aligned_rows())) return 0;
  }
  return size_of(first.dtype) == 2 ? ceil_div(first.size[first.rank - 1], threads * kPack) : 0;
}

void plan_clusters(RouterPlan& plan, const FusedMoeArgs& a, const Chip& chip) {
  const Tuning& tuning = tuning_for(chip);
  const int64_t tokens = a.x.size[0];
  const int64_t packs = packs_of_thread(
      kRouterExperts,
      {a.x, a.router.values, a.shared_gate.values, a.norm.weight, a.norm.residual, a.norm.sum_out});
  const bool fits = packs > 0 && packs <= kMostRouterPacks && a.router.rows() <= kRouterExperts &&
                    a.top_k <= kRouterSlots;
  // The logits' sums have an order of their own, which an invariant prefill could not repeat.
  if (!chip.has_wgmma || !fits || a.invariant) return;
  plan.is_wide = packs == 1 && a.router.rows() % kPack == 0 &&
                 tokens >= tuning.fewest_wide_router_tokens &&
                 chip.shared_bytes_per_block >= kWideRouterBytes;
  if (tokens * packs > tuning.most_cluster_tokens) return;
  plan.packs = packs;
  plan.by_clusters = tokens > kRouterBlocks ? Reached::ids : Reached::sorted;
  plan.fetching_clusters = tokens > kRouterBlocks || !a.shared_w13 ? 0 : tuning.fetching_clusters;
}

}  // namespace

int norm_packs(const RmsNormArgs& a, const Chip& chip) {
  const int64_t packs =
      packs_of_thread(kNormThreads, {a.x, a.out, a.weight, a.residual, a.sum_out});
  const bool is_plain = a.x.size[1] == 1 && !a.gate && !a.inverse;
  const bool has_grid = a.x.size[0] > 0 && a.x.size[0] <= INT32_MAX;
  return chip.code_arch >= 80 && is_plain && has_grid && packs <= kMostNormPacks ? packs : 0;
}

int rounding_norm_packs(const RmsNormArgs& a, const Chip& chip) {
  const int64_t packs =
      packs_of_thread(kNormThreads, {a.x, a.out, a.weight, a.residual, a.sum_out});
  return has_fp8_tensor_cores(chip) && packs <= kMostNormPacks ? packs : 0;
}

// A longer row is too much for one multiprocessor to read, and two launches are quicker.
bool sum_takes_norm(const RmsNormArgs& a) {
  return packs_of_thread(kNormingThreads, {a.x, a.weight, a.residual, a.sum_out}) == 1;
}

RouterPlan plan_for(const RouterArgs& a, const Chip& chip) {
  const Tuning& tuning = tuning_for(chip);
  const int64_t tokens = a.block.x.size[0], top_k = a.block.top_k;
  RouterPlan plan;
  plan_clusters(plan, a.block, chip);
  plan.sorts_in_block = a.sort.sizes.size[0] <= kMaxRoutedExperts &&
                        tokens <= kMostTokensSortedInBlock &&
                        tokens * top_k <= kMostRoutesOfThread * kMaxRoutedExperts;
  plan.routes_in_block = plan.sorts_in_block && can_route_in_warp(a.routing.logits) &&
                         tokens <= kMostTokensRoutedInBlock && top_k <= kWarpLanes;
  const int64_t words = ceil_div(tokens, kSortingBlocks * kWarpLanes),
                experts = a.sort.sizes.size[0];
  if (chip.has_wgmma && !plan.sorts_in_block && experts <= kMaxRoutedExperts &&
      top_k <= kRouterSlots && words * experts <= kMostSortingWords &&
      chip.shared_bytes_per_block >= kWideRouterBytes) {
    plan.sorting_words = words;
    plan.sorting_clusters = smaller<int64_t>(ceil_div(words, 8), tuning.most_sorting_clusters);
  }
  plan.fetching_blocks = chip.code_arch >= 90 ? tuning.fetching_blocks : 0;
  plan.fetches_shared = tokens <= tuning.most_shared_fetch_tokens;
  if (tokens >= tuning.fewest_expert_fetch_tokens) plan.expert_bytes = tuning.expert_fetch_bytes;
  return plan;
}

}  // namespace corex
