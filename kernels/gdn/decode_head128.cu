// gdn.h for decoding with heads of 128. A block holds one value head's state in registers, and
// loads it while the input projection is still running. Stepwise, it keeps it there through all of
// a sequence's tokens.
#include <type_traits>

#include "common/launch.cuh"
#include "common/team.cuh"
#include "gdn/gdn.h"

namespace corex {
namespace {

constexpr int kHead = 128, kThreads = 4 * kHead, kTaps = 4, kMaxCluster = 8;
constexpr int kRowLanes = 8, kQuads = kHead / kRowLanes / 4;  // a lane has four quads of a row
constexpr int kPassRows = kThreads / kRowLanes, kPasses = kHead / kPassRows;

struct Matrix {
  char* data;
  int64_t row_stride, column_stride;  // elements
  DType dtype;

  __device__ int64_t row_bytes() const { return row_stride * (dtype == DType::f32 ? 4 : 2); }
  __device__ Row row(int64_t i) const { return {data + i * row_bytes(), 0, column_stride, dtype}; }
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

// For the single tokens among a batch's prompts.
struct RaggedParams : Params {
  Sequences sequences;
};

struct StepwiseParams : RaggedParams {};

// An element whose load may still be under way: decoding it would wait for that.
__device__ uint32_t bits_at(const Row& row) {
  return row.dtype == DType::f32 ? *reinterpret_cast<const uint32_t*>(row.data)
                                 : *reinterpret_cast<const uint16_t*>(row.data);
}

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
    *reinterpret_cast<uint2*>(row + column * 2) = {encode_pair(v.x, v.y, kState),
                                                   encode_pair(v.z, v.w, kState)};
  }
}

__device__ float add_products(float total, float4 a, float4 b) {
  return total + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

// Before the recurrence, each quarter of the block looks after one of these, an element a thread.
enum Role { kQuery, kKey, kValue, kGate };

template <DType kState, typename P>
__global__ void __launch_bounds__(kThreads, std::is_same_v<P, StepwiseParams> ? 1 : 2)
    decode_kernel(const __grid_constant__ P p) {
  constexpr bool kRagged = !std::is_same_v<P, Params>,
                 kStepwise = std::is_same_v<P, StepwiseParams>;
  __shared__ __align__(16) float vectors[3][kHead], outputs[kHead];
  __shared__ __align__(16) float squares[2][kHead / kWarpSize], beta_and_decay[2];
  // For one token, the next kernel's weights would only delay this one's state.
  if ((kRagged && !kStepwise) || gridDim.y > 1) let_next_kernel_start();
  const int head = blockIdx.x;
  int token = blockIdx.y;
  Sequence sequence{};
  if constexpr (kRagged) {
    sequence = p.sequences[blockIdx.y];
    if (!sequence.is_live || (!kStepwise && sequence.end - sequence.first != 1))
      return wait_for_earlier_kernels();
    token = sequence.first;
  }
  const bool has_state = !kRagged || sequence.has_state;
  const int role = threadIdx.x / kHead, element = threadIdx.x % kHead;
  const int64_t slot = p.slots.data ? p.slots.integer(blockIdx.y) : blockIdx.y;
  const bool is_padding = slot < 0 || slot == p.null_slot;
  if (is_padding || slot >= p.pool_size) {
    wait_for_earlier_kernels();
    if (role == kGate)
      p.out.row(token).set(head * kHead + element, is_padding ? 0.0f : not_a_number());
    return;
  }

  const int key_head = head / p.heads_per_key;
  const int channel = (role * p.key_heads + (role == kValue ? head : key_head)) * kHead + element;
  const bool convolves = p.conv_weight.data && role != kGate, normalizes = p.gate.data;
  Matrix histories = p.conv_state;
  histories.data += slot * p.conv_slot_stride;
  const Row history = histories.row(channel);
  float window[kTaps] = {}, taps[kTaps] = {};
  if (convolves) {
    COREX_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      if (tap < kTaps - 1 && has_state)
        window[tap] = history[tap + (kStepwise ? sequence.kept_drafts : 0)];
      taps[tap] = p.conv_weight.row(channel)[tap];
    }
  } else if (role == kGate) {
    // These threads have no taps, and registers are scarce.
    taps[0] = p.a_log[head], taps[1] = p.dt_bias[head];
    if (normalizes) taps[2] = p.norm_weight[element];
  }

  const GpuTeam row_team{static_cast<int>(threadIdx.x % kRowLanes), kRowLanes, nullptr, true};
  const auto column = [&](int quad) { return (quad * kRowLanes + row_team.lane) * 4; };
  const int first_row = threadIdx.x / kRowLanes;
  const auto rows_in = [&](int64_t slot) {
    return p.state + slot * p.slot_stride + head * p.head_stride + first_row * p.row_stride;
  };
  char* rows = rows_in(slot);
  if constexpr (kStepwise) rows = rows_in(p.sequences.slot_before(blockIdx.y, sequence));
  float4 state[kPasses][kQuads] = {};
  COREX_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    COREX_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      if (!has_state) continue;
      state[pass][quad] = load_quad<kState>(rows + pass * kPassRows * p.row_stride, column(quad));
    }
  }
  const bool reads_gate = role == kGate && normalizes;
  Row input = reads_gate ? p.gate.row(head).slice(element, 1)
                         : p.qkv.row(token).slice(role == kGate ? 0 : channel, 1);
  if (reads_gate) input.data += token * p.gate_token_stride;
  Row b = p.b.row(token).slice(head, 1), a = p.a.row(token).slice(head, 1);
  float sum = taps[0] * window[0] + taps[1] * window[1] + taps[2] * window[2];
