// The formats of weights, and what the host needs to know of each.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace corex {

enum class Format : int32_t { plain, fp8, int4 };

struct FormatTraits {
  const char* name;
  // In the weight stream:
  int input_ratio;                 // bytes of a token for each byte of a weight row
  int token_padding, row_padding;  // bytes between tokens, and between rows, in shared memory
  int scale_bytes;                 // of shared memory, for a job's scales
  int step_elements;               // a row must be a whole number of steps
};

inline constexpr FormatTraits kFormatTraits[] = {
    {"plain", 1, 0, 0, 0, 32}, {"fp8", 2, 0, 0, 64, 64}, {"int4", 4, 16, 32, 1536, 128}};

constexpr FormatTraits traits_of(Format format) { return kFormatTraits[static_cast<int>(format)]; }

inline std::optional<Format> format_named(std::string_view name) {
  for (const FormatTraits& traits : kFormatTraits) {
    if (name == traits.name) return static_cast<Format>(&traits - kFormatTraits);
  }
  return std::nullopt;
}

}  // namespace corex
