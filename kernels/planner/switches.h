// For a caller that may also use a library's GEMM: the token counts at which its best choice
// changes. They are found by planning the op.
#pragma once

#include <vector>

#include "common/plan.h"

namespace corex {

constexpr int64_t kNoLimit = INT64_MAX;

struct Switches {
  int64_t most_direct;            // up to here the op reads the weights once for all tokens
  int64_t most_gemm = 0;          // and up to here its GEMM beats a library's. 0: it has none
  int64_t fewest_fp8 = kNoLimit;  // from here rounding the inputs to FP8 pays
  Why why_portable{}, why_no_gemm{};
};

// What oneDNN has to multiply the dtype with.
enum class LibraryProducts { none, vectors, amx };

struct Processor {
  bool is_cpu, has_vector_kernels;
  LibraryProducts products;
  Chip chip;
};

struct Layer {
  DType type;
  // A projection's; or w13 and w2, and for a whole block the router and any shared expert's three.
  std::vector<Weight> weights;
  bool gated;
  int64_t top_k;  // 0 for a projection
};

Switches switches_for(const Layer& layer, const Processor& processor);

}  // namespace corex
