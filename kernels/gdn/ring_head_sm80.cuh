// A block's work on one head's state and ring. Each warp has 16 rows of the state, and multiplies
// them by the queries and keys of up to four tokens at once. The true state is formed only when
// the ring overflows.
#pragma once

#include <type_traits>

#include "common/divisor.h"
#include "common/mma_sm80.cuh"
#include "common/tf32_sm80.cuh"
#include "gdn/staged_state_sm80.cuh"
#include "gdn/steps_head128.cuh"

namespace corex::head128 {

constexpr int kRowQuads = kHead / 16;  // that a lane has
constexpr int kDepth = 8;              // entries that one product takes
constexpr int kVectors = 2 * kGroup;   // each token's q, then its k

template <int kCount>
constexpr int kMostEntries = kCount == 1 ? kDepth : 2 * kDepth;

// General addresses would take as many instructions as all the rest. So a tensor has one stride of
// 32 bits here, and an offset says where within that an element lies.
struct Strided {
  char* data;
  uint32_t stride;  // bytes

  Strided(const View& view) : data(view.data), stride(view.stride_bytes(0)) {}

  template <typename T>
  __device__ Strided column(uint32_t offset) const {
    Strided part = *this;
    part.data = plus(data, offset, sizeof(T));
    return part;
  }

  template <typename T>
  __device__ T* at(uint32_t index) const {
    return reinterpret_cast<T*>(plus(data, index, stride));
  }

  template <typename T>
  __device__ T* at(uint32_t index, uint32_t offset) const {
    return column<T>(offset).template at<T>(index);
  }

  // The compiler would multiply in 64 bits.
  __device__ static char* plus(char* address, uint32_t count, uint32_t bytes) {
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(bytes));
    __builtin_assume(__isGlobal(address));
    return address;
  }
};

struct ReplayParams {
  Strided qkv, gate, b, a, out, taps, history, state, writes, keys, decays, counts;
  uint32_t channel_stride, age_stride;       // of the history, in elements
  uint32_t count_head_stride, count_stride;  // likewise of the counts
  uint32_t scalar_stride;                    // from head to head in b and a, in bytes
  DType scalar_type;                         // theirs: fp32, or that of qkv
  int entries;
  Divisor by_heads_per_key;
  StepsParams steps;

  ReplayParams(const GdnArgs& args, const StepsParams& steps)
      : qkv(args.qkv),
        gate(args.gate),
        b(args.b),
        a(args.a),
        out(args.out),
        taps(args.conv_weight),
        history(args.conv_state),
        state(args.state),
        writes(args.ring.writes),
        keys(args.ring.keys),
        decays(args.ring.decays),
        counts(args.ring.counts),
        channel_stride(args.conv_state.stride[1]),
        age_stride(args.conv_state.stride[2]),
        count_head_stride(args.ring.counts.stride[1]),
        count_stride(args.ring.counts.stride[2]),
        scalar_stride(args.b.stride_bytes(1)),
        scalar_type(args.b.dtype),
        entries(args.ring.decays.size[2]),
        by_heads_per_key(steps.heads_per_key),
        steps(steps) {}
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
  float decay[kCount], beta[kCount];
  uint64_t landed;
};

// Lane 4g + t has two neighbouring rows of its warp's, and quad t of every 16 columns. In the
// products with q and k it has token t.
__device__ inline int lane_g() { return threadIdx.x % kWarpSize / 4; }
__device__ inline int lane_t() { return threadIdx.x % 4; }
__device__ inline int first_row() { return lane_g() % 2 * (kHead / 2) + threadIdx.x / 8 * 2; }

__device__ inline float4 sum_of(const float (&a)[4], const float (&b)[4]) {
  return {a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]};
}

template <DType kType, int kCount>
struct Head {
  using Element = Bits<kType>;
  using Pair = std::conditional_t<kType == DType::f32, uint2, uint32_t>;
  using Memory = Shared<kType, kCount>;
  static constexpr int kTiles = kMostEntries<kCount> / kDepth;

  const ReplayParams& p;
  Memory& shared;
  StagedState state;
  int slot, held;
  float2 writes[2 * kTiles];  // of entries t, t + 4 and so on
  float decay;                // of this lane's entry, and after `weigh` of the whole ring

  __device__ char* stored() const { return p.state.at<char>(slot, blockIdx.x * kStateBytes); }

  template <typename T, int kSize = kHead>
  __device__ T* in_ring(const Strided& part, int entry, int element = 0) const {
    return part.at<T>(slot, (blockIdx.x * p.entries + entry) * kSize + element);
  }

  __device__ int& count(int token) const {
    return *p.counts.at<int>(slot, blockIdx.x * p.count_head_stride + token * p.count_stride);
  }

  // Entries that the ring lacks change nothing.
  __device__ void fetch_ring() {
    constexpr int kPiece = 16 / sizeof(Element), kPieces = kHead / kPiece;
    COREX_UNROLL
    for (int first = 0; first < kMostEntries<kCount>; first += kBlock / kPieces) {
      const int entry = first + threadIdx.x / kPieces, column = threadIdx.x % kPieces * kPiece;
      if (entry >= kMostEntries<kCount>) break;
      copy_async(shared_address(shared.vectors[kVectors + entry] + column),
                 in_ring<Element>(p.keys, entry < held ? entry : 0, column), entry < held);
    }
    const float* first = in_ring<float>(p.writes, lane_t(), first_row());
    COREX_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const auto* pair = reinterpret_cast<const float2*>(first + 4 * i * kHead);
      writes[i] = 4 * i + lane_t() < held ? *pair : float2{};
    }
    const int lane = threadIdx.x % kWarpSize;
    decay = lane < held ? *in_ring<float, 1>(p.decays, lane) : 1.0f;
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

