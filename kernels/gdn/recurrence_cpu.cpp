// delta_rule.h's recurrence on the CPU's vector kernels. It goes token by token: chunks would take
// more multiplications, and a CPU has no quicker unit for them.
#include <algorithm>

#include "cpu/workers.h"
#include "gdn/delta_rule.h"

namespace corex {
namespace {

// A head's rows lie too far apart for the CPU to fetch the next by itself.
constexpr int kTokensAhead = 2;

}  // namespace

bool gdn_recurrence_in_vectors(const RecurrenceArgs& a, const Cpu& device) {
  if (!device.vectors) return false;
  const VectorKernels& kernels = *device.vectors;
  const Sequences& sequences = a.sequences;
  const int64_t heads = a.state.size[1], height = a.state.size[2];
  const int64_t size = a.state.size[3], pitch = whole_steps(size);
  // A prompt's rows stay in L1 through all its tokens. A decode's are read once, in a long stream.
  const int64_t most_rows = sequences.tokens > sequences.count ? 32 : 128;
  const int64_t parts = ceil_div(height, most_rows);
  // Then the first token reads the pool, and the last one writes it, with no copy.
  const bool is_direct = a.state.dtype == DType::f32 && a.state.stride[3] == 1 &&
                         a.state.stride[2] == pitch && size == pitch && height % 4 == 0;

  draw_tasks(device, sequences.count * heads * parts, [&] {
    return [&, state = FloatBuffer(most_rows * pitch), query = FloatBuffer(pitch),
            key = FloatBuffer(pitch), values = FloatBuffer(most_rows)](int64_t task) {
      const int64_t b = task / parts / heads, head = task / parts % heads;
      const Sequence sequence = sequences[b];
      if (!sequence.is_live) return;
      const int64_t first = task % parts * most_rows, rows = smaller(height - first, most_rows);
      const int64_t key_head = head / (heads / a.key.size[1]);
      const int64_t source = sequences.slot_before(b, sequence);
      const auto stored = [&](int64_t slot) {
        return reinterpret_cast<float*>(a.state.row(slot, head, first).data);
      };
      const float* before = is_direct && sequence.has_state ? stored(source) : +state;
      if (before == state) {
        if (!sequence.has_state || rows < most_rows || size < pitch)
          std::fill_n(+state, most_rows * pitch, 0.0f);
        for (int64_t r = 0; sequence.has_state && r < rows; ++r)
          kernels.widen(a.state.row(source, head, first + r), state + r * pitch);
      }

      for (int64_t token = sequence.first; token < sequence.end; ++token) {
        if (const int64_t later = token + kTokensAhead; later < sequence.end) {
          fetch_row(a.query.row(later, key_head));
          fetch_row(a.key.row(later, key_head));
          fetch_row(a.value.row(later, head).slice(first, rows));
          fetch_row(a.out.row(later, head).slice(first, rows));
        }
        kernels.widen(a.query.row(token, key_head), query);
        kernels.widen(a.key.row(token, key_head), key);
        kernels.widen(a.value.row(token, head).slice(first, rows), values);
        const float decay = a.decay.row(token)[head], beta = a.beta.row(token)[head];
        const int64_t slot = sequences.slot_after(b, sequence, token);
        const bool is_kept = !sequences.is_padding(slot);
        float* after = is_direct && is_kept && token + 1 == sequence.end ? stored(slot) : +state;
        kernels.step({before, after, rows, pitch, query, key, values, decay, beta});
        before = after;
        kernels.narrow(values, a.out.row(token, head).slice(first, rows));
        for (int64_t r = 0; is_kept && after == state && r < rows; ++r)
          kernels.narrow(state + r * pitch, a.state.row(slot, head, first + r));
        if (!sequences.stepwise || a.state.dtype == DType::f32) continue;
        for (int64_t i = 0; i < rows * pitch; ++i) state[i] = round_to(state[i], a.state.dtype);
      }
    };
  });
  return true;
}

}  // namespace corex
