// gdn.h for stepwise sequences, with heads of 128: drafts, and prompts under batch invariance. Only
// the recurrence must go token by token, so what comes before and after it takes four at a time.
#include "gdn/steps_head128.cuh"

namespace corex {
namespace {

using namespace head128;

constexpr int kWarpsOfRole = kHead / kWarpSize;
static_assert(kGroup == kThreads / kHead);

struct Group {
  alignas(16) float vectors[kGroup][3][kHead], outputs[kGroup][kHead];
  alignas(16) float squares[kGroup][2][kWarpsOfRole];
  float beta[kGroup], decay[kGroup];
  int64_t slots[kGroup];
  int first_channels[3];  // of q, k and v, as is the next
  bool writes_history[3];
};

__device__ Row history_in(const Params& p, int64_t slot, int channel) {
  Matrix histories = p.conv_state;
  histories.data += slot * p.conv_slot_stride;
  return histories.row(channel);
}

// A checkpoint ends a group.
template <DType kType>
__device__ void write_history(const StepsParams& p, const Sequence& sequence, int first, int count,
                              int channel, const Inputs<kType, kGroup>& inputs) {
  static_assert(kChunk % kGroup == 0);
  const bool has_drafts = static_cast<bool>(p.sequences.accepted);
  const int64_t slot =
      has_drafts ? sequence.slot : p.sequences.slot_after(blockIdx.y, sequence, first + count - 1);
  if (slot < 0) return;
  const int oldest = has_drafts ? 1 : count, place = has_drafts ? first - sequence.first : 0;
  const Row history = history_in(p, slot, channel).slice(place, 0);
  const auto write = [&](const Row& row) { inputs.keep(row, oldest, count); };
  if (history.dtype == DType::bf16) return write(typed<DType::bf16>(history));
  write(history.dtype == DType::f16 ? typed<DType::f16>(history) : typed<DType::f32>(history));
}

// For the threads of q, k and v.
template <DType kType>
__device__ void convolve(const StepsParams& p, const Sequence& sequence, int first, int count,
                         Channel& own, Group& group) {
  const int role = threadIdx.x / kHead, element = threadIdx.x % kHead;
  const int channel = group.first_channels[role] + element;
  const Row tokens{typed<kType>(p.qkv.row(first)).address(channel), count, p.qkv.row_stride, kType};
  Inputs<kType, kGroup> inputs;
  inputs.read(tokens, count, own);
  const Channel constants = own;
  float values[kGroup];
  COREX_UNROLL
  for (int t = 0; t < kGroup; ++t)
    values[t] = group.vectors[t][role][element] = inputs.convolved(t, constants);
  if (role != kValue) {
    COREX_UNROLL
    for (int t = 0; t < kGroup; ++t) {
      const float total = this_warp().sum(unfused_product(values[t], values[t]));
      if (this_warp().lane == 0) group.squares[t][role][element / kWarpSize] = total;
    }
  }
  if (group.writes_history[role]) write_history(p, sequence, first, count, channel, inputs);
}

// For the other threads. Each of three warps has a job, and a lane for each token.
__device__ void read_gates(const StepsParams& p, const Sequence& sequence, int first, int count,
                           const Channel& own, Group& group) {
  const int job = threadIdx.x % kHead / kWarpSize, t = this_warp().lane;
  if (t >= count) return;
  if (job == 0) group.beta[t] = sigmoid(p.b.row(first + t)[blockIdx.x]);
  if (job == 1) group.decay[t] = decay_of(p.a.row(first + t)[blockIdx.x], own.taps[0], own.taps[1]);
  if (job == 2) group.slots[t] = p.sequences.slot_after(blockIdx.y, sequence, first + t);
}

// A thread's part of a head's state.
template <DType kState>
struct StateRows {
  float4 quads[kPasses][kQuads] = {};

  static __device__ int row(int pass) { return threadIdx.x / kRowLanes + pass * kPassRows; }
  static __device__ int column(int quad) {
    return (quad * kRowLanes + threadIdx.x % kRowLanes) * 4;
  }
  static __device__ char* address(const Params& p, int64_t slot, int pass) {
    return p.state + slot * p.slot_stride + blockIdx.x * p.head_stride + row(pass) * p.row_stride;
  }

  __device__ void load(const Params& p, int64_t slot) {
    COREX_UNROLL
    for (int i = 0; i < kPasses * kQuads; ++i)
      quads[i / kQuads][i % kQuads] =
          load_quad<kState>(address(p, slot, i / kQuads), column(i % kQuads));
  }

  __device__ void store(const Params& p, int64_t slot) const {
    COREX_UNROLL
    for (int i = 0; i < kPasses * kQuads; ++i)
      store_quad<kState>(address(p, slot, i / kQuads), column(i % kQuads),
                         quads[i / kQuads][i % kQuads]);
  }

