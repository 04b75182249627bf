// What the decode kernel does to a step's own heads, with the bits of qk_norm_rope and write_kv.
#pragma once

#include "attention/tensor_cores.cuh"

namespace corex::attention {

#if __CUDA_ARCH__ >= 800

// The cosines and sines of eight frequencies, from `first` on.
struct Angles {
  Words cos, sin;

  __device__ void load(const NewTokens& step, const char* row, int first) {
    cos = sin = {{~0u, ~0u, ~0u, ~0u}};  // NaN
    if (!row) return;
    cos = *reinterpret_cast<const Words*>(row + 2 * first);
    sin = *reinterpret_cast<const Words*>(row + 2 * (step.frequencies + first));
  }

  // The three axes take turns.
  __device__ void load_interleaved(const NewTokens& step, int token, int first) {
    load(step, step.angles_at(step.positions(token, 0)), first);
    COREX_NO_UNROLL
    for (int turn = 1; turn < 3; ++turn) {
      const int count = turn == 1 ? step.height_frequencies : step.width_frequencies;
      Angles other;
      other.load(step, step.angles_at(step.positions(token, turn)), first);
      COREX_UNROLL
      for (int i = 0; i < kPack; ++i) {
        if ((first + i) % 3 != turn || (first + i) / 3 >= count) continue;
        cos.at[i / 2] = __byte_perm(cos.at[i / 2], other.cos.at[i / 2], i % 2 ? 0x7610 : 0x3254);
        sin.at[i / 2] = __byte_perm(sin.at[i / 2], other.sin.at[i / 2], i % 2 ? 0x7610 : 0x3254);
      }
    }
  }
};

// A head on its way in, in three steps for a whole warp. The first may come before the kernel's
// wait, and guesses that the token is text, at the position that it has then.
template <int kSize, int kLanes>
class Input {
 public:
  Head<kSize, kLanes> head{};

  // Without a `weight` the head is taken as it is.
  __device__ void aim(const NewTokens& step, const char* source, const char* weight, int token) {
    source_ = source, weight_ = weight, token_ = token;
    if (!weight) return;
    guess_ = step.positions(token, 0);
    row_ = step.angles_at(guess_);
    if (row_) fetch_to_l2(row_);
    fetch_to_l2(weight + own() * (2 * kSize / kLanes));
  }

  __device__ void load(const NewTokens& step) {
    head.load(source_);
    if (!weight_) return;
    weights_.load(weight_);
    position_ = step.positions.load(token_, smaller(own(), 2));
    angles_.load(step, row_, first_frequency(step));
  }

  // The rotated elements all lie in the lanes' first pieces.
  template <DType kType>
  __device__ void normalize_and_rotate(const NewTokens& step) {
    if (!weight_) return;
    if (__any_sync(kWholeWarp, step.positions.value(position_) != guess_))
      angles_.load_interleaved(step, token_, first_frequency(step));
    const float inverse = inverse_sqrt(sum_of_squares<kType>() * (1.0f / kSize) + step.eps);
    const int half = step.frequencies / kPack;
    const bool is_second = own() >= half;
    const Pack cos = decode_pack(angles_.cos, kType), sin = decode_pack(angles_.sin, kType);
    COREX_UNROLL
    for (int piece = 0; piece < head.kPieces; ++piece) {
      Pack x = decode_pack(head.pieces[piece], kType);
      const Pack w = decode_pack(weights_.pieces[piece], kType);
      COREX_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const float scaled = x.at[i] * (1.0f + w.at[i]);
        x.at[i] = x.at[i] * inverse * (1.0f + w.at[i]);
        if (piece > 0) continue;
        const float other =
            __shfl_sync(kWholeWarp, scaled, own() + (is_second ? -half : half), kLanes);
        const float rotated = unfused_product(scaled, cos.at[i]) +
                              unfused_product(is_second ? other : -other, sin.at[i]);
        if (own() < 2 * half) x.at[i] = rotated * inverse;
      }
      head.pieces[piece] = encode_pack(x, kType);
    }
  }

 private:
  static __device__ int own() { return lane_index() % kLanes; }

  static __device__ int first_frequency(const NewTokens& step) {
    const int first = kPack * own() - (kPack * own() >= step.frequencies ? step.frequencies : 0);
    return first < step.frequencies ? first : 0;
  }

  // In the order of a team that has a lane for each piece.
  template <DType kType>
  __device__ float sum_of_squares() const {
    constexpr int kPieces = Head<kSize, kLanes>::kPieces;
    float squares[kPieces] = {};
    COREX_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      const Pack x = decode_pack(head.pieces[i], kType);
      COREX_UNROLL
      for (float value : x.at) squares[i] = fmaf(value, value, squares[i]);
    }
    if constexpr (kPieces == 4) squares[0] += squares[2], squares[1] += squares[3];
    if constexpr (kPieces >= 2) squares[0] += squares[1];
    return GpuTeam{own(), kLanes, nullptr, true}.sum(squares[0]);
  }

  // Left unset, these would hold their registers through the whole kernel.
  const char *source_{}, *weight_{}, *row_{};
  int token_{}, guess_{};
  int2 position_{};
  Head<kSize, kLanes> weights_{};
  Angles angles_{};
};

// From an FP8 key ldmatrix gives a lane four neighbours, where a product expects two and two more
// eight on. The query's elements change places to match.
template <DType kCache, DType kType, typename Query, typename Tile>
__device__ __forceinline__ void store_query(Query head, Tile tile, int row) {
  if constexpr (kIsFp8<kCache>) head.turn_into_f16(kType);
  COREX_UNROLL
  for (int i = 0; i < head.kPieces; ++i) {
    const int piece = head.piece(i);
    const Words& words = head.pieces[i];
    if constexpr (kIsFp8<kCache>) {
      store_shared(tile.at(row, piece & ~1) + piece % 2 * 8, uint2{words.at[0], words.at[2]});
      store_shared(tile.at(row, piece | 1) + piece % 2 * 8, uint2{words.at[1], words.at[3]});
    } else {
      store_shared(tile.at(row, piece), words);
    }
  }
}

// A piece of a key or a value goes to its row of a tile, and to `cached` unless that is null.
template <DType kCache, DType kType, typename Tile>
__device__ __forceinline__ void store_piece(const Words& words, int piece, float scale, Tile tile,
                                            int row, char* cached) {
  if constexpr (kIsFp8<kCache>) {
    const Fp8Pack bytes = quantize(decode_pack(words, kType), 1 / scale, kCache);
    store_shared(tile.at(row, piece / 2) + piece % 2 * 8, bytes);
    if (cached) reinterpret_cast<Fp8Pack*>(cached)[piece] = bytes;
  } else {
    store_shared(tile.at(row, piece), words);
    if (cached) reinterpret_cast<Words*>(cached)[piece] = words;
  }
}

#endif

}  // namespace corex::attention
