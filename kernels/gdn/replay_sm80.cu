// gdn.h with rings, for heads of 128. A block takes a head, and a launch up to four of its tokens.
#include "gdn/ring_head_sm80.cuh"

namespace corex {
namespace {

using namespace head128;

constexpr int kStateBytes = kHead * kHead * sizeof(float), kMostResident = 3;
constexpr int kMostSparingStates = 1024;  // on an H100, more are read sooner with the usual policy

template <DType kType>
__device__ Row row_at(void* data, int64_t stride) {
  return {static_cast<char*>(data), 0, static_cast<int>(stride), kType};
}

// A copy with constants where there can be no choice, for the compiler to fold.
template <int kCount>
__device__ Sequence own_sequence(const Sequences& all) {
  const auto known = [](const View& v, int rank) {
    return View{v.data, DType::i32, rank, {}, {static_cast<int>(v.stride[0])}};
  };
  Sequences few{all.count, all.tokens, all.pool_size, known(all.slots, 1)};
  few.null_slot = all.null_slot;
  if (kCount == 1 || !all.starts) return few[blockIdx.y];
  few.starts = known(all.starts, 1), few.accepted = known(all.accepted, 1);
  few.most_tokens = all.most_tokens;
  return few[blockIdx.y];
}

// With kCount = 1, for a batch without `starts`.
template <DType kType, int kCount>
__global__ void __launch_bounds__(kBlock, resident_blocks(kMostResident))
    replay_kernel(const __grid_constant__ ReplayParams p) {
#if __CUDA_ARCH__ >= 800
  using Element = Bits<kType>;
  extern __shared__ float4 state[];
  __shared__ Shared<kType, kCount> shared;
  let_next_kernel_start();
  if (kCount > 1 && blockIdx.y == p.sequences.count) return fill_idle_tokens(p);
  const int done = kCount == 1 ? 0 : p.done;
  Sequence sequence = own_sequence<kCount>(p.sequences);
  if (done > 0) sequence.first += done, sequence.kept_drafts = done - 1;
  const int role = threadIdx.x / kHead, element = threadIdx.x % kHead, t = lane_t();
  const int in_heads = blockIdx.x * kHead + element;
  if (!sequence.is_live || sequence.first >= sequence.end) {
    wait_for_earlier_kernels();
    if (kCount == 1 && role == 0)
      typed<kType>(p.out.row(blockIdx.y)).set(in_heads, sequence.filler);
    return;
  }

  const int slot = sequence.slot, first = sequence.first;
  const int count = kCount == 1 ? 1 : smaller<int>(sequence.end - first, kCount);
  const int key_head = p.by_heads_per_key.quotient(blockIdx.x);
  const int channel = p.first_channel(role, key_head) + element;
  const auto history = [&](int channel, int age) {
    const int ages = p.conv_state.column_stride;
    const int place = channel * static_cast<int>(p.conv_state.row_stride) + age * ages;
    return row_at<kType>(
        at<char>(p.conv_state.data, slot, p.conv_slot_stride, place * sizeof(Element)), ages);
  };
  const auto tokens = [&](int channel, int from) {
    return row_at<kType>(at<Element>(p.qkv.data, from, p.qkv.row_stride, channel),
                         p.qkv.row_stride);
  };
  const auto load = [&](int channel) {
    const Row taps = row_at<kType>(at<Element>(p.conv_weight.data, channel, kTaps, 0), 1);
    const Row window =
        done > 0 ? tokens(channel, first - (kTaps - 1)) : history(channel, sequence.kept_drafts);
    return load_channel(taps, typed<kType>(window), true);
  };
  Head<kType, kCount> head{p, shared, state, slot};
  head.fetch_state();

  // A thread convolves a channel of q and one of v, or else one of k, and reads the gates. Each
  // kind has its own copy of this, so that no branch comes between its loads.
  Inputs<kType, kCount> inputs;
  const auto read_tokens = [&](auto kind) {
    constexpr bool kHasValue = decltype(kind)::value;
    head.held = p.ring.held(sequence, blockIdx.x);
    const int value_channel = p.first_channel(kValue, key_head) + element;
    Channel own = load(channel);
    Channel second =
        kHasValue
            ? load(value_channel)
            : Channel{{p.a_log[blockIdx.x], p.dt_bias[blockIdx.x]}, {}, p.norm_weight[element]};
    head.fetch_ring();
    head.weigh();
    wait_for_earlier_kernels();
    inputs.read(tokens(channel, first), count, own);
    if constexpr (kHasValue) {
      Inputs<kType, kCount> values;
      values.read(tokens(value_channel, first), count, second);
      COREX_UNROLL
      for (int i = 0; i < kCount; ++i)
        shared.values[i][element] = encode(values.convolved(i, second), kType);
      if (p.writes_history) values.keep(history(value_channel, done), 1, count);
    } else {
      float gates[kCount];
      COREX_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const int token = first + smaller(i, count - 1);
        gates[i] = row_at<kType>(at<char>(p.gate.data, token, p.gate_token_stride, 0), 1)[in_heads];
      }
      // The first warp of these finds beta, and the last the decay.
      const Matrix& source = element < kWarpSize ? p.b : p.a;
      const int token = first + smaller(t, count - 1);
      const float x =
          decode(*at<Element>(source.data, token, source.row_stride, blockIdx.x), kType);
      COREX_UNROLL
      for (int i = 0; i < kCount; ++i)
        shared.gates[i][element] = second.norm_weight * silu(gates[i]);
      if (element < kCount) shared.beta[t] = sigmoid(x);
      if (element >= kHead - 4 && t < kCount)
        shared.decay[t] = decay_of(x, second.taps[0], second.taps[1]);
    }
    COREX_UNROLL
    for (int i = 0; i < kCount; ++i)
      shared.vectors[2 * i + role][element] = encode(inputs.convolved(i, own), kType);
  };
  role == kQuery ? read_tokens(std::true_type{}) : read_tokens(std::false_type{});
  wait_for_copies();
  __syncthreads();
  say_history_is_read();

