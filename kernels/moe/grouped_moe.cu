// The whole MoE block for many tokens on a GPU: the norm, router, routing, sort, the two grouped
// products with the shared expert in them, and the ordered sum.
#include "moe/router.h"
#include "moe/sum_routes.h"

namespace corex {
namespace {

// Each launch goes on from where the one before has stopped.
void prepare_groups(const RouterArgs& a, const RouterPlan& plan, const Cuda& device) {
  const FusedMoeArgs& b = a.block;
  bool is_rounded = plan.is_wide && route_many_tokens(a, device);
  Reached reached = is_rounded ? Reached::ids : route_in_clusters(a, plan, device);
  if (reached == Reached::input) {
    const LinearArgs logits{b.x,
                            {{b.router, a.routing.logits}, {b.shared_gate, a.gate}},
                            a.gate ? 2 : 1,
                            b.static_weights,
                            b.norm,
                            a.normed,
                            b.invariant};
    is_rounded = a.rounded.values && b.norm.weight &&
                 norm_and_round(b.norm, b.x, a.normed, a.rounded, device);
    linear(is_rounded ? logits.after_norm() : logits, device);
    reached = Reached::logits;
  }
  if (reached == Reached::logits && !plan.routes_in_block) {
    topk_softmax(a.routing, device);
    reached = Reached::ids;
  }
  if (reached != Reached::sorted && !(plan.sorting_words && sort_in_clusters(a, plan, device)))
    plan.sorts_in_block ? route_and_sort(a, reached, plan, device) : sort_routes(a.sort, device);
  if (a.rounded.values && !is_rounded)
    round_to_fp8({{b.norm.weight ? a.normed : b.x}, {a.rounded}, a.sort.cleared}, device);
}

struct Routed {
  View weights, gate;
  RoundedRows rounded;
};

// All the launches before the experts'.
Routed route(const FusedMoeArgs& a, const View& input, const SortRoutesArgs& sort,
             const Cuda& device) {
  Host& host = device.host;
  const int64_t tokens = a.x.size[0];
  const View logits = host.scratch(DType::f32, {tokens, a.router.rows()});
  const View gate = a.shared_w2 ? host.scratch(DType::f32, {tokens, 1}) : View{};
  const View weights = host.scratch(DType::f32, {tokens, a.top_k});
  const TopkSoftmaxArgs routing{
      logits,        weights,   sort.ids.split(0, tokens, a.top_k),
      a.renormalize, a.padding, {a.first_expert, static_cast<int>(a.w13.matrices())}};
  RouterArgs front{a, a.norm.weight ? input : View{}, gate, routing, sort};
  const RouterPlan plan = plan_for(front, device.chip);
  if (plan.fetches_shared) front.sort.upcoming = a.shared_w13.values;
  if (a.fp8_inputs && !a.invariant && a.w13.format() == Format::fp8 &&
      has_fp8_tensor_cores(device.chip)) {
    front.rounded = RoundedRows::scratch_for(a.x, host);
    front.normed_is_read = a.shared_w13 && a.shared_w13.format() != Format::fp8;
  }
  prepare_groups(front, plan, device);
  return {weights, gate, front.rounded};
}

void by_grouped_gemm(const FusedMoeArgs& a, const View& input, SortRoutesArgs sort,
                     const Cuda& device) {
  Host& host = device.host;
  GroupedGemmArgs gemm = a.products(
      input, [&](int64_t rows, int64_t size) { return host.scratch(a.x.dtype, {rows, size}); });
  gemm.sizes = sort.sizes, gemm.routes = sort.routes;
  gemm.counters = sort.cleared = host.scratch(DType::i32, {grouped_gemm_counters(gemm, device)});
  const auto [weights, gate, rounded] = route(a, input, sort, device);
  gemm.rounded = rounded;
  grouped_gemm(gemm, device);
  sum_routes({gemm.second.grouped.out, sort.positions, weights, a.out, gemm.second.plain.out, gate,
              a.next_norm},
             device);
}

void by_fp8_experts(const FusedMoeArgs& a, const View& input, SortRoutesArgs sort,
                    const Cuda& device) {
  const Fp8ExpertsPlan plan = plan_fp8_experts(a, sort.sizes, device.chip);
  sort.cleared = device.host.scratch(DType::i32, {plan.counters()});
  const auto [weights, gate, x] = route(a, input, sort, device);
  const CodedRows out = run_fp8_experts({a, x, sort.routes, sort.cleared}, plan, device);
  sum_routes({{}, sort.positions, weights, a.out, {}, gate, a.next_norm, out}, device);
}

}  // namespace

bool grouped_moe(const FusedMoeArgs& a, const Cuda& device) {
  if (!groups_tokens(a, device.chip)) return false;
  Host& host = device.host;
  const int64_t tokens = a.x.size[0], experts = a.w13.matrices(), routes = tokens * a.top_k;
  const View input = a.norm.weight ? host.scratch(a.x.dtype, {tokens, a.x.size[1]}) : a.x;
  const View integers = host.scratch(DType::i32, {3 * routes + experts});
  const SortRoutesArgs sort{integers.narrow(0, 0, routes), integers.narrow(0, routes, routes),
                            integers.narrow(0, 2 * routes, routes),
                            integers.narrow(0, 3 * routes, experts)};
  (has_fp8_experts(a, device.chip) ? by_fp8_experts : by_grouped_gemm)(a, input, sort, device);
  return true;
}

}  // namespace corex
