// Matrix products on the CPU's vector kernels, for any number of inputs. Projections, experts and
// the grouped GEMM are adapters over this.
#pragma once

#include <vector>

#include "cpu/workers.h"

namespace corex {

// The inputs from `first` up to `end` meet this matrix of the stack.
struct InputGroup {
  int64_t matrix, first, end;
};

struct GroupProducts {
  Weight weight;  // (E, N, H); gated: (E, 2N, H), and the results are silu(gate) · up
  bool gated;
  std::vector<InputGroup> groups;
  std::function<Row(int64_t)> input, out;
  View bias{};
};

inline bool multiplies_in_vectors(const Weight& weight, const Cpu& device) {
  return device.vectors && weight.values.stride[weight.values.rank - 1] == 1;
}

void multiply_groups(const GroupProducts& products, const Cpu& device);

}  // namespace corex
