// out = sum · inverse_rms(sum) · (weight_offset + weight) · silu(gate), over the last dimension,
// where sum is x + residual, rounded as `sum_out` holds it. Outputs may be their inputs.
#pragma once

#include "common/device.h"

namespace corex {

struct RmsNormArgs {
  View x, out;  // (T, N, D)
  View weight;  // (D)
  float weight_offset, eps;
  View residual{}, sum_out{}, gate{};  // optional, (T, N, D); a residual needs a sum_out
  View inverse{};                      // optional, (T, N): stands for inverse_rms(sum)
};

void rms_norm(const RmsNormArgs& args, const Cpu& device);
void rms_norm(const RmsNormArgs& args, const Cuda& device);

// On the CPU's vector kernels. Returns false, having done nothing, where there are none.
bool rms_norm_in_vectors(const RmsNormArgs& args, const Cpu& device);
inline bool rms_norm_in_vectors(const RmsNormArgs&, const Cuda&) { return false; }

// With a block to each token. Returns false, having launched nothing, if `norm_packs` is zero.
bool rms_norm_in_registers(const RmsNormArgs& args, const Cuda& device);
inline bool rms_norm_in_registers(const RmsNormArgs&, const Cpu&) { return false; }

// The planner's answer: how many packs of a row each thread of such a block holds.
int norm_packs(const RmsNormArgs& args, const Chip& chip);
constexpr int kNormThreads = 128, kMostNormPacks = 5;

// The residual addition and norm that open each half of a decoder layer.
struct InputNorm {
  View weight{};    // (H), applied as 1 + weight. Absent: no norm
  View residual{};  // (T, H), optional
  View sum_out{};   // (T, H)
  float eps = 0;

  RmsNormArgs args(const View& x, const View& out) const {
    const auto heads = [&](const View& view) { return view.split(1, 1, x.size[1]); };
    return {heads(x), heads(out), weight, 1.0f, eps, heads(residual), heads(sum_out)};
  }
};

}  // namespace corex
