// How a decode's results leave: as a part for the merge, or gated into the output.
#pragma once

#include "attention/decode_plan.cuh"
#include "attention/decode_products_sm80.cuh"

namespace corex::attention {

#if __CUDA_ARCH__ >= 800

template <typename S>
__device__ __forceinline__ void store(const Params& p, const DecodeJob<S::kKeys>& job,
                                      const Place& place, int rows, const Scorer<S>& scorer,
                                      const Summer<S>& summer, const Shared<S>& shared,
                                      float value_scale, bool is_faulty) {
  constexpr int kPairs = Summer<S>::kEights;
  auto& exchange = shared.exchange;
  const Sequence& sequence = job.sequence;
  // A row's parts lie side by side. The sequence's slots end where the next one's start.
  const int head_rows = p.decode_queries * p.group.value;
  const int first_slot = (sequence.index + job.first_share) * head_rows * p.kv_heads +
                         (place.kv_head * head_rows + place.first_row) * job.parts;
  const int part = place.share - job.first_share;
  const auto token_of = [&](int row) { return sequence.first_token + place.query(p, row); };

  if (scorer.key_group < 2) {
    const int row = opaque(scorer.row(scorer.key_group));
    const auto told = shared.totals[row][lane_index() % 4];
    RunningSoftmax softmax{scorer.key_group ? scorer.softmax[1].reference
                                            : scorer.softmax[0].reference};
    COREX_UNROLL
    for (float total : told.at) softmax.total += total;
    const auto [inverse, lse] = softmax.finish(is_faulty);
    if (row < rows && lane_index() % 4 == 0) {
      const int at = token_of(row) * p.heads + place.head(p, row);
      const Parts parts{first_slot + row * job.parts, job.parts};
      exchange.inverse[row] = inverse * value_scale;
      *(job.parts == 1 ? p.lse + at : p.part_lse + parts.first_slot + part) = lse;
      if (part == 0) p.parts[at] = parts;
    }
  }
  __syncthreads();

  const int own_row = opaque(lane_index() / 4);
  if (job.parts > 1) {
    COREX_UNROLL
    for (int i = 0; i < 2 * S::kRowTiles; ++i) {
      const int row = 8 * i + own_row;
      if (row >= rows) break;
      float* to = p.part_out + int64_t{first_slot + row * job.parts + part} * S::kSize;
      const float inverse = exchange.inverse[row];
      COREX_UNROLL
      for (int j = 0; j < kPairs; j += 2) {
        const float2 low = summer.pair(i, j, inverse), high = summer.pair(i, j + 1, inverse);
        if (kIsFp8<S::kCache>) {
          *reinterpret_cast<float4*>(to + summer.column(j)) = {low.x, low.y, high.x, high.y};
        } else {
          *reinterpret_cast<float2*>(to + summer.column(j)) = low;
          *reinterpret_cast<float2*>(to + summer.column(j + 1)) = high;
        }
      }
    }
    return;
  }
  uint32_t gates[2 * S::kRowTiles][kPairs] = {};
  COREX_UNROLL
  for (int i = 0; i < 2 * S::kRowTiles; ++i) {
    const int row = 8 * i + own_row;
    if (row >= rows || !p.gate.data) break;
    const char* gate = p.gate.at(0, place.head(p, row), token_of(row));
    COREX_UNROLL
    for (int j = 0; j < kPairs; ++j)
      gates[i][j] = *reinterpret_cast<const uint32_t*>(gate + 2 * summer.column(j));
  }
  COREX_UNROLL
  for (int i = 0; i < 2 * S::kRowTiles; ++i) {
    const int row = 8 * i + own_row;
    if (row >= rows) break;
    uint16_t* to = p.out + int64_t{token_of(row) * p.heads + place.head(p, row)} * S::kSize;
    COREX_UNROLL
    for (int j = 0; j < kPairs; ++j) {
      *reinterpret_cast<uint32_t*>(to + summer.column(j)) =
          gated(p, model_type<S::kCache>(p), summer.pair(i, j, exchange.inverse[row]), gates[i][j]);
    }
  }
}

#endif

}  // namespace corex::attention
