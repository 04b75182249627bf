#include "linear/linear.h"

#include "bindings/input_norm.h"
#include "bindings/weights.h"
#include "linear/best_rows.h"
#include "linear/gate.h"

namespace corex {
namespace {

// Checks the weights, runs them on args.x, and returns their outputs side by side.
Tensor project(Call& call, LinearArgs args, const std::vector<Tensor>& weights,
               const PartLists& lists, const OptionalTensor& bias, bool gated) {
  constexpr const char* kNames[] = {"weights[0]", "weights[1]", "weights[2]", "weights[3]"};
  constexpr const char* kShapes[] = {"N0 H", "N1 H", "N2 H", "N3 H"};
  args.count = weights.size();
  call.require(args.count >= 1 && args.count <= kMaxProjections, "weights holds ", args.count,
               " tensors; expected 1 to ", kMaxProjections);
  const std::vector<WeightParts> parts = lists.split(call, args.count);
  int64_t outputs = 0;
  for (int i = 0; i < args.count; ++i) {
    args.projections[i].weight =
        check_weight(call, kNames[i], weights[i], parts[i], kShapes[i], args.x.dtype);
    args.projections[i].gated = gated;
    const int64_t rows = args.projections[i].weight.rows();
    call.require(!gated || rows % 2 == 0, kNames[i], " has ", rows,
                 " rows; expected an even number, since it is gated");
    outputs += rows >> gated;
  }
  call.define("N", outputs);
  const View biases = call.floats("bias", bias, "N");
  const Call::Output out = call.output(args.x.dtype, {call["T"], outputs});
  for (int64_t i = 0, first = 0; i < args.count; ++i) {
    Projection& projection = args.projections[i];
    const int64_t count = projection.weight.rows() >> gated;
    projection.out = out.view.narrow(1, first, count);
    projection.bias = biases.narrow(0, first, count);
    first += count;
  }
  call.run([&](const auto& device) { linear(args, device); });
  return out.tensor;
}

Tensor linear_op(Tensor x, std::vector<Tensor> weights, OptionalTensor bias, bool static_weights,
                 bool gated, bool invariant, OptionalTensors scales, OptionalTensors zeros,
                 bool fp8_inputs, std::string formats) {
  Call call("linear", x);
  const View input = call.floats("x", x, "T H");
  const LinearArgs args{input, {}, 0, static_weights, {}, {}, invariant, fp8_inputs};
  return project(call, args, weights, {scales, zeros, formats}, bias, gated);
}

std::tuple<Tensor, Tensor> norm_linear_op(Tensor x, OptionalTensor residual, Tensor norm_weight,
                                          double eps, std::vector<Tensor> weights,
                                          bool static_weights, bool gated, bool invariant,
                                          OptionalTensors scales, OptionalTensors zeros,
                                          bool fp8_inputs, std::string formats) {
  Call call("norm_linear", x);
  const View input = call.floats("x", x, "T H");
  const CheckedNorm checked = check_input_norm(call, input, residual, norm_weight, eps);
  const View normed = call.scratch(input.dtype, {call["T"], call["H"]});
  const LinearArgs args{input, {}, 0, static_weights, checked.norm, normed, invariant, fp8_inputs};
  return {project(call, args, weights, {scales, zeros, formats}, std::nullopt, gated), checked.sum};
}

std::tuple<Tensor, Tensor> best_rows_op(Tensor x, Tensor weight, Tensor rough,
                                        OptionalTensor scales, OptionalTensor zeros,
                                        std::string format) {
  Call call("best_rows", x);
  const View input = call.floats("x", x, "T H");
  const Weight exact =
      check_weight(call, "weight", weight, {scales, zeros, format}, "N H", input.dtype);
  const View screened = call.floats("rough", rough, "T G P");
  const int64_t places = call["G"] * call["P"];
  call.require(call["N"] > 0 && call["N"] <= places && places < INT32_MAX, "weight has ", call["N"],
               " rows, and rough ", places,
               " places a token; expected a row, and a place for each");
  const Call::Output rows = call.output(DType::i64, {call["T"]});
  const Call::Output scores = call.output(DType::f32, {call["T"]});
  const BestRowsArgs args{input, exact, screened, rows.view, scores.view};
  call.run([&](const auto& device) { best_rows(args, device); });
  return {rows.tensor, scores.tensor};
}

Tensor gate_with(const char* op, Activation activation, const Tensor& x, const Tensor& gate) {
  Call call(op, x);
  const View input = call.floats("x", x, "T N D"), gates = call.floats("gate", gate, "T N D");
  const Call::Output out = call.output(input.dtype, {call["T"], call["N"], call["D"]});
  call.run([&](const auto& device) { apply_gate({input, gates, out.view, activation}, device); });
  return out.tensor;
}

Tensor sigmoid_gate_op(Tensor x, Tensor gate) {
  return gate_with("sigmoid_gate", Activation::sigmoid, x, gate);
}

Tensor silu_gate_op(Tensor x, Tensor gate) {
  return gate_with("silu_gate", Activation::silu, x, gate);
}

}  // namespace

COREX_OP(linear,
         "(Tensor x, Tensor[] weights, Tensor? bias=None, bool static_weights=False, "
         "bool gated=False, bool invariant=False, " COREX_PARTS_OF_EACH ") -> Tensor")
COREX_OP(norm_linear,
         "(Tensor x, Tensor? residual, Tensor norm_weight, float eps, Tensor[] weights, "
         "bool static_weights=False, bool gated=False, bool invariant=False, " COREX_PARTS_OF_EACH
         ") -> (Tensor, Tensor)")
COREX_OP(best_rows,
         "(Tensor x, Tensor weight, Tensor rough, " COREX_PARTS_OF_ONE ") -> (Tensor, Tensor)")
COREX_OP(sigmoid_gate, "(Tensor x, Tensor gate) -> Tensor")
COREX_OP(silu_gate, "(Tensor x, Tensor gate) -> Tensor")

}  // namespace corex
