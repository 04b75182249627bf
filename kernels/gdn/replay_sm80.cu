// gdn.h with rings, for heads of 128. Each warp holds 16 rows of a head's state in registers, adds
// the ring's entries to them, and multiplies them by the keys and queries of four tokens at once.
// All products are in TF32, with a factor that has more digits split in two.
#include <cstdlib>
#include <type_traits>

#include "common/copies_sm80.cuh"
#include "common/divisor.h"
#include "gdn/steps_head128.cuh"

namespace corex {
namespace {

using namespace head128;

constexpr int kWarps = kHead / 16, kBlock = kWarps * kWarpSize;
constexpr int kDepth = 8;           // entries that one product adds
constexpr int kPitch = kHead + 16;  // spreads the rows that a warp reads together over the banks
constexpr int kRowQuads = kHead / 16;

template <int kCount>
constexpr int kMostEntries = kCount == 1 ? kDepth : 2 * kDepth;

template <DType kType>
using Bits = std::conditional_t<kType == DType::f32, uint32_t, uint16_t>;

struct ReplayParams : StepsParams {
  Ring ring;
  Divisor by_heads_per_key;
  bool replays_early;  // before the wait, which is idle time only if all blocks run at once
  int ahead;
  int done = 0;  // of each sequence's tokens, by earlier launches
};

template <DType kType, int kCount>
struct Shared {
  alignas(16) float writes[kMostEntries<kCount>][kPitch], decays[kMostEntries<kCount>];
  alignas(16) Bits<kType> keys[kMostEntries<kCount>][kPitch];
  alignas(16) float vectors[kCount][2][kPitch];  // q, then k
  alignas(16) float values[kCount][kHead], gates[kCount][kHead];
  alignas(16) float squares[kCount][kWarps], beta[kCount], decay[kCount];
};

// General addresses would take as many instructions as all the rest. So strides have 32 bits here,
// and what lies within one is dense.
template <typename T>
__device__ T* at(char* data, int index, int64_t stride, int offset) {
  return reinterpret_cast<T*>(data) + int64_t{index} * static_cast<int>(stride) + offset;
}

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

// Lane 4g + t has rows 2g and 2g + 1 of its warp's, and quad t of every 16 columns. In the
// products with q and k it has token t.
__device__ int lane_g() { return threadIdx.x % kWarpSize / 4; }
__device__ int lane_t() { return threadIdx.x % 4; }
__device__ int first_row() { return threadIdx.x / 4 * 2; }

__device__ float high(float x) { return from_bits(to_bits(x) & 0xffffe000); }
__device__ float low(float x) { return x - high(x); }

// The A operand of a product: rows 2g and 2g + 1 at depth t, and then at depth t + 4.
struct Split {
  float highs[4], lows[4];

  __device__ Split(float a, float b, float c, float d)
      : highs{high(a), high(b), high(c), high(d)}, lows{low(a), low(b), low(c), low(d)} {}
};

__device__ void multiply(float (&sums)[4], const float (&a)[4], float b0, float b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(to_bits(a[0])), "r"(to_bits(a[1])), "r"(to_bits(a[2])), "r"(to_bits(a[3])),
        "r"(to_bits(b0)), "r"(to_bits(b1)));
#endif
}

// The product is the sum of `large` and `small`. A 16-bit format is exact in TF32.
template <DType kType>
__device__ void multiply(float (&large)[4], float (&small)[4], const Split& a, float b0, float b1) {
  if constexpr (kType == DType::f32) {
    multiply(small, a.highs, low(b0), low(b1));
    b0 = high(b0), b1 = high(b1);
  }
  multiply(small, a.lows, b0, b1);
  multiply(large, a.highs, b0, b1);
}

template <DType kType, int kCount, int kMode>
struct Head {
  using Key = Bits<kType>;

