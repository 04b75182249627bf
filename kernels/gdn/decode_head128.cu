// gdn.h for decoding one token a sequence, with heads of 128.
#include <type_traits>

#include "gdn/head128.cuh"

namespace corex {
namespace {

using namespace head128;

// With RaggedParams, for the single tokens among a batch's prompts.
template <DType kState, typename P, bool kLeavesL2 = false>
__global__ void __launch_bounds__(kThreads, 2) decode_kernel(const P p) {
  constexpr bool kRagged = std::is_same_v<P, RaggedParams>;
  __shared__ __align__(16) float vectors[3][kHead], outputs[kHead];
  __shared__ __align__(16) float squares[2][kHead / kWarpSize], beta_and_decay[2];
  let_next_kernel_start();
  const int head = blockIdx.x;
  int token = blockIdx.y;
  bool has_state = true;
  if constexpr (kRagged) {
    const Sequence sequence = p.sequences[blockIdx.y];
    if (!sequence.is_live || sequence.end - sequence.first != 1) return;
    token = sequence.first, has_state = sequence.has_state;
  }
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
  Matrix histories = p.conv_state, gates = p.gate;
  histories.data += slot * p.conv_slot_stride;
  gates.data += token * p.gate_token_stride;
  const Row history = histories.row(channel);
  float window[kTaps] = {}, taps[kTaps] = {};
  if (convolves) {
    COREX_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      if (tap < kTaps - 1 && has_state) window[tap] = history[tap];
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
  char* rows = p.state + slot * p.slot_stride + head * p.head_stride + first_row * p.row_stride;
  float4 state[kPasses][kQuads] = {};
  COREX_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    COREX_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      if (!has_state) continue;
      state[pass][quad] = load_quad<kState>(rows + pass * kPassRows * p.row_stride, column(quad));
    }
  }
  const Row input = role == kGate && normalizes
                        ? gates.row(head).slice(element, 1)
                        : p.qkv.row(token).slice(role == kGate ? 0 : channel, 1);
  const Row b = p.b.row(token).slice(head, 1), a = p.a.row(token).slice(head, 1);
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
  float output_scale = 1;
  if (role == kGate) {
    const float z = input[0], b_value = b[0], a_value = a[0];
    if (element == 0) beta_and_decay[0] = sigmoid(b_value);
    if (element == kWarpSize) beta_and_decay[1] = decay_of(a_value, taps[0], taps[1]);
    if (normalizes) output_scale = taps[2] * silu(z);
  } else {
    float value = window[kTaps - 1] = input[0];
    if (convolves) value = activate_convolution(sum + taps[kTaps - 1] * value, input.dtype);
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
    const float value = vectors[kValue][first_row + pass * kPassRows];
    steps[pass] = beta * (value - decay * key_scale * row_team.sum(recalled[pass])) * key_scale;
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
      store_quad<kState, kLeavesL2>(rows + pass * kPassRows * p.row_stride, column(quad), s);
      results[pass] = add_products(results[pass], s, query);
    }
  }
  const float query_scale = scale_of(kQuery) * inverse_sqrt(kHead);
  COREX_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const float output = row_team.sum(results[pass]) * query_scale;
    if (row_team.lane == 0) outputs[first_row + pass * kPassRows] = output;
  }
  __syncthreads();

  if (role != kGate) return;
  if (normalizes) {
    float total = 0;
    COREX_UNROLL
    for (int i = 0; i < kHead; i += kWarpSize) {
      total += outputs[i + this_warp().lane] * outputs[i + this_warp().lane];
    }
    output_scale *= inverse_sqrt(this_warp().sum(total) / kHead + p.eps);
  }
  p.out.row(token).set(head * kHead + element, outputs[element] * output_scale);
}

template <typename P>
void launch_decode(const GdnArgs& a, const P& params, bool starts_early, int cluster,
                   const Cuda& device) {
  // From 16 MiB on, the new states would push what later kernels need out of L2.
  const bool is_large = a.sequences.count * a.state.size[1] >= 256;
  const auto in_float =
      is_large ? decode_kernel<DType::f32, P, true> : decode_kernel<DType::f32, P>;
  const auto kernel = a.state.dtype == DType::f32    ? in_float
                      : a.state.dtype == DType::bf16 ? decode_kernel<DType::bf16, P>
                                                     : decode_kernel<DType::f16, P>;
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), 0);
  const dim3 blocks(a.state.size[1], a.sequences.count);
  launch(device, {blocks, kThreads, 0, starts_early, cluster}, kernel, params);
}

}  // namespace

bool gdn_decode_head128(const GdnArgs& a, const Cuda& device) {
  if (a.sequences.starts || a.sequences.has_state || a.sequences.stepwise || !takes(a) ||
      (a.conv_weight && !may_write_history(a, device.chip))) {
    return false;
  }
  const int cluster = a.conv_weight ? a.state.size[1] / a.key_heads : 1;
  launch_decode(a, params_of(a), a.static_weights, cluster, device);
  return true;
}

void decode_single_tokens(const GdnArgs& a, const Cuda& device) {
  launch_decode(a, RaggedParams{params_of(a), a.sequences}, false, 1, device);
}

}  // namespace corex
