// All that comes before the grouped GEMM: residual, norm, router, routing and sort.
#pragma once

#include "moe/fused_moe.h"
#include "moe/sort_routes.h"
#include "moe/topk_softmax.h"

namespace corex {

struct RouterArgs {
  const FusedMoeArgs& block;
  View normed, gate;  // (T, H) with a norm; (T, 1) fp32 with a shared expert
  TopkSoftmaxArgs routing;
  SortRoutesArgs sort;  // the end of its `routes` may be left unwritten
  // Optional: the experts' input in FP8, and whether they need no other.
  RoundedRows rounded{};
  bool normed_is_read = true;
};

// A cluster's blocks each normalise and route one token. Between the two, each multiplies a slice
// of all those tokens by the same slice of the router.
constexpr int kRouterBlocks = 16, kRouterExperts = 256, kRouterSlots = 16, kMostRouterPacks = 2;

// Of `route_many_tokens`: a cluster, its tokens a turn, and a block's shared memory.
constexpr int kWideRouterBlocks = 8, kWideRouterTokens = 64, kWideRouterBytes = 225 << 10;
// Of `sort_in_clusters`: a cluster, and a block's words of 32 tokens times the experts.
constexpr int kSortingBlocks = 8, kMostSortingWords = 24 << 10;

// Of `route_and_sort`, whose blocks have a thread to each expert.
constexpr int kMostTokensRoutedInBlock = kMaxRoutedExperts / kWarpLanes;
constexpr int kMostTokensSortedInBlock = 512, kMostRoutesOfThread = 10;

// How far the launches so far have taken the tokens.
enum class Reached { input, logits, ids, sorted };

struct RouterPlan {
  Reached by_clusters = Reached::input;
  int packs = 0;                                         // of a token, for each of their threads
  bool routes_in_block = false, sorts_in_block = false;  // `route_and_sort` takes logits, or ids
  bool is_wide = false;                                  // `route_many_tokens` comes first
  int sorting_words = 0, sorting_clusters = 0;           // of `sort_in_clusters`, if that sorts
  // Beside each of those launches, these fetch weights into L2.
  int fetching_clusters = 0, fetching_blocks = 0;
  bool fetches_shared = false;
  int64_t expert_bytes = 0;  // of the first experts. Without them, the block's `upcoming`
};

RouterPlan plan_for(const RouterArgs& args, const Chip& chip);

// These three launch nothing if the GPU, as a part of one may, has no room for such a cluster.
Reached route_in_clusters(const RouterArgs& args, const RouterPlan& plan, const Cuda& device);
bool route_many_tokens(const RouterArgs& args, const Cuda& device);
bool sort_in_clusters(const RouterArgs& args, const RouterPlan& plan, const Cuda& device);

void route_and_sort(const RouterArgs& args, Reached from, const RouterPlan& plan,
                    const Cuda& device);

}  // namespace corex
