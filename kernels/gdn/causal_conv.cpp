#include "gdn/causal_conv.h"

#include "common/tasks.h"

namespace corex {
namespace {

constexpr int64_t kChannelsPerTask = 256;
constexpr int64_t kElements = kChannelsPerTask * kPack;  // a lane to each channel

}  // namespace

void causal_conv(const CausalConvArgs& a, const Target& device) {
  if (convolve_in_vectors(a, device)) return;
  const int64_t channels = a.x.size[1], history = a.history();
  const int64_t parts = ceil_div(channels, kChannelsPerTask);

  const Tasks outputs{convolve_four_taps(a, device) ? 0 : a.x.size[0] * parts, kElements};
  for_each_task(
      device, outputs, COREX_TASK(int64_t task, const Team& team) {
        const int64_t token = task / parts, first = task % parts * kChannelsPerTask;
        const Sequence sequence = a.sequences.holding(token);
        COREX_FOR_LANE(i, team, smaller(channels - first, +kChannelsPerTask)) {
          float sum = 0;
          for (int64_t tap = 0; sequence.is_live && tap <= history; ++tap) {
            sum += a.weight.row(first + i)[tap] *
                   input_at(a, sequence, token - history + tap, first + i);
          }
          const float value =
              sequence.is_live ? activate_convolution(sum, a.out.dtype) : sequence.filler;
          a.out.row(token).set(first + i, value);
        }
      });
  advance_conv_states(a, device);
}

void advance_conv_states(const CausalConvArgs& a, const Target& device) {
  const int64_t channels = a.x.size[1], parts = ceil_div(channels, kChannelsPerTask);
  const Tasks updates{a.sequences.count * parts, kElements};
  for_each_task(
      device, updates, COREX_TASK(int64_t task, const Team& team) {
        const int64_t first = task % parts * kChannelsPerTask;
        const Sequence sequence = a.sequences[task / parts];
        if (!sequence.is_live) return;
        COREX_FOR_LANE(i, team, smaller(channels - first, +kChannelsPerTask)) {
          remember_inputs(a, sequence, first + i);
        }
      });
}

}  // namespace corex
