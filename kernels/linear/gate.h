// out = x · activation(gate), element by element.
#pragma once

#include "common/device.h"

namespace corex {

enum class Activation { sigmoid, silu };

// As `sigmoid`, in half the instructions: on a GPU a subnormal result is zero.
COREX_INLINE float gate_sigmoid(float x) {
#if COREX_NVIDIA_ARCH >= 800
  float result = x * -1.4426950408889634f;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
#else
  return sigmoid(x);
#endif
}

struct GateArgs {
  View x, gate, out;  // (T, N, D)
  Activation activation;
};

void apply_gate(const GateArgs& args, const Cpu& device);
void apply_gate(const GateArgs& args, const Cuda& device);

}  // namespace corex