  __device__ void advance(Group& group, int t) {
    const GpuTeam team{static_cast<int>(threadIdx.x % kRowLanes), kRowLanes, nullptr, true};
    const auto quad_of = [&](int role, int quad) {
      return *reinterpret_cast<const float4*>(group.vectors[t][role] + column(quad));
    };
    const auto scale_of = [&](int role) {
      const float4 parts = *reinterpret_cast<const float4*>(group.squares[t][role]);
      return inverse_length(parts.x + parts.y + parts.z + parts.w);
    };
    float sums[kPasses] = {}, steps[kPasses];
    COREX_UNROLL
    for (int i = 0; i < kQuads * kPasses; ++i) {
      const int quad = i / kPasses, pass = i % kPasses;
      sums[pass] = add_products(sums[pass], quads[pass][quad], quad_of(kKey, quad));
    }
    const float decay = group.decay[t], key_scale = scale_of(kKey);
    COREX_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const float recalled = decay * key_scale * team.sum(sums[pass]);
      steps[pass] = group.beta[t] * (group.vectors[t][kValue][row(pass)] - recalled) * key_scale;
      sums[pass] = 0;
    }
    COREX_UNROLL
    for (int i = 0; i < kQuads * kPasses; ++i) {
      const int quad = i / kPasses, pass = i % kPasses;
      const float4 key = quad_of(kKey, quad);
      float4& s = quads[pass][quad];
      s = {decay * s.x + steps[pass] * key.x, decay * s.y + steps[pass] * key.y,
           decay * s.z + steps[pass] * key.z, decay * s.w + steps[pass] * key.w};
      sums[pass] = add_products(sums[pass], s, quad_of(kQuery, quad));
      s = {round_to(s.x, kState), round_to(s.y, kState), round_to(s.z, kState),
           round_to(s.w, kState)};
    }
    const float query_scale = scale_of(kQuery) * inverse_sqrt(kHead);
    COREX_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const float output = team.sum(sums[pass]) * query_scale;
      if (team.lane == 0) group.outputs[t][row(pass)] = output;
    }
  }
};

template <DType kState, DType kType>
__global__ void __launch_bounds__(kThreads, 2) steps_kernel(const __grid_constant__ StepsParams p) {
  __shared__ Group group;
  __shared__ Channel channels[kThreads];  // here, to leave the registers to the state
  // For one sequence, the next kernel's weights would only delay this one's state.
  if (gridDim.y > 2) let_next_kernel_start();
  if (blockIdx.y == p.sequences.count) return fill_idle_tokens(p);
  __shared__ alignas(Sequence) char sequence_bytes[sizeof(Sequence)];
  Sequence& sequence = *reinterpret_cast<Sequence*>(sequence_bytes);
  const int role = threadIdx.x / kHead, element = threadIdx.x % kHead;
  if (threadIdx.x == 0) sequence = p.sequences[blockIdx.y];
  if (role != kGate && element == kWarpSize) {
    const int key_head = blockIdx.x / p.heads_per_key;
    group.first_channels[role] = p.first_channel(role, key_head);
    group.writes_history[role] = p.owns_history(role, key_head);
  }
  __syncthreads();
  if (!sequence.is_live) return wait_for_earlier_kernels();

  StateRows<kState> state;
  if (sequence.has_state) state.load(p, p.sequences.slot_before(blockIdx.y, sequence));
  Channel& own = channels[threadIdx.x];
  if (role == kGate) {
    own = {{p.a_log[blockIdx.x], p.dt_bias[blockIdx.x]}};
  } else {
    const int channel = group.first_channels[role] + element;
    const Row history = history_in(p, sequence.slot, channel).slice(sequence.kept_drafts, 0);
    own = load_channel(p.conv_weight.row(channel), history, sequence.has_state);
  }
  own.norm_weight = p.norm_weight[element];
  say_history_is_read();
  wait_for_readers_of_history();

  wait_for_earlier_kernels();
  let_next_kernel_start();
  COREX_NO_UNROLL
  for (int first = sequence.first; first < sequence.end; first += kGroup) {
    const int count = smaller<int64_t>(sequence.end - first, kGroup);
    // After the recurrence each quarter of the block takes a token.
    Matrix gates = p.gate;
    gates.data += (first + smaller(role, count - 1)) * p.gate_token_stride;
    const float gate = typed<kType>(gates.row(blockIdx.x))[element];
    if (role == kGate) {
      read_gates(p, sequence, first, count, own, group);
    } else {
      convolve<kType>(p, sequence, first, count, own, group);
    }
    __syncthreads();
    COREX_NO_UNROLL
    for (int t = 0; t < count; ++t) {
      state.advance(group, t);
      if (!p.sequences.is_padding(group.slots[t])) state.store(p, group.slots[t]);
    }
    __syncthreads();
    if (role >= count) continue;
    const float4 part = reinterpret_cast<const float4*>(group.outputs[role])[this_warp().lane];
    const float inverse =
        inverse_sqrt(this_warp().sum(add_products(0, part, part)) / kHead + p.eps);
    const float scale = own.norm_weight * silu(gate) * inverse;
    typed<kType>(p.out.row(first + role))
        .set(blockIdx.x * kHead + element, group.outputs[role][element] * scale);
  }
}

template <DType kState>
auto kernel_for(DType type) {
  return type == DType::f32    ? steps_kernel<kState, DType::f32>
         : type == DType::bf16 ? steps_kernel<kState, DType::bf16>
                               : steps_kernel<kState, DType::f16>;
}

}  // namespace

bool gdn_steps_head128(const GdnArgs& a, const Cuda& device) {
  const Sequences& sequences = a.sequences;
  const bool has_fresh_decodes = !sequences.starts && sequences.has_state;
  if (!(sequences.stepwise || has_fresh_decodes) || !takes_steps(a)) return false;
  const StepsParams params{{params_of(a), a.sequences}, may_write_history(a, device.chip)};
  const auto kernel = a.state.dtype == DType::f32    ? kernel_for<DType::f32>(a.qkv.dtype)
                      : a.state.dtype == DType::bf16 ? kernel_for<DType::bf16>(a.qkv.dtype)
                                                     : kernel_for<DType::f16>(a.qkv.dtype);
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), 0);
  const dim3 blocks(a.state.size[1], a.sequences.count + 1);
  launch(device, {blocks, kThreads, 0, a.static_weights, params.cluster()}, kernel, params);
  finish_history(a, params, device);
  return true;
}

}  // namespace corex
