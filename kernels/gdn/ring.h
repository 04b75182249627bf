// The updates that a recurrent state has yet to take, so that it is written rarely. A head's true
// state is the stored S after, for each entry in turn:   S <- decay · S + write · key'
#pragma once

#include "gdn/delta_rule.h"

namespace corex {

// The portable kernels need this many floats of scratch for each entry.
constexpr int kRingPiece = 32;

struct Ring {
  View writes;  // (slots, Hv, L, Dv), fp32
  View keys;    // (slots, Hv, L, Dk), as the convolution gives them, and so exact in its format
  View decays;  // (slots, Hv, L), fp32
  View counts;  // (slots, Hv, S), int32: the entries in use after each token of the last step

  COREX_INLINE explicit operator bool() const { return static_cast<bool>(counts); }

  COREX_INLINE int32_t& count(int64_t slot, int64_t head, int64_t token) const {
    return reinterpret_cast<int32_t*>(
        counts.data)[slot * counts.stride[0] + head * counts.stride[1] + token * counts.stride[2]];
  }

  // The entries that stand. A GPU cannot refuse a bad count, but stays within the ring.
  COREX_INLINE int held(const Sequence& sequence, int64_t head) const {
    const int entries = count(sequence.slot, head, sequence.kept_drafts);
    return larger(smaller(entries, static_cast<int>(decays.size[2])), 0);
  }

  // If so, the state takes the entries before the step, which starts the ring anew.
  COREX_INLINE bool overflows(const Sequence& sequence, int held) const {
    return held + sequence.end - sequence.first > decays.size[2];
  }
};

struct SettleArgs {
  View state;  // (slots, Hv, Dv, Dk), fp32
  Ring ring;
  Sequences sequences;
  View checkpoint_slots{};  // (B), optional: their rings are emptied, and their states left alone
  bool only_overflowing = false;
};

// The states take their entries, which empties the rings.
void settle_rings(const SettleArgs& args, const Cpu& device);
void settle_rings(const SettleArgs& args, const Cuda& device);

// `gdn_recurrence` that adds an entry for each token, and leaves the state alone. No ring may
// overflow. `keys` are the recurrence's before they were scaled to length one.
void recur_in_rings(const RecurrenceArgs& args, const Ring& ring, const View& keys, const Cpu&);
void recur_in_rings(const RecurrenceArgs& args, const Ring& ring, const View& keys, const Cuda&);

}  // namespace corex