#if __CUDA_ARCH__ >= 900
  // The blocks of a key head form a cluster. All read its history before one overwrites it, and
  // the store makes sure that the reads have returned.
  if constexpr (!kRagged) {
    if (role != kGate) *static_cast<volatile float*>(&vectors[role][element]) = sum;
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }
#endif

  wait_for_earlier_kernels();
  let_next_kernel_start();
  uint32_t input_bits, b_bits = 0, a_bits = 0;
  const auto load_token = [&] {
    input_bits = bits_at(input);
    if (role == kGate) b_bits = bits_at(b), a_bits = bits_at(a);
  };
  load_token();
  COREX_NO_UNROLL
  do {
    float value = decode(input_bits, input.dtype), output_scale = 1;
    if (role == kGate) {
      if (element == 0) beta_and_decay[0] = sigmoid(decode(b_bits, b.dtype));
      if (element == kWarpSize)
        beta_and_decay[1] = decay_of(decode(a_bits, a.dtype), taps[0], taps[1]);
      if (normalizes) output_scale = taps[2] * silu(value);
    } else {
      window[kTaps - 1] = value;
      if (kStepwise)
        sum =
            fmaf(taps[2], window[2], fmaf(taps[1], window[1], unfused_product(taps[0], window[0])));
      if (convolves) value = activate_convolution(fmaf(taps[kTaps - 1], value, sum), input.dtype);
      vectors[role][element] = value;
      if (role != kValue) {
        const float total = this_warp().sum(value * value);
        if (this_warp().lane == 0) squares[role][element / kWarpSize] = total;
      }
      if (!kRagged && convolves && (role == kValue || head == key_head * p.heads_per_key)) {
        COREX_UNROLL
        for (int tap = 1; tap < kTaps; ++tap) history.set(tap - 1, window[tap]);
      }
    }
    bool stores = true;
    if constexpr (kStepwise) {
      const int64_t target = p.sequences.slot_after(blockIdx.y, sequence, token);
      stores = !p.sequences.is_padding(target), rows = rows_in(target);
      window[0] = window[1], window[1] = window[2], window[2] = window[3];
      input.data += reads_gate ? p.gate_token_stride : p.qkv.row_bytes();
      b.data += p.b.row_bytes(), a.data += p.a.row_bytes();
      if (token + 1 < sequence.end) load_token();
    }
    __syncthreads();

    const auto quad_of = [&](int which, int quad) {
      return *reinterpret_cast<const float4*>(vectors[which] + column(quad));
    };
    const auto scale_of = [&](int which) {
      float total = squares[which][0];
      COREX_UNROLL
      for (int w = 1; w < kHead / kWarpSize; ++w) total += squares[which][w];
      return inverse_length(total);
    };
    float recalled[kPasses] = {}, steps[kPasses], results[kPasses] = {};
    COREX_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      COREX_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        recalled[pass] = add_products(recalled[pass], state[pass][quad], quad_of(kKey, quad));
      }
    }
    const float beta = beta_and_decay[0], decay = beta_and_decay[1], key_scale = scale_of(kKey);
    COREX_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const float wanted = vectors[kValue][first_row + pass * kPassRows];
      steps[pass] = beta * (wanted - decay * key_scale * row_team.sum(recalled[pass])) * key_scale;
    }
    COREX_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const float4 key = quad_of(kKey, quad), query = quad_of(kQuery, quad);
      COREX_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        float4& s = state[pass][quad];
        const float step = steps[pass];
        s = {decay * s.x + step * key.x, decay * s.y + step * key.y, decay * s.z + step * key.z,
             decay * s.w + step * key.w};
        if (stores) store_quad<kState>(rows + pass * kPassRows * p.row_stride, column(quad), s);
        results[pass] = add_products(results[pass], s, query);
        if (kStepwise)
          s = {round_to(s.x, kState), round_to(s.y, kState), round_to(s.z, kState),
               round_to(s.w, kState)};
      }
    }
    const float query_scale = scale_of(kQuery) * inverse_sqrt(kHead);
    COREX_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const float output = row_team.sum(results[pass]) * query_scale;
      if (row_team.lane == 0) outputs[first_row + pass * kPassRows] = output;
    }
    __syncthreads();

    if (role != kGate) continue;
    if (normalizes) {
      float total = 0;
      COREX_UNROLL
      for (int i = 0; i < kHead; i += kWarpSize) {
        total += outputs[i + this_warp().lane] * outputs[i + this_warp().lane];
      }
      output_scale *= inverse_sqrt(this_warp().sum(total) / kHead + p.eps);
    }
    p.out.row(token).set(head * kHead + element, outputs[element] * output_scale);
  } while (kStepwise && ++token < sequence.end);
}

