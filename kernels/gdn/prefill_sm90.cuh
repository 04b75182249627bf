// What Hopper's two passes hand each other. They run side by side: the scan takes a chunk as soon
// as its flag is up. docs/gdn-prefill.md has the maths.
#pragma once

#include "common/divisor.h"
#include "common/wgmma_sm90.cuh"
#include "gdn/prefill_sm80.cuh"

namespace corex::warpgroups {

constexpr DType kType = DType::bf16;
constexpr int kGroups = 4, kThreads = kGroups * kWarpgroup, kGroupWarps = kWarpgroup / kLanes;
constexpr int kPair = 2;  // the blocks of a cluster
constexpr int kPanelChannels = 64, kPanelBytes = kChunk * kPanelChannels * 2;
constexpr int kOperandAlignment = 1024;

// A chunk's tokens by 64 channels, `swizzled`.
using Panel = char[kPanelBytes];

// One chunk of one key head, after the convolution. Lengths are left to the factors below.
struct KeyPanels {
  Panel keys[2], queries[2];
};

// A tile as a warpgroup's product reads it unswizzled: by halves of the rows, then of the columns.
struct PlainTile {
  uint32_t words[2][2][kLanes];

  __device__ void store(const Tile& tile) {
    COREX_FOR(w, 4) words[w % 2][w / 2][lane_index()] = tile.at[w];
  }
};

// A factor for each token, in the order in which lanes hold the columns of a product.
struct TokenFactors {
  float4 quads[kChunkTiles][4];

  __device__ float2& pair_from(int token) {
    return reinterpret_cast<float2*>(&quads[token / kTile][token % 8 / 2])[token / 8 % 2];
  }

  __device__ Sums of_tile(int j) const {
    const float4 own = quads[j][lane_index() % 4];
    return {{{own.x, own.y, own.x, own.y}, {own.z, own.w, own.z, own.w}}};
  }
};

struct alignas(128) ChunkFactors {
  TokenFactors recall;  // the decay up to a token, over its key's length
  TokenFactors read;    // the same by its query's scale
  float carry;          // the whole chunk's decay
};

// Two lower triangular matrices take what the old state mispredicts to the writes as the chunk's
// end keeps them, and to what the tokens read of the writes.
enum Triangle { kToWrites, kToOutputs, kTriangles };

__device__ constexpr int first_of_column(int j) { return j * (2 * kChunkTiles + 1 - j) / 2; }

// One chunk of one value head.
struct HeadChunk {
  PlainTile triangles[kTriangles][kLowerTiles];  // column by column, from the diagonal down
  ChunkFactors factors;
};

// Integers of any width, read without a branch. What int32 cannot hold saturates.
struct Indices {
  const char* data = nullptr;
  int64_t stride = 0;
  int width = 0;

  Indices() = default;
  Indices(const View& view)
      : data(view.data), stride(view.stride_bytes(0)), width(view ? size_of(view.dtype) : 0) {}

  __device__ int at(int index, int absent = 0) const {
    const char* own = data + index * stride;
    int low = absent, high = 0;
    asm volatile(
        "{ .reg .pred p; setp.eq.s32 p, %3, 1; @p ld.global.u8 %0, [%2];"
        "setp.ge.s32 p, %3, 4; @p ld.global.s32 %0, [%2];"
        "setp.eq.s32 p, %3, 8; @p ld.global.s32 %1, [%2 + 4]; }"
        : "+r"(low), "+r"(high)
        : "l"(own), "r"(width)
        : "memory");
    return width < 8 || high == low >> 31 ? low : high >> 31 ^ INT32_MAX;
  }
};

// `Sequences` in a tenth of the instructions, each of which misses its cache when a kernel begins.
struct Batch {
  Indices starts, slots, has_state, checkpoint_offsets, checkpoint_slots;
  int count, tokens;
  int64_t pool_size, null_slot;

  Batch(const Sequences& s)
      : starts(s.starts),
        slots(s.slots),
        has_state(s.has_state),
        checkpoint_offsets(s.checkpoint_offsets),
        checkpoint_slots(s.checkpoint_slots),
        count(s.count),
        tokens(s.tokens),
        pool_size(s.pool_size),
        null_slot(s.null_slot) {}

  __device__ Sequence operator[](int b) const {
    int own[] = {starts.at(b),       starts.at(b + 1),         slots.at(b, b),
                 has_state.at(b, 1), checkpoint_offsets.at(b), checkpoint_slots.at(b, -1)};
    const auto from = [&](int i) {
      return View{reinterpret_cast<char*>(own + i), DType::i32, 1, {}, {1}};
    };
    return Sequences{
        1, tokens, pool_size, from(2), from(0), from(3), null_slot, from(4), from(5)}[0];
  }
};

struct Args : PrefillLayer {
  Batch batch{prefill.sequences};
  Divisor by_key_heads{static_cast<int>(prefill.key.size[1])};
  KeyPanels* key_panels;   // (places, Hk)
  HeadChunk* head_chunks;  // (places, Hv)
  uint32_t* flags;         // (places, Hk): nonzero once both are written
  // The parallel pass has a task for each flag. All its blocks share the first `head_start`, and
  // the first `staying` blocks the rest.
  int head_start, staying;
};

// The block's dynamic shared memory, which is kOperandAlignment larger than T.
template <typename T>
__device__ __forceinline__ T& aligned_shared() {
  extern __shared__ char memory[];
  return *reinterpret_cast<T*>(memory + (0 - shared_address(memory)) % kOperandAlignment);
}

// Tiles side by side, as a warpgroup's product takes its sums.
template <int kCount>
__device__ __forceinline__ auto& flat(Sums (&sums)[kCount]) {
  return reinterpret_cast<float (&)[8 * kCount]>(sums);
}

// Sixteen of the channels of all tokens, from two panels.
__device__ __forceinline__ SharedOperand channels_of(SharedOperand panels, int d) {
  return panels + (d / 4 * kPanelBytes + d % 4 * 32);
}

void prepare(const Args& args, int blocks, const Cuda& device);

}  // namespace corex::warpgroups
