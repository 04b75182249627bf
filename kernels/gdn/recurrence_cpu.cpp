// delta_rule.h's recurrence on the CPU's vector kernels. It goes token by token: chunks would take
// more multiplications, and a CPU has no quicker unit for them.
#include <algorithm>

#include "cpu/workers.h"
#include "gdn/delta_rule.h"

namespace corex {
namespace {

// A head's rows lie too far apart for the CPU to fetch the next by itself.
constexpr int kTokensAhead = 2;

void fetch(const Row& row) {
  for (int64_t i = 0; i < row.size; i += 64 / size_of(row.dtype))
    __builtin_prefetch(row.address(i));
}

}  // namespace

bool gdn_recurrence_in_vectors(const RecurrenceArgs& a, const Cpu& device) {
  if (!device.vectors) return false;
  constexpr int64_t kRows = 32;  // of a state, which stay in L1 through a whole sequence
  const VectorKernels& kernels = *device.vectors;
  const Sequences& sequences = a.sequences;
  const int64_t heads = a.state.size[1], parts = ceil_div(a.state.size[2], kRows);
  const int64_t size = a.state.size[3], pitch = whole_steps(size);

  draw_tasks(device, sequences.count * heads * parts, [&] {
    return [&, state = FloatBuffer(kRows * pitch), query = FloatBuffer(pitch),
            key = FloatBuffer(pitch), values = FloatBuffer(kRows)](int64_t task) {
      const int64_t b = task / parts / heads, head = task / parts % heads;
      const Sequence sequence = sequences[b];
      if (!sequence.is_live) return;
      const int64_t first = task % parts * kRows, rows = smaller(a.state.size[2] - first, +kRows);
      const int64_t key_head = head / (heads / a.key.size[1]);
      const int64_t source = sequences.slot_before(b, sequence);
      if (!sequence.has_state || rows < kRows || size < pitch)
        std::fill_n(+state, kRows * pitch, 0.0f);
      for (int64_t r = 0; sequence.has_state && r < rows; ++r)
        kernels.widen(a.state.row(source, head, first + r), state + r * pitch);

      for (int64_t token = sequence.first; token < sequence.end; ++token) {
        if (const int64_t later = token + kTokensAhead; later < sequence.end) {
          fetch(a.query.row(later, key_head));
          fetch(a.key.row(later, key_head));
          fetch(a.value.row(later, head).slice(first, rows));
          fetch(a.out.row(later, head).slice(first, rows));
        }
        kernels.widen(a.query.row(token, key_head), query);
        kernels.widen(a.key.row(token, key_head), key);
        kernels.widen(a.value.row(token, head).slice(first, rows), values);
        const float decay = a.decay.row(token)[head], beta = a.beta.row(token)[head];
        kernels.step({state, rows, pitch, query, key, values, decay, beta});
        kernels.narrow(values, a.out.row(token, head).slice(first, rows));
        const int64_t slot = sequences.slot_after(b, sequence, token);
        for (int64_t r = 0; !sequences.is_padding(slot) && r < rows; ++r)
          kernels.narrow(state + r * pitch, a.state.row(slot, head, first + r));
        if (!sequences.stepwise || a.state.dtype == DType::f32) continue;
        for (int64_t i = 0; i < rows * pitch; ++i) state[i] = round_to(state[i], a.state.dtype);
      }
    };
  });
  return true;
}

}  // namespace corex
