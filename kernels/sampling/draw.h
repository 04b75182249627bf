// The second step of sample.h: draws a row's token, and judges the draft that follows the row.
#pragma once

#include "sampling/candidates.h"
#include "sampling/noise.h"

namespace corex {

// Reads only the op's inputs, so it may run beside the scan.
COREX_DEVICE void prepare_draw(const SampleArgs& a, const Crew& crew, DrawMemory& m, int row) {
  if (crew.lane == 0) m.row.read(a, row), m.top = m.floor = 0;
  COREX_FOR_CREW(i, crew, kMostListed) m.bundles[i] = 0;
  sync_block();
}

// `kIsShort` is as for Candidates.
template <typename Logits, bool kIsShort = false>
class Draw {
 public:
  COREX_DEVICE Draw(const SampleArgs& args, const Crew& crew, DrawMemory& memory, int row)
      : a(args),
        crew(crew),
        m(memory),
        row(memory.row),
        s(memory.row.settings),
        index(row),
        candidates(args, crew, memory, row),
        noise(s.seed_low, s.seed_high, memory.row.position),
        draft(next_draft()) {}

  // The short form returns false, having written nothing, if the row is not for it.
  COREX_DEVICE bool run() {
    if (kIsShort && (most_kept() > kMostListed || a.processed.data || draft_was_drawn()))
      return false;
    const Key floor = row.slot < 0 ? kNothing : keep();
    if (kIsShort && floor == kNothing) return false;
    // A row with no token left gives token 0.
    const Outcome outcome = floor == kNothing ? Outcome{0, false} : decide(floor);
    if (!kIsShort && a.processed.data) write_processed(floor);
    if (crew.lane == 0 && crew.block == 0) report(outcome);
    return true;
  }

 private:
  static constexpr Key kNothing = ~Key{0};  // a floor that no token reaches

  struct Outcome {
    int token;
    bool is_accepted;
  };

  // The distribution that the drafter drew from, in floats.
  struct Proposal {
    Row logits;
    Softmax softmax;
    float total;

    COREX_DEVICE float probability(int token) const {
      if (token >= logits.size || !(logits[token] > -INFINITY)) return 0;
      return softmax.weight(smaller(logits[token], FLT_MAX)) / total;
    }
  };

  COREX_DEVICE bool is_greedy() const { return !(s.temperature > 0); }

  COREX_DEVICE int most_kept() const {
    return is_greedy() ? 1 : s.top_k > 0 ? smaller(s.top_k, a.tokens()) : a.tokens();
  }

  COREX_DEVICE bool draft_was_drawn() const {
    return draft >= 0 && !is_greedy() && s.draft_temperature > 0 && a.draft_logits;
  }

  COREX_DEVICE int next_draft() const {
    if (row.slot < 0 || row.place + 1 >= smaller(row.places, a.sampled.width)) return -1;
    const int token = row.has_real_drafts() ? row.fed[row.place + 1] : -1;
    return is_below(token, a.tokens()) ? token : -1;
  }

  // The key of the largest value less `drop`, which is in units of the temperature.
  COREX_DEVICE Key floor_under_top(float drop) const {
    const float value = candidates.softmax.top - unfused_product(s.temperature, larger(drop, 0.0f));
    return lowest_key(rank_of(greater_of(-FLT_MAX, value)));
  }

  // A grammar may leave nothing but the stop tokens that a minimum length holds back.
  COREX_DEVICE void release_stops() const {
    const int stops = s.stops;
    sync_block();
    if (crew.lane == 0) m.row.settings.stops = 0;
    sync_block();
    COREX_FOR_CREW(i, crew, stops) {
      const int token = row.stops[i];
      if (!is_below(token, a.tokens())) continue;
      const uint32_t rank = candidates.key_of_token(token) >> kTokenBits;
      raise_to(&m.maxima[token / kGroupTokens], rank);
    }
    sync_block();
  }

  // The lowest key that min-p, top-k and top-p keep, in that order.
  COREX_DEVICE Key keep() {
    const int count = most_kept();
    const uint32_t lowest = rank_of(-FLT_MAX);
    const uint32_t* maxima = a.maxima + int64_t{index} * a.groups();
    for (int group = crew.lane; group < a.groups(); group += crew.width) {
      m.maxima[group] = maxima[group];
    }
    while (candidates.survey(count), m.top < lowest) {
      if (kIsShort || s.stops <= 0 || !s.stops_yield) return kNothing;
      release_stops();
    }
    candidates.softmax = {value_of_rank(m.top), Softmax::scale_for(s.temperature)};
    Key floor = lowest_key(larger(m.floor, lowest));
    if (!is_greedy() && s.min_p > 0) floor = larger(floor, floor_under_top(-logf(s.min_p)));
    const bool is_listed = count <= kMostListed && candidates.try_to_list(floor);
    if (kIsShort && !is_listed) return kNothing;
    if (is_greedy()) return floor;

    COREX_NO_UNROLL
    for (int by_mass = count == a.tokens(); by_mass <= int{s.top_p < 1}; ++by_mass) {
      uint64_t target = count;
      if (by_mass) {
        const uint64_t total = candidates.mass_from(floor);
        const uint64_t share = ceil(static_cast<double>(total) * larger(s.top_p, 0.0f));
        target = larger<uint64_t>(share, 1);
        // Tokens this light are out, since all of them together are less than top-p leaves out.
        const float light =
            static_cast<float>(total - target) / (2 * Softmax::kTopMass * a.tokens());
        if (!is_listed) floor = larger(floor, floor_under_top(-logf(light)));
      }
      floor = candidates.cut(floor, by_mass, target);
    }
    return floor;
  }

