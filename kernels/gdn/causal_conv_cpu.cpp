// causal_conv.h on the CPU's vector kernels.
#include <algorithm>
#include <vector>

#include "cpu/workers.h"
#include "gdn/causal_conv.h"

namespace corex {

namespace {

constexpr int64_t kChannels = 512, kTokens = 64;  // of a task

// `input_at` for the channels of a task.
void widen_inputs(const CausalConvArgs& a, const Sequence& sequence, int64_t token, int64_t first,
                  const VectorKernels& kernels, float* to) {
  const int64_t count = smaller(a.x.size[1] - first, +kChannels);
  if (token >= sequence.first) return kernels.widen(a.x.row(token).slice(first, count), to);
  if (!sequence.has_state) return void(std::fill_n(to, count, 0.0f));
  const int64_t place = sequence.kept_drafts + a.history() - (sequence.first - token);
  kernels.widen(a.state.swap(1, 2).row(sequence.slot, place).slice(first, count), to);
}

void write_outputs(const CausalConvArgs& a, const Cpu& device) {
  const VectorKernels& kernels = *device.vectors;
  const int64_t tokens = a.x.size[0], channels = a.x.size[1], taps = a.weight.size[1];
  const int64_t runs = ceil_div(tokens, kTokens);
  const View by_tap = a.weight.swap(0, 1);

  draw_tasks(device, runs * ceil_div(channels, kChannels), [&] {
    return [&, weights = FloatBuffer(taps * kChannels), inputs = FloatBuffer(taps * kChannels),
            out = FloatBuffer(kChannels)](int64_t task) {
      const int64_t first = task / runs * kChannels, count = smaller(channels - first, +kChannels);
      const auto own = [&](const Row& row) { return row.slice(first, count); };
      std::vector<float*> window(taps);  // oldest first
      for (int64_t tap = 0; tap < taps; ++tap) {
        kernels.widen(own(by_tap.row(tap)), weights + tap * kChannels);
        window[tap] = inputs + tap * kChannels;
      }
      const auto push = [&](const Sequence& sequence, int64_t token) {
        std::rotate(window.begin(), window.begin() + 1, window.end());
        widen_inputs(a, sequence, token, first, kernels, window.back());
      };

      const int64_t start = task % runs * kTokens;
      for (int64_t token = start; token < smaller(start + kTokens, tokens); ++token) {
        const Sequence sequence = a.sequences.holding(token);
        if (sequence.is_live) {
          const int64_t lacking = token == start || token == sequence.first ? a.history() : 0;
          for (int64_t t = token - lacking; t <= token; ++t) push(sequence, t);
          kernels.convolve(window.data(), weights, taps, kChannels, a.out.dtype, out);
        } else {
          std::fill_n(+out, count, sequence.filler);
        }
        kernels.narrow(out, own(a.out.row(token)));
      }
    };
  });
}

void write_states(const CausalConvArgs& a, const Cpu& device) {
  const int64_t channels = a.x.size[1], parts = ceil_div(channels, kChannels);
  const View by_age = a.state.swap(1, 2);
  draw_tasks(device, a.sequences.count * parts, [&] {
    return [&, inputs = FloatBuffer(kChannels)](int64_t task) {
      const Sequence sequence = a.sequences[task / parts];
      if (!sequence.is_live) return;
      const int64_t first = task % parts * kChannels, count = smaller(channels - first, +kChannels);
      for_each_kept_input(a, sequence, [&](int64_t slot, int64_t age, int64_t token) {
        widen_inputs(a, sequence, token, first, *device.vectors, inputs);
        device.vectors->narrow(inputs, by_age.row(slot, age).slice(first, count));
      });
    };
  });
}

}  // namespace

bool convolve_in_vectors(const CausalConvArgs& a, const Cpu& device) {
  if (!device.vectors) return false;
  write_outputs(a, device);
  write_states(a, device);
  return true;
}

}  // namespace corex
