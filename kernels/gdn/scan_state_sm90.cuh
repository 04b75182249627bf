// The warpgroup of Hopper's scan that keeps the state.
#pragma once

#include "gdn/prefill_state_sm80.cuh"
#include "gdn/scan_block_sm90.cuh"

namespace corex::warpgroups {

#ifdef COREX_HAS_WGMMA

// A column of PlainTiles. Without a swizzle, the strides lead to the next eight columns and rows.
__device__ __forceinline__ SharedOperand column_of(const Stage& stage, Triangle triangle, int j) {
  SharedOperand column(shared_address(stage.triangles[triangle][j]), sizeof(PlainTile) / 4);
  column.bits = column.bits & UINT32_MAX | uint64_t{sizeof(PlainTile) / 2 / 16} << 32;
  return column;
}

template <int kCount>
__device__ __forceinline__ void round_into(Tile (&tiles)[kCount], const Sums (&sums)[kCount]) {
  COREX_FOR(i, kCount) {
    tiles[i] = rounded<kType>(sums[i]);
    COREX_FOR(w, 4) asm volatile("" : "+r"(tiles[i].at[w])::"memory");
  }
}

// Everything here is transposed: rows are the state's, and columns are tokens or key elements.
// Three products depend on each other, and those for the outputs fill the gaps between them.
__device__ __forceinline__ void advance(const Args& a, const Work& work, ScanMemory& shared,
                                        int warp, Cursor& cursor) {
  const Sequence& sequence = work.sequence;
  const int first_row = own_half() * kRows + warp * kTile;
  const StateRows rows{
      a.prefill.state, own_head(), {first_row + Sums::row(0), first_row + Sums::row(2)}};
  using Reader = TileReader<Side::left, true>;
  const int own_piece = swizzled(Reader::row(), 2 * warp + Reader::piece());
  Sums state[kHeadTiles] = {}, outputs[kChunkTiles] = {};
  const auto share_outputs = [&](int chunk) {
    COREX_FOR(j, kChunkTiles) {
      const Tile tile = rounded<kType>(outputs[j]);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                       shared_address(shared.outputs[chunk & 1] + own_piece + j * kTile * 128)),
                   "r"(tile.at[0]), "r"(tile.at[1]), "r"(tile.at[2]), "r"(tile.at[3])
                   : "memory");
    }
  };
  const bool has_state = uniform(sequence.has_state);
  if (has_state) {
    rows.load(state, sequence.slot);
    if (a.unsettled) rows.take_entries<kType>(state, a.unsettled, sequence);
  }
  const int checkpoint =
      uniform(sequence.checkpoint_offset ? sequence.checkpoint_offset / kChunk : -1);
  Tile old[kHeadTiles];
  round_into(old, state);
  cursor.filled(shared).wait(cursor.parity);

  COREX_NO_UNROLL
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const Stage& stage = shared.stages[cursor.index];
    const SharedOperand keys(shared_address(stage.panels.keys));
    const SharedOperand queries(shared_address(stage.panels.queries));
    Sums sums[kChunkTiles];
    pin(flat(outputs));
    begin_products();
    COREX_FOR(d, kHeadTiles) {
      group_product<kType, kChunk>(flat(sums), old[d].at, channels_of(keys, d), d > 0);
    }
    close_product_group();
    wait_for_product_groups<1>();  // passes at once, but ptxas would put a full wait here
    pin(flat(outputs));
    if (chunk > 0) share_outputs(chunk - 1);
    work.meet(chunk);
    Tile values[kChunkTiles];
    Sums recall[kChunkTiles], read[kChunkTiles];
    COREX_FOR(j, kChunkTiles) {
      values[j] = Reader::load(shared.values[chunk & 1] + own_piece + j * kTile * 128);
    }
    const float carry = stage.factors.carry;
    COREX_FOR(j, kChunkTiles) recall[j] = stage.factors.recall.of_tile(j);
    if (chunk == checkpoint) rows.store(state, sequence.checkpoint_slot);
    // Without a branch around it, ptxas would move this between the products.
    if (chunk > 0 || has_state) {
      COREX_FOR(d, kHeadTiles) COREX_FOR(e, 8) state[d][e] *= carry;
      pin(flat(state));
    }

    wait_for_product_groups<0>();
    pin(flat(sums));
    COREX_FOR(j, kChunkTiles) read[j] = stage.factors.read.of_tile(j);
    COREX_FOR(j, kChunkTiles) COREX_FOR(e, 8) {
      sums[j][e] = half_of<kType>(values[j].at[e / 2], e % 2) - recall[j][e] * sums[j][e];
    }
    Tile errors[kChunkTiles], writes[kChunkTiles];
    round_into(errors, sums);
    cursor.step();
    begin_products();
    COREX_FOR(j, kChunkTiles) {
      group_product<kType, kChunk>(flat(sums), errors[j].at, column_of(stage, kToWrites, j), j > 0);
    }
    close_product_group();
    COREX_FOR(d, kHeadTiles) {
      group_product<kType, kChunk>(flat(outputs), old[d].at, channels_of(queries, d), d > 0);
    }
    close_product_group();

    wait_for_product_groups<1>();
    pin(flat(sums));
    round_into(writes, sums);
    const SharedOperand by_tokens(shared_address(stage.panels.keys), kPanelBytes);
    begin_products();
    COREX_FOR(j, kChunkTiles) {
      group_product<kType, kHeadSize, true>(flat(state), writes[j].at, by_tokens + j * kTile * 128);
    }
    close_product_group();

    wait_for_product_groups<1>();
    pin(flat(outputs));
    COREX_FOR(j, kChunkTiles) COREX_FOR(e, 8) outputs[j][e] *= read[j][e];
    pin(flat(outputs));
    begin_products();
    COREX_FOR(j, kChunkTiles) {
      group_product<kType, kChunk>(flat(outputs), errors[j].at, column_of(stage, kToOutputs, j));
    }
    close_product_group();
    wait_for_product_groups<1>();
    pin(flat(state));
    round_into(old, state);
    if (chunk + 1 < work.chunks) cursor.filled(shared).wait(cursor.parity);
    wait_for_product_groups<0>();
    pin(flat(outputs));
  }
  share_outputs(work.chunks - 1);
  work.meet(work.chunks);
  rows.store(state, sequence.slot);
}

#endif

}  // namespace corex::warpgroups
