#include "bindings/input_norm.h"
#include "norm/squares.h"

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

// Rows (T, H) as the kernel takes them: one head a token.
View as_heads(const View& rows) { return rows.split(1, 1, rows.size[1]); }

void rms_norm_into_op(Tensor out, Tensor x, OptionalTensor residual, Tensor weight, double eps) {
  Call call("rms_norm_into", out);
  RmsNormArgs args{};
  args.x = as_heads(call.floats("x", x, "T H"));
  args.out = as_heads(call.writable("out", call.floats("out", out, "T H"), "x"));
  const View added = call.floats("residual", residual, "T H", args.x.dtype);
  args.residual = as_heads(call.writable("residual", added, "x"));
  args.sum_out = args.residual;
  args.weight = call.floats("weight", weight, "H");
  args.eps = eps;
  call.run([&](const auto& device) { rms_norm(args, device); });
}

Tensor apply_inverse_rms_op(Tensor x, Tensor inverse, Tensor weight, double weight_offset,
                            OptionalTensor gate) {
  Call call("apply_inverse_rms", x);
  RmsNormArgs args{};
  args.x = as_heads(call.floats("x", x, "T H"));
  args.inverse = call.floats("inverse", inverse, "T").split(0, call["T"], 1);
  args.weight = call.floats("weight", weight, "H");
  args.weight_offset = weight_offset;
  args.gate = as_heads(call.floats("gate", gate, "T H"));
  const Call::Output out =
      call.output(gate ? args.gate.dtype : args.weight.dtype, {call["T"], call["H"]});
  args.out = as_heads(out.view);
  call.run([&](const auto& device) { rms_norm(args, device); });
  return out.tensor;
}

std::tuple<Tensor, Tensor> widen_and_square_op(Tensor x) {
  Call call("widen_and_square", x);
  const View input = call.floats("x", x, "T H");
  const Call::Output wide = call.output(DType::f32, {call["T"], call["H"]});
  const Call::Output squares = call.output(DType::f32, {call["T"], call["H"]});
  call.run([&](const auto& device) { widen_and_square({input, wide.view, squares.view}, device); });
  return {wide.tensor, squares.tensor};
}

}  // namespace

COREX_OP(add_rms_norm,
         "(Tensor x, Tensor? residual, Tensor norm_weight, float eps) -> (Tensor, Tensor)")
COREX_OP(gated_rms_norm, "(Tensor x, Tensor gate, Tensor weight, float eps) -> Tensor")
COREX_OP(rms_norm_into,
         "(Tensor(o!) out, Tensor x, Tensor(r!)? residual, Tensor weight, float eps) -> ()")
COREX_OP(apply_inverse_rms,
         "(Tensor x, Tensor inverse, Tensor weight, float weight_offset=0.0, Tensor? gate=None) "
         "-> Tensor")
COREX_OP(widen_and_square, "(Tensor x) -> (Tensor, Tensor)")

}  // namespace corex
