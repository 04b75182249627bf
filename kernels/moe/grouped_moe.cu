// The whole MoE block for many tokens on a GPU: the norm, router, routing, sort, the two grouped
// products with the shared expert in them, and the ordered sum.
#include "moe/router.h"
#include "moe/sum_routes.h"

namespace corex {
namespace {

// Each launch goes on from where the one before has stopped.
void prepare_groups(const RouterArgs& a, const RouterPlan& plan, const Cuda& device) {
  const FusedMoeArgs& b = a.block;
  Reached reached = route_in_clusters(a, plan, device);
  if (reached == Reached::input) {
    linear({b.x,
            {{b.router, a.routing.logits}, {b.shared_gate, a.gate}},
            a.gate ? 2 : 1,
            b.static_weights,
            b.norm,
            a.normed,
            b.invariant},
           device);
    reached = Reached::logits;
  }
  if (reached == Reached::logits && !plan.routes_in_block) {
    topk_softmax(a.routing, device);
    reached = Reached::ids;
  }
  if (reached == Reached::sorted) return;
  if (plan.sorts_in_block) return route_and_sort(a, reached, plan, device);
  sort_routes(a.sort, device);
}

}  // namespace

bool grouped_moe(const FusedMoeArgs& a, const Cuda& device) {
  Host& host = device.host;
  const DType type = a.x.dtype;
  const int64_t tokens = a.x.size[0], hidden = a.x.size[1], experts = a.w13.matrices();
  const int64_t routes = tokens * a.top_k;
  if (!groups_tokens(a, device.chip)) return false;

  const View input = a.norm.weight ? host.scratch(type, {tokens, hidden}) : a.x;
  const View logits = host.scratch(DType::f32, {tokens, a.router.rows()});
  const View integers = host.scratch(DType::i32, {3 * routes + experts});
  SortRoutesArgs sort{integers.narrow(0, 0, routes), integers.narrow(0, routes, routes),
                      integers.narrow(0, 2 * routes, routes),
                      integers.narrow(0, 3 * routes, experts)};
  GroupedGemmArgs gemm = a.products(
      input, [&](int64_t rows, int64_t size) { return host.scratch(type, {rows, size}); });
  gemm.sizes = sort.sizes;
  gemm.routes = sort.routes;
  const View gate = a.shared_w2 ? host.scratch(DType::f32, {tokens, 1}) : View{};
  gemm.counters = sort.cleared = host.scratch(DType::i32, {grouped_gemm_counters(gemm, device)});

  const View weights = host.scratch(DType::f32, {tokens, a.top_k});
  const TopkSoftmaxArgs routing{
      logits,        weights,   sort.ids.split(0, tokens, a.top_k),
      a.renormalize, a.padding, {a.first_expert, static_cast<int>(experts)}};
  RouterArgs front{a, a.norm.weight ? input : View{}, gate, routing, sort};
  const RouterPlan plan = plan_for(front, device.chip);
  if (plan.fetches_shared) front.sort.upcoming = a.shared_w13.values;

  prepare_groups(front, plan, device);
  grouped_gemm(gemm, device);
  sum_routes({gemm.second.grouped.out, sort.positions, weights, a.out, gemm.second.plain.out, gate,
              a.next_norm},
             device);
  return true;
}

}  // namespace corex
