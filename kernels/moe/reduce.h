// The weighted sum of each token's K expert outputs, in a fixed order. With h rounding to the
// activation format, the terms are p = h(output · weight), and every result is exact to the bit.
#pragma once

#include "common/device.h"

namespace corex {

enum class Order {
  serial_float,  // left to right in fp32
  tree_float,    // neighbours pairwise in fp32, level by level, carrying an odd last term up
  serial_half,   // left to right, rounding after each addition
  unrounded,     // as serial_float, with the terms left in fp32
};

struct ReduceArgs {
  View outputs;  // (T, K, H)
  View weights;  // (T, K)
  View out;      // (T, H)
  Order order;
};

void reduce_experts(const ReduceArgs& args, const Cpu& device);
void reduce_experts(const ReduceArgs& args, const Cuda& device);

COREX_INLINE float weighted_term(float output, float weight, DType type) {
  return round_to(unfused_product(output, weight), type);
}

}  // namespace corex
