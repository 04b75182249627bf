// What the kernels for a few tokens a sequence share: a thread convolves one channel for a group of
// tokens. The sums are spelled out, since a token's bits must not depend on its place in a group.
#pragma once

#include "gdn/head128.cuh"

namespace corex::head128 {

constexpr int kGroup = 4;

struct StepsParams : RaggedParams {
  bool writes_history;  // if not, a second launch does

  int cluster() const { return writes_history ? heads_per_key : 1; }

  __device__ int first_channel(int role, int key_head) const {
    return (role * key_heads + (role == kValue ? blockIdx.x : key_head)) * kHead;
  }

  __device__ bool owns_history(int role, int key_head) const {
    return writes_history && (role == kValue || blockIdx.x == key_head * heads_per_key);
  }
};

// A thread's constants and last inputs. The gates' threads hold a_log and dt_bias as their taps.
struct alignas(16) Channel {
  float taps[kTaps], window[kTaps - 1];
  float norm_weight;
};

// For a last row of blocks, which has no sequence.
__device__ inline void fill_idle_tokens(const StepsParams& p) {
  let_next_kernel_start();
  for (int64_t token = threadIdx.x; token < p.sequences.tokens; token += blockDim.x) {
    const Sequence sequence = p.sequences.holding(token);
    if (sequence.is_live) continue;
    wait_for_earlier_kernels();
    COREX_NO_UNROLL
    for (int i = 0; i < kHead; ++i) p.out.row(token).set(blockIdx.x * kHead + i, sequence.filler);
  }
  wait_for_earlier_kernels();
}

// With the format as a constant, a thread's loads travel together.
template <DType kType>
__device__ Row typed(Row row) {
  row.dtype = kType;
  return row;
}

__device__ inline Channel load_channel(const Row& weights, const Row& history, bool has_state) {
  Channel channel{};
  COREX_UNROLL
  for (int tap = 0; tap < kTaps; ++tap) {
    channel.taps[tap] = weights[tap];
    if (tap < kTaps - 1 && has_state) channel.window[tap] = history[tap];
  }
  return channel;
}

// The blocks of a key head share its history. Each says when it has stored what it read of that.
__device__ inline void say_history_is_read() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

__device__ inline void wait_for_readers_of_history() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// A channel's three inputs before a group of up to kCount tokens, and then the group's own.
template <DType kType, int kCount>
struct Inputs {
  float at[kTaps - 1 + kCount];

  // The last token stands in for those that the group lacks. Moves the channel's window on.
  __device__ void read(const Row& tokens, int count, Channel& own) {
    COREX_UNROLL
    for (int t = 0; t < kCount; ++t) at[kTaps - 1 + t] = tokens[smaller(t, count - 1)];
    COREX_UNROLL
    for (int age = 0; age < kTaps - 1; ++age) at[age] = own.window[age];
    COREX_UNROLL
    for (int age = 0; age < kTaps - 1; ++age) own.window[age] = at[kCount + age];
  }

  __device__ float convolved(int t, const Channel& own) const {
    float sum = 0;
    COREX_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) sum = fmaf(own.taps[tap], at[t + tap], sum);
    return activate_convolution(sum, kType);
  }

  // Writes the inputs from `oldest` on, that one at the start of `history`.
  __device__ void keep(const Row& history, int oldest, int count) const {
    COREX_UNROLL
    for (int i = 1; i < kTaps - 1 + kCount; ++i) {
      if (i >= oldest && i < kTaps - 1 + count) history.set(i - oldest, at[i]);
    }
  }
};

inline bool takes_steps(const GdnArgs& a) {
  return a.conv_weight && a.gate && takes(a) &&
         !is_refused(a.gate.dtype != a.qkv.dtype               ? kOtherGateType
                     : a.sequences.tokens > INT32_MAX - kGroup ? kHugeBatch
                                                               : nullptr);
}

inline void finish_history(const GdnArgs& a, const StepsParams& params, const Cuda& device) {
  if (!params.writes_history)
    advance_conv_states({a.qkv, {}, a.conv_weight, a.conv_state, a.sequences}, device);
}

}  // namespace corex::head128