  const ReplayParams& p;
  Shared<kType, kCount>& shared;
  int slot;
  static constexpr int kParts = kMode == 6 ? 4 : kMode >= 4 ? 2 : 1, kQuads = kRowQuads / kParts;
  static constexpr bool kStaged = kMode == 1 || kMode == 4;
  float4 quads[2][kQuads];

  __device__ float4* address(int row, int quad) const {
    const int first = ((blockIdx.x * kHead + first_row()) * kHead + 4 * lane_t()) * sizeof(float);
    return reinterpret_cast<float4*>(at<char>(p.state, slot, p.slot_stride, first)) +
           row * kHead / 4 + 4 * quad;
  }

  template <typename T, int kSize = kHead>
  __device__ T* in_ring(const View& view, int entry, int element = 0) const {
    const int place = blockIdx.x * static_cast<int>(p.ring.decays.size[2]) + entry;
    return at<T>(view.data, slot, view.stride[0], place * kSize + element);
  }

  __device__ void load(int first) {
    extern __shared__ float4 staged[];
    COREX_UNROLL
    for (int i = 0; i < 2 * kQuads; ++i) {
      if constexpr (kStaged) {
        quads[i % 2][i / 2] = staged[(first_row() + i % 2) * 32 + first * 4 +
                                     ((i / 2 * 4 + lane_t()) ^ (lane_g() & 1) * 4)];
      } else {
        quads[i % 2][i / 2] = __ldcs(address(i % 2, first + i / 2));
      }
    }
  }

  __device__ void stage() const {
    extern __shared__ float4 staged[];
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16;
    const char* rows =
        p.state + slot * p.slot_stride + blockIdx.x * p.head_stride + row * 512 + lane * 16;
    COREX_UNROLL
    for (int r = 0; r < 16; ++r)
      copy_async(shared_address(staged + (row + r) * 32 + (lane ^ (r >> 1 & 1) * 4)),
                 rows + r * 512);
  }

  __device__ void prefetch(int64_t other) const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x % 32 != 0 || other < 0 || other >= p.pool_size) return;
    const char* from =
        p.state + other * p.slot_stride + blockIdx.x * p.head_stride + threadIdx.x * 256;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], 8192;" ::"l"(from) : "memory");
