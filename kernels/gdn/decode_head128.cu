// gdn.h for decoding with heads of 128. A block holds one value head's state in registers, and
// loads it while the input projection is still running.
#include "common/launch.cuh"
#include "common/team.cuh"
#include "gdn/gdn.h"

namespace corex {
namespace {

constexpr int kHead = 128, kThreads = 2 * kHead, kTaps = 4, kMaxCluster = 8;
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

template <DType kState>
__device__ float4 load_quad(const char* row, int column) {
  if (kState == DType::f32) return *reinterpret_cast<const float4*>(row + column * 4);
  const uint2 bits = *reinterpret_cast<const uint2*>(row + column * 2);
  return {decode(bits.x & 0xffff, kState), decode(bits.x >> 16, kState),
          decode(bits.y & 0xffff, kState), decode(bits.y >> 16, kState)};
}

template <DType kState>
__device__ void store_quad(char* row, int column, float4 v) {
  if (kState == DType::f32) {
    *reinterpret_cast<float4*>(row + column * 4) = v;
  } else {
    *reinterpret_cast<uint2*>(row + column * 2) = {encode(v.x, kState) | encode(v.y, kState) << 16,
                                                   encode(v.z, kState) | encode(v.w, kState) << 16};
  }
}

__device__ float add_products(float total, float4 a, float4 b) {
  return total + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

// One channel's convolution. All but the newest tap is summed before the input exists.
struct Channel {
  float older_taps = 0, newest_weight = 0, kept[kTaps - 1] = {};

  __device__ void load(const Row& weight, const Row& history) {
    COREX_UNROLL
    for (int tap = 0; tap < kTaps - 1; ++tap) {
      const float value = history[tap];
      older_taps += weight[tap] * value;
      if (tap > 0) kept[tap - 1] = value;
    }
    newest_weight = weight[kTaps - 1];
  }

  __device__ float step(float input, DType type) {
    kept[kTaps - 2] = input;
    return activate_convolution(older_taps + newest_weight * input, type);
  }

  __device__ void store(const Row& history) const {
    COREX_UNROLL
    for (int tap = 0; tap < kTaps - 1; ++tap) history.set(tap, kept[tap]);
  }
};

template <DType kState>
__global__ void __launch_bounds__(kThreads, 2) decode_kernel(const Params p) {
  __shared__ __align__(16) float qk[2 * kHead], values[kHead], outputs[kHead];
  let_next_kernel_start();
  const int head = blockIdx.x, token = blockIdx.y, element = threadIdx.x % kHead;
  // The first half of the block looks after q and v, and the second after k and the output.
  const bool is_first_half = threadIdx.x < kHead;
  const Row out = p.out.row(token).slice(head * kHead, kHead);
  const int64_t slot = p.slots.data ? p.slots.integer(token) : token;
  const bool is_padding = slot < 0 || slot == p.null_slot;
  if (is_padding || slot >= p.pool_size) {
    wait_for_earlier_kernels();
    if (!is_first_half) out.set(element, is_padding ? 0.0f : not_a_number());
    return;
  }

  const GpuTeam row_team{static_cast<int>(threadIdx.x % kRowLanes), kRowLanes, nullptr};
  const auto column = [&](int quad) { return (quad * kRowLanes + row_team.lane) * 4; };
  const int first_row = threadIdx.x / kRowLanes;
  char* rows = p.state + slot * p.slot_stride + head * p.head_stride + first_row * p.row_stride;
  float4 state[kPasses][kQuads];
  COREX_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    COREX_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      state[pass][quad] = load_quad<kState>(rows + pass * kPassRows * p.row_stride, column(quad));
    }
  }

  const int qk_index =
      ((is_first_half ? 0 : p.key_heads) + head / p.heads_per_key) * kHead + element;
  const int v_index = (2 * p.key_heads + head) * kHead + element;
  Matrix history = p.conv_state;
  history.data += slot * p.conv_slot_stride;
  const bool convolves = p.conv_weight.data != nullptr, normalizes = p.gate.data != nullptr;
  Channel qk_channel, v_channel;
  if (convolves) {
    qk_channel.load(p.conv_weight.row(qk_index), history.row(qk_index));
    if (is_first_half) v_channel.load(p.conv_weight.row(v_index), history.row(v_index));
  }
  const float a_log = p.a_log[head], dt_bias = p.dt_bias[head];
  const float norm_weight = normalizes ? p.norm_weight[element] : 0;

