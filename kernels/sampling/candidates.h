// The tokens of a scanned row, best first: walks those that reach a floor, and finds where top-k
// and top-p cut them off. Once few enough are left, they are a list in shared memory.
#pragma once

#include "sampling/row.h"

namespace corex {

// A token's place in the order: by value, and then the lower id first. No two are equal.
using Key = uint64_t;

COREX_DEVICE Key key_of(uint32_t rank, int token) {
  return Key{rank} << kTokenBits | (kMostTokens - 1 - token);
}
COREX_DEVICE Key lowest_key(uint32_t rank) { return Key{rank} << kTokenBits; }
COREX_DEVICE int token_of(Key key) { return ~key & (kMostTokens - 1); }
COREX_DEVICE float value_of(Key key) { return value_of_rank(key >> kTokenBits); }

// Probabilities up to a factor, as integers, whose sum is the same in any order.
struct Softmax {
  static constexpr float kTopMass = 0x1p40f;
  float top, scale;

  COREX_DEVICE static float scale_for(float temperature) {
    return smaller(1 / temperature, FLT_MAX);
  }
  COREX_DEVICE float exponent(float value) const { return unfused_product(value - top, scale); }
  COREX_DEVICE float weight(float value) const { return exponential(exponent(value)) * kTopMass; }
  COREX_DEVICE uint64_t mass(float value) const { return static_cast<uint64_t>(weight(value)); }
};

constexpr int kMostGroups = kMostTokens / kGroupTokens, kMostListed = 512;
constexpr int kBinBits = 10, kBins = 1 << kBinBits, kFan = 32;
static_assert(kFan * kFan == kBins);

struct DrawMemory {
  struct alignas(16) Entry {
    Key key;
    uint64_t amount;
  };

  RowState row;
  uint32_t maxima[kMostGroups];
  alignas(16) uint32_t bundles[kMostListed];  // each the largest of some groups
  uint16_t walked[kMostGroups];               // the groups of a walk
  uint32_t walked_count, listed_count, top, floor;
  Entry list[kMostListed];
  // A histogram. Shared memory adds only 32 bits at once, so a mass has two halves.
  uint32_t counts[kBins], low_masses[kBins], high_masses[kBins];
  uint64_t of_runs[kFan], of_bins[kFan], of_warps[kMostWarps];
  Key cut;
  uint64_t ahead;
  int chosen;
};

// If `kIsShort`, it serves only rows whose candidates fit the list, in a fraction of the code.
template <typename Logits, bool kIsShort>
class Candidates {
 public:
  Softmax softmax;

  COREX_DEVICE Candidates(const SampleArgs& args, const Crew& crew, DrawMemory& memory, int row)
      : a(args),
        crew(crew),
        m(memory),
        logits(args.logits.row(row)),
        edits(memory.row.has_edits ? args.edits + int64_t{row} * args.groups() * kGroupWords
                                   : nullptr) {}

  COREX_DEVICE Pack values_of(int pack) const { return finish(pack, fetch(pack)); }

  // -inf for a token that is ruled out.
  COREX_DEVICE Key key_of_token(int token) const {
    const float value = greater_of(-INFINITY, element_of(values_of(token / kPack), token % kPack));
    return key_of(rank_of(value), token);
  }

  // Sets m.top, and m.floor to a rank that at least `count` tokens reach, or leaves it at zero: the
  // largest values of `count` bundles are those of as many tokens. `m.bundles` starts as zeros.
  COREX_DEVICE void survey(int count) const {
    int bundles = kFan;
    while (count <= kMostListed && bundles < smaller(2 * count, kMostListed)) bundles *= 2;
    COREX_FOR_CREW(group, crew, a.groups())
      raise_to(&m.bundles[group & (bundles - 1)], m.maxima[group]);
    sync_block();
    COREX_FOR_CREW(i, crew, bundles) {
      const uint32_t own = m.bundles[i];
      int above = 0, reaching = 0;
      COREX_NO_UNROLL
      for (int first = 0; first < bundles; first += kPack) {
        COREX_FOR_ELEMENT(j) {
          above += m.bundles[first + j] > own, reaching += m.bundles[first + j] >= own;
        }
      }
      if (above == 0) raise_to(&m.top, own);
      if (above < count && reaching >= count) raise_to(&m.floor, own);
    }
    sync_block();
  }

  // Lists the tokens from `floor` up, if they fit. Each block does so for itself, and so all agree.
  COREX_DEVICE bool try_to_list(Key floor) {
    const int groups = find_groups(crew.alone(), floor);
    if (groups > kMostListed) return false;
    list(crew.alone(), groups, floor, ~Key{0});
    return is_listed = m.listed_count <= kMostListed;
  }

