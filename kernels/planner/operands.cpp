#include "planner/operands.h"

namespace corex {
namespace {

bool is_whole_steps(int64_t row_bytes) {
  return row_bytes > 0 && row_bytes % stream::kStepBytes == 0 && row_bytes < (1 << 20);
}

}  // namespace

View dense_view(DType dtype, std::initializer_list<int64_t> sizes) {
  View view{reinterpret_cast<char*>(uintptr_t{1} << 20), dtype};
  for (const int64_t size : sizes) view.size[view.rank++] = size;
  int64_t stride = 1;
  for (int d = view.rank - 1; d >= 0; stride *= view.size[d--]) view.stride[d] = stride;
  return view;
}

Why why_no_tensor_cores(const Chip& chip, DType type) {
  if (chip.code_arch >= 80 && size_of(type) == 2) return {};
  return "our tensor-core kernels need bfloat16 or float16, and Ampere or later";
}

Why why_attention_is_untuned(const Chip& chip, DType type, int64_t head_size) {
  if (Why why = why_no_tensor_cores(chip, type); !why.empty()) return why;
  if (head_size == 128 || head_size == 256) return {};
  return "attention on tensor cores needs heads of 128 or 256, not " + std::to_string(head_size);
}

Why why_gdn_is_unchunked(const Chip& chip, DType type, int64_t key_size, int64_t value_size,
                         int64_t taps) {
  if (key_size == kGdnHeadSize && value_size == kGdnHeadSize && (taps == 0 || taps == kGdnTaps))
    return why_no_tensor_cores(chip, type);
  return "GDN on tensor cores needs heads of " + std::to_string(kGdnHeadSize) + " and " +
         std::to_string(kGdnTaps) + " taps";
}

Why why_misaligned(const Weight& weight, DType type) {
  const View& values = weight.values;
  if (weight.is_aligned_for(type)) return {};
  if (values.stride[values.rank - 1] != 1) return "a weight's rows are not contiguous";
  if (!values.has_aligned_rows()) return "a weight's rows are not aligned to 16 bytes";
  if (weight.format() == Format::plain) return "a weight's dtype is not the activations'";
  return "a weight's scales or zero points are not contiguous or not aligned, or its rows do not "
         "come in eights";
}

// A tensor map takes no stride of zero.
Why why_not_mapped(const Weight& weight) {
  const View& values = weight.values;
  for (int d = 0; d + 1 < values.rank; ++d) {
    if (values.size[d] > 1 && values.stride[d] <= 0) return "a weight repeats its rows in memory";
  }
  return {};
}

bool can_stream(const View& view, DType type) {
  return view.dtype == type && size_of(type) == 2 && view.has_aligned_rows() &&
         is_whole_steps(view.size[view.rank - 1] * 2);
}

Why why_not_streamed(const Weight& weight, DType type, Format& format, bool gated) {
  if (!is_whole_steps(weight.row_bytes())) {
    return "a weight's row length is not a multiple of " +
           std::to_string(traits_of(weight.format()).step_elements) + ", or is too long";
  }
  // Half a tile of quantized rows must find its scales side by side.
  if (gated && weight.format() != Format::plain && weight.rows() % stream::kTileRows != 0)
    return "a gated quantized weight's rows do not come in eights";
  if (Why why = why_not_mapped(weight); !why.empty()) return why;
  return join_format(format, weight) ? why_misaligned(weight, type) : kTwoFormats;
}

// Whole rows are copied together, and in int4 a unit has one scale.
bool suits_gemv(const Weight& weight) {
  const View& values = weight.values;
  return weight.rows() > 0 && weight.rows() < (1 << 23) &&
         values.stride_bytes(values.rank - 2) == weight.row_bytes() &&
         (weight.format() != Format::int4 || 1 << weight.group_shift == 2 * gemv::kUnitBytes);
}

bool can_launch(const GemvConfig& c, int most_threads, const Chip& chip) {
  return c.threads <= most_threads && c.shared_bytes <= chip.shared_bytes_per_block;
}

bool is_resident(const GemvConfig& c, int most_threads, const Chip& chip) {
  if (!can_launch(c, most_threads, chip)) return false;
  const int resident = smaller(stream::blocks_per_multiprocessor(chip, c.shared_bytes),
                               2 * most_threads / c.threads);
  return int64_t{c.blocks[0]} * c.blocks[1] <= resident * chip.multiprocessors;
}

}  // namespace corex
