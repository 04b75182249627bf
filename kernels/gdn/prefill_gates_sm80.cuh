// A warp works out beta and the running decay for one chunk of one value head.
#pragma once

#include "common/running_sum.cuh"
#include "gdn/prefill_sm80.cuh"

namespace corex {

// A token that forgets everything must not cost the later ones their digits in the running sum.
constexpr float kLeastLogDecay = -60;

struct Gates {
  float beta[kChunk];
  float log_decay[kChunk];  // to base 2, summed from the chunk's start
};

// An element of any format, loaded without a branch, so that several can be under way at once.
struct Pending {
  uint32_t low, high;

  __device__ static Pending at(const View& view, int64_t offset) {
    const int halves = view.dtype == DType::f32 ? 2 : 1;
    const uint16_t* element = reinterpret_cast<const uint16_t*>(view.data) + offset * halves;
    return {element[0], element[halves - 1]};
  }

  __device__ float value(DType type) const {
    return decode(type == DType::f32 ? low | high << 16 : low, type);
  }
};

// Of a lane's two tokens.
struct GateInputs {
  Pending b[2], a[2], a_log, dt_bias;
};

__device__ inline GateInputs load_gates(const PrefillArgs& a, int head, int64_t first, int tokens) {
  GateInputs inputs = {};
  COREX_FOR(i, 2) {
    const int64_t token = first + smaller(2 * lane_index() + i, tokens - 1);
    inputs.b[i] = Pending::at(a.b, token * a.b.stride[0] + head * a.b.stride[1]);
    inputs.a[i] = Pending::at(a.a, token * a.a.stride[0] + head * a.a.stride[1]);
  }
  if (a.a_log) {
    inputs.a_log = Pending::at(a.a_log, head * a.a_log.stride[0]);
    inputs.dt_bias = Pending::at(a.dt_bias, head * a.dt_bias.stride[0]);
  }
  return inputs;
}

// Past the sequence's end, a token neither writes nor decays.
__device__ inline void compute_gates(const PrefillArgs& a, const GateInputs& inputs, int tokens,
                                     Gates& gates) {
  const float rate = -kLog2E * expf(inputs.a_log.value(a.a_log.dtype));
  const float bias = inputs.dt_bias.value(a.dt_bias.dtype);
  float beta[2], log_decay[2];
  COREX_FOR(i, 2) {
    const float b_value = inputs.b[i].value(a.b.dtype), a_value = inputs.a[i].value(a.a.dtype);
    beta[i] = a.a_log ? sigmoid(b_value) : b_value;
    log_decay[i] = a.a_log ? rate * softplus(a_value + bias) : log2f(a_value);
    if (log_decay[i] < kLeastLogDecay) log_decay[i] = kLeastLogDecay;
    if (2 * lane_index() + i >= tokens) beta[i] = log_decay[i] = 0;
  }
  const float total = running_sum(log_decay[0] + log_decay[1]);
  const float earlier = __shfl_up_sync(~0u, total, 1);
  reinterpret_cast<float2*>(gates.beta)[lane_index()] = {beta[0], beta[1]};
  reinterpret_cast<float2*>(gates.log_decay)[lane_index()] = {
      (lane_index() ? earlier : 0.0f) + log_decay[0], total};
}

}  // namespace corex
