#include "gdn/causal_conv.h"

#include "common/tasks.h"

namespace corex {
namespace {

constexpr int64_t kChannelsPerTask = 256;

// A sequence's input at `token`, which before its first token comes from the state.
COREX_DEVICE float input_at(const CausalConvArgs& a, const Sequence& sequence, int64_t token,
                            int64_t channel) {
  if (token >= sequence.first) return a.x.row(token)[channel];
  if (!sequence.has_state) return 0.0f;
  return a.state.row(sequence.slot, channel)[a.state.size[2] - (sequence.first - token)];
}

}  // namespace

void causal_conv(const CausalConvArgs& a, const Target& device) {
  const int64_t channels = a.x.size[1], history = a.state.size[2];
  const int64_t parts = ceil_div(channels, kChannelsPerTask);
  const int64_t elements = kChannelsPerTask * kPack;  // a lane to each channel

  for_each_task(
      device, {a.x.size[0] * parts, elements}, COREX_TASK(int64_t task, const Team& team) {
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

  const Tasks updates{a.sequences.count * parts, elements};
  for_each_task(
      device, updates, COREX_TASK(int64_t task, const Team& team) {
        const int64_t first = task % parts * kChannelsPerTask;
        const Sequence sequence = a.sequences[task / parts];
        if (!sequence.is_live) return;
        COREX_FOR_LANE(i, team, smaller(channels - first, +kChannelsPerTask)) {
          // Oldest first, each entry comes from a later one, so this shifts in place.
          for (int64_t age = 0; age < history; ++age) {
            const float value = input_at(a, sequence, sequence.end - history + age, first + i);
            a.state.row(sequence.slot, first + i).set(age, value);
          }
        }
      });
}

}  // namespace corex
