#include "bindings/weights.h"
#include "moe/gather_rows.h"
#include "moe/grouped_linear.h"
#include "moe/sort_routes.h"

namespace corex {
namespace {

std::tuple<Tensor, Tensor, Tensor> sort_routes_op(Tensor ids, int64_t experts) {
  Call call("sort_routes", ids);
  const View input = call.integers("ids", ids, "M");
  call.require(call["M"] <= INT32_MAX, "ids has ", call["M"], " entries; expected at most ",
               INT32_MAX);
  call.require(experts >= 1 && experts <= INT32_MAX, "experts is ", experts, "; expected 1 to ",
               INT32_MAX);
  const Call::Output positions = call.output(DType::i32, {call["M"]});
  const Call::Output routes = call.output(DType::i32, {call["M"]});
  const Call::Output sizes = call.output(DType::i32, {experts});
  const SortRoutesArgs args{input, positions.view, routes.view, sizes.view};
  call.run([&](const auto& device) { sort_routes(args, device); });
  return {positions.tensor, routes.tensor, sizes.tensor};
}

Tensor gather_rows_op(Tensor source, Tensor ids) {
  Call call("gather_rows", source);
  const View input = call.floats("source", source, "N R C");
  const View chosen = call.integers("ids", ids, "M");
  call.check_range("ids", chosen, INT64_MIN, call["N"]);
  const Call::Output out = call.output(input.dtype, {call["M"], call["R"], call["C"]});
  call.run([&](const auto& device) { gather_rows({input, chosen, out.view}, device); });
  return out.tensor;
}

Tensor grouped_linear_op(Tensor x, Tensor weight, Tensor sizes, OptionalTensor scales,
                         OptionalTensor zeros, std::string format) {
  Call call("grouped_linear", x);
  GroupedLinearArgs args{};
  args.x = call.floats("x", x, "M H");
  args.weight =
      check_weight(call, "weight", weight, {scales, zeros, format}, "E N H", args.x.dtype);
  args.sizes = call.integers("sizes", sizes, "E");
  call.check_range("sizes", args.sizes, 0, call["M"] + 1);
  if (call.on_cpu()) {
    int64_t total = 0;
    for (int64_t expert = 0; expert < call["E"]; ++expert)
      total += args.sizes.row().integer(expert);
    call.require(total <= call["M"], "sizes adds up to ", total, "; expected at most ", call["M"],
                 ", the number of rows");
  }
  const Call::Output out = call.output(args.x.dtype, {call["M"], call["N"]});
  args.out = out.view;
  call.run([&](const auto& device) { grouped_linear(args, device); });
  return out.tensor;
}

}  // namespace

COREX_OP(sort_routes, "(Tensor ids, int experts) -> (Tensor, Tensor, Tensor)")
COREX_OP(gather_rows, "(Tensor source, Tensor ids) -> Tensor")
COREX_OP(grouped_linear,
         "(Tensor x, Tensor weight, Tensor sizes, " COREX_PARTS_OF_ONE ") -> Tensor")

}  // namespace corex
