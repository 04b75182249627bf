// The whole MoE block for many tokens on a GPU: the norm, router, routing, sort, the two grouped
// products with the shared expert in them, and the ordered sum.
#include "common/plan.h"
#include "moe/fused_moe.h"
#include "moe/route_and_sort.h"
#include "moe/sum_routes.h"
#include "moe/topk_softmax.h"

namespace corex {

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

  linear({a.x,
          {{a.router, logits}, {a.shared_gate, gate}},
          gate ? 2 : 1,
          a.static_weights,
          a.norm,
          input,
          a.invariant},
         device);
  const View weights = host.scratch(DType::f32, {tokens, a.top_k});
  const TopkSoftmaxArgs routing{
      logits,        weights,   sort.ids.split(0, tokens, a.top_k),
      a.renormalize, a.padding, {a.first_expert, static_cast<int>(experts)}};
  // Measured on an H100. The GEMM starts with the shared expert.
  if (tokens <= 512) sort.upcoming = a.shared_w13.values;
  if (tokens <= 32) gemm.some_groups = sort.ids.narrow(0, 0, a.top_k);
  if (!route_and_sort(routing, sort, a.upcoming, device)) {
    topk_softmax(routing, device);
    sort_routes(sort, device);
  }
  grouped_gemm(gemm, device);
  sum_routes({gemm.second.grouped.out, sort.positions, weights, a.out, gemm.second.plain.out, gate},
             device);
  return true;
}

}  // namespace corex