  // Reduces `term` of each key from `floor` up.
  template <typename Reduction, typename Term>
  COREX_DEVICE uint64_t reduce(Key floor, Term term) const {
    uint64_t result = 0;
    const auto take = [&](Key key) { result = Reduction::of(result, term(key)); };
    const bool is_alone = kIsShort || is_listed;
    if (is_alone) {
      COREX_FOR_CREW(i, crew, static_cast<int>(m.listed_count)) {
        if (m.list[i].key >= floor) take(m.list[i].key);
      }
    } else {
      walk<true>(find_groups(crew, floor), floor, ~Key{0}, take);
    }
    return (is_alone ? crew.alone() : crew).template reduce<Reduction>(result, m.of_warps);
  }

  COREX_DEVICE uint64_t mass_from(Key floor) const {
    return reduce<Sum>(floor, [&](Key key) { return softmax.mass(value_of(key)); });
  }

  // The token at which the count or mass of the best ones reaches `target`, or else `floor`.
  COREX_DEVICE Key cut(Key floor, bool by_mass, uint64_t target) const {
    if (!kIsShort && !is_listed) {
      Key low = floor, high = key_of(m.top, 0);
      uint32_t left;
      do {
        left = narrow(low, high, by_mass, target);
      } while (left > kMostListed);
      if (left == 0) return floor;
      list(crew, find_groups(crew, low), low, high);
    }
    const int count = m.listed_count;
    COREX_FOR_CREW(i, crew, count) {
      const Key key = m.list[i].key;
      m.list[i].amount = key < floor ? 0 : by_mass ? softmax.mass(value_of(key)) : 1;
    }
    if (crew.lane == 0) m.cut = floor;
    sync_block();
    COREX_FOR_CREW(i, crew, count) {
      const DrawMemory::Entry own = m.list[i];
      uint64_t ahead = 0;
      for (int j = 0; j < count; ++j) {
        const DrawMemory::Entry other = m.list[j];
        ahead += other.key > own.key ? other.amount : 0;
      }
      if (ahead < target && target <= ahead + own.amount) m.cut = own.key;
    }
    sync_block();
    const Key found = m.cut;
    sync_block();
    return found;
  }

 private:
  struct Fetched {
    typename Logits::Raw raw;
    Edits edits;
  };

  COREX_DEVICE Fetched fetch(int pack) const {
    return {logits.fetch(pack), edits ? edits[pack >> 2] : Edits{}};
  }

  COREX_DEVICE Pack finish(int pack, const Fetched& fetched) const {
    Pack values = logits.decode(fetched.raw);
    if (const uint32_t marked = bits_of_pack(fetched.edits.marked, pack)) {
      values = kIsShort ? adjusted(m.row, pack * kPack, marked, values)
                        : adjusted_out_of_line(m.row, pack * kPack, marked, values);
    }
    return without(bits_of_pack(fetched.edits.banned, pack), values);
  }

  // This block's share of the groups that reach `floor`. Also empties the list, if it is not kept.
  COREX_DEVICE int find_groups(const Crew& among, Key floor) const {
    sync_block();
    if (crew.lane == 0) m.walked_count = m.listed_count = 0;
    sync_block();
    COREX_NO_UNROLL
    for (int group = crew.lane * among.blocks + among.block; group < a.groups();
         group += crew.width * among.blocks) {
      if (m.maxima[group] >= floor >> kTokenBits) m.walked[add_to(&m.walked_count, 1)] = group;
    }
    sync_block();
    return m.walked_count;
  }

  // Visits the keys from `low` to `high` in the groups found, of which few are unless `kIsDense`.
  template <bool kIsDense, typename Visit>
  COREX_DEVICE void walk(int groups, Key low, Key high, Visit visit) const {
    const int count = groups * kGroupPacks, last = a.packs() - 1;
    const float least = value_of(low), most = high == ~Key{0} ? FLT_MAX : value_of(high);
    const auto pack_of = [&](int i) {
      return m.walked[i / kGroupPacks] * kGroupPacks + i % kGroupPacks;
    };
    Fetched next{};
    if (crew.lane < count) next = fetch(smaller(pack_of(crew.lane), last));
    COREX_FOR_CREW(i, crew, count) {
      const Fetched fetched = next;
      if (i + crew.width < count) next = fetch(smaller(pack_of(i + crew.width), last));
      const int pack = pack_of(i);
      if (pack > last) continue;
      const Pack values = finish(pack, fetched);
      const auto is_near = [&](float value) {
        return value >= least && smaller(value, FLT_MAX) <= most;
      };
      const auto offer = [&](int j, float value) {
        const Key key = key_of(rank_of(value), pack * kPack + j);
        if (key >= low && key <= high) visit(key);
      };
      if constexpr (kIsDense) {
        COREX_FOR_ELEMENT(j) {
          if (is_near(values.at[j])) offer(j, values.at[j]);
        }
      } else {
        uint32_t near = 0;
        COREX_FOR_ELEMENT(j) near |= is_near(values.at[j]) << j;
        COREX_NO_UNROLL
        for (; near; near &= near - 1)
          offer(lowest_bit(near), element_of(values, lowest_bit(near)));
      }
    }
  }

