// out = x · activation(gate), element by element.
#pragma once

#include "common/device.h"

namespace corex {

enum class Activation { sigmoid, silu };

struct GateArgs {
  View x, gate, out;  // (T, N, D)
  Activation activation;
};

void apply_gate(const GateArgs& args, const Cpu& device);
void apply_gate(const GateArgs& args, const Cuda& device);

}  // namespace corex
