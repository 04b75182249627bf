// Which instruction set the CPU kernels use.
#pragma once

#include <string>

#include "cpu/vector_kernels.h"

namespace corex {

// Those that both this CPU and this build have, best first, with spaces between.
const std::string& instruction_sets();

// Returns false, having changed nothing, for any other name. The default is the best.
bool use_instruction_set(const std::string& name);

// Null for the portable kernels.
const VectorKernels* vector_kernels();

}  // namespace corex
