#include "bindings/weights.h"

namespace corex {
namespace {

Format check_format(const Call& call, const char* name, const Tensor& values,
                    const WeightParts& parts) {
  if (parts.format.empty()) {
    // Only for callers of torch.ops who name no format. A new format must be named.
    const DType dtype = values.defined() ? dtype_of(values).value_or(DType::f32) : DType::f32;
    if (dtype == DType::u8) return Format::int4;
    return parts.scales || dtype == DType::e4m3 ? Format::fp8 : Format::plain;
  }
  if (const std::optional<Format> named = format_named(parts.format)) return *named;
  std::string names = "plain";
  for (int i = 1; Format{i} <= Format::last; ++i) (names += " or ") += traits_of(Format{i}).name;
  call.fail(name + (" has the format '" + std::string(parts.format)) + "'; expected " + names);
}

}  // namespace

Weight check_weight(Call& call, const char* name, const Tensor& values, const WeightParts& parts,
                    const char* shape, DType type) {
  return with_format(check_format(call, name, values, parts), [&](auto format) -> Weight {
    if constexpr (format == Format::plain) {
      call.require(!parts.scales && !parts.zeros, name,
                   " has scales or zeros; expected none, since it is plain");
      return {call.floats(name, values, shape, type)};
    } else {
      constexpr FormatTraits traits = Layout<format>::kTraits;
      Weight weight{
          call.checked(name, values, shape, {traits.dtype}, traits.is_packed), {}, {}, 0, format};
      call.require(parts.scales.has_value(), name, " has no scales; expected them, since it is ",
                   traits.name);
      call.require(weight.columns() % traits.column_unit == 0, name, " has rows of ",
                   weight.columns(), "; expected a multiple of ", traits.column_unit);
      const int64_t rank = parts.scales->dim();
      const Extent given =
          rank < 2 ? Extent{}
                   : Extent{parts.scales->sizes()[rank - 2], parts.scales->sizes()[rank - 1]};
      const ScaleShape wanted =
          Layout<format>::scale_shape({weight.rows(), weight.columns()}, given, type);
      const auto check = [&](std::string part, const Tensor& tensor, int64_t columns, DType dtype) {
        std::vector<int64_t> sizes{wanted.rows, columns};
        if (weight.values.rank == 3) sizes.insert(sizes.begin(), weight.matrices());
        return call.sized((part + name).c_str(), tensor, sizes, dtype);
      };
      weight.group_shift = wanted.group_shift, weight.row_shift = wanted.row_shift;
      weight.scales = check("scales of ", *parts.scales, wanted.columns, wanted.dtype);
      call.require(!parts.zeros || wanted.zero_columns >= 0, name,
                   " has zeros; expected none, since it is ", traits.name);
      if (parts.zeros)
        weight.zeros = check("zeros of ", *parts.zeros, wanted.zero_columns, DType::u8);
      return weight;
    }
  });
}

std::vector<WeightParts> PartLists::split(const Call& call, int64_t weights) const {
  const std::vector<std::string_view> names = words_of(formats);
  const auto check = [&](const char* name, int64_t count) {
    call.require(count == weights, name, " holds ", count, " entries; expected ", weights,
                 ", one for each weight");
  };
  if (scales) check("scales", scales->size());
  if (zeros) check("zeros", zeros->size());
  if (!names.empty()) check("formats", names.size());
  std::vector<WeightParts> parts;
  for (int64_t i = 0; i < weights; ++i) {
    parts.push_back({scales ? (*scales)[i] : std::nullopt, zeros ? (*zeros)[i] : std::nullopt,
                     names.empty() ? "" : names[i]});
  }
  return parts;
}

}  // namespace corex
