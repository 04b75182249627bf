// The tokens that min-p, top-k and top-p keep, in that order, once a shortlist holds the best.
#pragma once

#include "sampling/histogram.h"
#include "sampling/shortlist.h"

namespace corex {

struct DrawMemory {
  RowState row;
  WalkMemory walk;
  Shortlist list;
  Histogram histogram;
  uint32_t bundles[kMostListed];  // each the largest value that some groups reach
  uint32_t reached, reached_by_count;
  uint64_t of_warps[kMostWarps];
};

// Reads no logits and nothing of the scan's, so it may run beside that.
COREX_DEVICE void prepare_draw(const SampleArgs& a, const Crew& crew, DrawMemory& m, int row) {
  if (crew.lane == 0) m.row.read(a, row), m.walk.count = m.list.count = m.reached_by_count = 0;
  COREX_FOR_CREW(i, crew, kMostListed) m.bundles[i] = 0;
  sync_block();
}

class KeptInList {
 public:
  const bool is_greedy;
  Softmax softmax;
  Key floor = kBottom;  // the lowest key that is kept
  int listed = 0;  // unless it is zero, the kept tokens are among so many of the sorted shortlist

  // `distance` is from the largest value, in units of the temperature.
  COREX_DEVICE void drop_those_behind_by(float distance) {
    const float value = softmax.top - unfused_product(s.temperature, larger(distance, 0.0f));
    floor = larger(floor, lowest_key(rank_of(greater_of(-FLT_MAX, value))));
  }

  // The kept token with the largest `score(value, token)`, which is -inf if the value is.
  template <typename Score>
  COREX_DEVICE int best(Score score) const {
    return token_of(m.list.reduce<Largest>(crew, listed, floor, [&](float value, int token) {
      return key_of(rank_of(score(value, token)), token);
    }));
  }

  COREX_DEVICE uint64_t mass() const {
    return m.list.reduce<Sum>(crew, listed, floor,
                              [&](float value, int) -> uint64_t { return softmax.mass(value); });
  }

  // Below `floor` unless the token is kept.
  COREX_DEVICE Key key_of_token(int wanted) const {
    return m.list.reduce<Largest>(crew, listed, floor, [&](float value, int token) {
      return token == wanted ? key_of(rank_of(value), token) : 0;
    });
  }

 protected:
  COREX_DEVICE KeptInList(const SampleArgs& args, const Crew& crew, DrawMemory& memory)
      : is_greedy(!(memory.row.settings.temperature > 0)),
        softmax{0, Softmax::scale_for(memory.row.settings.temperature)},
        a(args),
        crew(crew),
        m(memory),
        s(memory.row.settings),
        count(is_greedy     ? 1
              : s.top_k > 0 ? smaller(s.top_k, args.tokens())
                            : args.tokens()) {}

  // Makes min-p's cut, and the others too if the best are listed. Returns whether all are made.
  COREX_DEVICE bool cut_below(Key top) {
    softmax.top = value_of(top);
    if (is_greedy) return floor = top, true;
    if (s.min_p > 0) drop_those_behind_by(-logf(s.min_p));
    if (!listed) return false;
    floor = larger(floor, m.list.sorted[listed - 1]);
    if (s.top_p < 1) floor = m.list.cut(crew, listed, softmax, share_of(mass()));
    return true;
  }

  COREX_DEVICE uint64_t share_of(uint64_t total) const {
    return larger<uint64_t>(ceil(static_cast<double>(total) * larger(s.top_p, 0.0f)), 1);
  }

  const SampleArgs& a;
  const Crew crew;
  DrawMemory& m;
  const Settings& s;
  const int count;  // that top-k keeps
};

}  // namespace corex
