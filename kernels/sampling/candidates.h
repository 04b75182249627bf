// The tokens that a scanned row keeps: on a shortlist if they are few, or else by passes over it.
#pragma once

#include "sampling/kept.h"

namespace corex {

template <typename Logits>
class Candidates : public KeptInList {
 public:
  static constexpr bool kHasRow = true;
  const Walk<Logits> walk;

  COREX_DEVICE Candidates(const SampleArgs& args, const Crew& crew, DrawMemory& memory, int row)
      : KeptInList(args, crew, memory),
        walk(args, memory.row, memory.walk, row),
        bounds(args.bounds + int64_t{row} * args.groups()) {}

  // Returns false if the row has no token.
  COREX_DEVICE bool find() {
    survey();
    floor = larger(lowest_key(m.reached_by_count), kBottom);
    if (count <= kMostListed) list_the_best();
    const Key top = listed ? m.list.sorted[0] : find_top();
    if (top < kBottom) return false;
    if (cut_below(top)) return true;
    COREX_NO_UNROLL
    for (int by_mass = count == a.tokens(); by_mass <= int{s.top_p < 1}; ++by_mass) {
      uint64_t target = count;
      if (by_mass) {
        const uint64_t total = mass();
        target = share_of(total);
        // Tokens this light are out, since all of them together are less than top-p leaves out.
        const float light = static_cast<float>(total - target) / (4 * a.tokens());
        drop_those_behind_by(-logf(light / Softmax::kTopMass));
      }
      cut_by_histograms(by_mass, target);
    }
    return true;
  }

  // For at most kMostListed kept tokens. Each block does so for itself.
  COREX_DEVICE void list_the_kept() {
    if (listed) return;
    if (crew.lane == 0) m.list.count = 0;
    walk.each(crew.alone(), floor, kCeiling,
              [&](int first, const Pack& values) { m.list.add(first, values); });
    m.list.sort(crew);
    listed = m.list.count;
  }

  template <typename Score>
  COREX_DEVICE int best(Score score) const {
    return listed ? KeptInList::best(score) : token_of(best_in_row(floor, score));
  }

  COREX_DEVICE uint64_t mass() const {
    if (listed) return KeptInList::mass();
    uint64_t total = 0;
    walk.each(crew, floor, kCeiling, [&](int, const Pack& values) {
      COREX_FOR_ELEMENT(j) total += softmax.mass(values.at[j]);
    });
    return crew.reduce<Sum>(total, m.of_warps);
  }

  COREX_DEVICE Key key_of_token(int token) const {
    if (listed) return KeptInList::key_of_token(token);
    const float value = element_of(walk.values_of(token / kPack), token % kPack);
    return key_of(rank_of(greater_of(-INFINITY, value)), token);
  }

 private:
  template <typename Score>
  COREX_DEVICE Key best_in_row(Key from, Score score) const {
    Key best = 0;
    walk.each(crew, from, kCeiling, [&](int first, Pack values) {
      COREX_FOR_ELEMENT(j) values.at[j] = score(values.at[j], first + j);
      const float largest = largest_of(values);
      int own = 0;
      COREX_FOR_ELEMENT(j) own = values.at[kPack - 1 - j] == largest ? kPack - 1 - j : own;
      best = larger(best, key_of(rank_of(largest), first + own));
    });
    return crew.reduce<Largest>(best, m.of_warps);
  }

  // Finds a value that one token reaches and, for a small count, one that so many do: the largest
  // values of different bundles are those of different tokens.
  COREX_DEVICE void survey() const {
    constexpr int kAtOnce = 2, kFewestBundles = 32;
    int bundles = kFewestBundles;
    while (count <= kMostListed && bundles < smaller(2 * count, kMostListed)) bundles *= 2;
    COREX_NO_UNROLL
    for (int first = crew.lane; first < a.groups(); first += kAtOnce * crew.width) {
      Bounds found[kAtOnce];
      COREX_UNROLL
      for (int j = 0; j < kAtOnce; ++j)
        found[j] = bounds[smaller(first + j * crew.width, a.groups() - 1)];
      COREX_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const int group = first + j * crew.width;
        if (group >= a.groups()) continue;
        m.walk.limits[group] = found[j].limit;
        raise_to(&m.bundles[group & (bundles - 1)], found[j].reached);
      }
    }
    sync_block();
    crew.place_each(
        bundles, [&](int j, int i) { return m.bundles[j] + (j < i) > m.bundles[i]; },
        [&](int i, int place) {
          if (place == 0) m.reached = m.bundles[i];
          if (place == count - 1) m.reached_by_count = m.bundles[i];
        });
    sync_block();
  }

  // Each block does so for itself, and so all agree on whether the list holds them.
  COREX_DEVICE void list_the_best() {
    const float least = value_of(floor);
    const bool may_rise = m.row.may_rise;
    const auto offer = [&](int pack, const Pack& logits, uint32_t marked) {
      uint32_t chosen = bits_where([&](int j) { return logits.at[j] >= least; });
      if (may_rise) chosen |= marked & bits_where([&](int j) { return logits.at[j] > -INFINITY; });
      m.list.add(pack * kPack, logits, chosen);
    };
    const bool is_whole = walk.each_unadjusted(crew.alone(), floor, kMostListed, offer);
    const int found = m.list.count;
    if (!is_whole || found == 0 || found > kMostListed) return sync_block();
    if (m.row.has_edits) {
      COREX_FOR_CREW(i, crew, found) {
        const int token = token_of(m.list.found[i]);
        const float value = adjusted(m.row, token, value_of(m.list.found[i]));
        m.list.found[i] = key_of(rank_of(greater_of(-INFINITY, value)), token);
      }
      sync_block();
    }
    m.list.sort(crew);
    listed = m.list.sorted[0] < kBottom ? 0 : smaller(found, count);
  }

  // A key of the largest value, and if the row is greedy, that of its token.
  COREX_DEVICE Key find_top() const {
    if (!m.row.has_edits && !is_greedy) return key_of(m.reached, 0);
    for (;;) {
      const Key from = larger(lowest_key(m.reached), kBottom);
      const Key top = best_in_row(from, [](float value, int) { return value; });
      if (top >= kBottom || s.stops <= 0 || !s.stops_yield) return top;
      // A grammar has left nothing but the stop tokens that a minimum length holds back.
      sync_block();
      if (crew.lane == 0) m.row.settings.stops = 0;
      sync_block();
    }
  }

  COREX_DEVICE void cut_by_histograms(bool by_mass, uint64_t target) {
    Span span{floor, key_of(rank_of(softmax.top), 0), target, 0};
    do {
      span = m.histogram.narrow(crew, walk, span, softmax, by_mass);
    } while (span.tokens > kMostListed);
    if (span.tokens == 0) return;

    Shortlist& first_list = *crew.in_block(0, &m.list);
    if (crew.lane == 0) m.list.count = crew.block == 0 ? 0 : span.tokens;
    crew.sync();
    walk.each(crew, span.low, span.high,
              [&](int first, const Pack& values) { first_list.add(first, values); });
    crew.sync();
    COREX_FOR_CREW(i, crew, crew.block == 0 ? 0 : static_cast<int>(span.tokens)) {
      m.list.found[i] = first_list.found[i];
    }
    crew.sync();
    m.list.sort(crew);
    floor = by_mass ? m.list.cut(crew, span.tokens, softmax, span.target)
                    : m.list.sorted[span.target - 1];
  }

  const Bounds* bounds;
};

}  // namespace corex
