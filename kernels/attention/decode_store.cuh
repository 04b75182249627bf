// How a decode's results leave: as a part for the merge, or gated into the output.
#pragma once

#include "attention/decode_block.cuh"

namespace corex::attention {

#if __CUDA_ARCH__ >= 800

// A lane has kPairs pairs of neighbouring columns in each of kOwnRows rows, which ascend.
template <typename S, typename Products>
__device__ __forceinline__ void store(const Params& p, const DecodeJob<S::kKeys>& job,
                                      const Place& place, int rows, Products& products,
                                      const Shared<S>& shared, float value_scale, bool is_faulty) {
  constexpr int kOwnRows = Products::kOwnRows, kPairs = Products::kPairs;
  const Sequence& sequence = job.sequence;
  // A row's parts lie side by side. The sequence's slots end where the next one's start.
  const int head_rows = p.decode_queries * p.group.value;
  const int first_slot = (sequence.index + job.first_share) * head_rows * p.kv_heads +
                         (place.kv_head * head_rows + place.first_row) * job.parts;
  const int part = place.share - job.first_share;
  const auto token_of = [&](int row) { return sequence.first_token + place.query(p, row); };

  products.finish(shared, is_faulty, [&](int row, RunningSoftmax::Result result) {
    if (row >= rows) return;
    const int at = token_of(row) * p.heads + place.head(p, row);
    const Parts parts{first_slot + row * job.parts, job.parts};
    shared.exchange.inverse[row] = result.inverse * value_scale;
    *(job.parts == 1 ? p.lse + at : p.part_lse + parts.first_slot + part) = result.lse;
    if (part == 0) p.parts[at] = parts;
  });
  __syncthreads();

  const int own_row = opaque(products.first_row());
  const auto pair = [&](int i, int j, float inverse) {
    const float2 sums = products.pair(i, j);
    return float2{sums.x * inverse, sums.y * inverse};
  };
  if (job.parts > 1) {
    COREX_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = own_row + products.row_offset(i);
      if (row >= rows) break;
      float* to = p.part_out + int64_t{first_slot + row * job.parts + part} * S::kSize;
      const float inverse = shared.exchange.inverse[row];
      COREX_UNROLL
      for (int j = 0; j < kPairs; j += 2) {
        const float2 low = pair(i, j, inverse), high = pair(i, j + 1, inverse);
        if (Products::kPairsAdjoin) {
          *reinterpret_cast<float4*>(to + products.column(j)) = {low.x, low.y, high.x, high.y};
        } else {
          *reinterpret_cast<float2*>(to + products.column(j)) = low;
          *reinterpret_cast<float2*>(to + products.column(j + 1)) = high;
        }
      }
    }
    return;
  }
  // Whole rows pass through the queries' place, so that a warp gates and stores them as one line.
  constexpr int kLanes = S::kSize / kPack, kAtOnce = kDecodeThreads / kLanes,
                kTurns = S::kRows / kAtOnce;
  const int piece = lane_index() % kLanes, first_row = opaque(threadIdx.x / kLanes);
  Words gates[kTurns] = {};
  COREX_UNROLL
  for (int i = 0; i < kTurns; ++i) {
    if (const int row = first_row + i * kAtOnce; row < rows && p.gate.data)
      gates[i] =
          reinterpret_cast<const Words*>(p.gate.at(0, place.head(p, row), token_of(row)))[piece];
  }
  with_model_type<S::kCache>(p, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    COREX_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = own_row + products.row_offset(i);
      const float inverse = shared.exchange.inverse[row];
      COREX_UNROLL
      for (int j = 0; j < kPairs; ++j) {
        const float2 own = pair(i, j, inverse);
        const unsigned column = products.column(j);
        store_shared(shared.queries.at(row, column / kPack) + column % kPack * 2,
                     encode_pair(own.x, own.y, kType));
      }
    }
    __syncthreads();
    COREX_UNROLL
    for (int i = 0; i < kTurns; ++i) {
      const int row = first_row + i * kAtOnce;
      if (row >= rows) break;
      Words words = load_shared<Words>(shared.queries.at(row, piece));
      if (p.gate.data) words = times_sigmoid(kType, words, gates[i]);
      uint16_t* to = p.out + int64_t{token_of(row) * p.heads + place.head(p, row)} * S::kSize;
      reinterpret_cast<Words*>(to)[piece] = words;
    }
  });
  __syncthreads();
}

#endif

}  // namespace corex::attention
