// A few of a row's tokens in shared memory. Once they are sorted, each warp can work on them alone.
#pragma once

#include "sampling/order.h"

namespace corex {

struct Shortlist {
  Key found[kMostListed], sorted[kMostListed];
  uint32_t count;  // which goes on past the end

  COREX_DEVICE void add(Key key) {
    const uint32_t place = add_to(&count, 1);
    if (place < kMostListed) found[place] = key;
  }

  // Adds the tokens of a pack that have a bit in `chosen`.
  COREX_DEVICE void add(int first, const Pack& values, uint32_t chosen) {
    COREX_NO_UNROLL
    for (; chosen; chosen &= chosen - 1) {
      const int j = lowest_bit(chosen);
      add(key_of(rank_of(element_of(values, j)), first + j));
    }
  }

  // Adds those that are not ruled out.
  COREX_DEVICE void add(int first, const Pack& values) {
    add(first, values, bits_where([&](int j) { return values.at[j] > -INFINITY; }));
  }

  COREX_DEVICE void sort(const Crew& crew, bool may_repeat = false) {
    crew.place_each(
        count, [&](int j, int i) { return found[j] + (may_repeat && j < i) > found[i]; },
        [&](int i, int place) { sorted[place] = found[i]; });
    sync_block();
  }

  // Reduces `term(value, token)` over those of the best `size` that reach `floor`.
  template <typename Reduction, typename Term>
  COREX_DEVICE uint64_t reduce(const Crew& crew, int size, Key floor, Term term) const {
    uint64_t result = 0;
    COREX_NO_UNROLL
    for (int i = crew.in_warp(); i < size; i += kWarpLanes) {
      const Key key = sorted[i];
      if (key >= floor) result = Reduction::of(result, term(value_of(key), token_of(key)));
    }
    return Reduction::in_warp(result);
  }

  // The key at which the mass of the best reaches `target`, which that of `size` of them does.
  COREX_DEVICE Key cut(const Crew& crew, int size, const Softmax& softmax, uint64_t target) const {
    uint64_t ahead = 0;
    int kept = 0;
    COREX_NO_UNROLL
    for (int first = 0; first < size && ahead < target; first += kWarpLanes) {
      const int i = first + crew.in_warp();
      uint64_t mass = i < size ? softmax.mass(value_of(sorted[i])) : 0;
      const uint64_t before = warp_scan(mass, crew.in_warp());
      kept += warp_sum(i < size && ahead + before < target);
      ahead += mass;
    }
    return sorted[kept - 1];
  }
};

}  // namespace corex
