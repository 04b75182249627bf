// One row of logits: whose it is, and its values after masks, bias and penalties.
#pragma once

#include <float.h>

#include "common/search.h"
#include "sampling/crew.h"
#include "sampling/sample.h"

namespace corex {

// With NaN for `value`, gives `best`.
COREX_DEVICE float greater_of(float best, float value) {
#ifdef __CUDA_ARCH__
  return fmaxf(best, value);
#else
  return value > best ? value : best;
#endif
}

// Sorts like `value`, which is no NaN. Both zeros have one rank.
COREX_DEVICE uint32_t raw_rank_of(float value) {
  const uint32_t bits = to_bits(value);
  return bits >> 31 ? -bits : bits | 0x80000000;
}

// Infinity counts as the largest float.
COREX_DEVICE uint32_t rank_of(float value) { return raw_rank_of(smaller(value, FLT_MAX)); }

COREX_DEVICE float value_of_rank(uint32_t rank) {
  return from_bits(rank >> 31 ? rank ^ 0x80000000 : -rank);
}

COREX_DEVICE bool is_below(int32_t index, int32_t end) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(end);
}

// The tokens that a request feeds in this step: its last one, and then its drafts.
struct StepTokens {
  Integers ids, indices;
  int first_row;

  COREX_DEVICE int operator[](int place) const {
    const int index = indices[first_row + place];
    return is_below(index, ids.size) ? ids[index] : -1;
  }
};

// As if every draft were accepted. The draws take back the rest.
COREX_DEVICE void start_request(const SampleArgs& a, int request) {
  const int places = a.starts[request + 1] - a.starts[request];
  const bool has_slot = is_below(a.slots[request], a.settings.rows);
  const int count = has_slot ? larger(smaller(places, a.sampled.width), 0) : 0;
  a.num_sampled[request] = count, a.num_rejected[request] = 0;
  // If `starts` is wrong, no row may fill a place that counts.
  COREX_NO_UNROLL
  for (int place = 0; place < a.sampled.width; ++place) {
    a.sampled.row(request)[place] = place < count ? 0 : -1;
  }
}

// Lives in shared memory, where one lane writes it.
struct RowState {
  Settings settings;  // with the lists' lengths cut to their tables'
  int request, slot;  // the slot is -1 for a row that belongs to no request
  int place, places;  // among the request's rows
  int position, first_token;
  int drafts;  // that lie before this row
  StepTokens fed;
  const int32_t *counts, *bias_ids, *stops;
  const uint32_t *prompt_bits, *mask;
  const float* bias;
  float inverse_repetition;
  bool has_penalties, has_edits;
  bool may_rise;  // a marked token's value

  // The drafts of a step that starts inside the prefill only fill places.
  COREX_DEVICE bool has_real_drafts() const { return position - place >= settings.prefill_length; }

  COREX_DEVICE void read(const SampleArgs& a, int row) {
    const int requests = a.slots.size;
    // Most often all requests have as many rows.
    int b = static_cast<uint32_t>(row) / static_cast<uint32_t>(a.rows() / requests);
    b = smaller(b, requests - 1);
    int first = a.starts[b], end = a.starts[b + 1], own = a.slots[b];
    const int index = a.indices[row], mask_row = a.mask_rows.data ? a.mask_rows[row] : row;
    if (row < first || row >= end) {
      b = run_holding(row, requests, [&](int64_t i) { return a.starts[i]; });
      first = a.starts[b], end = a.starts[b + 1], own = a.slots[b];
    }
    const bool is_owned = is_below(own, a.settings.rows) && first >= 0 && row < end &&
                          end <= a.rows() && is_below(row - first, a.sampled.width);
    const int safe = is_owned ? own : 0;
    Settings s = *reinterpret_cast<const Settings*>(a.settings.row(safe));
    const int at = is_below(index, a.positions.size) ? a.positions[index] : 0;

    s.allowed = smaller(s.allowed, a.allowed.width);
    s.biased = smaller(s.biased, a.bias_ids.width);
    s.stops = at + 1 < s.min_length ? smaller(s.stops, a.stops.width) : 0;
    s.bad_words = smaller(s.bad_words, a.word_starts.width - 1);
    if (a.most_offered > 0 && !(s.top_k > 0 && s.top_k < a.most_offered)) s.top_k = a.most_offered;
    // These two cuts depend on the other parts' tokens.
    if (a.offered.data) s.top_p = 1, s.min_p = 0;
    settings = s;
    request = b, slot = is_owned ? own : -1, place = row - first, places = end - first;
    position = at, first_token = a.first_token;
    drafts = has_real_drafts() ? place : 0;
    fed = {a.token_ids, a.indices, first};
    counts = a.counts.row(safe),
    prompt_bits = s.repetition != 1 ? a.prompt_bits.row(safe) : nullptr;
    bias_ids = a.bias_ids.row(safe), bias = a.bias.row(safe), stops = a.stops.row(safe);
    mask = is_below(mask_row, a.bitmask.rows) ? a.bitmask.row(mask_row) : nullptr;
    inverse_repetition = 1 / s.repetition;
    has_penalties = s.repetition != 1 || s.frequency != 0 || s.presence != 0;
    may_rise = s.biased > 0 || !(s.repetition >= 1 && s.frequency >= 0 && s.presence >= 0);
    has_edits =
        has_penalties || mask || s.allowed > 0 || s.biased > 0 || s.stops > 0 || s.bad_words > 0;
  }
};

