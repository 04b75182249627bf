// A block's work on one head's state and ring. Each warp has 16 rows of the state, and multiplies
// them by the queries and keys of up to four tokens at once. The true state is formed only to be
// stored.
#pragma once

#include <type_traits>

#include "common/divisor.h"
#include "common/pipeline_sm90.cuh"
#include "common/tf32_sm80.cuh"
#include "gdn/steps_head128.cuh"

namespace corex::head128 {

constexpr int kWarpRows = 16, kWarps = kHead / kWarpRows, kBlock = kWarps * kWarpSize;
constexpr int kRowQuads = kHead / 16;  // that a lane has
constexpr int kDepth = 8;              // entries that one product takes
constexpr int kVectors = 2 * kGroup;   // each token's q, then its k

template <int kCount>
constexpr int kMostEntries = kCount == 1 ? kDepth : 2 * kDepth;

struct ReplayParams : StepsParams {
  Ring ring;
  Divisor by_heads_per_key;
  bool spares_cache;  // the states pass through L2 without pushing other data out
  int done = 0;       // of each sequence's tokens, by earlier launches
};

template <DType kType>
using Bits = std::conditional_t<kType == DType::f32, uint32_t, uint16_t>;

// With the state, three of these fit in a multiprocessor of Hopper's.
template <DType kType, int kCount>
struct Shared {
  static constexpr int kRows = kVectors + kMostEntries<kCount>;
  static constexpr int kPitch = kHead + 16;  // spreads neighbouring rows over the banks

  alignas(16) Bits<kType> vectors[kRows][kPitch];  // the tokens', then the ring's keys
  alignas(16) float dots[kRows][kVectors];         // of those with the tokens'
  alignas(16) Bits<kType> values[kCount][kHead];
  alignas(16) float gates[kCount][kHead], squares[kCount][kWarps];
  float beta[kCount], decay[kCount];
};

// General addresses would take as many instructions as all the rest. So strides have 32 bits here,
// and what lies within one is dense.
template <typename T>
__device__ T* at(char* data, int index, int64_t stride, int offset) {
  return reinterpret_cast<T*>(data) + int64_t{index} * static_cast<int>(stride) + offset;
}

// Lane 4g + t has rows 2g and 2g + 1 of its warp's, and quad t of every 16 columns. In the
// products with q and k it has token t.
__device__ inline int lane_g() { return threadIdx.x % kWarpSize / 4; }
__device__ inline int lane_t() { return threadIdx.x % 4; }
__device__ inline int first_row() { return threadIdx.x / 4 * 2; }

template <DType kType, int kCount>
struct Head {
  using Element = Bits<kType>;
  using Memory = Shared<kType, kCount>;
  static constexpr int kTiles = kMostEntries<kCount> / kDepth;

  const ReplayParams& p;
  Memory& shared;
  float4* state;  // in shared memory
  int slot, held;
  float2 writes[2 * kTiles];  // of entries t, t + 4 and so on
  float decay;                // of this lane's entry, and after `weigh` of the whole ring

  __device__ float4* stored(int row, int quad) const {
    const int first = ((blockIdx.x * kHead + row) * kHead + 4 * quad) * sizeof(float);
    return reinterpret_cast<float4*>(at<char>(p.state, slot, p.slot_stride, first));
  }

  // Every other pair of rows is shifted by half the banks.
  __device__ float4* staged(int row, int quad) const {
    return state + row * kHead / 4 + (quad ^ (row & 2) * 2);
  }

  template <typename T, int kSize = kHead>
  __device__ T* in_ring(const View& view, int entry, int element = 0) const {
    const int place = blockIdx.x * static_cast<int>(p.ring.decays.size[2]) + entry;
    return at<T>(view.data, slot, view.stride[0], place * kSize + element);
  }

