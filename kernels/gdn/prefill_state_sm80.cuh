// Sixteen rows of a head's state, between a pool and a warp's registers.
#pragma once

#include "gdn/prefill_sm80.cuh"

namespace corex {

struct StateRows {
  const View& pool;
  int head, rows[2];  // the lane's upper and lower one

  __device__ __forceinline__ void load(Sums (&state)[kHeadTiles], int64_t slot) const {
    if (pool.dtype == DType::f32) {
      for_each_pair(state, slot, 4, [](float& low, float& high, char* at) {
        const float2 pair = *reinterpret_cast<float2*>(at);
        low = pair.x, high = pair.y;
      });
    } else {
      for_each_pair(state, slot, 2, [&](float& low, float& high, char* at) {
        const uint32_t pair = *reinterpret_cast<uint32_t*>(at);
        low = decode(pair & 0xffff, pool.dtype), high = decode(pair >> 16, pool.dtype);
      });
    }
  }

  __device__ __forceinline__ void store(Sums (&state)[kHeadTiles], int64_t slot) const {
    if (pool.dtype == DType::f32) {
      for_each_pair(state, slot, 4, [](float low, float high, char* at) {
        *reinterpret_cast<float2*>(at) = {low, high};
      });
    } else {
      for_each_pair(state, slot, 2, [&](float low, float high, char* at) {
        *reinterpret_cast<uint32_t*>(at) = encode_pair(low, high, pool.dtype);
      });
    }
  }

  // For a ring whose keys have 16 bits and aligned rows.
  template <DType kType>
  __device__ __forceinline__ void take_entries(Sums (&state)[kHeadTiles], const Ring& ring,
                                               const Sequence& sequence) const {
    const int held = ring.held(sequence, head);
    const auto floats = [](const Row& row, int i) {
      return *reinterpret_cast<float*>(row.data + i * row.stride * 4);
    };
    COREX_NO_UNROLL
    for (int entry = 0; entry < held; ++entry) {
      const Row write = ring.writes.row(sequence.slot, head, entry);
      const auto* key =
          reinterpret_cast<const uint32_t*>(ring.keys.row(sequence.slot, head, entry).data);
      const float decay = floats(ring.decays.row(sequence.slot, head), entry);
      const float writes[2] = {floats(write, rows[0]), floats(write, rows[1])};
      COREX_FOR(d, kHeadTiles) COREX_FOR(e, 8) {
        const uint32_t pair = key[(d * kTile + Sums::column(e / 4 * 4)) / 2];
        state[d][e] = decay * state[d][e] + writes[Sums::half(e)] * half_of<kType>(pair, e % 2);
      }
    }
  }

 private:
  // Calls `visit` with each pair of neighbours that the lane holds, and their address in a slot.
  template <typename Visit>
  __device__ __forceinline__ void for_each_pair(Sums (&state)[kHeadTiles], int64_t slot,
                                                int element_bytes, const Visit& visit) const {
    COREX_FOR(h, 2) {
      char* row = pool.row(slot, head, rows[h]).data;
      COREX_FOR(d, kHeadTiles) {
        COREX_FOR(n, 2) {
          const int e = 4 * n + 2 * h;
          visit(state[d][e], state[d][e + 1], row + (d * kTile + Sums::column(e)) * element_bytes);
        }
      }
    }
  }
};

}  // namespace corex
