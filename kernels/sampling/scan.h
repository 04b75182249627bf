// The first step of sample.h, on a part of a row: finds its edits, and its groups' largest values.
#pragma once

#include "sampling/row.h"

namespace corex {

constexpr int kMostPartGroups = 128;

struct ScanMemory {
  RowState row;
  Edits edits[kMostPartGroups * kGroupWords];
  uint32_t maxima[kMostPartGroups];
  uint16_t marked_packs[kMostPartGroups * kGroupPacks];
  uint32_t marked_count;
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
        first_token(first_group * kGroupTokens) {}

  template <typename Logits>
  COREX_DEVICE void run() const {
    if (crew.lane == 0) m.row.read(a, index), m.marked_count = 0;
    if (crew.lane == crew.width - 1 && first_group == 0 && index < a.slots.size) start_request();
    crew.sync();
    if (m.row.slot < 0) return;
    if (m.row.has_edits) find_edits();
    const Logits logits(a.logits.row(index));
    find_maxima(logits);
    crew.sync();
    if (m.marked_count > 0) add_marked(logits);
    uint32_t* maxima = a.maxima + int64_t{index} * a.groups() + first_group;
    COREX_FOR_CREW(group, crew, groups) maxima[group] = m.maxima[group];
  }

 private:
  // As if every draft were accepted. The draws take back the rest.
  COREX_DEVICE void start_request() const {
    const int places = a.starts[index + 1] - a.starts[index];
    a.num_sampled[index] = is_below(a.slots[index], a.settings.rows) && places > 0
                               ? smaller(places, a.sampled.width)
                               : 0;
    a.num_rejected[index] = 0;
    COREX_NO_UNROLL
    for (int place = 0; place < a.sampled.width; ++place) a.sampled.row(index)[place] = -1;
  }

  COREX_DEVICE bool holds(int token) const {
    return is_below(token, a.tokens()) && is_below(token - first_token, groups * kGroupTokens);
  }

  COREX_DEVICE void flag(uint32_t Edits::* plane, int token) const {
    if (holds(token)) set_bits(&(m.edits[(token - first_token) / 32].*plane), 1u << token % 32);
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
    COREX_FOR_CREW(i, crew, words) {
      const int word = first_word + i, left = a.tokens() - word * 32;
      uint32_t open = left >= 32 ? ~0u : left > 0 ? (1u << left) - 1 : 0, marked = 0;
      if (left > 0) {
        if (row.mask) open &= row.mask[word];
        if (row.prompt_bits) marked = row.prompt_bits[word];
        if (row.has_penalties && row.counts)
          marked |= a.seen.data ? a.seen.row(row.slot)[word] : ~0u;
      }
      if (s.allowed > 0) open &= m.edits[i].marked;
      m.edits[i] = {~open, marked};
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
    Edits* out = a.edits + int64_t{index} * a.groups() * kGroupWords + first_word;
    COREX_FOR_CREW(i, crew, words) {
      const Edits edits = {m.edits[i].banned, m.edits[i].marked & ~m.edits[i].banned};
      out[i] = edits;
      if (edits.marked == 0) continue;
      COREX_NO_UNROLL
      for (int pack = 4 * i; pack < 4 * i + 4; ++pack) {
        if (bits_of_pack(edits.marked, pack) == 0) continue;
        m.marked_packs[add_to(&m.marked_count, 1)] = pack;
        if (row.counts) fetch_early(row.counts + first_token + pack * kPack);
      }
    }
  }

  // Of the tokens without edits. A warp takes a group, and has the loads of several in flight.
  template <typename Logits>
  COREX_DEVICE void find_maxima(const Logits& logits) const {
    constexpr int kInFlight = sizeof(typename Logits::Raw) == sizeof(Words) ? 4 : 2;
    const int warps = crew.width / kWarpLanes, in_warp = crew.lane % kWarpLanes;
    const int first_pack = first_group * kGroupPacks;
    const int last = smaller(groups * kGroupPacks, a.packs() - first_pack) - 1;
    const bool has_edits = m.row.has_edits;
    COREX_NO_UNROLL
    for (int group = crew.lane / kWarpLanes; group < groups; group += warps * kInFlight) {
      float best[kInFlight];
      COREX_UNROLL
      for (int i = 0; i < kInFlight; ++i) best[i] = -INFINITY;
      COREX_NO_UNROLL
      for (int in_group = in_warp; in_group < kGroupPacks; in_group += kWarpLanes) {
        // To see the last pack again changes no maximum.
        const auto pack_of = [&](int i) {
          return smaller((group + i * warps) * kGroupPacks + in_group, last);
        };
        typename Logits::Raw raw[kInFlight];
        COREX_UNROLL
        for (int i = 0; i < kInFlight; ++i) raw[i] = logits.fetch(first_pack + pack_of(i));
        COREX_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          const Edits edits = has_edits ? m.edits[pack_of(i) >> 2] : Edits{};
          const uint32_t left_out = bits_of_pack(edits.banned | edits.marked, pack_of(i));
          best[i] = greater_of(best[i], largest_of(without(left_out, logits.decode(raw[i]))));
        }
      }
      COREX_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t rank = warp_max(rank_of(best[i]));
        if (in_warp == 0 && group + i * warps < groups) m.maxima[group + i * warps] = rank;
      }
    }
  }

  // They are few and far apart, so a list of them keeps a warp's lanes busy.
  template <typename Logits>
  COREX_DEVICE void add_marked(const Logits& logits) const {
    COREX_FOR_CREW(i, crew, static_cast<int>(m.marked_count)) {
      const int pack = m.marked_packs[i], in_row = first_group * kGroupPacks + pack;
      const Edits edits = m.edits[pack >> 2];
      const uint32_t marked = bits_of_pack(edits.marked & ~edits.banned, pack);
      const Pack values =
          adjusted(m.row, in_row * kPack, marked, logits.decode(logits.fetch(in_row)));
      raise_to(&m.maxima[pack / kGroupPacks], rank_of(largest_of(without(~marked, values))));
    }
    crew.sync();
  }

  const SampleArgs& a;
  const Crew crew;
  ScanMemory& m;
  const int index, first_group, groups, first_token;
};

}  // namespace corex