Matrix matrix_of(const View& view, int dim) {
  return {view.data, view.stride[dim], view.stride[dim + 1], view.dtype};
}

Params params_of(const GdnArgs& a) {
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

template <typename P>
void launch_decode(const GdnArgs& a, const P& params, bool starts_early, int cluster,
                   const Cuda& device) {
  const auto kernel = a.state.dtype == DType::f32    ? decode_kernel<DType::f32, P>
                      : a.state.dtype == DType::bf16 ? decode_kernel<DType::bf16, P>
                                                     : decode_kernel<DType::f16, P>;
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), 0);
  const dim3 blocks(a.state.size[1], a.sequences.count);
  launch(device, {blocks, kThreads, 0, starts_early, cluster}, kernel, params);
}

}  // namespace

bool gdn_decode_head128(const GdnArgs& a, const Cuda& device) {
  const int64_t heads = a.state.size[1], heads_per_key = heads / a.key_heads;
  const Sequences& sequences = a.sequences;
  if (a.state.size[2] != kHead || a.state.size[3] != kHead || !a.state.has_aligned_rows() ||
      !a.has_dense_heads() || sequences.count > UINT16_MAX || sequences.tokens > INT32_MAX ||
      (a.conv_weight && a.conv_weight.size[1] != kTaps)) {
    return false;
  }
  if (sequences.stepwise) {
    if (sequences.count > 0)
      launch_decode(a, StepwiseParams{{params_of(a), sequences}}, a.static_weights, 1, device);
    if (a.conv_weight)
      advance_conv_states({a.qkv, {}, a.conv_weight, a.conv_state, sequences}, device);
    fill_idle_tokens(a.out, sequences, device);
    return true;
  }
  const int max_cluster = device.chip.code_arch >= 90 ? kMaxCluster : 1;
  if (sequences.starts || sequences.has_state || (a.conv_weight && heads_per_key > max_cluster))
    return false;

  const int cluster = a.conv_weight ? heads_per_key : 1;
  launch_decode(a, params_of(a), a.static_weights, cluster, device);
  return true;
}

void decode_single_tokens(const GdnArgs& a, const Cuda& device) {
  launch_decode(a, RaggedParams{params_of(a), a.sequences}, false, 1, device);
}

}  // namespace corex
