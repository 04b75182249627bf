// The first step of sample.h, on a part of a row: finds its edits, and its groups' bounds.
#pragma once

#include "sampling/row.h"

namespace corex {

constexpr int kMostPartGroups = 128;

struct ScanMemory {
  RowState row;
  Edits edits[kMostPartGroups * kGroupWords];
};

class Scan {
 public:
  COREX_DEVICE Scan(const SampleArgs& args, const Crew& crew, ScanMemory& memory, int row, int part,
                    int part_groups)
      : a(args),
        crew(crew),
        m(memory),
        index(row),
        first_group(part * part_groups),
        groups(smaller(part_groups, args.groups() - first_group)),
        first_token(args.first_token + first_group * kGroupTokens) {}

  // Reads no logits, and writes only shared memory.
  COREX_DEVICE void prepare() const {
    if (crew.lane == 0) m.row.read(a, index);
    crew.sync();
    if (m.row.slot >= 0 && m.row.has_edits) find_edits();
  }

  template <typename Logits, int kInFlight>
  COREX_DEVICE void run() const {
    if (m.row.slot >= 0) {
      find_bounds<kInFlight>(Logits(a.logits.row(index)));
      Edits* out = a.edits + (int64_t{index} * a.groups() + first_group) * kGroupWords;
      COREX_FOR_CREW(i, crew, m.row.has_edits ? groups * kGroupWords : 0) out[i] = m.edits[i];
    }
    // The last part is the shortest.
    const bool is_last = crew.lane == crew.width - 1 && first_group + groups == a.groups();
    if (is_last && a.sampled.data && index < a.slots.size) start_request(a, index);
  }

 private:
  COREX_DEVICE bool holds(int token) const {
    return is_below(token, a.first_token + a.tokens()) &&
           is_below(token - first_token, groups * kGroupTokens);
  }

  COREX_DEVICE void flag(uint32_t Edits::* plane, int token) const {
    if (holds(token)) set_bits(&(m.edits[(token - first_token) >> 5].*plane), 1u << (token & 31));
  }

  // Whether the output so far, with the drafts before this row, ends with these tokens.
  COREX_DEVICE bool ends_with(const int32_t* tokens, int count) const {
    const RowState& row = m.row;
    if (count > row.position + 1 - row.settings.prompt_length) return false;
    COREX_NO_UNROLL
    for (int back = 0; back < count; ++back) {
      const int position = row.position - back;
      int token = -1;
      if (back < row.drafts) {
        token = row.fed[row.place - back];
      } else if (back >= row.place && is_below(position, a.history.width)) {
        token = a.history.row(row.slot)[position];
      }
      if (token != tokens[count - 1 - back]) return false;
    }
    return true;
  }

