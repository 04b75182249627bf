// experts.h and grouped_linear.h on the CPU's vector kernels. Routes to one expert share a pass
// over its weights, however many tokens there are.
#include <algorithm>

#include "linear/groups_cpu.h"
#include "linear/linear.h"
#include "moe/experts.h"
#include "moe/grouped_linear.h"

namespace corex {
namespace {

void fill_with_zeros(const Row& row) {
  for (int64_t i = 0; i < row.size; i += kPack) row.store(i, Pack{});
}

// out (T, K, N) = the rows of x (T, K, H) through the experts `ids`. Zeros for a skipped route.
void multiply_routes(const View& x, const Weight& weight, const View& ids, bool gated,
                     const View& out, const Cpu& device) {
  struct Route {
    int64_t id, token, slot;
  };
  std::vector<Route> routes;
  for (int64_t token = 0; token < ids.size[0]; ++token) {
    for (int64_t slot = 0; slot < ids.size[1]; ++slot) {
      const int64_t id = ids.row(token).integer(slot);
      if (id >= 0) routes.push_back({id, token, slot});
      if (id < 0) fill_with_zeros(out.row(token, slot));
    }
  }
  std::stable_sort(routes.begin(), routes.end(), [](auto& a, auto& b) { return a.id < b.id; });
  GroupProducts products{weight,
                         gated,
                         {},
                         [&](int64_t i) { return x.row(routes[i].token, routes[i].slot); },
                         [&](int64_t i) { return out.row(routes[i].token, routes[i].slot); }};
  for (int64_t i = 0; i < static_cast<int64_t>(routes.size()); ++i) {
    if (i == 0 || routes[i].id != routes[i - 1].id) products.groups.push_back({routes[i].id, i, i});
    ++products.groups.back().end;
  }
  multiply_groups(products, device);
}

}  // namespace

bool experts_up_in_vectors(const ExpertsUpArgs& a, const Cpu& device) {
  if (!multiplies_in_vectors(a.w13, device)) return false;
  View each_route = a.x.split(0, a.x.size[0], 1);
  each_route.stride[1] = 0;
  multiply_routes(each_route, a.w13, a.ids, a.gated, a.out, device);
  return true;
}

bool experts_down_in_vectors(const ExpertsDownArgs& a, const Cpu& device) {
  const bool has_shared = static_cast<bool>(a.shared.activated);
  if (!multiplies_in_vectors(a.w2, device)) return false;
  if (has_shared && !multiplies_in_vectors(a.shared.w2, device)) return false;
  const int64_t tokens = a.out.size[0], slots = a.ids.size[1], hidden = a.out.size[1];
  const View routed = device.host.scratch(a.out.dtype, {tokens, slots, hidden});
  const View shared = has_shared ? device.host.scratch(DType::f32, {tokens, hidden}) : View{};
  multiply_routes(a.activated, a.w2, a.ids, false, routed, device);
  if (has_shared) project_in_vectors(a.shared.activated, {a.shared.w2, shared}, device);

  const VectorKernels& kernels = *device.vectors;
  draw_tasks(device, tokens, [&] {
    return [&, total = FloatBuffer(hidden), terms = FloatBuffer(hidden)](int64_t token) {
      const auto add = [&](const Row& row, float weight) {
        kernels.widen(row, terms);
        kernels.add_terms(total, terms, weight, row.dtype, hidden);
      };
      std::fill_n(+total, hidden, 0.0f);
      for (int64_t slot = 0; slot < slots; ++slot) {
        if (a.ids.row(token).integer(slot) >= 0)
          add(routed.row(token, slot), a.weights.row(token)[slot]);
      }
      if (has_shared) add(shared.row(token), sigmoid(a.shared.gate.row(token)[0]));
      kernels.narrow(total, a.out.row(token));
    };
  });
  return true;
}

bool grouped_linear_in_vectors(const GroupedLinearArgs& a, const Cpu& device) {
  if (!multiplies_in_vectors(a.weight, device)) return false;
  GroupProducts products{a.weight,
                         false,
                         {},
                         [&](int64_t i) { return a.x.row(i); },
                         [&](int64_t i) { return a.out.row(i); }};
  int64_t row = 0;
  for (int64_t expert = 0; expert < a.weight.matrices(); ++expert) {
    products.groups.push_back({expert, row, row + a.sizes.row().integer(expert)});
    row = products.groups.back().end;
  }
  multiply_groups(products, device);
  for (; row < a.out.size[0]; ++row) fill_with_zeros(a.out.row(row));
  return true;
}

}  // namespace corex