  wait_for_earlier_kernels();
  Matrix gate = p.gate;
  gate.data += token * p.gate_token_stride;
  const float qk_input = p.qkv.row(token)[qk_index], v_input = p.qkv.row(token)[v_index];
  const float b = p.b.row(token)[head], a = p.a.row(token)[head];
  const float z = normalizes ? gate.row(head)[element] : 0;
  qk[threadIdx.x] = convolves ? qk_channel.step(qk_input, p.qkv.dtype) : qk_input;
  if (is_first_half) values[element] = convolves ? v_channel.step(v_input, p.qkv.dtype) : v_input;
#if __CUDA_ARCH__ >= 900
  // The blocks of a key head form a cluster. All read its history before one overwrites it.
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  if (convolves && is_first_half) v_channel.store(history.row(v_index));
  const float beta = sigmoid(b), decay = decay_of(a, a_log, dt_bias);
  const float output_scale = norm_weight * silu(z);
  __syncthreads();

  float q_q = 0, k_k = 0, q_k = 0, state_q[kPasses] = {}, state_k[kPasses] = {};
  float4 key[kQuads];
  COREX_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    const float4 query = *reinterpret_cast<const float4*>(qk + column(quad));
    key[quad] = *reinterpret_cast<const float4*>(qk + kHead + column(quad));
    q_q = add_products(q_q, query, query);
    k_k = add_products(k_k, key[quad], key[quad]);
    q_k = add_products(q_k, query, key[quad]);
    COREX_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      state_q[pass] = add_products(state_q[pass], state[pass][quad], query);
      state_k[pass] = add_products(state_k[pass], state[pass][quad], key[quad]);
    }
  }
  const float q_scale = inverse_length(row_team.sum(q_q)) * inverse_sqrt(kHead);
  const float k_scale = inverse_length(row_team.sum(k_k));
  q_k = row_team.sum(q_k);
  float steps[kPasses];
  COREX_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = first_row + pass * kPassRows;
    steps[pass] = beta * (values[row] - decay * k_scale * row_team.sum(state_k[pass])) * k_scale;
    // The new state times q, from the old state's products.
    const float output = (decay * row_team.sum(state_q[pass]) + steps[pass] * q_k) * q_scale;
    if (row_team.lane == 0) outputs[row] = output;
  }
  __syncthreads();

  if (!is_first_half) {
    float scale = 1;
    if (normalizes) {
      float squares = 0;
      for (int i = this_warp().lane; i < kHead; i += kWarpSize) squares += outputs[i] * outputs[i];
      scale = inverse_sqrt(this_warp().sum(squares) / kHead + p.eps) * output_scale;
    }
    out.set(element, outputs[element] * scale);
  }
  COREX_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    COREX_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const float4 s = state[pass][quad], k = key[quad];
      const float step = steps[pass];
      store_quad<kState>(rows + pass * kPassRows * p.row_stride, column(quad),
                         {decay * s.x + step * k.x, decay * s.y + step * k.y,
                          decay * s.z + step * k.z, decay * s.w + step * k.w});
    }
  }
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  if (convolves && head % p.heads_per_key == 0) qk_channel.store(history.row(qk_index));
}

Matrix matrix_of(const View& view, int dim) {
  return {view.data, view.stride[dim], view.stride[dim + 1], view.dtype};
}

}  // namespace

bool gdn_decode_head128(const GdnArgs& a, const Cuda& device) {
  const int64_t heads = a.state.size[1], heads_per_key = heads / a.key_heads;
  const Sequences& sequences = a.sequences;
  if (a.state.size[2] != kHead || a.state.size[3] != kHead || !a.state.has_aligned_rows() ||
      sequences.starts || sequences.has_state || sequences.count > UINT16_MAX) {
    return false;
  }
  const int max_cluster = device.chip.code_arch >= 90 ? kMaxCluster : 1;
  if (a.conv_weight && (a.conv_weight.size[1] != kTaps || heads_per_key > max_cluster))
    return false;

  const Params p{static_cast<int>(a.key_heads),
                 static_cast<int>(heads_per_key),
                 a.eps,
                 sequences.null_slot,
                 sequences.pool_size,
                 sequences.slots.row(),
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
  const auto kernel = a.state.dtype == DType::f32    ? decode_kernel<DType::f32>
                      : a.state.dtype == DType::bf16 ? decode_kernel<DType::bf16>
                                                     : decode_kernel<DType::f16>;
  prefer_shared_memory(kernel, 0);
  const int cluster = a.conv_weight ? heads_per_key : 1;
  launch(device, {dim3(heads, sequences.count), kThreads, 0, a.static_weights, cluster}, kernel, p);
  return true;
}

}  // namespace corex
