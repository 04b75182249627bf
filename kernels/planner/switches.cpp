#include "planner/switches.h"

#include <algorithm>

#include "moe/fp8_experts.h"
#include "planner/operands.h"

namespace corex {
namespace {

template <typename Test>
bool any_weight(const Layer& layer, Test test) {
  return std::any_of(layer.weights.begin(), layer.weights.end(), test);
}

bool is_quantized(const Layer& layer) {
  return any_weight(layer, [](const Weight& w) { return w.format() != Format::plain; });
}

bool may_round_inputs(const Layer& layer, const Chip& chip) {
  return has_fp8_tensor_cores(chip) &&
         any_weight(layer, [](const Weight& w) { return w.format() == Format::fp8; });
}

Switches on_cpu(const Layer& layer, const Processor& cpu) {
  Switches s{kMostDirectCpuTokens};
  if (cpu.has_vector_kernels) {
    const bool has_library = !is_quantized(layer) && cpu.products != LibraryProducts::none;
    s.most_gemm = !has_library                           ? kNoLimit
                  : cpu.products == LibraryProducts::amx ? kMostCpuTokensBesideAmx
                                                         : kMostCpuTokensBesideVectors;
    if (any_weight(layer, [](const Weight& w) { return w.values.stride[w.values.rank - 1] != 1; }))
      s.why_portable = "a weight's rows are not contiguous";
  } else if (layer.top_k && layer.weights.size() == 2) {
    // The portable kernels widen fp16 in software, and lose to the library at any group size.
    s.most_gemm = layer.type == DType::f16 ? 0 : kMostPortableCpuTokensAnExpert;
  } else {
    return s;
  }
  if (layer.top_k && s.most_gemm != kNoLimit) {
    const int64_t experts =
        layer.weights.size() > 2 ? layer.weights[2].rows() : layer.weights[0].matrices();
    s.most_gemm = larger(s.most_direct, s.most_gemm * experts / layer.top_k);
  }
  return s;
}

Switches of_projection(const Layer& layer, const Chip& chip) {
  const Tuning& tuning = tuning_for(chip);
  int64_t rows = 0;
  for (const Weight& weight : layer.weights) rows += weight.rows();
  const auto call = [&](int64_t tokens) {
    LinearArgs a{dense_view(layer.type, {tokens, layer.weights[0].columns()}), {}, 0, false};
    const View out = dense_view(layer.type, {tokens, rows >> layer.gated});
    int64_t first = 0;
    for (const Weight& weight : layer.weights) {
      const int64_t count = weight.rows() >> layer.gated;
      a.projections[a.count++] = {weight, out.narrow(1, first, count), layer.gated};
      first += count;
    }
    return a;
  };
  const auto is_direct = [&](int64_t tokens) {
    const Plan plan = plan_for(call(tokens), chip);
    return plan.kernel == Kernel::gemv ||
           (plan.kernel == Kernel::stream && plan.stream.tokens == tokens);
  };
  Switches s{0};
  while (is_direct(s.most_direct + 1)) ++s.most_direct;
  const Plan next = plan_for(call(s.most_direct + 1), chip);
  if (next.kernel == Kernel::portable) {
    s.why_portable = next.why_portable;
    const auto is_portable = [&](int64_t tokens) {
      return plan_for(call(tokens), chip).kernel == Kernel::portable;
    };
    while (s.most_direct < tuning.most_portable_tokens && is_portable(s.most_direct + 1))
      ++s.most_direct;
  }
  s.why_no_gemm = why_no_gemm(call(s.most_direct + 1), chip);
  const int64_t columns = layer.weights[0].columns(), weights = rows * columns;
  const bool is_small = weights < tuning.fewest_gemm_weights;
  if (is_quantized(layer)) {
    s.most_gemm = kNoLimit;
    const int64_t most_widened =
        columns > tuning.longest_early_fp8_row ? stream::kMaxTokens : 2 * stream::kQuad;
    if (may_round_inputs(layer, chip)) {
      s.fewest_fp8 = weights < tuning.fewest_small_weights ? tuning.fewest_tiny_fp8_tokens
                     : is_small ? tuning.fewest_small_fp8_tokens
                                : larger(s.most_direct, most_widened) + 1;
    }
  } else if (layer.weights.size() > 1) {
    s.most_gemm = weights >= tuning.fewest_joint_weights ? tuning.most_gemm_tokens
                                                         : tuning.most_lesser_gemm_tokens;
  } else {
    const bool is_narrow = 4 * columns >= 5 * rows;
    s.most_gemm = layer.gated || weights >= tuning.fewest_lone_weights ? tuning.most_gemm_tokens
                  : is_narrow ? tuning.most_lesser_gemm_tokens
                              : s.most_direct;
    if (is_small)
      s.why_no_gemm = "under " + std::to_string(tuning.fewest_gemm_weights) + " weights";
  }
  return s;
}

Switches of_experts(const Layer& layer, const Chip& chip) {
  const Tuning& tuning = tuning_for(chip);
  const DType type = layer.type;
  const auto weight = [&](size_t i) {
    return i < layer.weights.size() ? layer.weights[i] : Weight{};
  };
  const Weight w13 = weight(0), w2 = weight(1), router = weight(2), shared_w2 = weight(5);
  const View x = dense_view(type, {1, w13.columns()});
  const View ids = dense_view(DType::i32, {1, layer.top_k});
  const View activated = dense_view(type, {1, layer.top_k, w2.columns()});
  LinearArgs front{x, {{router, dense_view(DType::f32, {1, router.rows()})}}, 1, false};
  SharedExpertDown shared;
  if (shared_w2) {
    shared = {dense_view(type, {1, shared_w2.columns()}), shared_w2,
              dense_view(DType::f32, {1, 1})};
    front.projections[front.count++] = {weight(3), shared.gate};
    front.projections[front.count++] = {weight(4), shared.activated, true};
  }
  const View scores = dense_view(DType::f32, {1, layer.top_k});
  const Plan plans[] = {
      plan_for(ExpertsUpArgs{x, w13, ids, activated, true, false}, chip),
      plan_for(ExpertsDownArgs{activated, w2, ids, scores, x, false, shared}, chip),
      router ? plan_for(front, chip) : Plan{}};

  Switches s{tuning.most_direct_moe_tokens, kNoLimit};
  for (const Plan& plan : plans) {
    if (s.why_portable.empty()) s.why_portable = plan.why_portable;
  }
  const FusedMoeArgs block{x,         x,         router,      w13,   w2,   weight(3),
                           weight(4), shared_w2, layer.top_k, false, false};
  s.why_no_gemm = why_no_gemm(block, chip);
  if (s.why_no_gemm.empty() && router) s.why_no_gemm = why_misaligned(router, type);
  if (router && groups_tokens(block, chip)) s.most_direct = 0;
  // Tokens share few experts, so splitting them over passes costs the experts little.
  if (!s.why_no_gemm.empty())
    s.most_direct = s.why_portable.empty() ? stream::kMaxTokens : tuning.most_portable_tokens;
  if (may_round_inputs(layer, chip)) {
    FusedMoeArgs rounded = block;
    rounded.fp8_inputs = true;
    s.fewest_fp8 = s.why_no_gemm.empty() && has_fp8_experts(rounded, chip)
                       ? tuning.fewest_narrow_fp8_moe_tokens
                       : tuning.fewest_fp8_moe_tokens;
  }
  return s;
}

}  // namespace

Switches switches_for(const Layer& layer, const Processor& processor) {
  if (processor.is_cpu) return on_cpu(layer, processor);
  return layer.top_k ? of_experts(layer, processor.chip) : of_projection(layer, processor.chip);
}

}  // namespace corex
