// The causal convolution of each channel over time, rounded, then silu. The state holds each
// sequence's last W - 1 inputs, oldest first, and is updated in place. With drafts it holds the
// W - 1 that end with the step's first token, and then each further token.
#pragma once

#include "gdn/sequences.h"

namespace corex {

struct CausalConvArgs {
  View x, out;  // (T, C)
  View weight;  // (C, W)
  View state;   // (slots, C, W - 1 + drafts)
  Sequences sequences;

  COREX_INLINE int64_t history() const { return weight.size[1] - 1; }
};

void causal_conv(const CausalConvArgs& args, const Cpu& device);
void causal_conv(const CausalConvArgs& args, const Cuda& device);

// The states alone.
void advance_conv_states(const CausalConvArgs& args, const Cpu& device);
void advance_conv_states(const CausalConvArgs& args, const Cuda& device);

// The outputs alone, for prompts in half precision. Returns false, having launched nothing, for
// arguments that it cannot take.
bool convolve_four_taps(const CausalConvArgs& args, const Cuda& device);
inline bool convolve_four_taps(const CausalConvArgs&, const Cpu&) { return false; }

// Likewise for outputs and states on the CPU's vector kernels.
bool convolve_in_vectors(const CausalConvArgs& args, const Cpu& device);
inline bool convolve_in_vectors(const CausalConvArgs&, const Cuda&) { return false; }

// A sequence's input at `token`, which before its first token comes from the state.
COREX_INLINE float input_at(const CausalConvArgs& a, const Sequence& sequence, int64_t token,
                            int64_t channel) {
  if (token >= sequence.first) return a.x.row(token)[channel];
  if (!sequence.has_state) return 0.0f;
  const int64_t age = sequence.first - token;
  return a.state.row(sequence.slot, channel)[sequence.kept_drafts + a.history() - age];
}

// Goes through a live sequence's checkpoint, and then its state. `keep(slot, age, token)` stores a
// token's input there. Oldest first, each entry comes from a later one, so this shifts in place.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <typename Keep>
COREX_INLINE void for_each_kept_input(const CausalConvArgs& a, const Sequence& sequence,
                                      Keep keep) {
  const bool keeps_drafts = a.sequences.accepted && a.history() > 0;
  const int64_t count = a.history() + (keeps_drafts ? sequence.end - sequence.first - 1 : 0);
  const auto write = [&](int64_t slot, int64_t end) {
    for (int64_t age = 0; age < count; ++age) keep(slot, age, end - count + age);
  };
  if (sequence.checkpoint_offset)
    write(sequence.checkpoint_slot, sequence.first + sequence.checkpoint_offset);
  write(sequence.slot, sequence.end);
}

COREX_INLINE void remember_inputs(const CausalConvArgs& a, const Sequence& sequence,
                                  int64_t channel) {
  for_each_kept_input(a, sequence, [&](int64_t slot, int64_t age, int64_t token) {
    a.state.row(slot, channel).set(age, input_at(a, sequence, token, channel));
  });
}

COREX_INLINE float activate_convolution(float sum, DType type) {
  return round_to(silu(round_to(sum, type)), type);
}

}  // namespace corex
