// Passes over a scanned row, which skip the groups that cannot reach a floor.
#pragma once

#include "sampling/order.h"

namespace corex {

constexpr int kMostGroups = kMostTokens / kGroupTokens;

struct WalkMemory {
  uint32_t limits[kMostGroups];
  uint16_t groups[kMostGroups];
  uint32_t count;  // of those groups; zero between passes
};

template <typename Logits>
class Walk {
 public:
  COREX_DEVICE Walk(const SampleArgs& a, const RowState& row, WalkMemory& memory, int index)
      : row(row),
        m(memory),
        logits(a.logits.row(index)),
        edits(row.has_edits ? a.edits + int64_t{index} * a.groups() * kGroupWords : nullptr),
        groups(a.groups()),
        packs(a.packs()) {}

  // After all edits. Infinity becomes the largest float, and NaN stays.
  COREX_DEVICE Pack values_of(int pack) const {
    const Fetched fetched = fetch(pack);
    return clamped(with_marks(pack, unbanned(pack, fetched), marks_of(pack, fetched)));
  }

  // Calls `visit(pack, logits, marked)` with the marked logits not yet adjusted, unless there are
  // more than `most` groups. The block must sync before its next pass.
  template <typename Visit>
  COREX_DEVICE bool each_unadjusted(const Crew& crew, Key floor, int most, Visit visit) const {
    COREX_NO_UNROLL
    for (int group = crew.lane * crew.blocks + crew.block; group < groups;
         group += crew.width * crew.blocks) {
      if (m.limits[group] >= floor >> kTokenBits) m.groups[add_to(&m.count, 1)] = group;
    }
    sync_block();
    const int found = m.count, count = found > most ? 0 : found * kGroupPacks;
    const auto pack_of = [&](uint32_t i) -> int {
      return m.groups[i / kGroupPacks] * kGroupPacks + i % kGroupPacks;
    };
    Fetched next{};
    if (crew.lane < count) next = fetch(smaller(pack_of(crew.lane), packs - 1));
    COREX_FOR_CREW(i, crew, count) {
      const Fetched fetched = next;
      if (i + crew.width < count) next = fetch(smaller(pack_of(i + crew.width), packs - 1));
      const int pack = pack_of(i);
      if (pack < packs) visit(pack, unbanned(pack, fetched), marks_of(pack, fetched));
    }
    sync_block();
    if (crew.lane == 0) m.count = 0;
    return found <= most;
  }

  // Calls `visit(first token, values)` for the packs with a key from `low` to `high`. Their other
  // values are -inf, so that a visit needs no branch, behind which its eight parts would queue.
  template <typename Visit>
  COREX_DEVICE void each(const Crew& crew, Key low, Key high, Visit visit) const {
    const uint32_t least = low >> kTokenBits, most = high >> kTokenBits;
    const int last_of_least = token_of(low), first_of_most = token_of(high);
    each_unadjusted(crew, low, kMostGroups, [&](int pack, Pack values, uint32_t marked) {
      const int first = pack * kPack, last = first + kPack - 1;
      values = with_marks(pack, values, marked);
      if (m.limits[pack / kGroupPacks] == rank_of(FLT_MAX)) values = clamped(values);
      // At either end only some ids are in, and at most two packs have those and others.
      if (first <= last_of_least && last_of_least < last) {
        values = without(ties_with(least, values) & ~1u << (last_of_least - first), values);
      }
      if (first < first_of_most && first_of_most <= last) {
        values = without(ties_with(most, values) & ~(~0u << (first_of_most - first)), values);
      }
      const float from = value_of_rank(least + (first > last_of_least));
      const float to = value_of_rank(most - (last < first_of_most));
      COREX_FOR_ELEMENT(j) {
        values.at[j] = (values.at[j] >= from) & (values.at[j] <= to) ? values.at[j] : -INFINITY;
      }
      if (largest_of(values) > -INFINITY) visit(first, values);
    });
    sync_block();
  }

 private:
  struct Fetched {
    typename Logits::Raw raw;
    Edits edits;
  };

  COREX_DEVICE Fetched fetch(int pack) const {
    return {logits.fetch(pack), edits ? edits[pack >> 2] : Edits{}};
  }

  COREX_DEVICE Pack unbanned(int pack, const Fetched& fetched) const {
    return without(bits_of_pack(fetched.edits.banned, pack), logits.decode(fetched.raw));
  }

  COREX_DEVICE static uint32_t marks_of(int pack, const Fetched& fetched) {
    return bits_of_pack(fetched.edits.marked & ~fetched.edits.banned, pack);
  }

  COREX_DEVICE Pack with_marks(int pack, Pack values, uint32_t marked) const {
    COREX_NO_UNROLL
    for (; marked; marked &= marked - 1) {
      const int own = lowest_bit(marked);
      const float value = adjusted(row, pack * kPack + own, element_of(values, own));
      COREX_FOR_ELEMENT(j) values.at[j] = j == own ? value : values.at[j];
    }
    return values;
  }

  COREX_DEVICE static Pack clamped(Pack values) {
    COREX_FOR_ELEMENT(j) values.at[j] = smaller(values.at[j], FLT_MAX);
    return values;
  }

  COREX_DEVICE static uint32_t ties_with(uint32_t rank, const Pack& values) {
    return bits_where([&](int j) { return values.at[j] == value_of_rank(rank); });
  }

  const RowState& row;
  WalkMemory& m;
  const Logits logits;
  const Edits* edits;
  const int groups, packs;
};

}  // namespace corex
