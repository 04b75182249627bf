// The row of a weight that has the largest product with each token, given rough products with all
// of them. Row i is in group i % G. Each group's roughly best row is multiplied exactly. Ties go to
// the lowest row, and NaN loses to everything.
#pragma once

#include "common/device.h"
#include "common/weight.h"

namespace corex {

struct BestRowsArgs {
  View x;             // (T, H)
  Weight weight;      // (N, H)
  View rough;         // (T, G, P): element (g, p) is for row p · G + g, if there is one
  View rows, scores;  // (T), contiguous: int64 and fp32
};

void best_rows(const BestRowsArgs& args, const Cpu& device);
void best_rows(const BestRowsArgs& args, const Cuda& device);

}  // namespace corex
