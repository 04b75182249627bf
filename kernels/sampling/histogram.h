// Closes in on the token at which the count or mass of a row's best tokens reaches a target.
#pragma once

#include "sampling/walk.h"

namespace corex {

// The keys among which that token is, and how much of the target they must make up.
struct Span {
  Key low, high;
  uint64_t target;
  uint32_t tokens;  // zero if the row falls short of the target
};

class Histogram {
 public:
  // Cuts the span into bins, and returns the one that has the token.
  template <typename Logits>
  COREX_DEVICE Span narrow(const Crew& crew, const Walk<Logits>& walk, Span span,
                           const Softmax& softmax, bool by_mass) {
    int shift = 0;
    while ((span.high - span.low) >> shift >= kBins) ++shift;
    // A key's distance from the top needs only 32 bits: wide bins ignore ids, and start at id 0.
    const bool has_ids = shift < kTokenBits;
    const uint32_t top = span.high >> kTokenBits, of_rank = has_ids ? kMostTokens : 1;
    const uint32_t of_id = has_ids, down = has_ids ? shift : shift - kTokenBits;
    const uint32_t of_mass = by_mass ? ~0u : 0;
    COREX_FOR_CREW(bin, crew, kBins) counts[bin] = low_masses[bin] = high_masses[bin] = 0;
    walk.each(crew, span.low, span.high, [&](int first, const Pack& values) {
      uint32_t bins[kPack], masses[kPack], sums[kPack] = {};
      COREX_FOR_ELEMENT(j) {
        const uint32_t ranks = top - raw_rank_of(values.at[j]),
                       ids = first + j - token_of(span.high);
        bins[j] = (ranks * of_rank + ids * of_id) >> down;
        masses[j] = softmax.mass(values.at[j]) & of_mass;
      }
      COREX_FOR_ELEMENT(j) {
        if (values.at[j] == -INFINITY) continue;
        add_to(&counts[bins[j]], 1);
        if (by_mass) sums[j] = add_to(&low_masses[bins[j]], masses[j]);
      }
      COREX_FOR_ELEMENT(j) {
        if (sums[j] + masses[j] < masses[j]) add_to(&high_masses[bins[j]], 1);
      }
    });
    COREX_FOR_CREW(run, crew, kFan) {
      uint64_t amount = 0;
      // Each lane starts at a bank of its own.
      for (int j = 0; j < kFan; ++j)
        amount += amount_in(run * kFan + ((run + j) & (kFan - 1)), by_mass);
      of_runs[run] = amount;
    }
    crew.sync();
    span.tokens = 0;
    const int run =
        choose(crew, span.target, [](const Histogram& of, int i) { return of.of_runs[i]; });
    if (run < kFan) {
      const int bin = run * kFan + choose(crew, span.target, [&](const Histogram& of, int i) {
                        return of.amount_in(run * kFan + i, by_mass);
                      });
      const int block = crew.in_warp();
      span.tokens = warp_sum(block < crew.blocks ? crew.in_block(block, this)->counts[bin] : 0);
      span.high -= Key(bin) << shift;
      span.low = span.high - smaller(span.high - span.low, (Key{1} << shift) - 1);
    }
    crew.sync();
    return span;
  }

 private:
  static constexpr int kFan = 32, kBins = kFan * kFan;

  COREX_DEVICE uint64_t amount_in(int bin, bool by_mass) const {
    return by_mass ? uint64_t{high_masses[bin]} << 32 | low_masses[bin] : counts[bin];
  }

  // How many of kFan amounts, each summed over the blocks, stay short of `target`. It loses those.
  template <typename AmountOf>
  COREX_DEVICE int choose(const Crew& crew, uint64_t& target, AmountOf amount_of) {
    COREX_FOR_CREW(i, crew, kFan) {
      uint64_t amount = 0;
      COREX_UNROLL
      for (int block = 0; block < kMostBlocks; ++block) {
        if (block < crew.blocks) amount += amount_of(*crew.in_block(block, this), i);
      }
      merged[i] = amount;
    }
    sync_block();
    uint64_t ahead = 0, passed = 0;
    int count = 0;
    COREX_UNROLL
    for (int first = 0; first < kFan; first += kWarpLanes) {
      const int i = first + crew.in_warp();
      const uint64_t own = i < kFan ? merged[i] : 0;
      uint64_t total = own;
      const bool is_short = ahead + warp_scan(total, crew.in_warp()) + own < target && i < kFan;
      count += warp_sum(is_short);
      passed += Sum::in_warp(is_short ? own : 0);
      ahead += total;
    }
    target -= passed;
    sync_block();
    return count;
  }

  // Shared memory adds only 32 bits at once, so a mass has two halves.
  uint32_t counts[kBins], low_masses[kBins], high_masses[kBins];
  uint64_t of_runs[kFan], merged[kFan];
};

}  // namespace corex