// A token's logit after its bias, the minimum length and the penalties.
COREX_DEVICE float adjusted(const RowState& row, int column, float value) {
  const int token = row.first_token + column;
  const Settings& s = row.settings;
  int count = row.has_penalties && row.counts ? row.counts[token] : 0;
  const bool is_in_prompt = row.prompt_bits && row.prompt_bits[token >> 5] >> (token & 31) & 1;
  if (s.biased > 0) {
    const int i = run_holding(token, s.biased, [&](int64_t i) { return row.bias_ids[i]; });
    if (row.bias_ids[i] == token) value += row.bias[i];
  }
  COREX_NO_UNROLL
  for (int i = 0; i < s.stops; ++i) value = row.stops[i] == token ? -INFINITY : value;
  if (!row.has_penalties) return value;
  int drafted = 0;
  COREX_NO_UNROLL
  for (int place = 1; place <= row.drafts; ++place) drafted += row.fed[place] == token;
  count += drafted;
  if (count > 0 || is_in_prompt) {
    value = unfused_product(value, value > 0 ? row.inverse_repetition : s.repetition);
  }
  return count > 0 ? value - unfused_product(s.frequency, count) - s.presence : value;
}

// A pack's eight bits of the word that holds it.
COREX_DEVICE uint32_t bits_of_pack(uint32_t word, int pack) {
  return word >> (pack & 3) * kPack & 0xff;
}

template <typename Holds>
COREX_DEVICE uint32_t bits_where(Holds holds) {
  uint32_t bits = 0;
  COREX_FOR_ELEMENT(j) bits |= uint32_t{holds(j)} << j;
  return bits;
}

COREX_DEVICE Pack without(uint32_t bits, Pack values) {
  if (bits == 0) return values;
  COREX_FOR_ELEMENT(j) values.at[j] = bits >> j & 1 ? -INFINITY : values.at[j];
  return values;
}

COREX_DEVICE float largest_of(const Pack& values) {
  float best = -INFINITY;
  COREX_FOR_ELEMENT(j) best = greater_of(best, values.at[j]);
  return best;
}

// Indexing by a variable would move the pack out of its registers.
COREX_DEVICE float element_of(const Pack& values, int index) {
  float value = values.at[0];
  COREX_FOR_ELEMENT(j) value = j == index ? values.at[j] : value;
  return value;
}

// Reads logits of any dtype and stride. Past their end lies -inf.
struct AnyLogits {
  using Raw = Pack;
  Row row;

  COREX_DEVICE explicit AnyLogits(const Row& logits) : row(logits) {}
  COREX_DEVICE Raw fetch(int pack) const {
    Pack values = row.load(pack * kPack);
    COREX_FOR_ELEMENT(j) values.at[j] = pack * kPack + j < row.size ? values.at[j] : -INFINITY;
    return values;
  }
  COREX_DEVICE Pack decode(const Raw& raw) const { return raw; }
};

}  // namespace corex
