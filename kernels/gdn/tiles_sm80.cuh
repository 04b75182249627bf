// Matrices of 16 × 16 in a warp's registers.
#pragma once

#include "common/launch.cuh"
#include "common/mma_sm80.cuh"

namespace corex {

constexpr int kTile = 16, kLanes = 32;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kLanes; }

// A lane's eight elements. They lie in two rows and four columns.
struct Sums {
  float at[2][4];

  __device__ float& operator[](int e) { return at[e / 4][e % 4]; }
  __device__ float operator[](int e) const { return at[e / 4][e % 4]; }
  __device__ static int half(int e) { return e / 2 % 2; }
  __device__ static int row(int e) { return lane_index() / 4 + 8 * half(e); }
  __device__ static int column(int e) { return e / 4 * 8 + lane_index() % 4 * 2 + e % 2; }
};

#define COREX_FOR(i, count) COREX_UNROLL for (int i = 0; i < (count); ++i)

// The same elements in a 16-bit format, two to a word.
struct Tile {
  uint32_t at[4];
};

template <DType kType>
__device__ __forceinline__ Tile rounded(const Sums& sums) {
  Tile tile;
  COREX_FOR(w, 4) tile.at[w] = encode_pair(sums[2 * w], sums[2 * w + 1], kType);
  return tile;
}

template <DType kType>
__device__ __forceinline__ float half_of(uint32_t pair, int half) {
  if (kType == DType::bf16) return from_bits(half ? pair & 0xffff0000 : pair << 16);
  return decode_f16(half ? pair >> 16 : pair & 0xffff);
}

// sums += left · right'.
template <DType kType>
__device__ __forceinline__ void add_product(Sums& sums, const Tile& left, const Tile& right) {
  warp_product<kType>(sums.at[0], left.at, right.at[0], right.at[2]);
  warp_product<kType>(sums.at[1], left.at, right.at[1], right.at[3]);
}

__device__ __forceinline__ Tile transposed(const Tile& tile) {
  Tile result;
  COREX_FOR(w, 4) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                 : "=r"(result.at[w])
                 : "r"(tile.at[w % 2 * 2 + w / 2]));
  }
  return result;
}

// A right factor's words are paired differently. Loading them in that order saves moving them.
enum class Side { left, right };

template <Side kSide>
__device__ __forceinline__ Tile in_order(const uint32_t (&w)[4]) {
  return kSide == Side::left ? Tile{{w[0], w[1], w[2], w[3]}} : Tile{{w[0], w[2], w[1], w[3]}};
}

// A tile in memory as the lanes hold it. Load it for the side that it was stored for.
struct StoredTile {
  uint4 lanes[kLanes];

  template <Side kSide>
  __device__ void store(const Tile& tile) {
    const Tile words = in_order<kSide>(tile.at);
    lanes[lane_index()] = {words.at[0], words.at[1], words.at[2], words.at[3]};
  }

  template <Side kSide>
  __device__ Tile load() const {
    const uint4 words = lanes[lane_index()];
    return in_order<kSide>({words.x, words.y, words.z, words.w});
  }
};

// Loads a tile, or its transpose, from rows in shared memory.
template <Side kSide, bool kTransposed = false>
struct TileReader {
  static constexpr bool kRowsFirst = (kSide == Side::left) != kTransposed;

  // The eight elements whose address this lane supplies.
  __device__ static int row() {
    return lane_index() % 8 + 8 * (kRowsFirst ? lane_index() / 8 % 2 : lane_index() / 16);
  }
  __device__ static int piece() { return kRowsFirst ? lane_index() / 16 : lane_index() / 8 % 2; }

  __device__ static Tile load(const void* elements) {
    uint32_t words[4];
    load_matrices<kTransposed>(words, shared_address(elements));
    return in_order<kSide>(words);
  }

  template <int kPitch>
  __device__ static Tile load(const uint4 (*rows)[kPitch], int row_tile, int column_tile) {
    return load(&rows[row_tile * kTile + row()][column_tile * 2 + piece()]);
  }
};

}  // namespace corex
