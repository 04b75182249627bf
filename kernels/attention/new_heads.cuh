// What the kernels do to a step's own heads, with the bits of qk_norm_rope and write_kv.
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

// The norm's weights and the angles for a head in kLanes lanes. The rotated elements all lie in the
// lanes' first pieces.
template <int kSize, int kLanes>
struct NormAndRotation {
  Head<kSize, kLanes> weights{};
  Angles angles{};

  static __device__ int own() { return lane_index() % kLanes; }

  static __device__ int first_frequency(const NewTokens& step) {
    const int first = kPack * own() - (kPack * own() >= step.frequencies ? step.frequencies : 0);
    return first < step.frequencies ? first : 0;
  }

  // For a whole warp.
  template <DType kType>
  __device__ void apply(const NewTokens& step, Head<kSize, kLanes>& head) const {
    const float inverse = inverse_sqrt(sum_of_squares<kType>(head) * (1.0f / kSize) + step.eps);
    const int half = step.frequencies / kPack;
    const bool is_second = own() >= half;
    const Pack cos = decode_pack(angles.cos, kType), sin = decode_pack(angles.sin, kType);
    COREX_UNROLL
    for (int piece = 0; piece < head.kPieces; ++piece) {
      Pack x = decode_pack(head.pieces[piece], kType);
      const Pack w = decode_pack(weights.pieces[piece], kType);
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
  // In the order of a team that has a lane for each piece.
  template <DType kType>
  static __device__ float sum_of_squares(const Head<kSize, kLanes>& head) {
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
};

// A head on its way in, in four steps for a whole warp. Two may come before the kernel's wait, and
// guess that the token is text, at the position that it has then.
template <int kSize, int kLanes>
class Input {
 public:
  Head<kSize, kLanes> head{};

  // Without a `weight` the head is taken as it is.
  __device__ void aim(const NewTokens& step, const char* source, const char* weight, int token) {
    source_ = source, weight_ = weight, token_ = token;
    if (!weight) return;
    position_ = step.positions.load(token, 0);
    fetch_to_l2(weight + map_.own() * (2 * kSize / kLanes));
  }

  __device__ void guess_angles(const NewTokens& step) {
    if (!weight_) return;
    guess_ = step.positions.value(position_);
    row_ = step.angles_at(guess_);
    if (row_) fetch_to_l2(row_);
  }

  __device__ void load(const NewTokens& step) {
    head.load(source_);
    if (!weight_) return;
    map_.weights.load(weight_);
    position_ = step.positions.load(token_, smaller(map_.own(), 2));
    map_.angles.load(step, row_, map_.first_frequency(step));
  }

  template <DType kType>
  __device__ void normalize_and_rotate(const NewTokens& step) {
    if (!weight_) return;
    if (__builtin_expect(__any_sync(kWholeWarp, step.positions.value(position_) != guess_), false))
      map_.angles.load_interleaved(step, token_, map_.first_frequency(step));
    map_.template apply<kType>(step, head);
  }

 private:
  // Left unset, these would hold their registers through the whole kernel.
  const char *source_{}, *weight_{}, *row_{};
  int token_{}, guess_{};
  int2 position_{};
  NormAndRotation<kSize, kLanes> map_;
};

template <DType kCache, DType kType>
__device__ __forceinline__ auto as_cached(const Words& words, float scale) {
  if constexpr (kIsFp8<kCache>) {
    return quantize(decode_pack(words, kType), 1 / scale, kCache);
  } else {
    return words;
  }
}

// Skips a slot outside the cache.
template <typename Piece>
__device__ __forceinline__ void store_in_cache(const Params& p, const Heads& cache, int slot,
                                               int kv_head, int index, const Piece& piece) {
  const int block = p.block_size.divide(slot);
  const char* head = cache.at(block, kv_head, slot - block * p.block_size.value);
  if (slot >= 0 && block < p.blocks)
    reinterpret_cast<Piece*>(const_cast<char*>(head))[index] = piece;
}

#endif

}  // namespace corex::attention
