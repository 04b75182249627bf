#include "gdn/ring.h"

#include "common/tasks.h"

namespace corex {
namespace {

constexpr int kPiecePacks = kRingPiece / kPack;

// For the columns from `first`, whose part of each key the team widens once. A lane takes a row.
COREX_DEVICE void take_entries(const SettleArgs& a, int64_t slot, int64_t head, int entries,
                               int64_t first, const Team& team) {
  Pack* keys = reinterpret_cast<Pack*>(team.scratch);
  COREX_FOR_LANE(i, team, entries * kPiecePacks) {
    keys[i] = a.ring.keys.row(slot, head, i / kPiecePacks).load(first + i % kPiecePacks * kPack);
  }
  team.sync();
  const Row decays = a.ring.decays.row(slot, head);
  COREX_FOR_LANE(row, team, a.state.size[2]) {
    const Row state = a.state.row(slot, head, row);
    Pack values[kPiecePacks];
    COREX_UNROLL
    for (int i = 0; i < kPiecePacks; ++i) values[i] = state.load(first + i * kPack);
    for (int entry = 0; entry < entries; ++entry) {
      const float decay = decays[entry], write = a.ring.writes.row(slot, head, entry)[row];
      COREX_UNROLL
      for (int i = 0; i < kPiecePacks; ++i) {
        const Pack key = keys[entry * kPiecePacks + i];
        COREX_FOR_ELEMENT(j) values[i].at[j] = decay * values[i].at[j] + write * key.at[j];
      }
    }
    COREX_UNROLL
    for (int i = 0; i < kPiecePacks; ++i) state.store(first + i * kPack, values[i]);
  }
  team.sync();
}

}  // namespace

void settle_rings(const SettleArgs& a, const Target& device) {
  const int64_t heads = a.state.size[1], size = a.state.size[3];
  const Tasks tasks{a.sequences.count * heads, a.state.size[2] * size,
                    a.ring.decays.size[2] * kRingPiece, false, true};
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        const int64_t b = task / heads, head = task % heads;
        const Sequence sequence = a.sequences[b];
        if (!sequence.is_live) return;
        const int held = sequence.has_state ? a.ring.held(sequence, head) : 0;
        if (a.only_overflowing && !a.ring.overflows(sequence, held)) return;
        for (int64_t first = 0; held && first < size; first += kRingPiece)
          take_entries(a, sequence.slot, head, held, first, team);
        team.sync();
        const int64_t other = a.checkpoint_slots ? a.checkpoint_slots.row().integer(b) : -1;
        COREX_FOR_LANE(token, team, a.ring.counts.size[2]) {
          a.ring.count(sequence.slot, head, token) = 0;
          if (!a.sequences.is_padding(other) && other < a.sequences.pool_size)
            a.ring.count(other, head, token) = 0;
        }
      });
}

// The true state is never formed. Its product with a vector goes through the entries as it would.
void recur_in_rings(const RecurrenceArgs& a, const Ring& ring, const View& keys,
                    const Target& device) {
  const int64_t heads = a.state.size[1], rows = a.state.size[2], size = a.state.size[3];
  const Tasks tasks{a.sequences.count * heads, rows * size, 2 * ring.decays.size[2], true, true};
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        const int64_t head = task % heads, key_head = head / (heads / a.key.size[1]);
        const Sequence sequence = a.sequences[task / heads];
        if (!sequence.is_live) return;
        const int64_t slot = sequence.slot;
        const Row decays = ring.decays.row(slot, head);
        int entries = ring.held(sequence, head);
        for (int64_t token = sequence.first; token < sequence.end; ++token, ++entries) {
          const Row key = a.key.row(token, key_head), query = a.query.row(token, key_head);
          const Row unscaled = keys.row(token, key_head);
          const Row kept = ring.keys.row(slot, head, entries);
          COREX_FOR_PACK(i, team, size) kept.store(i, unscaled.load(i));
          team.sync();
          for (int entry = 0; entry <= entries; ++entry) {
            const Row earlier = ring.keys.row(slot, head, entry);
            const float on_key = team.dot(earlier, key), on_query = team.dot(earlier, query);
            if (team.lane != 0) continue;
            team.scratch[2 * entry] = on_key, team.scratch[2 * entry + 1] = on_query;
          }
          const float decay = a.decay.row(token)[head];
          const float gain = a.beta.row(token)[head] * inverse_length(team.dot(unscaled, unscaled));
          for (int64_t row = 0; row < rows; ++row) {
            const Row state = a.state.row(slot, head, row);
            float recalled = team.dot(state, key), output = team.dot(state, query);
            if (team.lane != 0) continue;
            for (int entry = 0; entry < entries; ++entry) {
              const float write = ring.writes.row(slot, head, entry)[row];
              recalled = decays[entry] * recalled + write * team.scratch[2 * entry];
              output = decays[entry] * output + write * team.scratch[2 * entry + 1];
            }
            const float write = gain * (a.value.row(token, head)[row] - decay * recalled);
            ring.writes.row(slot, head, entries).set(row, write);
            a.out.row(token, head).set(row, decay * output + write * team.scratch[2 * entries + 1]);
          }
          if (team.lane != 0) continue;
          decays.set(entries, decay);
          ring.count(slot, head, token - sequence.first) = entries + 1;
        }
      });
}

}  // namespace corex
