// The whole MoE block for many tokens on a GPU: the norm, router, routing, sort, the two grouped
// products with the shared expert in them, and the ordered sum.
#include "linear/grouped_gemm.h"
#include "linear/linear.h"
#include "moe/fused_moe.h"
#include "moe/sort_routes.h"
#include "moe/sum_routes.h"
#include "moe/topk_softmax.h"

namespace corex {

bool grouped_moe(const FusedMoeArgs& a, const Cuda& device) {
  Host& host = device.host;
  const DType type = a.x.dtype;
  const int64_t tokens = a.x.size[0], hidden = a.x.size[1], experts = a.router.size[0];
  const int64_t routes = tokens * a.top_k;
  if (tokens <= kMostDirectTokens || size_of(type) != 2) return false;

  const View input = a.norm.weight ? host.scratch(type, {tokens, hidden}) : a.x;
  const View logits = host.scratch(DType::f32, {tokens, experts});
  const View activated = host.scratch(type, {routes, a.w2.size[2]});
  const View outputs = host.scratch(type, {routes, hidden});
  const View integers = host.scratch(DType::i32, {3 * routes + experts});
  const SortRoutesArgs sort{integers.narrow(0, 0, routes), integers.narrow(0, routes, routes),
                            integers.narrow(0, 2 * routes, routes),
                            integers.narrow(0, 3 * routes, experts)};
  GroupedGemmArgs up{{input, a.w13, activated}, sort.sizes, {}, true, sort.routes, a.top_k};
  GroupedGemmArgs down{{activated, a.w2, outputs}, sort.sizes};
  down.reads_early = true;
  View gate;
  if (a.shared_w2) {
    gate = host.scratch(DType::f32, {tokens, 1});
    up.plain = {input, as_one_group(a.shared_w13),
                host.scratch(type, {tokens, a.shared_w2.size[1]})};
    down.plain = {up.plain.out, as_one_group(a.shared_w2), host.scratch(type, {tokens, hidden})};
  }
  if (!grouped_gemm_takes(up, device) || !grouped_gemm_takes(down, device)) return false;

  // With many tokens, what is fetched ahead would not last in L2.
  if (tokens <= 128) {
    up.upcoming[0] = a.shared_w13, up.upcoming[1] = a.shared_w2, up.upcoming[2] = a.upcoming;
  }

  linear({a.x,
          {{a.router, logits}, {a.shared_gate, gate}},
          gate ? 2 : 1,
          a.static_weights,
          a.norm,
          input},
         device);
  const View weights = host.scratch(DType::f32, {tokens, a.top_k});
  topk_softmax({logits, weights, sort.ids.split(0, tokens, a.top_k), a.renormalize, a.padding},
               device);
  sort_routes(sort, device);
  grouped_gemm(up, device);
  grouped_gemm(down, device);
  sum_routes({outputs, sort.positions, weights, a.out, down.plain.out, gate}, device);
  return true;
}

}  // namespace corex