  COREX_DEVICE void find_edits() const {
    const RowState& row = m.row;
    const Settings& s = row.settings;
    const int words = groups * kGroupWords, first_word = first_group * kGroupWords;
    const int draft = crew.lane < row.drafts ? row.fed[1 + crew.lane] : -1;
    if (s.allowed > 0) {
      // Until the next loop, the marks are the allowed tokens.
      COREX_FOR_CREW(i, crew, words) m.edits[i].marked = 0;
      crew.sync();
      COREX_FOR_CREW(i, crew, s.allowed) flag(&Edits::marked, a.allowed.row(row.slot)[i]);
      crew.sync();
    }
    const uint32_t *mask = row.mask, *prompt = row.prompt_bits;
    const uint32_t* seen = row.has_penalties ? a.seen.row(row.slot) : nullptr;
    const int last_word = (a.tokens() - 1) / 32;
    constexpr int kAtOnce = 4;
    COREX_NO_UNROLL
    for (int first = crew.lane; first < words; first += kAtOnce * crew.width) {
      Edits found[kAtOnce];
      COREX_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const int word =
            a.first_token / 32 +
            smaller(first_word + smaller(first + j * crew.width, words - 1), last_word);
        found[j] = {mask ? ~mask[word] : 0, (prompt ? prompt[word] : 0) | (seen ? seen[word] : 0)};
      }
      COREX_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const int i = first + j * crew.width, left = a.tokens() - (first_word + i) * 32;
        if (i >= words) continue;
        if (left < 32) found[j].banned |= ~0u << larger(left, 0);
        if (s.allowed > 0) found[j].banned |= ~m.edits[i].marked;
        m.edits[i] = found[j];
      }
    }
    crew.sync();
    flag(&Edits::marked, draft);
    COREX_FOR_CREW(i, crew, row.drafts - crew.width) {
      flag(&Edits::marked, row.fed[1 + crew.width + i]);
    }
    COREX_FOR_CREW(i, crew, s.biased) flag(&Edits::marked, row.bias_ids[i]);
    COREX_FOR_CREW(i, crew, s.stops) flag(&Edits::marked, row.stops[i]);
    COREX_FOR_CREW(i, crew, s.bad_words) {
      const int32_t *starts = a.word_starts.row(row.slot), *tokens = a.word_tokens.row(row.slot);
      const int start = starts[i], end = starts[i + 1];
      if (start < 0 || end <= start || end > a.word_tokens.width) continue;
      const int last = tokens[end - 1];
      if (holds(last) && (end - start == 1 || ends_with(tokens + start, end - start - 1))) {
        flag(&Edits::banned, last);
      }
    }
    crew.sync();
  }

  // Raises `reached` and `limit` to those of a pack.
  COREX_DEVICE void bound_pack(int pack, Pack values, float& reached, float& limit) const {
    const Edits edits = m.edits[pack >> 2];
    const uint32_t banned = bits_of_pack(edits.banned, pack);
    const uint32_t marked = bits_of_pack(edits.marked, pack) & ~banned;
    values = without(banned, values);
    float largest = largest_of(values);
    limit = greater_of(limit, marked && m.row.may_rise ? FLT_MAX : largest);
    if (marked) largest = largest_of(without(marked, values));
    reached = greater_of(reached, largest);
  }

  // A warp takes a group, and has the loads of several in flight.
  template <int kInFlight, typename Logits>
  COREX_DEVICE void find_bounds(const Logits& logits) const {
    const int warps = crew.width / kWarpLanes, first_pack = first_group * kGroupPacks;
    const int last = smaller(groups * kGroupPacks, a.packs() - first_pack) - 1;
    const bool has_edits = m.row.has_edits;
    Bounds* bounds = a.bounds + int64_t{index} * a.groups() + first_group;
    COREX_NO_UNROLL
    for (int group = crew.lane / kWarpLanes; group < groups; group += warps * kInFlight) {
      float reached[kInFlight], limit[kInFlight];
      COREX_UNROLL
      for (int i = 0; i < kInFlight; ++i) reached[i] = limit[i] = -INFINITY;
      COREX_UNROLL
      for (int first = 0; first < kGroupPacks; first += kWarpLanes) {
        // To see a group's last pack again changes no bound.
        const int in_group = smaller(first + crew.in_warp(), kGroupPacks - 1);
        const auto pack_of = [&](int i) {
          return smaller((group + i * warps) * kGroupPacks + in_group, last);
        };
        typename Logits::Raw raw[kInFlight];
        COREX_UNROLL
        for (int i = 0; i < kInFlight; ++i) raw[i] = logits.fetch(first_pack + pack_of(i));
        COREX_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          const Pack values = logits.decode(raw[i]);
          if (has_edits) {
            bound_pack(pack_of(i), values, reached[i], limit[i]);
          } else {
            reached[i] = limit[i] = greater_of(limit[i], largest_of(values));
          }
        }
      }
      COREX_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const Bounds found = {warp_max(rank_of(reached[i])), warp_max(rank_of(limit[i]))};
        if (crew.in_warp() == 0 && group + i * warps < groups) bounds[group + i * warps] = found;
      }
    }
  }

  const SampleArgs& a;
  const Crew crew;
  ScanMemory& m;
  const int index, first_group, groups, first_token;
};

}  // namespace corex
