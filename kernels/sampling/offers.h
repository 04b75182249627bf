// A vocabulary in parts. A row's best k tokens are among the best k of their own parts, so each
// part offers those, as (value after all edits, id), and the draw needs nothing else of it.
#pragma once

#include "sampling/candidates.h"

namespace corex {

// Takes the place of the draw, on a scanned part.
template <typename Logits>
class Offer {
 public:
  COREX_DEVICE Offer(const SampleArgs& args, const Crew& crew, DrawMemory& memory, int row)
      : a(args), crew(crew), m(memory), out(args.offered.row(row)), kept(args, crew, memory, row) {}

  COREX_DEVICE void run() {
    const int stops = m.row.settings.stops;
    if (m.row.slot >= 0 && kept.find()) kept.list_the_kept();
    // Stop tokens yield only if no part has another token, so their ids go as complements.
    const bool has_yielded = m.row.settings.stops != stops;
    COREX_FOR_CREW(i, crew, crew.block == 0 ? a.most_offered : 0) {
      const Key key = i < kept.listed ? m.list.sorted[i] : 0;
      const int token = a.first_token + token_of(key);
      out[2 * i] = key < kBottom ? -INFINITY : value_of(key);
      out[2 * i + 1] = key < kBottom ? 0 : has_yielded ? ~token : token;
    }
  }

 private:
  const SampleArgs& a;
  const Crew crew;
  DrawMemory& m;
  float* const out;
  Candidates<Logits> kept;
};

// The tokens that a row keeps of all parts' offers.
class Offered : public KeptInList {
 public:
  static constexpr bool kHasRow = false;

  COREX_DEVICE Offered(const SampleArgs& args, const Crew& crew, DrawMemory& memory, int row)
      : KeptInList(args, crew, memory), index(row) {}

  // Returns false if the row has no token.
  COREX_DEVICE bool find() {
    if (!list_offers(false) && !list_offers(true)) return false;
    m.list.sort(crew, true);
    listed = smaller(static_cast<int>(m.list.count), count);
    return cut_below(m.list.sorted[0]);
  }

 private:
  // Returns whether there are any.
  COREX_DEVICE bool list_offers(bool have_yielded) const {
    COREX_FOR_CREW(i, crew, static_cast<int>(a.offers.size[0]) * a.most_offered) {
      const Row offer = a.offers.row(i / a.most_offered, index, i % a.most_offered);
      const float value = offer[0], id = have_yielded ? -1 - offer[1] : offer[1];
      if (value > -INFINITY && id >= 0 && id < a.tokens()) {
        m.list.add(key_of(rank_of(value), static_cast<int>(id)));
      }
    }
    sync_block();
    if (m.list.count > 0) return true;
    sync_block();
    return false;
  }

  const int index;
};

}  // namespace corex
