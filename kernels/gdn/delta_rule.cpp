#include "gdn/delta_rule.h"

#include "common/tasks.h"

namespace corex {

void gdn_gates(const GatesArgs& a, const Target& device) {
  const int64_t heads = a.b.size[1];
  for_each_task(
      device, {a.b.size[0] * heads, 1}, COREX_TASK(int64_t task, const Team&) {
        const int64_t token = task / heads, head = task % heads;
        const float beta = sigmoid(a.b.row(token)[head]);
        const float decay =
            decay_of(a.a.row(token)[head], a.a_log.row()[head], a.dt_bias.row()[head]);
        a.beta.row(token).set(head, a.round_beta ? round_to(beta, a.b.dtype) : beta);
        a.decay.row(token).set(head, decay);
      });
}

void gdn_qk_map(const QkMapArgs& a, const Target& device) {
  const int64_t heads = a.query_out.size[1], size = a.query.size[2];
  const float query_scale = 1.0 / sqrt(static_cast<double>(size));
  const Tasks tasks{a.query.size[0] * heads * 2, size};
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        const bool is_query = task % 2 == 0;
        const int64_t token = task / 2 / heads, head = task / 2 % heads;
        const int64_t source = head / (heads / a.query.size[1]);
        const Row x = is_query ? a.query.row(token, source) : a.key.row(token, source);
        const Row out = is_query ? a.query_out.row(token, head) : a.key_out.row(token, head);
        float scale = is_query ? query_scale : 1.0f;
        if (a.normalize) scale *= inverse_length(team.dot(x, x));
        COREX_FOR_PACK(i, team, size) {
          Pack value = x.load(i);
          COREX_FOR_ELEMENT(j) value.at[j] *= scale;
          out.store(i, value);
        }
      });
}

// Each row of S evolves on its own, so a task keeps one in scratch through a whole sequence.
void gdn_recurrence(const RecurrenceArgs& a, const Target& device) {
  if (gdn_recurrence_in_vectors(a, device)) return;
  const int64_t heads = a.state.size[1], rows = a.state.size[2], size = a.state.size[3];
  const Tasks tasks{a.sequences.count * heads * rows, size, size, true};
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        const int64_t row = task % rows, head = task / rows % heads;
        const int64_t key_head = head / (heads / a.key.size[1]);
        const int64_t b = task / rows / heads;
        const Sequence sequence = a.sequences[b];
        if (!sequence.is_live) return;
        // A lane's packs are the ones that `dot` gives it, so the team needs no barrier.
        const Row stored = a.state.row(a.sequences.slot_before(b, sequence), head, row);
        const Row state{reinterpret_cast<char*>(team.scratch), size, 1, DType::f32};
        COREX_FOR_PACK(i, team, size) state.store(i, sequence.has_state ? stored.load(i) : Pack{});
        for (int64_t token = sequence.first; token < sequence.end; ++token) {
          const Row key = a.key.row(token, key_head);
          const float decay = a.decay.row(token)[head], beta = a.beta.row(token)[head];
          const float delta = beta * (a.value.row(token, head)[row] - decay * team.dot(state, key));
          COREX_FOR_PACK(i, team, size) {
            Pack& value = *reinterpret_cast<Pack*>(team.scratch + i);
            const Pack k = key.load(i);
            COREX_FOR_ELEMENT(j) value.at[j] = decay * value.at[j] + delta * k.at[j];
          }
          const float output = team.dot(state, a.query.row(token, key_head));
          if (team.lane == 0) a.out.row(token, head).set(row, output);
          if (const int64_t slot = a.sequences.slot_after(b, sequence, token);
              !a.sequences.is_padding(slot)) {
            COREX_FOR_PACK(i, team, size) a.state.row(slot, head, row).store(i, state.load(i));
          }
          if (!a.sequences.stepwise || a.state.dtype == DType::f32) continue;
          COREX_FOR_PACK(i, team, size) {
            Pack& value = *reinterpret_cast<Pack*>(team.scratch + i);
            COREX_FOR_ELEMENT(j) value.at[j] = round_to(value.at[j], a.state.dtype);
          }
        }
      });
}

void fill_idle_tokens(const View& out, const Sequences& sequences, const Target& device) {
  if (!sequences.slots && !sequences.starts && sequences.null_slot < 0) return;
  const int64_t heads = out.size[1], size = out.size[2];
  for_each_task(
      device, {out.size[0] * heads, size}, COREX_TASK(int64_t task, const Team& team) {
        const Sequence sequence = sequences.holding(task / heads);
        if (sequence.is_live) return;
        COREX_FOR_LANE(i, team, size) out.row(task / heads, task % heads).set(i, sequence.filler);
      });
}

}  // namespace corex
