// The second step of sample.h: draws a row's token, and judges the draft that follows the row.
#pragma once

#include "sampling/candidates.h"
#include "sampling/noise.h"

namespace corex {

// `Kept` finds the tokens that are left after the cuts.
template <typename Kept>
class Draw {
 public:
  COREX_DEVICE Draw(const SampleArgs& args, const Crew& crew, DrawMemory& memory, int row)
      : a(args),
        crew(crew),
        m(memory),
        row(memory.row),
        s(memory.row.settings),
        index(row),
        kept(args, crew, memory, row),
        noise(s.seed_low, s.seed_high, memory.row.position),
        draft(next_draft()) {}

  COREX_DEVICE void run() {
    const bool has_tokens = row.slot >= 0 && kept.find();
    if constexpr (Kept::kHasRow) {
      if (a.processed.data) write_processed(has_tokens);
    }
    if (kept.listed && !draft_was_drawn() && crew.lane >= kWarpLanes) return;
    // A row with no token left gives token 0.
    const Outcome outcome = has_tokens ? decide() : Outcome{0, false};
    if (crew.lane == 0 && crew.block == 0) report(outcome);
  }

 private:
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

  COREX_DEVICE bool draft_was_drawn() const {
    return draft >= 0 && !kept.is_greedy && s.draft_temperature > 0 && a.draft_logits;
  }

  COREX_DEVICE int next_draft() const {
    if (row.slot < 0 || row.place + 1 >= smaller(row.places, a.sampled.width)) return -1;
    const int token = row.has_real_drafts() ? row.fed[row.place + 1] : -1;
    return is_below(token, a.tokens()) ? token : -1;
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
    float top = -FLT_MAX;
    each([&](float value) { top = greater_of(top, value); });
    q.softmax = {value_of_rank(crew.reduce<Largest>(rank_of(top), m.of_warps)),
                 Softmax::scale_for(s.draft_temperature)};
    uint64_t total = 0;
    each([&](float value) {
      total += q.softmax.mass(smaller(greater_of(-INFINITY, value), FLT_MAX));
    });
    q.total = crew.reduce<Sum>(total, m.of_warps);
    return q;
  }

  // The kept token whose `logit(value, token)`, with its noise, is largest.
  template <typename Logit>
  COREX_DEVICE int race(Logit logit) const {
    return kept.best(
        [&](float value, int token) { return logit(value, token) + noise.gumbel(token); });
  }

  // For a token that wins only if no other can.
  COREX_DEVICE static float last_resort(float value) { return smaller(value, -FLT_MAX); }

  // Accepts the draft with probability p / q, or else draws from what p has more than q.
  COREX_DEVICE Outcome weigh_draft(bool may_accept) const {
    const Proposal q = read_proposal();
    const float total = kept.mass();
    const auto p = [&](float value) { return kept.softmax.weight(value) / total; };
    const Key own = kept.key_of_token(draft);
    if (may_accept && own >= kept.floor && p(value_of(own)) > noise.chance() * q.probability(draft))
      return {draft, true};
    const auto surplus = [&](float value, int token) {
      return greater_of(last_resort(value), logf(p(value) - q.probability(token)));
    };
    return {race(surplus), false};
  }

  COREX_DEVICE Outcome decide() {
    const bool is_synthetic = draft >= 0 && row.place < a.rates.size;
    if (is_synthetic && noise.chance() < a.rates[row.place]) return {draft, true};
    if (draft_was_drawn()) return weigh_draft(!is_synthetic);
    // Any other draft is accepted if it is what the row gives anyway.
    int token = token_of(kept.floor);
    if (!kept.is_greedy) {
      const int refused = is_synthetic ? draft : -1;
      if (!is_synthetic && !kept.listed) kept.drop_those_behind_by(Noise::kSpan);
      token = race([&](float value, int token) {
        return token == refused ? last_resort(value) : kept.softmax.exponent(value);
      });
    }
    return {token, !is_synthetic && token == draft};
  }

  COREX_DEVICE void write_processed(bool has_tokens) const {
    const Row out{reinterpret_cast<char*>(a.processed.row(index)), a.tokens(), 1, DType::f32};
    const Key floor = !has_tokens ? kCeiling : kept.is_greedy ? kBottom : kept.floor;
    const float divisor = kept.is_greedy ? 1 : s.temperature;
    COREX_NO_UNROLL
    for (int pack = crew.block * crew.width + crew.lane; pack < a.packs();
         pack += crew.blocks * crew.width) {
      Pack values{};
      if (has_tokens) values = kept.walk.values_of(pack);
      COREX_FOR_ELEMENT(j) {
        const Key key = key_of(rank_of(greater_of(-INFINITY, values.at[j])), pack * kPack + j);
        values.at[j] = key >= floor ? values.at[j] / divisor : -INFINITY;
      }
      out.store(pack * kPack, values);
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
  Kept kept;
  const Noise noise;
  const int draft;  // that the next row was fed, or -1
};

}  // namespace corex
