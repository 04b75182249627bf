// gdn.h with rings, for heads of 128. A block takes a head, and its tokens four at a time.
#include "gdn/ring_head_sm80.cuh"

namespace corex {
namespace {

using namespace head128;

constexpr int kMostResident = COREX_NVIDIA_ARCH >= 900 ? 3 : 2;  // as shared memory allows

template <DType kType>
__device__ void store_pair(Bits<kType>* to, float low, float high) {
  if constexpr (kType == DType::f32) {
    *reinterpret_cast<float2*>(to) = {low, high};
  } else {
    *reinterpret_cast<uint32_t*>(to) = encode_pair(low, high, kType);
  }
}

// A copy with constants where there can be no choice, for the compiler to fold.
template <int kCount>
__device__ Sequence sequence_at(const Sequences& all, int index) {
  const auto known = [](const View& v) { return View{v.data, DType::i32, 1, {}, {v.stride[0]}}; };
  Sequences few{all.count, all.tokens, all.pool_size, known(all.slots)};
  few.null_slot = all.null_slot;
  if (kCount == 1 || !all.starts) return few[index];
  few.starts = known(all.starts), few.accepted = known(all.accepted);
  few.most_tokens = all.most_tokens;
  return few[index];
}

// The block's head of the tokens that no live sequence has. The first and last blocks also take
// those before and after all sequences.
template <DType kType>
__device__ void fill_idle_tokens(const ReplayParams& p, bool is_live, float filler) {
  const Sequences& all = p.steps.sequences;
  const int tokens = all.tokens;
  const auto start = [&](int index) {
    const int token =
        all.starts ? reinterpret_cast<const int*>(all.starts.data)[index * all.starts.stride[0]]
                   : index;
    return larger(smaller(token, tokens), 0);
  };
  const auto fill = [&](int first, int end, float value) {
    const int column = blockIdx.x * kHead + threadIdx.x % kHead;
    COREX_NO_UNROLL
    for (int token = first + threadIdx.x / kHead; token < end; token += kBlock / kHead)
      *p.out.at<Bits<kType>>(token, column) = encode(value, kType);
  };
  const int first = start(blockIdx.y), end = start(blockIdx.y + 1);
  if (!is_live) fill(first, end, filler);
  if (blockIdx.y == 0) fill(0, first, 0);
  if (blockIdx.y == gridDim.y - 1) fill(end, tokens, 0);
}

// A channel's taps and inputs as they were loaded. Decoding them would wait for the loads.
template <DType kType, int kCount>
struct Loaded {
  std::conditional_t<kType == DType::f32, uint4, uint2> taps;
  uint32_t window[kTaps - 1], tokens[kCount];

  __device__ void load(const ReplayParams& p, int channel, const Row& history) {
    taps = *p.taps.at<decltype(taps)>(channel);
    COREX_UNROLL
    for (int age = 0; age < kTaps - 1; ++age)
      window[age] = *reinterpret_cast<const Bits<kType>*>(history.address(age));
  }

  // The last token stands in for those that the group lacks.
  __device__ void read(const Strided& column, int first, int count) {
    COREX_UNROLL
    for (int i = 0; i < kCount; ++i)
      tokens[i] = *column.at<Bits<kType>>(first + smaller(i, count - 1));
  }

  // Moves the window on.
  __device__ Inputs<kType, kCount> take() {
    Inputs<kType, kCount> inputs;
    COREX_UNROLL
    for (int i = 0; i < kTaps - 1 + kCount; ++i)
      inputs.at[i] = decode(i < kTaps - 1 ? window[i] : tokens[i - (kTaps - 1)], kType);
    if constexpr (kCount >= kTaps - 1) {
      COREX_UNROLL
      for (int age = 0; age < kTaps - 1; ++age) window[age] = tokens[kCount - (kTaps - 1) + age];
    }
    return inputs;
  }

