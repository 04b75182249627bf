// How a decode's queries, keys and values reach shared memory.
#pragma once

#include "attention/decode_block.cuh"
#include "attention/new_heads.cuh"

namespace corex::attention {

#if __CUDA_ARCH__ >= 800

// One row of a tile, which this lane names for the copies.
template <typename S>
struct Cursor {
  static constexpr int kCopiedKeys = S::kKeys / kDecodeWarps;
  KeyAndValue own;

  static __device__ int first_row() { return threadIdx.x / kWarpSize * kCopiedKeys; }

  __device__ void locate(const Params& p, const DecodeJob<S::kKeys>& job, int kv_head, int tile) {
    const int position = job.first_key(tile) + first_row() + lane_index() % kCopiedKeys;
    own = position < 0 ? KeyAndValue{} : attention::locate(p, job.sequence, kv_head, position);
  }

  // Mostly without the block table, whose load would return only after the copies before it.
  __device__ void move_to(const Params& p, const DecodeJob<S::kKeys>& job, int kv_head, int tile) {
    if (own.offset >= S::kKeys) {
      own.offset -= S::kKeys;
      own.key -= S::kKeys * p.key.token_bytes, own.value -= S::kKeys * p.value.token_bytes;
    } else {
      locate(p, job, kv_head, tile);
    }
  }

  __device__ void prefetch() const {
    const int line = lane_index() / kCopiedKeys * kPanelRowBytes;
    if (!own.key || line >= S::kHeadBytes) return;
    fetch_to_l2(own.key + line);
    fetch_to_l2(own.value + line);
  }

  static __device__ void copy(typename S::Tile to, const char* source, int end_row = INT32_MAX) {
    to.template fetch<kCopiedKeys, true>(first_row(), source, end_row);
    close_copy_group();
  }
};

// A thread's part in bringing a job's queries into shared memory, and the sequence's last
// `new_rows` keys and values into the first tiles and the cache. One pass takes four tokens.
template <typename S>
class Inputs {
 public:
  __device__ Inputs(const Params& p, const Sequence& sequence, const Place& place, int rows,
                    int new_rows, int pass)
      : p_(p), place_(place) {
    const int row = (pass * kDecodeThreads + threadIdx.x) / kQueryLanes;
    const int index = (pass * kHalf + threadIdx.x % kHalf) / kTokenLanes;
    // Lanes without a head repeat the last one, since a warp shuffles as one.
    has_query_ = row - lane_index() / kQueryLanes < rows;
    has_token_ = index - lane_index() / kTokenLanes < new_rows;
    if (has_query_) {
      const int own = smaller(row, rows - 1), token = sequence.first_token + place.query(p, own);
      query_.aim(p.step, p.query.at(0, place.head(p, own), token), p.step.query_weight, token);
      query_row_ = row;
    }
    if (has_token_) {
      own_token_ = sequence.first_token + smaller(index, new_rows - 1);
      const char* source = (is_key() ? p.step.key : p.step.value).at(0, place.kv_head, own_token_);
      token_.aim(p.step, source, is_key() ? p.step.key_weight : nullptr, own_token_);
      fetch_to_l2(p.step.slots.data + own_token_ * p.step.slots.step_bytes);
      token_row_ = S::kKeys - new_rows + index;
    }
  }

  static __device__ bool has_pass(int rows, int new_rows, int pass) {
    return pass * kDecodeThreads < rows * kQueryLanes || pass * kHalf < new_rows * kTokenLanes;
  }

  __device__ void guess_angles() {
    query_.guess_angles(p_.step);
    token_.guess_angles(p_.step);
  }

  __device__ void load() {
    if (has_query_) query_.load(p_.step);
    if (!has_token_) return;
    token_.load(p_.step);
    slot_ = p_.step.slots.load(own_token_);
  }

  template <DType kType>
  __device__ void store(const Shared<S>& shared, float key_scale, float value_scale) {
    if (has_query_) {
      query_.template normalize_and_rotate<kType>(p_.step);
      store_query<kType>(shared);
    }
    if (!has_token_) return;
    token_.template normalize_and_rotate<kType>(p_.step);
    if (token_row_ >= S::kKeys) return;
    const int index = token_.head.piece(0);
    const auto piece =
        as_cached<S::kCache, kType>(token_.head.pieces[0], is_key() ? key_scale : value_scale);
    constexpr int kInWords = sizeof(Words) / sizeof(piece);
    const auto tile = is_key() ? shared.keys : shared.values;
    store_shared(tile.at(token_row_, index / kInWords) + index % kInWords * sizeof(piece), piece);
    if (place_.first_row > 0) return;
    store_in_cache(p_, is_key() ? p_.key : p_.value, p_.step.slots.value(slot_), place_.kv_head,
                   index, piece);
  }

 private:
  static constexpr int kQueryLanes = S::kRows == 16 ? 16 : 8, kTokenLanes = S::kSize / kPack;
  static constexpr int kHalf = kDecodeThreads / 2;

  // The later warps, which are the first to have no queries.
  static __device__ bool is_key() { return threadIdx.x >= kHalf; }

  // From an FP8 key ldmatrix gives a lane four neighbours, where a product expects two and two more
  // eight on. The query's elements change places to match.
  template <DType kType>
  __device__ void store_query(const Shared<S>& shared) {
    auto& head = query_.head;
    if constexpr (kIsFp8<S::kCache>) {
      const float divisor = kType == DType::bf16 ? head.turn_into_f16() : 1;
      if (head.piece(0) == 0) shared.exchange.divisor[query_row_] = divisor;
    }
    COREX_UNROLL
    for (int i = 0; i < head.kPieces; ++i) {
      const int piece = head.piece(i);
      const Words& words = head.pieces[i];
      if constexpr (kIsFp8<S::kCache>) {
        const auto at = [&](int other) {
          return shared.queries.at(query_row_, other) + piece % 2 * 8;
        };
        store_shared(at(piece & ~1), uint2{words.at[0], words.at[2]});
        store_shared(at(piece | 1), uint2{words.at[1], words.at[3]});
      } else {
        store_shared(shared.queries.at(query_row_, piece), words);
      }
    }
  }

  const Params& p_;
  const Place& place_;
  bool has_query_, has_token_;
  int query_row_{}, token_row_{}, own_token_{};
  int2 slot_{};
  Input<S::kSize, kQueryLanes> query_;
  Input<S::kSize, kTokenLanes> token_;
};

#endif

}  // namespace corex::attention
