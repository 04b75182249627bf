#include "bindings/input_norm.h"

namespace corex {
namespace {

std::tuple<Tensor, Tensor> add_rms_norm_op(Tensor x, OptionalTensor residual, Tensor norm_weight,
                                           double eps) {
  Call call("add_rms_norm", x);
  const View input = call.floats("x", x, "T H");
  const CheckedNorm checked = check_input_norm(call, input, residual, norm_weight, eps);
  const Call::Output out = call.output(input.dtype, {call["T"], call["H"]});
  call.run([&](const auto& device) { rms_norm(checked.norm.args(input, out.view), device); });
  return {out.tensor, checked.sum};
}

Tensor gated_rms_norm_op(Tensor x, Tensor gate, Tensor weight, double eps) {
  Call call("gated_rms_norm", x);
  RmsNormArgs args{};
  args.x = call.floats("x", x, "T N D");
  args.gate = call.floats("gate", gate, "T N D");
  args.weight = call.floats("weight", weight, "D");
  args.eps = eps;
  const Call::Output out = call.output(args.gate.dtype, {call["T"], call["N"], call["D"]});
  args.out = out.view;
  call.run([&](const auto& device) { rms_norm(args, device); });
  return out.tensor;
}

}  // namespace

COREX_OP(add_rms_norm,
         "(Tensor x, Tensor? residual, Tensor norm_weight, float eps) -> (Tensor, Tensor)")
COREX_OP(gated_rms_norm, "(Tensor x, Tensor gate, Tensor weight, float eps) -> Tensor")

}  // namespace corex
