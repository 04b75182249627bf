// What the grouped GEMM takes.
#include "planner/operands.h"

namespace corex {
namespace {

constexpr int kMostGroups = kWarpLanes * kWarpLanes;

Why why_not(const Product& product, const GroupedGemmArgs& a) {
  const Weight& weight = product.weight;
  const View &x = product.x, &out = product.out;
  const DType type = a.first.grouped.x.dtype;
  const bool gives_floats = out.dtype == DType::f32;
  if (weight.row_bytes() % sizeof(Words) != 0 || (!gives_floats && out.size[1] % kPack != 0)) {
    const int unit = kPack * traits_of(weight.format()).input_ratio;
    return "a weight's size is not a multiple of " + std::to_string(unit);
  }
  if (Why why = why_misaligned(weight, type); !why.empty()) return why;
  const bool is_gated = weight.rows() > out.size[1];
  if (weight.format() == Format::fp8 && is_gated && out.size[1] % kFp8GatedRows != 0)
    return "a gated weight's width is not a multiple of " + std::to_string(kFp8GatedRows);
  if (weight.group_shift == kWholeRow && (weight.rows() % 4 || !is_aligned(weight.scales.data)))
    return "the scales of a weight's rows are not aligned, or do not come in fours";
  if (Why why = why_not_mapped(weight); !why.empty()) return why;
  const bool takes_out = gives_floats ? out.stride[1] == 1 && !a.gated && !a.fills_rest
                                      : out.dtype == type && out.has_aligned_rows();
  const bool is_bounded = larger(x.stride_bytes(0), out.stride_bytes(0)) <= UINT32_MAX &&
                          weight.values.stride_bytes(1) <= UINT32_MAX && x.size[1] > 0 &&
                          x.size[1] <= 1 << 24 &&
                          weight.scales.size[1] * weight.scales.size[2] <= INT32_MAX &&
                          out.size[0] > 0 && out.size[0] <= 1 << 28 && out.size[1] > 0 &&
                          out.size[1] <= 1 << 20 && out.size[0] * out.size[1] <= int64_t{1} << 38;
  const bool takes_x = x.dtype == type && x.has_aligned_rows();
  return takes_x && takes_out && is_bounded && out.dtype == a.first.grouped.out.dtype ? ""
                                                                                      : kUnaligned;
}

}  // namespace

Why why_no_gemm(const GroupedGemmArgs& a, const Chip& chip) {
  const Product& first = a.first.grouped;
  if (Why why = why_no_tensor_cores(chip, first.x.dtype); !why.empty()) return why;
  if (first.weight.matrices() < 1 || first.weight.matrices() > kMostGroups)
    return "there are over " + std::to_string(kMostGroups) + " experts";
  Format format = Format::plain;
  for (const Product* product : {&first, &a.first.plain, &a.second.grouped, &a.second.plain}) {
    if (!product->weight) continue;
    if (!join_format(format, product->weight)) return kTwoFormats;
    if (Why why = why_not(*product, a); !why.empty()) return why;
  }
  return {};
}

GroupedGemmArgs gemm_of(const LinearArgs& a) {
  GroupedGemmArgs args{{}, {}, a.projections[0].gated};
  for (int i = 0; i < a.count; ++i) {
    const Projection& p = a.projections[i];
    // GCC drops a braced assignment made straight to the conditional.
    Product& product = i == 0 ? args.first.grouped : args.first.plain;
    product = {a.x, p.weight.as_stack(), p.out};
  }
  args.reads_early = a.static_weights;
  args.invariant = a.invariant;
  args.fp8_inputs = a.fp8_inputs && !a.invariant;
  return args;
}

Why why_no_gemm(const LinearArgs& a, const Chip& chip) {
  if (a.count > 2) return "over two weights";
  for (int i = 0; i < a.count; ++i) {
    const Projection& p = a.projections[i];
    if (a.norm.weight || p.bias || p.gated != a.projections[0].gated) return "it is fused";
  }
  return why_no_gemm(gemm_of(a), chip);
}

Why why_no_gemm(const FusedMoeArgs& a, const Chip& chip) {
  const auto input = a.norm.weight ? dense_view(a.x.dtype, {a.x.size[0], a.x.size[1]}) : a.x;
  const auto scratch = [&](int64_t rows, int64_t size) {
    return dense_view(a.x.dtype, {rows, size});
  };
  return why_no_gemm(a.products(input, scratch), chip);
}

bool groups_tokens(const FusedMoeArgs& a, const Chip& chip) {
  const auto is_too_narrow = [&](const Weight& w2) {
    Format format = Format::plain;
    return w2.format() != Format::plain && !why_not_streamed(w2, a.x.dtype, format).empty();
  };
  // The stream reads the routed experts in its launch's format.
  const bool is_mixed = a.w2.format() == Format::plain && a.shared_w2.format() != Format::plain;
  const bool is_always =
      a.invariant || is_mixed || is_too_narrow(a.w2) || is_too_narrow(a.shared_w2);
  const int most_direct = is_always ? 0 : tuning_for(chip).most_direct_moe_tokens;
  return a.x.size[0] > most_direct && why_no_gemm(a, chip).empty();
}

}  // namespace corex