  // Of a lane's two rows, each with token t's q and k. Takes quad q of row r from quad_of(r, q).
  template <typename QuadOf>
  __device__ float4 products(QuadOf quad_of) const {
    float left[4] = {}, right[4] = {};
    COREX_UNROLL
    for (int i = 0; i < kRowQuads; ++i) {
      const int quad = 4 * i + lane_t();
      const float4 b = quad_of_vector(lane_g() % (2 * kCount), quad);
      const float4 upper = quad_of(0, quad), lower = quad_of(1, quad);
      tf32::multiply<DType::f32, kType>(left, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
      tf32::multiply<DType::f32, kType>(right, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
    }
    return sum_of(left, right);
  }

  __device__ float4 products_of_stored() const {
    return products(
        [&](int r, int quad) { return state.row(first_row())[r * kQuadsInRow + quad]; });
  }

  // The same for the vectors `row` + g and eight after it, by a warp.
  __device__ float4 products_of_vectors(int row) const {
    if constexpr (kType == DType::f32) {
      return products(
          [&](int r, int quad) { return quad_of_vector(row + lane_g() + 8 * r, quad); });
    } else {
      const int lane = threadIdx.x % kWarpSize;
      const uint32_t rows = shared_address(shared.vectors[row + lane % 16] + lane / 16 * 8);
      const uint32_t tokens = shared_address(shared.vectors[lane % (2 * kCount)] + lane / 8 * 8);
      float left[4] = {}, right[4] = {};
      COREX_UNROLL
      for (int byte = 0; byte < 2 * kHead; byte += 64) {
        uint32_t first[4], second[4], b[4];
        load_matrices(first, rows + byte);
        load_matrices(second, rows + byte + 32);
        load_matrices(b, tokens + byte);
        warp_product<kType>(left, first, b[0], b[1]);
        warp_product<kType>(right, second, b[2], b[3]);
      }
      return sum_of(left, right);
    }
  }

  // By the last warps.
  __device__ void find_dots() const {
    const int first = (kWarps - 1 - threadIdx.x / kWarpSize) * kWarpRows;
    if (first >= Memory::kRows) return;
    const int row = smaller(first, Memory::kRows - kWarpRows);
    const float4 dots = products_of_vectors(row);
    float* own = shared.dots[row + lane_g()] + 2 * lane_t();
    if (row == first) *reinterpret_cast<float2*>(own) = {dots.x, dots.y};
    *reinterpret_cast<float2*>(own + 8 * kVectors) = {dots.z, dots.w};
  }

  // From the stored state's products, token t's write and its output before the norm.
  __device__ void advance(float4 of_stored, float2& write, float2& output) const {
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
      const float factor = shared.decay[token];
      const float2 dots = *reinterpret_cast<const float2*>(shared.dots[2 * token + kKey] + query);
      float2 w{gain * (value.x - key_scale * factor * recalled.x),
               gain * (value.y - key_scale * factor * recalled.y)};
      if (token == t) write = w;
      if (kCount > 1) w = {__shfl_sync(~0u, w.x, token, 4), __shfl_sync(~0u, w.y, token, 4)};
      recalled = {factor * recalled.x + dots.y * w.x, factor * recalled.y + dots.y * w.y};
      if (token <= t) output = {factor * output.x + dots.x * w.x, factor * output.y + dots.x * w.y};
    }
    output = {output.x * query_scale, output.y * query_scale};
  }

  // This lane's part of token t's entry.
  __device__ void append(int entry, float2 write) const {
    const int t = lane_t() % kCount;
    *reinterpret_cast<float2*>(in_ring<float>(p.writes, entry, first_row())) = write;
    *reinterpret_cast<Pair*>(in_ring<Element>(p.keys, entry, first_row())) =
        *reinterpret_cast<const Pair*>(shared.vectors[2 * t + kKey] + first_row());
    if (first_row() == 0) *in_ring<float, 1>(p.decays, entry) = shared.decay[t];
  }

  // The block's own copy of the ring takes a whole group's entries, for the next group.
  __device__ void extend(float2 write) {
    *reinterpret_cast<Pair*>(shared.vectors[kVectors + held + lane_t()] + first_row()) =
        *reinterpret_cast<const Pair*>(shared.vectors[2 * lane_t() + kKey] + first_row());
    float whole = 1;
    COREX_UNROLL
    for (int token = 0; token < kCount; ++token) {
      const float factor = shared.decay[token];
      whole *= factor;
      if (token > lane_t()) write = {write.x * factor, write.y * factor};
    }
    const int token = (lane_t() - held) & 3;
    write = {__shfl_sync(~0u, write.x, token, 4), __shfl_sync(~0u, write.y, token, 4)};
    COREX_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float2 older{writes[i].x * whole, writes[i].y * whole};
      writes[i] = 4 * i + lane_t() == held + token ? write : older;
    }
    decay *= whole, held += kCount;
  }

  // The staged state takes the entries, which empties the ring. Their sum is formed apart from the
  // state, since tensor cores round towards zero.
  __device__ void settle() {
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
        float4& s = state.row(first_row())[r * kQuadsInRow + 4 * i + lane_t()];
        s = {decay * s.x + left[2 * r], decay * s.y + left[2 * r + 1], decay * s.z + right[2 * r],
             decay * s.w + right[2 * r + 1]};
      }
    }
    COREX_UNROLL
    for (float2& write : writes) write = {};
    decay = 1, held = 0;
    state.publish();
  }
};

}  // namespace corex::head128