  head.find_dots();
  const float4 of_stored = head.products_of_stored();
  __syncthreads();

  float2 write{}, output;
  head.advance(of_stored, count, write, output);
  float squares = output.x * output.x + output.y * output.y;
  COREX_UNROLL
  for (int gap = 4; gap < kWarpSize; gap *= 2) squares += __shfl_xor_sync(~0u, squares, gap);
  if (t < count && lane_g() == 0) shared.squares[t][threadIdx.x / kWarpSize] = squares;
  __syncthreads();

  const bool overflows = p.ring.overflows(sequence, head.held);
  if (t < count) {
    const float4* parts = reinterpret_cast<const float4*>(shared.squares[t]);
    const float4 ones{1, 1, 1, 1};
    const float total = add_products(0, parts[0], ones) + add_products(0, parts[1], ones);
    const float inverse = inverse_sqrt(total / kHead + p.eps);
    const float* gates = shared.gates[t] + first_row();
    const int place = blockIdx.x * kHead + first_row(), entry = (overflows ? 0 : head.held) + t;
    const Row out = row_at<kType>(at<Element>(p.out.data, first + t, p.out.row_stride, place), 1);
    out.set(0, output.x * (gates[0] * inverse));
    out.set(1, output.y * (gates[1] * inverse));
    head.append(entry, write);
    if (first_row() == 0) p.ring.count(slot, blockIdx.x, done + t) = entry + 1;
  }
  if (overflows) head.store_true_state();
  wait_for_readers_of_history();
  if (p.owns_history(role, key_head)) inputs.keep(history(channel, done), 1, count);
#endif
}

template <int kCount>
auto kernel_for(DType type) {
  return type == DType::f32    ? replay_kernel<DType::f32, kCount>
         : type == DType::bf16 ? replay_kernel<DType::bf16, kCount>
                               : replay_kernel<DType::f16, kCount>;
}

// As `at` needs it.
bool is_dense_from(int dim, const View& view) {
  int64_t size = 1;
  for (int d = view.rank - 1; d >= dim; size *= view.size[d--]) {
    if (view.size[d] > 1 && view.stride[d] != size) return false;
  }
  return true;
}

bool takes_replay(const GdnArgs& a) {
  const Sequences& s = a.sequences;
  const Ring& ring = a.ring;
  for (const View& view : {a.qkv, a.gate, a.b, a.a, a.state, ring.writes, ring.keys, ring.decays}) {
    if (!is_dense_from(1, view) || view.stride_bytes(0) > INT32_MAX) return false;
  }
  for (const View& view : {a.b, a.a, a.conv_weight, a.conv_state}) {
    if (view.dtype != a.qkv.dtype) return false;
  }
  for (const View& view : {s.slots, s.starts, s.accepted}) {
    if (view && (view.dtype != DType::i32 || view.stride[0] > INT32_MAX)) return false;
  }
  const View& history = a.conv_state;
  const int64_t span =
      history.stride_bytes(1) * history.size[1] + history.stride_bytes(2) * history.size[2];
  return takes_steps(a) && ring.decays.size[2] <= kMostEntries<kGroup> &&
         ring.writes.has_aligned_rows() && ring.keys.has_aligned_rows() &&
         is_dense_from(0, a.conv_weight) && larger(history.stride_bytes(0), span) <= INT32_MAX;
}

}  // namespace

bool gdn_replay_head128(const GdnArgs& a, const Cuda& device) {
  const Chip& chip = device.chip;
  if (chip.code_arch < 80 || !takes_replay(a)) return false;
  const Sequences& sequences = a.sequences;
  const bool is_single = !sequences.starts && a.ring.decays.size[2] <= kMostEntries<1>;
  const auto kernel = is_single ? kernel_for<1>(a.qkv.dtype) : kernel_for<kGroup>(a.qkv.dtype);
  const int64_t heads = a.state.size[1], states = sequences.count * heads;
  // Blocks that start early would crowd onto the first multiprocessors to fall free. Asking for
  // more shared memory than they need spreads them.
  const auto bytes_for = [&](int64_t resident) {
    return larger<size_t>(kStateBytes, chip.shared_bytes_per_multiprocessor / (resident + 1));
  };
  const size_t bytes = bytes_for(larger<int64_t>(ceil_div(states, chip.multiprocessors), 1));
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), bytes_for(1));
  ReplayParams params{{{params_of(a), sequences}, may_write_history(a, chip)},
                      a.ring,
                      Divisor(heads / a.key_heads),
                      states <= kMostSparingStates};
  const dim3 blocks(heads, sequences.count + !is_single);
  for (; params.done < sequences.most_tokens; params.done += kGroup) {
    const bool starts_early = a.static_weights && params.done == 0;
    launch(device, {blocks, kBlock, bytes, starts_early, params.cluster()}, kernel, params);
  }
  finish_history(a, params, device);
  return true;
}

}  // namespace corex
