// Several projections of the same few tokens, optionally after a residual addition and norm.
#pragma once

#include "common/plan.h"
#include "norm/rms_norm.h"

namespace corex {

struct Projection {
  Weight weight;       // (N, H); gated: (2N, H), gate rows then up rows
  View out;            // (T, N), in any float format
  bool gated = false;  // out = silu(gate) · up
  View bias{};         // (N), optional
};

struct LinearArgs {
  View x;  // (T, H)
  Projection projections[kMaxProjections];
  int count;
  bool static_weights;  // no kernel in flight writes the weights, so they may be read early
  InputNorm norm{};
  View normed{};            // (T, H): receives the normalised input; required with a norm
  bool invariant = false;   // the weights alone choose the kernel, so a token's bits are its own
  bool fp8_inputs = false;  // x may be rounded to FP8, to meet FP8 weights on tensor cores
  bool is_urgent = false;   // the kernel before is short, so the weights have little time to arrive

  LinearArgs after_norm() const {
    LinearArgs rest = *this;
    rest.x = normed, rest.norm = {};
    return rest;
  }
};

void linear(const LinearArgs& args, const Cpu& device);
void linear(const LinearArgs& args, const Cuda& device);

// The norm's launch also rounds for the grouped GEMM, and writes `normed` only if that reads it.
// Returns false, having launched nothing, for any other call.
bool norm_and_project_in_fp8(const LinearArgs& args, const Cuda& device);
inline bool norm_and_project_in_fp8(const LinearArgs&, const Cpu&) { return false; }

// One projection on the CPU's vector kernels. Returns false if they cannot take it.
bool project_in_vectors(const View& x, const Projection& projection, const Cpu& device);
inline bool project_in_vectors(const View&, const Projection&, const Cuda&) { return false; }

}  // namespace corex
