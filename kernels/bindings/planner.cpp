// Answers corex_ops/planner.py. A question is words, and an answer is lines.
#include <sstream>

#include "gdn/sequences.h"
#include "planner/operands.h"
#include "planner/switches.h"

namespace corex {
namespace {

class Question {
 public:
  explicit Question(const char* text) : words_(text) { words_.exceptions(std::ios::failbit); }

  template <typename T = int64_t>
  T next() {
    T value;
    words_ >> value;
    return value;
  }

  DType dtype() {
    const auto name = next<std::string>();
    return name == "bfloat16" ? DType::bf16 : name == "float16" ? DType::f16 : DType::f32;
  }

  Chip chip() { return {next<int>(), next<int>(), next<int>(), next<int>(), next<bool>()}; }

  Weight weight(DType type) {
    const Format format = format_named(next<std::string>()).value();
    const int64_t rank = next();
    if (rank != 2 && rank != 3) throw std::invalid_argument("no matrix");
    const bool is_stack = rank == 3;
    const int64_t matrices = is_stack ? next() : 1, rows = next(), columns = next();
    const auto matrix = [&](DType dtype, int64_t height, int64_t width) {
      return is_stack ? dense_view(dtype, {matrices, height, width})
                      : dense_view(dtype, {height, width});
    };
    const FormatTraits traits = traits_of(format);
    Weight weight{
        matrix(format == Format::plain ? type : traits.dtype, rows, columns >> traits.is_packed)};
    weight.tag = format;
    with_format(format, [&](auto known) {
      if constexpr (known != Format::plain) {
        const ScaleShape scales = Layout<known>::scale_shape({rows, columns}, {}, type);
        weight.group_shift = scales.group_shift, weight.row_shift = scales.row_shift;
        weight.scales = matrix(scales.dtype, scales.rows, scales.columns);
        if (scales.zero_columns >= 0)
          weight.zeros = matrix(DType::u8, scales.rows, scales.zero_columns);
      }
    });
    for (int d = 0, given = next(); d < smaller<int>(given, rank); ++d)
      weight.values.stride[d] = next();
    weight.values.data += next();
    for (View* part : {&weight.scales, &weight.zeros}) {
      const int spread = next<bool>() ? 1 : 2;
      for (int64_t& stride : part->stride) stride *= spread;
      if (const int64_t offset = next(); *part) part->data += offset;
    }
    return weight;
  }

 private:
  std::istringstream words_;
};

bool is_well_formed(const Layer& layer) {
  const size_t count = layer.weights.size(), stacks = layer.top_k ? 2 : 0;
  for (size_t i = 0; i < count; ++i) {
    if (layer.weights[i].values.rank != (i < stacks ? 3 : 2)) return false;
  }
  if (layer.top_k == 0) return count >= 1 && count <= kMaxProjections;
  return layer.top_k > 0 && (count == 2 || count == 3 || count == 6);
}

void answer(Question question, std::ostream& out) {
  const auto topic = question.next<std::string>();
  if (topic == "chunk") {
    out << kChunk;
    return;
  }
  if (topic == "chips") {
    for (const Chip& c : kKnownChips) {
      out << c.code_arch << ' ' << c.multiprocessors << ' ' << c.shared_bytes_per_block << ' '
          << c.shared_bytes_per_multiprocessor << ' ' << c.has_wgmma << '\n';
    }
    return;
  }
  const Chip chip = question.chip();
  const DType type = question.dtype();
  if (topic == "tensor_cores") out << why_no_tensor_cores(chip, type);
  if (topic == "attention") out << why_attention_is_untuned(chip, type, question.next());
  if (topic == "gdn") {
    const int64_t key_size = question.next(), value_size = question.next();
    out << why_gdn_is_unchunked(chip, type, key_size, value_size, question.next());
  }
  if (topic == "switches") {
    const Processor processor{question.next<bool>(), question.next<bool>(),
                              static_cast<LibraryProducts>(question.next()), chip};
    Layer layer{type, {}, question.next<bool>(), question.next()};
    for (int64_t left = question.next(); left > 0; --left)
      layer.weights.push_back(question.weight(type));
    if (!is_well_formed(layer)) throw std::invalid_argument("no such layer");
    const Switches s = switches_for(layer, processor);
    out << s.most_direct << '\n' << s.most_gemm << '\n' << s.fewest_fp8 << '\n';
    out << s.why_portable << '\n' << s.why_no_gemm;
  }
}

}  // namespace
}  // namespace corex

// No exception may cross into ctypes. A question that makes no sense gets null.
extern "C" __attribute__((visibility("default"))) const char* corex_plan(const char* question) {
  static thread_local std::string text;
  try {
    std::ostringstream out;
    corex::answer(corex::Question(question), out);
    return (text = out.str()).c_str();
  } catch (const std::exception&) {
    return nullptr;
  }
}