  COREX_DEVICE Proposal read_proposal() const {
    Proposal q{a.draft_logits.row(row.slot, row.place), {}, 0};
    q.logits.size = smaller<int64_t>(q.logits.size, a.tokens());
    const AnyLogits logits(q.logits);
    const auto each = [&](auto visit) {
      COREX_NO_UNROLL
      for (int pack = crew.block * crew.width + crew.lane; pack * kPack < q.logits.size;
           pack += crew.blocks * crew.width) {
        const Pack values = logits.fetch(pack);
        COREX_FOR_ELEMENT(j) visit(values.at[j]);
      }
    };
    float top = -INFINITY;
    each([&](float value) { top = greater_of(top, value); });
    q.softmax = {value_of_rank(crew.reduce<Largest>(rank_of(top), m.of_warps)),
                 Softmax::scale_for(s.draft_temperature)};
    uint64_t total = 0;
    each([&](float value) {
      if (value > -INFINITY) total += q.softmax.mass(smaller(value, FLT_MAX));
    });
    q.total = crew.reduce<Sum>(total, m.of_warps);
    return q;
  }

  // The kept token whose `logit`, with its noise, is largest.
  template <typename Logit>
  COREX_DEVICE int race(Key floor, Logit logit) const {
    return token_of(candidates.template reduce<Largest>(floor, [&](Key key) {
      const float score = is_greedy() ? 0.0f : logit(key) + noise.gumbel(token_of(key));
      return key_of(rank_of(score), token_of(key));
    }));
  }

  COREX_DEVICE Outcome decide(Key floor) const {
    const Softmax& softmax = candidates.softmax;
    const bool is_synthetic = draft >= 0 && row.place < a.rates.size;
    if (is_synthetic && noise.chance() < a.rates[row.place]) return {draft, true};

    if (!kIsShort && draft_was_drawn()) {
      const Proposal q = read_proposal();
      const float total = candidates.mass_from(floor);
      const auto p = [&](Key key) {
        return key < floor ? 0 : softmax.weight(value_of(key)) / total;
      };
      if (!is_synthetic &&
          p(candidates.key_of_token(draft)) > noise.chance() * q.probability(draft)) {
        return {draft, true};
      }
      const auto surplus = [&](Key key) {
        return logf(larger(p(key) - q.probability(token_of(key)), 0.0f));
      };
      return {race(floor, surplus), false};
    }

    // A draft that was not drawn at random is accepted if it is what the row gives anyway.
    const int refused = is_synthetic ? draft : -1;
    if (!is_synthetic && !is_greedy()) floor = larger(floor, floor_under_top(Noise::kSpan));
    const int token = race(floor, [&](Key key) {
      return token_of(key) == refused ? -INFINITY : softmax.exponent(value_of(key));
    });
    return {token, !is_synthetic && token == draft};
  }

  COREX_DEVICE void write_processed(Key floor) const {
    float* out = a.processed.row(index);
    const bool has_tokens = floor != kNothing;
    if (has_tokens && is_greedy()) floor = lowest_key(rank_of(-FLT_MAX));
    const float divisor = is_greedy() ? 1 : s.temperature;
    COREX_NO_UNROLL
    for (int pack = crew.block * crew.width + crew.lane; pack < a.packs();
         pack += crew.blocks * crew.width) {
      Pack values{};
      if (has_tokens) values = candidates.values_of(pack);
      COREX_FOR_ELEMENT(j) {
        const Key key = key_of(rank_of(greater_of(-INFINITY, values.at[j])), pack * kPack + j);
        values.at[j] = key >= floor ? value_of(key) / divisor : -INFINITY;
      }
      Row{reinterpret_cast<char*>(out), a.tokens(), 1, DType::f32}.store(pack * kPack, values);
    }
  }

  // The first row of a request that accepts no draft is its last, whichever ends first.
  COREX_DEVICE void report(const Outcome& outcome) const {
    a.row_tokens[index] = outcome.token;
    if (row.slot < 0) return;
    a.sampled.row(row.request)[row.place] = outcome.token;
    if (row.position + row.places - row.place < s.prefill_length) {
      return lower_to(&a.num_sampled[row.request], 0);
    }
    if (a.seen.data && row.has_penalties) {
      set_bits(&a.seen.row(row.slot)[outcome.token / 32], 1u << outcome.token % 32);
    }
    if (outcome.is_accepted) return;
    lower_to(&a.num_sampled[row.request], row.place + 1);
    raise_to(&a.num_rejected[row.request], row.places - row.place - 1);
  }

  const SampleArgs& a;
  const Crew crew;
  DrawMemory& m;
  const RowState& row;
  const Settings& s;
  const int index;
  Candidates<Logits, kIsShort> candidates;
  const Noise noise;
  const int draft;  // that the next row was fed, or -1
};

}  // namespace corex