  __device__ void convolve(const Inputs<kType, kCount>& inputs, Bits<kType>* to, int pitch) const {
    const float4 w = load_quad<kType>(reinterpret_cast<const char*>(&taps), 0);
    COREX_UNROLL
    for (int i = 0; i < kCount; ++i)
      to[i * pitch] = encode(inputs.convolved(i, {{w.x, w.y, w.z, w.w}}), kType);
  }
};

// With kCount = 1, for a batch without `starts`. Only with kHasGroups may a sequence have more than
// kCount tokens: the loop's registers cost a multiprocessor its third block.
template <DType kType, int kCount, bool kHasGroups>
__global__ void __launch_bounds__(kBlock, resident_blocks(kHasGroups ? 2 : kMostResident))
    replay_kernel(const __grid_constant__ ReplayParams p) {
#if __CUDA_ARCH__ >= 800
  using Element = Bits<kType>;
  using Memory = Shared<kType, kCount>;
  extern __shared__ __align__(128) char state[];
  __shared__ Memory shared;
  let_next_kernel_start();
  const StepsParams& layer = p.steps;
  const StagedState staged{state, {shared_address(&shared.landed)}};
  staged.prepare();
  const Sequence sequence = sequence_at<kCount>(layer.sequences, blockIdx.y);
  if (!sequence.is_live) {
    wait_for_earlier_kernels();
    return fill_idle_tokens<kType>(p, false, sequence.filler);
  }
  const int slot = sequence.slot, kept_drafts = sequence.kept_drafts;
  const int first = sequence.first, length = kCount == 1 ? 1 : sequence.end - sequence.first;
  Head<kType, kCount> head{p, shared, staged, slot};
  const int counted = head.count(kept_drafts);
  staged.fetch(head.stored());

  // A thread convolves a channel of q and one of v, or else one of k, and reads the gates.
  const int element = threadIdx.x % kHead, t = lane_t();
  const bool has_value = threadIdx.x < kHead;
  const int role = has_value ? kQuery : kKey, key_head = p.by_heads_per_key.quotient(blockIdx.x);
  const int channel = layer.first_channel(role, key_head) + element;
  const int value_channel = layer.first_channel(kValue, key_head) + element;
  const auto history = [&](int channel, int age) {
    const uint32_t place = channel * p.channel_stride + age * p.age_stride;
    return Row{reinterpret_cast<char*>(p.history.at<Element>(slot, place)), 0, p.age_stride, kType};
  };
  Loaded<kType, kCount> own, second{};
  own.load(p, channel, history(channel, kept_drafts));
  float a_log = 0, dt_bias = 0, norm_weight = 0;
  if (has_value) {
    second.load(p, value_channel, history(value_channel, kept_drafts));
  } else {
    a_log = layer.a_log[blockIdx.x], dt_bias = layer.dt_bias[blockIdx.x];
    norm_weight = layer.norm_weight[element];
  }

  // The first warp of the gates' threads finds beta, and the last the decay.
  const Strided scalars =
      (element < kWarpSize ? p.b : p.a).column<char>(blockIdx.x * p.scalar_stride);
  const Strided seconds = has_value ? p.qkv : p.gate;
  const bool is_wide = p.scalar_type == DType::f32;
  uint32_t scalar;
  const auto read_tokens = [&](int done) {
    const int count = smaller(length - done, kCount);
    const int token = first + done + smaller(t, count - 1);
    scalar = is_wide ? *scalars.at<uint32_t>(token) : *scalars.at<Element>(token);
    own.read(p.qkv.column<Element>(channel), first + done, count);
    second.read(seconds.column<Element>(has_value ? value_channel : blockIdx.x * kHead + element),
                first + done, count);
  };

  // A GPU cannot refuse a bad count, but stays within the ring.
  head.held = larger(smaller(counted, p.entries), 0);
  head.fetch_ring();
  const bool overflows = head.held + length > p.entries;
  if (overflows) {
    head.weigh();
    wait_for_copies();
    __syncthreads();
    staged.await();
    head.settle();
  }
  wait_for_earlier_kernels();
  read_tokens(0);
  if (overflows) staged.store(head.stored());
  head.weigh();

  COREX_NO_UNROLL
  for (int done = 0;; done += kCount) {
    const int count = smaller(length - done, kCount);
    const Inputs<kType, kCount> inputs = own.take(), others = second.take();
    if (has_value) {
      second.convolve(others, shared.values[0] + element, kHead);
    } else {
      const float x = is_wide ? from_bits(scalar) : decode(scalar, kType);
      if (element >= kHead - 4 && t < kCount) shared.decay[t] = decay_of(x, a_log, dt_bias);
      if (element < kCount) shared.beta[t] = sigmoid(x);
      COREX_UNROLL
      for (int i = 0; i < kCount; ++i)
        shared.gates[i][element] = norm_weight * silu(others.at[kTaps - 1 + i]);
    }
    own.convolve(inputs, shared.vectors[role] + element, 2 * Memory::kPitch);
    wait_for_copies();
    __syncthreads();
    if (done == 0) say_history_is_read();

    const bool has_more = kHasGroups && done + kCount < length;
    if (has_more) read_tokens(done + kCount);
    if (has_value && layer.writes_history) others.keep(history(value_channel, done), 1, count);
    head.find_dots();
    staged.await();
    const float4 of_stored = head.products_of_stored();
    __syncthreads();

    float2 write{}, output;
    head.advance(of_stored, write, output);
    float squares = output.x * output.x + output.y * output.y;
    COREX_UNROLL
    for (int gap = 4; gap < kWarpSize; gap *= 2) squares += __shfl_xor_sync(~0u, squares, gap);
    if (t < kCount && lane_g() == 0) shared.squares[t][threadIdx.x / kWarpSize] = squares;
    // All that the next group overwrites is read before the next barrier.
    const float2 gates = *reinterpret_cast<const float2*>(shared.gates[t % kCount] + first_row());
    if (t < count) {
      head.append(head.held + t, write);
      if (first_row() == 0) head.count(done + t) = head.held + t + 1;
    }
    if (has_more) head.extend(write);
    __syncthreads();

    const float4* parts = reinterpret_cast<const float4*>(shared.squares[t % kCount]);
    const float4 ones{1, 1, 1, 1};
    const float total = add_products(0, parts[0], ones) + add_products(0, parts[1], ones);
    const float inverse = inverse_sqrt(total / kHead + layer.eps);
    if (t < count) {
      store_pair<kType>(p.out.at<Element>(first + done + t, blockIdx.x * kHead + first_row()),
                        output.x * (gates.x * inverse), output.y * (gates.y * inverse));
    }
    if (done == 0) wait_for_readers_of_history();
    if (layer.owns_history(role, key_head)) inputs.keep(history(channel, done), 1, count);
    if (!has_more) break;
  }
  const bool is_before = blockIdx.y == 0 && first > 0;
  const bool is_after =
      blockIdx.y == gridDim.y - 1 && first + length < static_cast<int>(layer.sequences.tokens);
  if (kCount > 1 && (is_before || is_after)) fill_idle_tokens<kType>(p, true, 0);
  staged.await_store();
#endif
}

template <int kCount, bool kHasGroups>
auto kernel_for(DType type) {
  return type == DType::f32    ? replay_kernel<DType::f32, kCount, kHasGroups>
         : type == DType::bf16 ? replay_kernel<DType::bf16, kCount, kHasGroups>
                               : replay_kernel<DType::f16, kCount, kHasGroups>;
}

bool fits_strided(const View& view) {
  return is_dense_from(1, view) && view.stride_bytes(0) <= INT32_MAX;
}

const char* why_not_replay(const GdnArgs& a) {
  const Ring& ring = a.ring;
  if (a.conv_weight.dtype != a.qkv.dtype) return kOtherTapsType;
  if (a.conv_state.dtype != a.qkv.dtype) return "a GDN convolution's state is not of qkv's dtype";
  if (ring.decays.size[2] > kMostEntries<kGroup>) return "a GDN ring has over 16 entries";
  bool fits = ring.writes.has_aligned_rows() && ring.keys.has_aligned_rows();
  for (const View& view : {a.state, ring.writes, ring.keys, ring.decays})
    fits &= fits_strided(view);
  for (const View& view : {a.conv_state, ring.counts}) {
    const int64_t span = view.stride_bytes(1) * view.size[1] + view.stride_bytes(2) * view.size[2];
    fits &= larger(view.stride_bytes(0), span) <= INT32_MAX;
  }
  return fits ? nullptr
              : "a slot's GDN state or ring is not contiguous, not aligned to 16 bytes, or over 2 "
                "GiB from the next";
}

// With copies of the inputs that the kernel cannot read as they lie.
GdnArgs readable(GdnArgs a, const Cuda& device) {
  const auto copy = [&](View& view, DType type) {
    view = dense_copy(view, type, device);
    a.static_weights = false;
  };
  for (View* view : {&a.qkv, &a.gate}) {
    if (!fits_strided(*view)) copy(*view, view->dtype);
  }
  const auto is_near = [](const View& v) {
    return larger(v.stride_bytes(0), v.stride_bytes(1) * v.size[1]) <= INT32_MAX;
  };
  if (a.b.dtype != a.a.dtype || (a.b.dtype != DType::f32 && a.b.dtype != a.qkv.dtype) ||
      a.b.stride[1] != a.a.stride[1] || !is_near(a.b) || !is_near(a.a)) {
    copy(a.b, DType::f32), copy(a.a, DType::f32);
  }
  Sequences& s = a.sequences;
  for (View* view : {&s.slots, &s.starts, &s.accepted}) {
    if (*view && view->dtype != DType::i32) copy(*view, DType::i32);
  }
  const View taps = with_dense_taps(a.conv_weight, device);
  a.static_weights &= taps.data == a.conv_weight.data;
  a.conv_weight = taps;
  return a;
}

}  // namespace

bool gdn_replay_head128(const GdnArgs& given, const Cuda& device) {
  const Chip& chip = device.chip;
  if (chip.code_arch < 80 || given.sequences.count == 0 || !takes_steps(given) ||
      is_refused(why_not_replay(given))) {
    return false;
  }
  const GdnArgs a = readable(given, device);
  const Sequences& sequences = a.sequences;
  const Ring& ring = a.ring;
  const bool is_single = !sequences.starts && ring.decays.size[2] <= kMostEntries<1>;
  const bool has_groups = !is_single && sequences.most_tokens > kGroup;
  const DType type = a.qkv.dtype;
  const auto kernel = is_single    ? kernel_for<1, false>(type)
                      : has_groups ? kernel_for<kGroup, true>(type)
                                   : kernel_for<kGroup, false>(type);

  // Blocks that start early would crowd onto the first multiprocessors to fall free. Asking for
  // more shared memory than they need spreads them. But where there is more to do before the wait,
  // they gain more from fitting beside the projection's.
  const int64_t heads = a.state.size[1], states = sequences.count * heads;
  const auto bytes_for = [&](int64_t resident) {
    return larger<size_t>(StagedState::kBytes,
                          chip.shared_bytes_per_multiprocessor / (resident + 1));
  };
  const bool is_light = !has_groups && 2 * states <= chip.multiprocessors;
  const size_t bytes =
      bytes_for(is_light ? 1 : larger<int64_t>(ceil_div(states, chip.multiprocessors), 2));
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), bytes_for(1));

  const StepsParams steps{{params_of(a), sequences}, may_write_history(a, chip)};
  launch(device, {dim3(heads, sequences.count), kBlock, bytes, a.static_weights, steps.cluster()},
         kernel, ReplayParams(a, steps));
  finish_history(a, steps, device);
  return true;
}

}  // namespace corex