#endif
  }

  __device__ void store(int first) const {
    COREX_UNROLL
    for (int i = 0; i < 2 * kQuads; ++i) __stcs(address(i % 2, first + i / 2), quads[i % 2][i / 2]);
  }

  // Starts to copy entries to shared memory, with zeros up to a whole product.
  __device__ void fetch(int count) const {
    constexpr int kKeysAPiece = 16 / sizeof(Key);
    const int lane = threadIdx.x % kWarpSize;
    COREX_NO_UNROLL
    for (int i = threadIdx.x / kWarpSize; i / kDepth * kDepth < count; i += kWarps) {
      const int entry = smaller(i, count - 1);
      copy_async(shared_address(shared.writes[i] + 4 * lane),
                 in_ring<float>(p.ring.writes, entry, 4 * lane), i < count);
      if (const int column = lane * kKeysAPiece; column < kHead) {
        copy_async(shared_address(shared.keys[i] + column),
                   in_ring<Key>(p.ring.keys, entry, column), i < count);
      }
      if (lane == 0)
        copy_few_async<4>(shared_address(shared.decays + i),
                          in_ring<float, 1>(p.ring.decays, entry));
    }
  }

  // The entries' sum is formed apart from the state, since tensor cores round towards zero.
  __device__ void replay(int quad, int count) {
    const int t = lane_t(), column = 16 * quad + lane_g() / 2 * 4 + lane_g() % 2;
    COREX_NO_UNROLL
    for (int first = 0; first < count; first += kDepth) {
      // A product of decays near one would always round the same way, so its error is kept.
      float decay = 1, error = 0, since[2] = {1, 1};
      COREX_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        const float factor = first + i < count ? shared.decays[first + i] : 1.0f;
        const float product = unfused_product(decay, factor);
        error = fmaf(error, factor, fmaf(decay, factor, -product)), decay = product;
        if (i > t) since[0] *= factor;
        if (i > t + 4) since[1] *= factor;
      }
      decay += error;
      const auto pair = [&](int i) {
        return *reinterpret_cast<const float2*>(shared.writes[first + i] + first_row());
      };
      const Split writes(pair(t).x * since[0], pair(t).y * since[0], pair(t + 4).x * since[1],
                         pair(t + 4).y * since[1]);
      const Key* keys = shared.keys[first + t] + column;
      const auto add = [&](int at, float& a, float& b, float& c, float& d) {
        float sums[4] = {};
        multiply<kType>(sums, sums, writes, decode(keys[at], kType),
                        decode(keys[at + 4 * kPitch], kType));
        a = fmaf(decay, a, sums[0]), b = fmaf(decay, b, sums[1]);
        c = fmaf(decay, c, sums[2]), d = fmaf(decay, d, sums[3]);
      };
      COREX_UNROLL
      for (int i = 0; i < kQuads; ++i) {
        float4 &upper = quads[0][i], &lower = quads[1][i];
        add(16 * i, upper.x, upper.y, lower.x, lower.y);
        add(16 * i + 2, upper.z, upper.w, lower.z, lower.w);
      }
    }
  }

  // Columns 2t and 2t + 1 are token t's q and k. Row g of `among` is column g's vector.
  __device__ void add_products_to(int quad, float (&large)[4], float (&small)[4],
                                  float (&among)[4]) const {
    const float* vector =
        shared.vectors[lane_g() / 2 % kCount][lane_g() % 2] + 4 * lane_t() + 16 * quad;
    const auto add = [&](const Split& state, float b0, float b1) {
      multiply<kType>(large, small, state, b0, b1);
      if constexpr (kType == DType::f32) {
        const float parts[4] = {high(b0), low(b0), high(b1), low(b1)};
        multiply(among, parts, low(b0), low(b1));
        multiply(among, parts, high(b0), high(b1));
      } else {
        multiply(among, {b0, 0, b1, 0}, b0, b1);
      }
    };
    COREX_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      const float4 b = *reinterpret_cast<const float4*>(vector + 16 * i);
      const float4 &upper = quads[0][i], &lower = quads[1][i];
      add({upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
      add({upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
    }
  }

  // This lane's token's write and output before the norm, in its two rows.
  __device__ void advance(int count, const float (&large)[4], const float (&small)[4],
                          const float (&among)[4], float2& write, float2& output) const {
    const int t = lane_t() % kCount;
    const auto product = [&](int token, int role, int own_role) {
      const float sum = among[own_role] + among[2 + own_role];
      return __shfl_sync(~0u, sum, (2 * token + role) * 4 + t);
    };
    const float key_scale = inverse_length(product(t, kKey, kKey));
    const float query_scale = inverse_length(product(t, kQuery, kQuery)) * inverse_sqrt(kHead);
    const float gain = shared.beta[t] * key_scale;
    const float2 value = *reinterpret_cast<const float2*>(shared.values[t] + first_row());
    float2 recalled{large[1] + small[1], large[3] + small[3]};
    output = {large[0] + small[0], large[2] + small[2]};
    // Each token's write goes on to the lanes of the tokens from it on.
    COREX_UNROLL
    for (int token = 0; token < kCount; ++token) {
      if (token >= count) break;
      const float decay = shared.decay[token];
      const float on_key = product(token, kKey, kKey), on_query = product(token, kKey, kQuery);
      float2 w{gain * (value.x - key_scale * decay * recalled.x),
               gain * (value.y - key_scale * decay * recalled.y)};
      if (kCount > 1) w = {__shfl_sync(~0u, w.x, token, 4), __shfl_sync(~0u, w.y, token, 4)};
      if (token > t) continue;
      write = w;
      recalled = {decay * recalled.x + on_key * w.x, decay * recalled.y + on_key * w.y};
      output = {decay * output.x + on_query * w.x, decay * output.y + on_query * w.y};
    }
    output = {output.x * query_scale, output.y * query_scale};
  }

  // This lane's part of its token's entry.
  __device__ void append(int entry, float2 write) const {
    const int t = lane_t() % kCount;
    *reinterpret_cast<float2*>(in_ring<float>(p.ring.writes, entry, first_row())) = write;
    const float2 key = *reinterpret_cast<const float2*>(shared.vectors[t][kKey] + first_row());
    Key* kept = in_ring<Key>(p.ring.keys, entry, first_row());
    if constexpr (kType == DType::f32) {
      *reinterpret_cast<float2*>(kept) = key;
    } else {
      *reinterpret_cast<uint32_t*>(kept) = encode_pair(key.x, key.y, kType);
    }
    if (first_row() == 0) *in_ring<float, 1>(p.ring.decays, entry) = shared.decay[t];
  }
};

// With kCount = 1, for a batch without `starts`. A thread convolves a channel of q or k, and then
// one of v or else reads the gates.
template <DType kType, int kCount, int kMode>
__global__ void __launch_bounds__(kBlock, resident_blocks(kMode == 6   ? 4
                                                          : kMode >= 4 ? 3
                                                                       : 2))
    replay_kernel(const __grid_constant__ ReplayParams p) {
#if __CUDA_ARCH__ >= 800
  __shared__ Shared<kType, kCount> shared;
  // For one sequence with drafts, the next kernel's weights would only delay this one's state.
  if (kCount == 1 || gridDim.y > 2) let_next_kernel_start();
  if (kCount > 1 && blockIdx.y == p.sequences.count) return fill_idle_tokens(p);
  const int done = kCount == 1 ? 0 : p.done;
  Sequence sequence = own_sequence<kCount>(p.sequences);
  if (done > 0) sequence.first += done, sequence.kept_drafts = done - 1;
  const int role = threadIdx.x / kHead, element = threadIdx.x % kHead, t = lane_t();
  const int in_heads = blockIdx.x * kHead + element;
  const bool has_value = role == kQuery;
  if (!sequence.is_live || sequence.first >= sequence.end) {
    wait_for_earlier_kernels();
    if (kCount == 1 && has_value)
      typed<kType>(p.out.row(blockIdx.y)).set(in_heads, sequence.filler);
    return;
  }

  using Element = Bits<kType>;
  const int slot = sequence.slot, first = sequence.first;
  const int count = kCount == 1 ? 1 : smaller<int>(sequence.end - first, kCount);
  const int held = p.ring.held(sequence, blockIdx.x),
            key_head = p.by_heads_per_key.quotient(blockIdx.x);
  const int channels[2] = {p.first_channel(role, key_head) + element,
                           p.first_channel(kValue, key_head) + element};
  const auto history = [&](int i, int age) {
    const int ages = p.conv_state.column_stride;
    const int place = channels[i] * static_cast<int>(p.conv_state.row_stride) + age * ages;
    return row_at<kType>(
        at<char>(p.conv_state.data, slot, p.conv_slot_stride, place * sizeof(Element)), ages);
  };
  const auto tokens = [&](int i, int first) {
    return row_at<kType>(at<Element>(p.qkv.data, first, p.qkv.row_stride, channels[i]),
                         p.qkv.row_stride);
  };
  // The small loads go first, so as not to queue behind the state.
  Channel own[2];
  COREX_UNROLL
  for (int i = 0; i < 2; ++i) {
    const Row taps = row_at<kType>(at<Element>(p.conv_weight.data, channels[i], kTaps, 0), 1);
    const Row window = done > 0 ? tokens(i, first - (kTaps - 1)) : history(i, sequence.kept_drafts);
    own[i] = load_channel(taps, typed<kType>(window), true);
  }
  Head<kType, kCount, kMode> head{p, shared, slot};
  if (kMode == 0 || kMode == 3) head.load(0);
  if (head.kStaged) head.stage();
  constexpr bool kLate = kMode == 2 || kMode >= 5;
  if (kLate && (p.ahead == 0 || blockIdx.y < p.ahead)) head.prefetch(sequence.slot);
  if (p.ahead > 0 && blockIdx.y + p.ahead < p.sequences.count)
    head.prefetch(p.slots.data ? p.slots.integer(blockIdx.y + p.ahead) : blockIdx.y + p.ahead);
  head.fetch(held);
  if (!has_value) own[1] = {{p.a_log[blockIdx.x], p.dt_bias[blockIdx.x], p.norm_weight[element]}};
  *static_cast<volatile float*>(&shared.vectors[0][role][element]) =
      own[0].window[0] + own[0].window[1] + own[0].window[2];
  wait_for_readers_of_history();
  int pending = held;
  if ((kMode == 0 || kMode == 3) && p.replays_early) {
    wait_for_copies();
    __syncthreads();
    head.replay(0, held);
    pending = 0;
  }

  wait_for_earlier_kernels();
  let_next_kernel_start();
  const bool stores = p.ring.overflows(sequence, held);
  const int entry = stores ? 0 : held;
  Inputs<kType, kCount> inputs[2];
  inputs[0].read(tokens(0, first), count, own[0]);
  if (has_value) {
    inputs[1].read(tokens(1, first), count, own[1]);
    COREX_UNROLL
    for (int i = 0; i < kCount; ++i) shared.values[i][element] = inputs[1].convolved(i, own[1]);
    if (p.writes_history) inputs[1].keep(history(1, done), 1, count);
  } else {
    float gates[kCount];
    COREX_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int token = first + smaller(i, count - 1);
      gates[i] = row_at<kType>(at<char>(p.gate.data, token, p.gate_token_stride, 0), 1)[in_heads];
    }
    read_gates(p, first, count, own[1], shared.beta, shared.decay);
    COREX_UNROLL
    for (int i = 0; i < kCount; ++i) shared.gates[i][element] = own[1].taps[2] * silu(gates[i]);
  }
  COREX_UNROLL
  for (int i = 0; i < kCount; ++i)
    shared.vectors[i][role][element] = inputs[0].convolved(i, own[0]);
  if (kLate) head.load(0);
  if (p.owns_history(role, key_head)) inputs[0].keep(history(0, done), 1, count);
  wait_for_copies();
  __syncthreads();

  float large[4] = {}, small[4] = {}, among[4] = {};
  COREX_NO_UNROLL
  for (int quad = 0; quad < kRowQuads; quad += head.kQuads) {
    if (head.kStaged || quad > 0) head.load(quad);
    head.replay(quad, pending);
    if (stores) head.store(quad);
    head.add_products_to(quad, large, small, among);
  }
  float2 write{}, output;
  head.advance(count, large, small, among, write, output);
  float squares = output.x * output.x + output.y * output.y;
  COREX_UNROLL
  for (int gap = 4; gap < kWarpSize; gap *= 2) squares += __shfl_xor_sync(~0u, squares, gap);
  const float2 gate = *reinterpret_cast<const float2*>(shared.gates[t % kCount] + first_row());
  if (t < count) {
    if (lane_g() == 0) shared.squares[t][threadIdx.x / kWarpSize] = squares;
    head.append(entry + t, write);
    if (first_row() == 0) p.ring.count(slot, blockIdx.x, done + t) = entry + t + 1;
  }
  __syncthreads();

  if (t < count) {
    const float4* parts = reinterpret_cast<const float4*>(shared.squares[t]);
    const float4 ones{1, 1, 1, 1};
    const float total = add_products(0, parts[0], ones) + add_products(0, parts[1], ones);
    const float inverse = inverse_sqrt(total / kHead + p.eps);
    const int place = blockIdx.x * kHead + first_row();
    const Row out = row_at<kType>(at<Element>(p.out.data, first + t, p.out.row_stride, place), 1);
    out.set(0, output.x * (gate.x * inverse));
    out.set(1, output.y * (gate.y * inverse));
  }
#endif
}

template <int kCount>
auto kernel_for(DType type, int mode) {
  if (mode == 1) return replay_kernel<DType::bf16, kCount, 1>;
  if (mode == 2) return replay_kernel<DType::bf16, kCount, 2>;
  if (mode == 4) return replay_kernel<DType::bf16, kCount, 4>;
  if (mode == 5) return replay_kernel<DType::bf16, kCount, 5>;
  if (mode == 6) return replay_kernel<DType::bf16, kCount, 6>;
  if (mode == 3) return replay_kernel<DType::bf16, kCount, 3>;
  return type == DType::f32    ? replay_kernel<DType::f32, kCount, 0>
         : type == DType::bf16 ? replay_kernel<DType::bf16, kCount, 0>
                               : replay_kernel<DType::f16, kCount, 0>;
}

int knob(const char* name, int usual) {
  const char* text = getenv(name);
  return text ? atoi(text) : usual;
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
  for (const View& view : {a.qkv, a.gate, a.state, a.ring.writes, a.ring.keys, a.ring.decays}) {
    if (!is_dense_from(1, view) || view.stride_bytes(0) > INT32_MAX) return false;
  }
  for (const View& view : {s.slots, s.starts, s.accepted}) {
    if (view && (view.dtype != DType::i32 || view.stride[0] > INT32_MAX)) return false;
  }
  const View& history = a.conv_state;
  return takes_steps(a) && a.ring.decays.size[2] <= kMostEntries<kGroup> &&
         a.ring.writes.has_aligned_rows() && a.ring.keys.has_aligned_rows() &&
         a.conv_weight.dtype == a.qkv.dtype && is_dense_from(0, a.conv_weight) &&
         history.dtype == a.qkv.dtype &&
         history.stride_bytes(0) + history.stride_bytes(1) * history.size[1] +
                 history.stride_bytes(2) * history.size[2] <=
             INT32_MAX;
}

}  // namespace

