// The parts of `plan_gemm`.
#pragma once

#include "planner/operands.h"

namespace corex {

// Gives `c` its tiles' size, and all that follows from that. False if two stages do not fit.
bool lay_out(GemmConfig& c, const GroupedGemmArgs& a, int bands, int boxes, const Chip& chip);

// For a launch without groups. `c` comes with its method and its rows.
void plan_dense(GemmConfig& c, const GroupedGemmArgs& a, const Chip& chip,
                const Clusters& clusters);
float time_of(const GemmConfig& c, const GroupedGemmArgs& a, const Chip& chip,
              const GemmCosts& costs);

}  // namespace corex
