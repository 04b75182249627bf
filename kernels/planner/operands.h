// What the planner's parts share: the operands that tuned kernels can read.
#pragma once

#include "common/plan.h"
#include "moe/fused_moe.h"
#include "planner/tuning.h"

namespace corex {

constexpr char kTwoFormats[] = "one op has weights in two quantized formats";
constexpr char kUnaligned[] = "the activations are not contiguous and aligned, or are too large";

// As an op's scratch would be, with no memory behind it.
View dense_view(DType dtype, std::initializer_list<int64_t> sizes);

Why why_misaligned(const Weight& weight, DType type);
Why why_not_mapped(const Weight& weight);

bool can_stream(const View& view, DType type);
// `format` is the launch's, so far.
Why why_not_streamed(const Weight& weight, DType type, Format& format, bool gated = false);

bool suits_gemv(const Weight& weight);
// `most_threads` is the kernel's launch bound, at which two blocks have registers enough.
bool can_launch(const GemvConfig& config, int most_threads, const Chip& chip);
// Whether all its blocks fit on the chip at once. Later ones would start their copies late, where
// the weight stream never pauses.
bool is_resident(const GemvConfig& config, int most_threads, const Chip& chip);

}  // namespace corex
