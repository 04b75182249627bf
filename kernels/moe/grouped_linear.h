// A grouped GEMM: the first sizes[0] rows of x times expert 0, the next sizes[1] times expert 1,
// and so on. Rows after the last group give zeros. The sizes are read on the device, so a negative
// one, or a sum of more than M, cannot be reported there and makes the whole result NaN.
#pragma once

#include "common/device.h"
#include "common/weight.h"

namespace corex {

struct GroupedLinearArgs {
  View x;         // (M, H)
  Weight weight;  // (E, N, H)
  View sizes;     // (E)
  View out;       // (M, N)
};

void grouped_linear(const GroupedLinearArgs& args, const Cpu& device);
void grouped_linear(const GroupedLinearArgs& args, const Cuda& device);

// The CPU's vector kernel. Returns false, having written nothing, for what it cannot take.
bool grouped_linear_in_vectors(const GroupedLinearArgs& args, const Cpu& device);
inline bool grouped_linear_in_vectors(const GroupedLinearArgs&, const Cuda&) { return false; }

}  // namespace corex
