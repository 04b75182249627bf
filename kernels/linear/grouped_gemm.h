// Matrix products of many rows on tensor cores: one over groups of rows with a weight each, and
// optionally a plain one beside it. docs/grouped-gemm.md has the design.
#pragma once

#include "common/gemm_layout.h"
#include "linear/round_to_fp8.h"

namespace corex {

struct Product {
  View x{};         // (rows, H)
  Weight weight{};  // (E, N, H); gated: (E, 2N, H), gate rows then up rows
  View out{};       // (M, N), in x's format, or in fp32 if not gated
  View x_scales{};  // (rows), contiguous fp32: x is in FP8, and so is the weight

  gemm::Method method(bool is_short) const {
    return {weight.format(), static_cast<bool>(x_scales), is_short};
  }
};

struct Products {
  Product grouped{};
  Product plain{};  // with E = 1
};

struct GroupedGemmArgs {
  Products first;
  // (E): the rows of each group. Absent: all rows are one group. Rows of no group are left alone.
  View sizes{};
  bool gated = false;  // the first products give silu(gate) · up
  // (M), contiguous int32: row i of the first grouped product takes row routes[i] / slots of x.
  View routes{};
  int64_t slots = 1;
  Products second{};  // optional: each takes the output of the first of its kind as x
  // Needed for second products: `grouped_gemm_counters` int32 zeros, which the launch uses up.
  View counters{};
  bool fills_rest = false;   // rows of no group become zeros, and all NaN if `sizes` is impossible
  bool reads_early = false;  // no kernel in flight writes `sizes`, `counters` or the weights
  bool fp8_inputs = false;   // each row of x may be rounded to FP8, to meet FP8 weights
  bool invariant = false;    // the order of a sum does not depend on the number of rows
  RoundedRows rounded{};     // with `fp8_inputs`, optional: the first products' x, already rounded

  const Product& product(int number) const {
    const Products& products = number >= 2 ? second : first;
    return number % 2 ? products.plain : products.grouped;
  }

  bool has_first(Format format) const {
    return first.grouped.weight.format() == format ||
           (first.plain.weight && first.plain.weight.format() == format);
  }

  bool is_gated(int number) const { return gated && number < 2; }

  // Of a tile of that product. A gated one has a box of gate rows and a box of up rows.
  int tile_outputs(int number, const GemmConfig& c) const {
    return is_gated(number) ? c.method.box_rows() : c.tile_rows();
  }
};

// For arguments that the planner has passed.
int64_t grouped_gemm_counters(const GroupedGemmArgs& args, const Cuda& device);
void grouped_gemm(const GroupedGemmArgs& args, const Cuda& device);

}  // namespace corex
