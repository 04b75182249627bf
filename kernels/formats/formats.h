// Every format of weights. A new one is named in `Format`, here and in formats.cuh.
#pragma once

#include <optional>
#include <string_view>
#include <type_traits>

#include "formats/fp8.h"
#include "formats/int4.h"
#include "formats/nvfp4.h"

namespace corex {

template <Format kFormat>
constexpr Format kFormatBefore = static_cast<Format>(static_cast<int>(kFormat) - 1);

// Calls `run` with the format as a constant.
template <Format kFormat = Format::last, typename Run>
constexpr auto with_format(Format format, Run run) {
  if constexpr (kFormat != Format::plain) {
    if (format != kFormat) return with_format<kFormatBefore<kFormat>>(format, run);
  }
  return run(std::integral_constant<Format, kFormat>{});
}

constexpr FormatTraits traits_of(Format format) {
  return with_format(format, [](auto known) { return Layout<known>::kTraits; });
}

inline std::optional<Format> format_named(std::string_view name) {
  for (int i = 0; Format{i} <= Format::last; ++i) {
    if (name == traits_of(Format{i}).name) return Format{i};
  }
  return std::nullopt;
}

}  // namespace corex