  // Every block of `among` ends up with the same list.
  COREX_DEVICE void list(const Crew& among, int groups, Key low, Key high) const {
    if (among.blocks > 1) among.sync();
    walk<false>(groups, low, high, [&](Key key) {
      const uint32_t place = add_to(among.in_block(0, &m.listed_count), 1);
      if (place < kMostListed) among.in_block(0, m.list)[place].key = key;
    });
    among.sync();
    if (among.blocks == 1) return;
    if (among.block > 0) {
      const int count = *among.in_block(0, &m.listed_count);
      COREX_FOR_CREW(i, crew, count) m.list[i].key = among.in_block(0, m.list)[i].key;
      if (crew.lane == 0) m.listed_count = count;
    }
    among.sync();
  }

  // Which of kFan amounts, each summed over the blocks, reaches `target`, which loses those before.
  // -1 if none does.
  template <typename AmountOf>
  COREX_DEVICE int choose(uint64_t& target, AmountOf amount_of) const {
    COREX_FOR_CREW(i, crew, kFan) {
      uint64_t amount = 0;
      for (int block = 0; block < crew.blocks; ++block) amount += amount_of(block, i);
      m.of_bins[i] = amount;
    }
    if (crew.lane == 0) m.chosen = -1, m.ahead = 0;
    sync_block();
    COREX_FOR_CREW(i, crew, kFan) {
      uint64_t ahead = 0;
      for (int j = 0; j < kFan; ++j) ahead += j < i ? m.of_bins[j] : 0;
      if (ahead < target && target <= ahead + m.of_bins[i]) m.chosen = i, m.ahead = ahead;
    }
    sync_block();
    const int chosen = m.chosen;
    target -= m.ahead;
    sync_block();
    return chosen;
  }

  // Cuts [low, high] into bins, and keeps the one in which `target` is reached. Returns the number
  // of its tokens, or zero if there is no such bin.
  COREX_DEVICE uint32_t narrow(Key& low, Key& high, bool by_mass, uint64_t& target) const {
    int shift = 0;
    while ((high - low) >> shift >= kBins) ++shift;
    COREX_FOR_CREW(bin, crew, kBins) m.counts[bin] = m.low_masses[bin] = m.high_masses[bin] = 0;
    walk<true>(find_groups(crew, low), low, high, [&](Key key) {
      const int bin = (high - key) >> shift;
      add_to(&m.counts[bin], 1);
      if (!by_mass) return;
      const uint64_t mass = softmax.mass(value_of(key));
      const uint32_t carried = (mass + add_to(&m.low_masses[bin], mass)) >> 32;
      if (carried) add_to(&m.high_masses[bin], carried);
    });
    sync_block();
    const auto amount_in = [&](const DrawMemory& of, int bin) -> uint64_t {
      return by_mass ? uint64_t{of.high_masses[bin]} << 32 | of.low_masses[bin] : of.counts[bin];
    };
    COREX_FOR_CREW(run, crew, kFan) {
      uint64_t amount = 0;
      // Each lane starts at a bank of its own.
      for (int j = 0; j < kFan; ++j) amount += amount_in(m, run * kFan + (run + j) % kFan);
      m.of_runs[run] = amount;
    }
    crew.sync();
    uint32_t left = 0;
    const int run =
        choose(target, [&](int block, int i) { return crew.in_block(block, &m)->of_runs[i]; });
    if (run >= 0) {
      const int bin = run * kFan + choose(target, [&](int block, int i) {
                        return amount_in(*crew.in_block(block, &m), run * kFan + i);
                      });
      if (crew.lane % kWarpLanes < crew.blocks) {
        left = crew.in_block(crew.lane % kWarpLanes, &m)->counts[bin];
      }
      left = Sum::in_warp(left);
      high -= Key(bin) << shift;
      low = high - smaller(high - low, (Key{1} << shift) - 1);
    }
    crew.sync();
    return left;
  }

  const SampleArgs& a;
  const Crew crew;
  DrawMemory& m;
  const Logits logits;
  const Edits* edits;
  bool is_listed = false;
};

}  // namespace corex
