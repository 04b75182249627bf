// One warp solves a chunk's system for one value head. A decay between two tokens is a quotient of
// their running decays, so it solves the system without any, and applies them to the results.
#pragma once

#include "gdn/prefill_gates_sm80.cuh"
#include "gdn/prefill_sm90.cuh"

namespace corex::warpgroups {

// The entries are about one at most, so they can use the format with more digits.
constexpr DType kFine = DType::f16;

// What a key head's value heads share. Keys and queries have length one here.
struct Overlaps {
  StoredTile keys[kLowerTiles];     // -k · k', below the diagonal
  StoredTile queries[kLowerTiles];  // q · k', on it and below
  float key_scales[kChunk], query_scales[kChunk];
};

#ifdef COREX_HAS_WGMMA

// Blocks of 8 × 8 in fp16 take one word of each lane.
__device__ __forceinline__ uint32_t flipped(uint32_t block) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(block));
  return block;
}

__device__ __forceinline__ uint32_t times(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ __forceinline__ uint32_t plus(uint32_t a, uint32_t b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// left · right', for two pairs of blocks.
__device__ __forceinline__ uint2 block_products(uint2 left, uint2 right) {
  float sums[4] = {};
  warp_product<kFine>(sums, {left.x, 0, 0, left.y}, right.x, right.y);
  return {encode_pair(sums[0], sums[1], kFine), encode_pair(sums[2], sums[3], kFine)};
}

// The entries of a block that join neighbouring diagonal blocks of this size; for 0, the diagonal.
__device__ __forceinline__ uint32_t joining(int size) {
  const auto joins = [&](int e) {
    const int apart = Sums::row(e) ^ Sums::column(e);
    return size ? apart / size == 1 : apart == 0;
  };
  return (joins(0) ? 0xffffu : 0u) | (joins(1) ? 0xffff0000u : 0u);
}

// The inverse of I - diag(beta) · lower. Each round joins the inverses of neighbouring blocks.
__device__ __forceinline__ Tile invert(const Tile& lower, const float* beta) {
  uint32_t rows[3];
  COREX_FOR(w, 3) {
    const float factor = beta[Sums::row(w ? 2 : 0)];
    rows[w] = times(lower.at[w == 2 ? 3 : w], encode_pair(factor, factor, kFine));
  }
  const uint2 columns{flipped(rows[0]), flipped(rows[2])};
  const uint32_t identity = encode_pair(1, 1, kFine) & joining(0);
  uint2 inverse{identity | rows[0] & joining(1), identity | rows[2] & joining(1)};
  COREX_FOR(round, 2) {
    const uint32_t mask = joining(2 << round);
    const uint2 partial = block_products(inverse, {columns.x & mask, columns.y & mask});
    const uint2 joined = block_products(partial, {flipped(inverse.x), flipped(inverse.y)});
    inverse = {plus(inverse.x, joined.x), plus(inverse.y, joined.y)};
  }
  const uint2 partial = block_products({inverse.y, 0}, {flipped(rows[1]), 0});
  return {{inverse.x, block_products({partial.x, 0}, {flipped(inverse.x), 0}).x, 0, inverse.y}};
}

__device__ __forceinline__ void write_factors(const Overlaps& overlaps, const Gates& gates,
                                              ChunkFactors& factors) {
  const int token = 2 * lane_index();
  const float decays[2] = {quick_exp2(gates.log_decay[token]),
                           quick_exp2(gates.log_decay[token + 1])};
  const auto scaled = [&](const float* scales, float by) {
    return float2{decays[0] * scales[token] * by, decays[1] * scales[token + 1] * by};
  };
  factors.recall.pair_from(token) = scaled(overlaps.key_scales, 1);
  factors.read.pair_from(token) = scaled(overlaps.query_scales, inverse_sqrt(kHeadSize));
  if (lane_index() == kLanes - 1) factors.carry = decays[1];
}

// A column of tiles, by substitution from the diagonal down. It is held transposed.
__device__ __forceinline__ void solve_column(const Overlaps& overlaps, const Gates& gates, int j,
                                             const Tile& inverse, const Tile (&pivots)[kChunkTiles],
                                             HeadChunk& chunk) {
  float kept[2];
  COREX_FOR(h, 2) {
    const int token = j * kTile + Sums::row(2 * h);
    kept[h] = gates.beta[token] * quick_exp2(gates.log_decay[kChunk - 1] - gates.log_decay[token]);
  }
  Sums read, since;
  COREX_FOR(e, 8) {
    read[e] = gates.beta[j * kTile + Sums::column(e)] * inverse_sqrt(kHeadSize);
    since[e] = gates.log_decay[j * kTile + Sums::column(e)];
  }
  Tile solved[kChunkTiles];
  COREX_FOR(below, kChunkTiles) {
    const int i = j + below;
    if (i >= kChunkTiles) break;
    Sums writes = {}, outputs = {};
    if (below == 0) {
      solved[0] = {{flipped(inverse.at[0]), 0, flipped(inverse.at[1]), flipped(inverse.at[3])}};
      COREX_FOR(e, 8) writes[e] = half_of<kFine>(solved[0].at[e / 2], e % 2);
    } else {
      Sums partial = {};
      COREX_FOR(m, below) {
        add_product<kFine>(partial, solved[m],
                           overlaps.keys[lower_index(i, j) + m].load<Side::right>());
      }
      add_product<kFine>(writes, rounded<kFine>(partial), pivots[below]);
      solved[below] = rounded<kFine>(writes);
    }
    COREX_FOR(m, below + 1) {
      add_product<kFine>(outputs, overlaps.queries[lower_index(i, j) + m].load<Side::left>(),
                         solved[m]);
    }
    COREX_FOR(e, 8) {
      writes[e] *= kept[Sums::half(e)] * overlaps.key_scales[i * kTile + Sums::column(e)];
      const float between = gates.log_decay[i * kTile + Sums::row(e)] - since[e];
      outputs[e] *= read[e] * quick_exp2(below ? between : fminf(between, 0));
    }
    const Tile turned = rounded<kType>(writes);
    chunk.triangles[kToWrites][first_of_column(j) + below].store(
        {{flipped(turned.at[0]), flipped(turned.at[2]), below ? flipped(turned.at[1]) : 0,
          flipped(turned.at[3])}});
    chunk.triangles[kToOutputs][first_of_column(j) + below].store(rounded<kType>(outputs));
  }
}

// Writes those columns of tiles whose bit is set.
__device__ __forceinline__ void solve(const Overlaps& overlaps, const Gates& gates, int columns,
                                      HeadChunk& chunk) {
  Tile inverses[kChunkTiles], pivots[kChunkTiles];
  COREX_FOR(i, kChunkTiles) {
    const float* beta = gates.beta + i * kTile;
    inverses[i] = invert(overlaps.keys[lower_index(i, i)].load<Side::right>(), beta);
    COREX_FOR(w, 4) {
      const int column = Sums::column(2 * w);
      pivots[i].at[w] =
          w == 2 ? 0 : times(inverses[i].at[w], encode_pair(beta[column], beta[column + 1], kFine));
    }
  }
  // The column's own inverse and pivot come first.
  COREX_NO_UNROLL
  for (int j = 0; columns >> j; ++j) {
    if (columns >> j & 1) solve_column(overlaps, gates, j, inverses[0], pivots, chunk);
    COREX_FOR(i, kChunkTiles - 1) inverses[i] = inverses[i + 1], pivots[i] = pivots[i + 1];
  }
}

#endif

}  // namespace corex::warpgroups
