// What the token-by-token kernels for heads of 128 share. A block holds one value head's state in
// registers, and loads it while the input projection is still running.
#pragma once

#include "common/launch.cuh"
#include "common/team.cuh"
#include "gdn/gdn.h"
#include "gdn/untuned.h"

namespace corex::head128 {

constexpr int kHead = 128, kThreads = 4 * kHead, kTaps = 4, kMaxCluster = 8;
constexpr int kRowLanes = 8, kQuads = kHead / kRowLanes / 4;  // a lane has four quads of a row
constexpr int kPassRows = kThreads / kRowLanes, kPasses = kHead / kPassRows;

struct Matrix {
  char* data;
  int64_t row_stride, column_stride;  // elements
  DType dtype;

  __device__ Row row(int64_t i) const {
    return {data + i * row_stride * (dtype == DType::f32 ? 4 : 2), 0, column_stride, dtype};
  }
};

struct Params {
  int key_heads, heads_per_key;
  float eps;
  int64_t null_slot, pool_size;
  Row slots, a_log, dt_bias, norm_weight;
  char* state;
  int64_t slot_stride, head_stride, row_stride;  // of the state, in bytes
  int64_t conv_slot_stride, gate_token_stride;   // bytes
  Matrix qkv, b, a, conv_weight, conv_state, gate, out;
};

struct RaggedParams : Params {
  Sequences sequences;
};

template <DType kState>
__device__ float4 load_quad(const char* row, int column) {
  if (kState == DType::f32) return *reinterpret_cast<const float4*>(row + column * 4);
  const uint2 bits = *reinterpret_cast<const uint2*>(row + column * 2);
  return {decode(bits.x & 0xffff, kState), decode(bits.x >> 16, kState),
          decode(bits.y & 0xffff, kState), decode(bits.y >> 16, kState)};
}

template <DType kState, bool kLeavesL2 = false>
__device__ void store_quad(char* row, int column, float4 v) {
  if (kState == DType::f32 && kLeavesL2) {
    __stcs(reinterpret_cast<float4*>(row + column * 4), v);
  } else if (kState == DType::f32) {
    *reinterpret_cast<float4*>(row + column * 4) = v;
  } else {
    *reinterpret_cast<uint2*>(row + column * 2) = {encode_pair(v.x, v.y, kState),
                                                   encode_pair(v.z, v.w, kState)};
  }
}

__device__ inline float add_products(float total, float4 a, float4 b) {
  return total + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

// Before the recurrence, each quarter of the block looks after one of these, an element a thread.
enum Role { kQuery, kKey, kValue, kGate };

inline Matrix matrix_of(const View& view, int dim) {
  return {view.data, view.stride[dim], view.stride[dim + 1], view.dtype};
}

inline Params params_of(const GdnArgs& a) {
  return {static_cast<int>(a.key_heads),
          static_cast<int>(a.state.size[1] / a.key_heads),
          a.eps,
          a.sequences.null_slot,
          a.sequences.pool_size,
          a.sequences.slots.row(),
          a.a_log.row(),
          a.dt_bias.row(),
          a.norm_weight.row(),
          a.state.data,
          a.state.stride_bytes(0),
          a.state.stride_bytes(1),
          a.state.stride_bytes(2),
          a.conv_state.stride_bytes(0),
          a.gate.stride_bytes(0),
          matrix_of(a.qkv, 0),
          matrix_of(a.b, 0),
          matrix_of(a.a, 0),
          matrix_of(a.conv_weight, 0),
          matrix_of(a.conv_state, 1),
          matrix_of(a.gate, 1),
          {a.out.data, a.out.stride[0], 1, a.out.dtype}};
}

inline const char* why_not(const GdnArgs& a) {
  if (!a.state.has_aligned_rows()) return kUnalignedState;
  if (!a.has_dense_heads()) return kUnalignedOutput;
  return a.sequences.count < UINT16_MAX ? nullptr : kHugeBatch;
}

// Other sizes are for the planner to report.
inline bool takes(const GdnArgs& a) {
  return a.state.size[2] == kHead && a.state.size[3] == kHead &&
         (!a.conv_weight || a.conv_weight.size[1] == kTaps) && !is_refused(why_not(a));
}

// The blocks of a key head share its history, so to write it they must form a cluster.
inline bool may_write_history(const GdnArgs& a, const Chip& chip) {
  return a.state.size[1] / a.key_heads <= (chip.code_arch >= 90 ? kMaxCluster : 1);
}

}  // namespace corex::head128