  __device__ void fetch_state() const {
    const int lane = threadIdx.x % kWarpSize, first = threadIdx.x / kWarpSize * kWarpRows;
    const uint64_t policy = cache_policy(p.spares_cache);
    COREX_UNROLL
    for (int row = 0; row < kWarpRows; ++row) {
      const uint32_t to = shared_address(staged(row, lane) + first * kHead / 4);
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to),
                   "l"(stored(first, lane) + row * kHead / 4), "l"(policy)
                   : "memory");
    }
  }

  // Entries that the ring lacks change nothing.
  __device__ void fetch_ring() {
    constexpr int kPiece = 16 / sizeof(Element), kPieces = kHead / kPiece;
    COREX_UNROLL
    for (int first = 0; first < kMostEntries<kCount>; first += kBlock / kPieces) {
      const int entry = first + threadIdx.x / kPieces, column = threadIdx.x % kPieces * kPiece;
      if (entry >= kMostEntries<kCount>) break;
      copy_async(shared_address(shared.vectors[kVectors + entry] + column),
                 in_ring<Element>(p.ring.keys, entry < held ? entry : 0, column), entry < held);
    }
    const float* first = in_ring<float>(p.ring.writes, lane_t(), first_row());
    COREX_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const auto* pair = reinterpret_cast<const float2*>(first + 4 * i * kHead);
      writes[i] = 4 * i + lane_t() < held ? *pair : float2{};
    }
    const int lane = threadIdx.x % kWarpSize;
    decay = lane < held ? *in_ring<float, 1>(p.ring.decays, lane) : 1.0f;
  }

  // Decays each write by the later entries. In fp32 a product near one would always round one way.
  __device__ void weigh() {
    double from_here = decay;
    COREX_UNROLL
    for (int gap = 1; gap < kMostEntries<kCount>; gap *= 2)
      from_here *= __shfl_down_sync(~0u, from_here, gap);
    const float rounded = from_here;
    decay = __shfl_sync(~0u, rounded, 0);
    COREX_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float since = __shfl_sync(~0u, rounded, 4 * i + lane_t() + 1);
      writes[i] = {writes[i].x * since, writes[i].y * since};
    }
  }

  // sums += the writes of the entries from kDepth · tile on, times b.
  template <DType kB>
  __device__ void add_writes(float (&sums)[4], int tile, float b0, float b1) const {
    const float2 &first = writes[2 * tile], &later = writes[2 * tile + 1];
    tf32::multiply<DType::f32, kB>(sums, {first.x, first.y, later.x, later.y}, b0, b1);
  }

  __device__ float4 quad_of_vector(int row, int quad) const {
    return load_quad<kType>(reinterpret_cast<const char*>(shared.vectors[row]), 4 * quad);
  }

  // Of the lane's two rows, each with token t's q and k.
  template <DType kRows, typename QuadOf>
  __device__ float4 products(QuadOf quad_of) const {
    float left[4] = {}, right[4] = {};
    COREX_UNROLL
    for (int i = 0; i < kRowQuads; ++i) {
      const int quad = 4 * i + lane_t();
      const float4 b = quad_of_vector(lane_g() % (2 * kCount), quad);
      const float4 upper = quad_of(first_row(), quad), lower = quad_of(first_row() + 1, quad);
      tf32::multiply<kRows, kType>(left, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
      tf32::multiply<kRows, kType>(right, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
    }
    return {left[0] + right[0], left[1] + right[1], left[2] + right[2], left[3] + right[3]};
  }

  __device__ float4 products_of_stored() const {
    return products<DType::f32>([&](int row, int quad) { return *staged(row, quad); });
  }

  // By the first warps.
  __device__ void find_dots() const {
    if (threadIdx.x / kWarpSize * kWarpRows >= Memory::kRows) return;
    const float4 dots = products<kType>(
        [&](int row, int quad) { return quad_of_vector(smaller(row, Memory::kRows - 1), quad); });
    if (first_row() >= Memory::kRows) return;
    *reinterpret_cast<float2*>(shared.dots[first_row()] + 2 * lane_t()) = {dots.x, dots.y};
    *reinterpret_cast<float2*>(shared.dots[first_row() + 1] + 2 * lane_t()) = {dots.z, dots.w};
  }

  // From the stored state's products, token t's write and its output before the norm.
  __device__ void advance(float4 of_stored, int count, float2& write, float2& output) const {
    float sums[4] = {};
    COREX_UNROLL
    for (int i = 0; i < kTiles; ++i) {
      const float* dots = shared.dots[kVectors + i * kDepth + lane_t()] + lane_g();
      add_writes<DType::f32>(sums, i, dots[0], dots[4 * kVectors]);
    }
    output = {decay * of_stored.x + sums[0], decay * of_stored.z + sums[2]};
    float2 recalled{decay * of_stored.y + sums[1], decay * of_stored.w + sums[3]};

    const int t = lane_t() % kCount, query = 2 * t + kQuery, key = 2 * t + kKey;
    const float key_scale = inverse_length(shared.dots[key][key]);
    const float query_scale = inverse_length(shared.dots[query][query]) * inverse_sqrt(kHead);
    const float gain = shared.beta[t] * key_scale;
    const Element* values = shared.values[t] + first_row();
    const float2 value{decode(values[0], kType), decode(values[1], kType)};
    // Each token's write goes on to the lanes of the tokens from it on.
    COREX_UNROLL
    for (int token = 0; token < kCount; ++token) {
      if (token >= count) break;
      const float factor = shared.decay[token], *dots = shared.dots[2 * token + kKey];
      float2 w{gain * (value.x - key_scale * factor * recalled.x),
               gain * (value.y - key_scale * factor * recalled.y)};
      if (kCount > 1) w = {__shfl_sync(~0u, w.x, token, 4), __shfl_sync(~0u, w.y, token, 4)};
      if (token > t) continue;
      write = w;
      recalled = {factor * recalled.x + dots[key] * w.x, factor * recalled.y + dots[key] * w.y};
      output = {factor * output.x + dots[query] * w.x, factor * output.y + dots[query] * w.y};
    }
    output = {output.x * query_scale, output.y * query_scale};
  }

  // This lane's part of token t's entry.
  __device__ void append(int entry, float2 write) const {
    using Pair = std::conditional_t<kType == DType::f32, uint2, uint32_t>;
    const int t = lane_t() % kCount;
    *reinterpret_cast<float2*>(in_ring<float>(p.ring.writes, entry, first_row())) = write;
    *reinterpret_cast<Pair*>(in_ring<Element>(p.ring.keys, entry, first_row())) =
        *reinterpret_cast<const Pair*>(shared.vectors[2 * t + kKey] + first_row());
    if (first_row() == 0) *in_ring<float, 1>(p.ring.decays, entry) = shared.decay[t];
  }

  // The entries' sum is formed apart from the state, since tensor cores round towards zero.
  __device__ void store_true_state() const {
    const int column = lane_g() / 2 * 4 + lane_g() % 2;
#pragma unroll 2
    for (int i = 0; i < kRowQuads; ++i) {
      float left[4] = {}, right[4] = {};
      COREX_UNROLL
      for (int j = 0; j < kTiles; ++j) {
        const Element* keys = shared.vectors[kVectors + j * kDepth + lane_t()] + 16 * i + column;
        const Element* later = keys + 4 * Memory::kPitch;
        add_writes<kType>(left, j, decode(keys[0], kType), decode(later[0], kType));
        add_writes<kType>(right, j, decode(keys[2], kType), decode(later[2], kType));
      }
      COREX_UNROLL
      for (int r = 0; r < 2; ++r) {
        const float4 s = *staged(first_row() + r, 4 * i + lane_t());
        __stcs(stored(first_row() + r, 4 * i + lane_t()),
               float4{decay * s.x + left[2 * r], decay * s.y + left[2 * r + 1],
                      decay * s.z + right[2 * r], decay * s.w + right[2 * r + 1]});
      }
    }
  }
};

}  // namespace corex::head128
