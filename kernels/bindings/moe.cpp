#include "bindings/input_norm.h"
#include "bindings/weights.h"
#include "moe/fused_moe.h"
#include "moe/topk_softmax.h"

namespace corex {
namespace {

void check_top_k(const Call& call, int64_t top_k) {
  call.require(top_k >= 1 && top_k <= call["E"], "top_k is ", top_k, "; expected 1 to ", call["E"],
               ", the number of experts");
  call.check_scratch("the number of experts", call["E"]);
}

View check_ids(Call& call, const Tensor& ids) {
  const View view = call.integers("ids", ids, "T K");
  call.check_range("ids", view, INT64_MIN, call["E"]);
  return view;
}

std::tuple<Tensor, Tensor> topk_softmax_op(Tensor logits, int64_t top_k, bool renormalize) {
  Call call("topk_softmax", logits);
  const View input = call.floats("logits", logits, "T E");
  check_top_k(call, top_k);
  const Call::Output weights = call.output(DType::f32, {call["T"], top_k});
  const Call::Output ids = call.output(DType::i32, {call["T"], top_k});
  const TopkSoftmaxArgs args{input, weights.view, ids.view, renormalize};
  call.run([&](const auto& device) { topk_softmax(args, device); });
  return {weights.tensor, ids.tensor};
}

Tensor experts_up_op(Tensor x, Tensor w13, Tensor ids, bool gated, bool static_weights,
                     OptionalTensor scales, OptionalTensor zeros, std::string format) {
  Call call("experts_up", x);
  const View input = call.floats("x", x, "T H");
  const Weight weights =
      check_weight(call, "w13", w13, {scales, zeros, format}, "E 2I H", input.dtype);
  const int64_t rows = call["2I"];
  call.require(rows % 2 == 0, "w13 has ", rows, " rows an expert; expected an even number");
  const View routes = check_ids(call, ids);
  const Call::Output out =
      call.output(input.dtype, {call["T"], call["K"], gated ? rows / 2 : rows});
  const ExpertsUpArgs args{input, weights, routes, out.view, gated, static_weights};
  call.run([&](const auto& device) { experts_up(args, device); });
  return out.tensor;
}

Tensor experts_down_op(Tensor activated, Tensor w2, Tensor ids, Tensor weights, bool static_weights,
                       OptionalTensor scales, OptionalTensor zeros, std::string format) {
  Call call("experts_down", activated);
  ExpertsDownArgs args{};
  args.activated = call.floats("activated", activated, "T K I");
  args.w2 = check_weight(call, "w2", w2, {scales, zeros, format}, "E H I", args.activated.dtype);
  args.ids = check_ids(call, ids);
  args.weights = call.floats("weights", weights, "T K");
  args.static_weights = static_weights;
  const Call::Output out = call.output(args.activated.dtype, {call["T"], call["H"]});
  args.out = out.view;
  call.run([&](const auto& device) { experts_down(args, device); });
  return out.tensor;
}

Tensor reduce_experts_op(Tensor outputs, Tensor weights, std::string order) {
  constexpr std::string_view kOrders[] = {"serial_float", "tree_float", "serial_half", "unrounded"};
  Call call("reduce_experts", outputs);
  const auto found = std::find(std::begin(kOrders), std::end(kOrders), order);
  call.require(found != std::end(kOrders), "order is '", order,
               "'; expected serial_float, tree_float, serial_half or unrounded");
  const View terms = call.floats("outputs", outputs, "T K H");
  const View scales = call.floats("weights", weights, "T K");
  const Call::Output out = call.output(terms.dtype, {call["T"], call["H"]});
  const ReduceArgs args{terms, scales, out.view, static_cast<Order>(found - kOrders)};
  call.run([&](const auto& device) { reduce_experts(args, device); });
  return out.tensor;
}

struct MoeWeights {
  const Tensor &router, &w13, &w2;
  const std::vector<Tensor>& shared;
  std::optional<int64_t> first_expert;
};

// `args` holds the checked x and the options.
Tensor run_fused_moe(Call& call, FusedMoeArgs args, const MoeWeights& weights,
                     const PartLists& lists) {
  const auto& [router, w13, w2, shared, first_expert] = weights;
  const DType type = args.x.dtype;
  const std::vector<WeightParts> parts = lists.split(call, 3 + shared.size());
  args.router = check_weight(call, "router", router, parts[0], "E H", type);
  args.w2 = check_weight(call, "w2", w2, parts[2], first_expert ? "own H I" : "E H I", type);
  call.define("2I", 2 * call["I"]);
  args.w13 = check_weight(call, "w13", w13, parts[1], first_expert ? "own 2I H" : "E 2I H", type);
  if (first_expert) {
    call.require(call["own"] > 0 && *first_expert >= 0 && *first_expert <= call["E"] - call["own"],
                 "first_expert is ", *first_expert, " and w2 holds ", call["own"],
                 " experts; expected at least one, and all among the router's ", call["E"]);
    args.first_expert = *first_expert;
  }
  call.require(shared.empty() || shared.size() == 3, "shared holds ", shared.size(),
               " tensors; expected none, or the shared expert's gate, w13 and w2");
  if (!shared.empty()) {
    args.shared_gate = check_weight(call, "shared gate", shared[0], parts[3], "1 H", type);
    args.shared_w2 = check_weight(call, "shared w2", shared[2], parts[5], "H S", type);
    call.define("2S", 2 * call["S"]);
    args.shared_w13 = check_weight(call, "shared w13", shared[1], parts[4], "2S H", type);
  }
  check_top_k(call, args.top_k);
  const Call::Output out = call.output(type, {call["T"], call["H"]});
  args.out = out.view;
  call.run([&](const auto& device) { fused_moe(args, device); });
  return out.tensor;
}

FusedMoeArgs moe_options(const View& x, int64_t top_k, bool renormalize, bool static_weights,
                         bool invariant, bool fp8_inputs) {
  FusedMoeArgs args{x, {}, {}, {}, {}, {}, {}, {}, top_k, renormalize, static_weights};
  args.invariant = invariant;
  args.fp8_inputs = fp8_inputs;
  return args;
}

Tensor fused_moe_op(Tensor x, Tensor router, Tensor w13, Tensor w2, std::vector<Tensor> shared,
                    int64_t top_k, bool renormalize, bool static_weights,
                    std::optional<int64_t> first_expert, bool invariant, OptionalTensors scales,
                    OptionalTensors zeros, bool fp8_inputs, std::string formats) {
  Call call("fused_moe", x);
  const View input = call.floats("x", x, "T H");
  return run_fused_moe(
      call, moe_options(input, top_k, renormalize, static_weights, invariant, fp8_inputs),
      {router, w13, w2, shared, first_expert}, {scales, zeros, formats});
}

std::tuple<Tensor, Tensor> norm_fused_moe_op(
    Tensor x, OptionalTensor residual, Tensor norm_weight, double eps, Tensor router, Tensor w13,
    Tensor w2, std::vector<Tensor> shared, int64_t top_k, bool renormalize, bool static_weights,
    OptionalTensor upcoming, OptionalTensor padding, std::optional<int64_t> first_expert,
    bool invariant, OptionalTensors scales, OptionalTensors zeros, bool fp8_inputs,
    std::string formats, OptionalTensor next_norm_weight) {
  Call call("norm_fused_moe", x);
  FusedMoeArgs args = moe_options(call.floats("x", x, "T H"), top_k, renormalize, static_weights,
                                  invariant, fp8_inputs);
  const CheckedNorm checked = check_input_norm(call, args.x, residual, norm_weight, eps);
  args.norm = checked.norm;
  if (upcoming) args.upcoming = call.any_weight("upcoming", *upcoming, "N M");
  if (next_norm_weight) {
    const View& sum = args.norm.sum_out;
    args.next_norm = {call.floats("next_norm_weight", *next_norm_weight, "H"), sum, sum,
                      args.norm.eps};
  }
  args.padding = call.booleans("padding", padding, "T");
  return {
      run_fused_moe(call, args, {router, w13, w2, shared, first_expert}, {scales, zeros, formats}),
      checked.sum};
}

}  // namespace

COREX_OP(topk_softmax, "(Tensor logits, int top_k, bool renormalize) -> (Tensor, Tensor)")
COREX_OP(experts_up,
         "(Tensor x, Tensor w13, Tensor ids, bool gated=True, bool "
         "static_weights=False, " COREX_PARTS_OF_ONE ") -> Tensor")
COREX_OP(experts_down,
         "(Tensor activated, Tensor w2, Tensor ids, Tensor weights, bool "
         "static_weights=False, " COREX_PARTS_OF_ONE ") -> Tensor")
COREX_OP(reduce_experts, "(Tensor outputs, Tensor weights, str order='serial_float') -> Tensor")
COREX_OP(fused_moe,
         "(Tensor x, Tensor router, Tensor w13, Tensor w2, Tensor[] shared, int top_k, "
         "bool renormalize, bool static_weights=False, int? first_expert=None, "
         "bool invariant=False, " COREX_PARTS_OF_EACH ") -> Tensor")
COREX_OP(norm_fused_moe,
         "(Tensor x, Tensor? residual, Tensor norm_weight, float eps, Tensor router, Tensor w13, "
         "Tensor w2, Tensor[] shared, int top_k, bool renormalize, bool static_weights=False, "
         "Tensor? upcoming=None, Tensor? padding=None, int? first_expert=None, "
         "bool invariant=False, " COREX_PARTS_OF_EACH
         ", Tensor? next_norm_weight=None) -> (Tensor, Tensor)")

}  // namespace corex
