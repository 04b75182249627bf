// Which tokens of a batch belong to which sequence, and where each sequence keeps its state.
#pragma once

#include "common/device.h"
#include "common/search.h"

namespace corex {

// The tokens that the chunked kernels take at a time. Checkpoints lie between chunks.
constexpr int kChunk = 64;

struct Sequence {
  int64_t first, end;  // tokens
  int64_t slot;
  bool has_state;  // if not, the slot's contents are ignored
  bool is_live;
  // The output of a sequence that is not live, whose state is left alone: zero for padding, and
  // NaN for a bad slot or checkpoint, which a GPU cannot report without being waited for.
  float filler;
  // The state after this many tokens also goes to this slot. Zero tokens: there is no checkpoint.
  int64_t checkpoint_offset = 0, checkpoint_slot = -1;
  int64_t kept_drafts = 0;  // of the last step; they say where the states to start from lie
};

struct Sequences {
  int64_t count, tokens, pool_size;
  View slots{};            // (B). Absent: sequence b has slot b
  View starts{};           // (B + 1), ascending. Absent: sequence b is token b
  View has_state{};        // (B), boolean. Absent: all have
  int64_t null_slot = -1;  // marks padding, as any negative slot does
  View checkpoint_offsets{}, checkpoint_slots{};  // (B), optional
  // Token by token, with the state rounded to its format in between, so that cuts change no bit.
  bool stepwise = false;
  // (B), optional. Sequences are then a token and its drafts, `most_tokens` in all at most, and the
  // last step had accepted[b] tokens that stand.
  View accepted{};
  int64_t most_tokens = 1;
  // (B, most_tokens), optional, with `accepted` and `stepwise`: the state after token t goes to
  // draft_slots[b, t]. `slots` is the first column.
  View draft_slots{};

  COREX_INLINE bool is_padding(int64_t slot) const { return slot < 0 || slot == null_slot; }

  COREX_INLINE Sequence operator[](int64_t b) const {
    Sequence sequence;
    sequence.first = starts ? starts.row().integer(b) : b;
    sequence.end = starts ? starts.row().integer(b + 1) : b + 1;
    sequence.slot = slots ? slots.row().integer(b) : b;
    sequence.has_state = !has_state || has_state.row().integer(b);
    if (sequence.first < 0 || sequence.end > tokens) sequence.first = sequence.end = 0;
    sequence.is_live =
        !is_padding(sequence.slot) && sequence.slot < pool_size && sequence.first < sequence.end;
    sequence.filler = is_padding(sequence.slot) ? 0.0f : not_a_number();
    if (checkpoint_slots) {
      const int64_t offset = checkpoint_offsets.row().integer(b);
      sequence.checkpoint_slot = checkpoint_slots.row().integer(b);
      if (offset != 0 && !is_padding(sequence.checkpoint_slot)) {
        sequence.checkpoint_offset = offset;
        sequence.is_live &= offset > 0 && offset % kChunk == 0 &&
                            offset < sequence.end - sequence.first &&
                            sequence.checkpoint_slot < pool_size;
      }
    }
    if (accepted) {
      sequence.kept_drafts = larger<int64_t>(accepted.row().integer(b), 1) - 1;
      sequence.is_live &= sequence.end - sequence.first <= most_tokens &&
                          sequence.kept_drafts < most_tokens &&
                          !is_padding(slot_before(b, sequence));
      COREX_NO_UNROLL
      for (int64_t t = 0; t < draft_slots.size[1]; ++t)
        sequence.is_live &= draft_slots.row(b).integer(t) < pool_size;
    }
    return sequence;
  }

  // Where the recurrent state of sequence b comes from.
  COREX_INLINE int64_t slot_before(int64_t b, const Sequence& sequence) const {
    return draft_slots ? draft_slots.row(b).integer(sequence.kept_drafts) : sequence.slot;
  }

  // Where it goes after `token`. A padding slot: nowhere.
  COREX_INLINE int64_t slot_after(int64_t b, const Sequence& sequence, int64_t token) const {
    if (draft_slots) return draft_slots.row(b).integer(token - sequence.first);
    if (token + 1 == sequence.end) return sequence.slot;
    return token + 1 - sequence.first == sequence.checkpoint_offset ? sequence.checkpoint_slot : -1;
  }

  // Tokens before the first sequence or after the last are padding.
  COREX_INLINE Sequence holding(int64_t token) const {
    if (!starts) return (*this)[token];
    if (count == 0 || token < starts.row().integer(0) || token >= starts.row().integer(count)) {
      return {token, token + 1, -1, false, false, 0.0f};
    }
    return (*this)[run_holding(token, count, [&](int64_t b) { return starts.row().integer(b); })];
  }
};

}  // namespace corex