bool gdn_replay_head128(const GdnArgs& a, const Cuda& device) {
  if (device.chip.code_arch < 80 || !takes_replay(a)) return false;
  const Sequences& sequences = a.sequences;
  const int64_t entries = a.ring.decays.size[2];
  const DType type = a.qkv.dtype;
  const bool is_one_wave = sequences.count * a.state.size[1] <= 2 * device.chip.multiprocessors;
  ReplayParams params{
      {{params_of(a), sequences}, may_write_history(a, device.chip) && knob("R_CLUSTER", 1)},
      a.ring,
      Divisor(a.state.size[1] / a.key_heads),
      bool(knob("R_EARLY", is_one_wave)),
      knob("R_AHEAD", 0)};
  const bool is_single = !sequences.starts && entries <= kMostEntries<1>;
  const int mode = type == DType::bf16 ? knob("R_MODE", 0) : 0;
  const auto kernel = is_single ? kernel_for<1>(type, mode) : kernel_for<kGroup>(type, mode);
  const int shared = mode == 1 || mode == 4 ? 65536 : 0;
  if (mode != 3) prefer_shared_memory(reinterpret_cast<const void*>(kernel), shared);
  const dim3 blocks(a.state.size[1], sequences.count + !is_single);
  for (; params.done < sequences.most_tokens; params.done += kGroup) {
    const bool starts_early = a.static_weights && params.done == 0;
    launch(device, {blocks, kBlock, size_t(shared), starts_early, params.cluster()}, kernel,
           params);
  }
  finish_history(a, params, device);
  return true;
}

}  // namespace corex
