#include "attention/qk_norm_rope.h"
#include "bindings/call.h"

namespace corex {
namespace {

std::tuple<Tensor, Tensor> qk_norm_rope_op(Tensor query, Tensor key, Tensor query_weight,
                                           Tensor key_weight, double eps, Tensor positions,
                                           Tensor cos_sin, std::vector<int64_t> sections) {
  Call call("qk_norm_rope", query);
  QkNormRopeArgs args{};
  args.query = call.floats("query", query, "T Hq D");
  args.key = call.floats("key", key, "T Hkv D", args.query.dtype);
  args.query_weight = call.floats("query_weight", query_weight, "D");
  args.key_weight = call.floats("key_weight", key_weight, "D");
  args.eps = eps;
  args.cos_sin = call.floats("cos_sin", cos_sin, "P R");
  call.require(call["R"] % 2 == 0 && call["R"] <= call["D"], "cos_sin has ", call["R"],
               " columns; expected an even number, at most the head size ", call["D"]);
  if (positions.defined() && positions.dim() == 2) {
    call.define("axes", 3);
    args.positions = call.integers("positions", positions, "axes T");
    call.require(sections.size() == 3 && sections[0] + sections[1] + sections[2] == call["R"] / 2,
                 "with three rows of positions, sections must hold three counts that add up to ",
                 call["R"] / 2);
    args.height_frequencies = sections[1];
    args.width_frequencies = sections[2];
  } else {
    args.positions = call.integers("positions", positions, "T").split(0, 1, call["T"]);
  }
  call.check_range("positions", args.positions, 0, call["P"]);
  const Call::Output query_out = call.output(args.key.dtype, {call["T"], call["Hq"], call["D"]});
  const Call::Output key_out = call.output(args.key.dtype, {call["T"], call["Hkv"], call["D"]});
  args.query_out = query_out.view;
  args.key_out = key_out.view;
  call.run([&](const auto& device) { qk_norm_rope(args, device); });
  return {query_out.tensor, key_out.tensor};
}

}  // namespace

COREX_OP(qk_norm_rope,
         "(Tensor query, Tensor key, Tensor query_weight, Tensor key_weight, float eps, "
         "Tensor positions, Tensor cos_sin, int[] sections=[]) -> (Tensor, Tensor)")

}  // namespace corex
