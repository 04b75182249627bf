// gdn.h with rings, for heads of 128. A block takes a head, and each warp 16 rows of its state,
// which it multiplies by the queries and keys of up to four tokens at once. The true state is formed
// only to be stored. Products are in TF32, with a factor that has more digits split in two.
#include <cstdlib>
#include <type_traits>

#include "common/divisor.h"
#include "common/pipeline_sm90.cuh"
#include "gdn/steps_head128.cuh"

namespace corex {
namespace {

using namespace head128;

constexpr int kWarpRows = 16, kWarps = kHead / kWarpRows, kBlock = kWarps * kWarpSize;
constexpr int kRowQuads = kHead / 16;  // that a lane has
constexpr int kDepth = 8;              // entries that one product takes
constexpr int kVectors = 2 * kGroup;   // each token's q, then its k
constexpr int kStateBytes = kHead * kHead * sizeof(float);

template <int kCount>
constexpr int kMostEntries = kCount == 1 ? kDepth : 2 * kDepth;

struct ReplayParams : StepsParams {
  Ring ring;
  Divisor by_heads_per_key;
  int skip;
  int* stamps;
  int done = 0;  // of each sequence's tokens, by earlier launches
};

#if __CUDA_ARCH__ >= 800

template <DType kType>
using Bits = std::conditional_t<kType == DType::f32, uint32_t, uint16_t>;

// With the state, three of these fit in a multiprocessor of Hopper's.
template <DType kType, int kCount>
struct Shared {
  static constexpr int kRows = kVectors + kMostEntries<kCount>;
  static constexpr int kPitch = kHead + 16;  // spreads neighbouring rows over the banks

  alignas(16) Bits<kType> vectors[kRows][kPitch];  // the tokens', then the ring's keys
  alignas(16) float dots[kRows][kVectors];         // of those with the tokens'
  alignas(16) Bits<kType> values[kCount][kHead];
  alignas(16) float gates[kCount][kHead], squares[kCount][kWarps];
  float beta[kCount], decay[kCount];
  uint64_t barriers[kWarps];
  int stamps[8];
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
};

__device__ Split split(float a, float b, float c, float d) {
  return {{high(a), high(b), high(c), high(d)}, {low(a), low(b), low(c), low(d)}};
}

__device__ void multiply(float (&sums)[4], const float (&a)[4], float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(to_bits(a[0])), "r"(to_bits(a[1])), "r"(to_bits(a[2])), "r"(to_bits(a[3])),
        "r"(to_bits(b0)), "r"(to_bits(b1)));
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

template <DType kType, int kCount, bool kBulk>
struct Head {
  using Element = Bits<kType>;
  using Memory = Shared<kType, kCount>;
  static constexpr int kTiles = kMostEntries<kCount> / kDepth;

  const ReplayParams& p;
  Memory& shared;
  float4* state;  // in shared memory
  int slot, held;
  float2 writes[2 * kTiles];  // of entries t, t + 4 and so on
  float decay;                // of this lane's entry, and after `weigh` of the whole ring

  __device__ float4* stored(int row, int quad) const {
    const int first = ((blockIdx.x * kHead + row) * kHead + 4 * quad) * sizeof(float);
    return reinterpret_cast<float4*>(at<char>(p.state, slot, p.slot_stride, first));
  }

  // Every other pair of rows is shifted by half the banks.
  __device__ float4* staged(int row, int quad) const {
    return state + row * kHead / 4 + (quad ^ (kBulk ? 0 : row & 2) * 2);
  }

  template <typename T, int kSize = kHead>
  __device__ T* in_ring(const View& view, int entry, int element = 0) const {
    const int place = blockIdx.x * static_cast<int>(p.ring.decays.size[2]) + entry;
    return at<T>(view.data, slot, view.stride[0], place * kSize + element);
  }

  __device__ Barrier barrier() const { return {shared_address(shared.barriers + threadIdx.x / kWarpSize)}; }

  __device__ void fetch_state() const {
    const int lane = threadIdx.x % kWarpSize, first = threadIdx.x / kWarpSize * kWarpRows;
    if constexpr (kBulk) {
      if (lane != 0) return;
      barrier().init(1);
      publish_to_async_units();
      barrier().arrive_expecting(8192);
      copy_bytes(shared_address(staged(first, 0)), (char*)stored(first, 0), 8192, barrier(), cache_policy(p.skip & 32));
    } else {
      COREX_UNROLL
      for (int row = 0; row < kWarpRows; ++row) {
        copy_async(shared_address(staged(row, lane) + first * kHead / 4),
                   stored(first, lane) + row * kHead / 4);
      }
    }
  }

  // Entries that the ring lacks change nothing.
  __device__ void fetch_ring() {
    constexpr int kPiece = 16 / sizeof(Element), kPieces = kHead / kPiece;
    COREX_UNROLL
    for (int first = 0; first < kMostEntries<kCount>; first += kBlock / kPieces) {
      const int entry = first + threadIdx.x / kPieces, column = threadIdx.x % kPieces * kPiece;
      if (entry >= kMostEntries<kCount>) break;
      copy_async(shared_address(shared.vectors[kVectors + entry] + column),
                 in_ring<Element>(p.ring.keys, entry < held ? entry : 0, column), entry < held);
    }
    const float* first = in_ring<float>(p.ring.writes, lane_t(), first_row());
    COREX_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const auto* pair = reinterpret_cast<const float2*>(first + 4 * i * kHead);
      writes[i] = 4 * i + lane_t() < held ? *pair : float2{};
    }
    const int lane = threadIdx.x % kWarpSize;
    decay = lane < held ? *in_ring<float, 1>(p.ring.decays, lane) : 1.0f;
  }

  // Decays each write by the later entries. In fp32 a product near one would always round one way.
  __device__ void weigh() {
    double from_here = decay;
    COREX_UNROLL
    for (int gap = 1; gap < kMostEntries<kCount>; gap *= 2)
      from_here *= __shfl_down_sync(~0u, from_here, gap);
    const float rounded = from_here;
    decay = __shfl_sync(~0u, rounded, 0);
    COREX_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float since = __shfl_sync(~0u, rounded, 4 * i + lane_t() + 1);
      writes[i] = {writes[i].x * since, writes[i].y * since};
    }
  }

  __device__ Split tile(int i) const {
    return split(writes[2 * i].x, writes[2 * i].y, writes[2 * i + 1].x, writes[2 * i + 1].y);
  }

  __device__ float4 quad_of_vector(int row, int quad) const {
    return load_quad<kType>(reinterpret_cast<const char*>(shared.vectors[row]), 4 * quad);
  }

  // Of the lane's two rows, each with token t's q and k.
  template <DType kRows, typename QuadOf>
  __device__ float4 products(QuadOf quad_of) const {
    float large[4] = {}, small[4] = {};
    COREX_UNROLL
    for (int i = 0; i < kRowQuads; ++i) {
      const int quad = 4 * i + lane_t();
      const float4 b = quad_of_vector(lane_g() % (2 * kCount), quad);
      const float4 upper = quad_of(first_row(), quad), lower = quad_of(first_row() + 1, quad);
      if constexpr (kRows == DType::f32) {
        multiply<kType>(large, small, split(upper.x, lower.x, upper.y, lower.y), b.x, b.y);
        multiply<kType>(large, small, split(upper.z, lower.z, upper.w, lower.w), b.z, b.w);
      } else {
        multiply(large, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        multiply(small, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
      }
    }
    return {large[0] + small[0], large[1] + small[1], large[2] + small[2], large[3] + small[3]};
  }

  // By the first warps.
  __device__ void find_dots() const {
    if (threadIdx.x / kWarpSize * kWarpRows >= Memory::kRows) return;
    const float4 dots = products<kType>(
        [&](int row, int quad) { return quad_of_vector(smaller(row, Memory::kRows - 1), quad); });
    if (first_row() >= Memory::kRows) return;
    *reinterpret_cast<float2*>(shared.dots[first_row()] + 2 * lane_t()) = {dots.x, dots.y};
    *reinterpret_cast<float2*>(shared.dots[first_row() + 1] + 2 * lane_t()) = {dots.z, dots.w};
  }

  // From the stored state's products, token t's write and its output before the norm.
  __device__ void advance(float4 of_stored, int count, float2& write, float2& output) const {
    float sums[4] = {};
    COREX_UNROLL
    for (int i = 0; i < kTiles; ++i) {
      const float* dots = shared.dots[kVectors + i * kDepth + lane_t()] + lane_g();
      multiply<DType::f32>(sums, sums, tile(i), dots[0], dots[4 * kVectors]);
    }
    output = {decay * of_stored.x + sums[0], decay * of_stored.z + sums[2]};
    float2 recalled{decay * of_stored.y + sums[1], decay * of_stored.w + sums[3]};

    const int t = lane_t() % kCount, query = 2 * t + kQuery, key = 2 * t + kKey;
    const float key_scale = inverse_length(shared.dots[key][key]);
    const float query_scale = inverse_length(shared.dots[query][query]) * inverse_sqrt(kHead);
    const float gain = shared.beta[t] * key_scale;
    const Element* values = shared.values[t] + first_row();
    const float2 value{decode(values[0], kType), decode(values[1], kType)};
    // Each token's write goes on to the lanes of the tokens from it on.
    COREX_UNROLL
    for (int token = 0; token < kCount; ++token) {
      if (token >= count) break;
      const float factor = shared.decay[token], *dots = shared.dots[2 * token + kKey];
      float2 w{gain * (value.x - key_scale * factor * recalled.x),
               gain * (value.y - key_scale * factor * recalled.y)};
      if (kCount > 1) w = {__shfl_sync(~0u, w.x, token, 4), __shfl_sync(~0u, w.y, token, 4)};
      if (token > t) continue;
      write = w;
      recalled = {factor * recalled.x + dots[key] * w.x, factor * recalled.y + dots[key] * w.y};
      output = {factor * output.x + dots[query] * w.x, factor * output.y + dots[query] * w.y};
    }
    output = {output.x * query_scale, output.y * query_scale};
  }

  // This lane's part of token t's entry.
  __device__ void append(int entry, float2 write) const {
    using Pair = std::conditional_t<kType == DType::f32, uint2, uint32_t>;
    const int t = lane_t() % kCount;
    *reinterpret_cast<float2*>(in_ring<float>(p.ring.writes, entry, first_row())) = write;
    *reinterpret_cast<Pair*>(in_ring<Element>(p.ring.keys, entry, first_row())) =
        *reinterpret_cast<const Pair*>(shared.vectors[2 * t + kKey] + first_row());
    if (first_row() == 0) *in_ring<float, 1>(p.ring.decays, entry) = shared.decay[t];
  }

  // The entries' sum is formed apart from the state, since tensor cores round towards zero.
  __device__ void store_true_state() const {
    Split tiles[kTiles];
    COREX_UNROLL
    for (int i = 0; i < kTiles; ++i) tiles[i] = tile(i);
    const int column = lane_g() / 2 * 4 + lane_g() % 2;
#pragma unroll 2
    for (int i = 0; i < kRowQuads; ++i) {
      float left[4] = {}, right[4] = {};
      COREX_UNROLL
      for (int j = 0; j < kTiles; ++j) {
        const Element* keys = shared.vectors[kVectors + j * kDepth + lane_t()] + 16 * i + column;
        const Element* later = keys + 4 * Memory::kPitch;
        multiply<kType>(left, left, tiles[j], decode(keys[0], kType), decode(later[0], kType));
        multiply<kType>(right, right, tiles[j], decode(keys[2], kType), decode(later[2], kType));
      }
      COREX_UNROLL
      for (int r = 0; r < 2; ++r) {
        const float4 s = *staged(first_row() + r, 4 * i + lane_t());
        __stcs(stored(first_row() + r, 4 * i + lane_t()),
               float4{decay * s.x + left[2 * r], decay * s.y + left[2 * r + 1],
                      decay * s.z + right[2 * r], decay * s.w + right[2 * r + 1]});
      }
    }
  }
};

#endif

// With kCount = 1, for a batch without `starts`. With kOneWave, all blocks run at once, and have time
// to spare before the wait. Otherwise memory is busy, and a block asks for all it needs in one go.
template <DType kType, int kCount, bool kOneWave, bool kBulk = false>
__global__ void __launch_bounds__(kBlock, resident_blocks(kOneWave ? 2 : 3))
    replay_kernel(const __grid_constant__ ReplayParams p) {
#if __CUDA_ARCH__ >= 800
  using Element = Bits<kType>;
  extern __shared__ float4 state[];
  __shared__ Shared<kType, kCount> shared;
  const auto stamp = [&](int i) { if (p.stamps && threadIdx.x == 0) *(volatile int*)&shared.stamps[i] = clock(); };
  stamp(0);
  // For one sequence with drafts, the next kernel's weights would only delay this one's state.
  if (kCount == 1 || gridDim.y > 2 || p.skip & 64) let_next_kernel_start();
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
  stamp(1);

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
  Head<kType, kCount, kBulk> head{p, shared, state, slot};
  if (!(p.skip & 8)) head.fetch_state();

  // A thread convolves a channel of q and one of v, or else one of k, and reads the gates. Each
  // kind has its own copy of this, so that no branch comes between its loads.
  Inputs<kType, kCount> inputs;
  const auto read_tokens = [&](auto kind) {
    constexpr bool has_value = decltype(kind)::value;
    if (!kOneWave) wait_for_earlier_kernels();
    head.held = p.ring.held(sequence, blockIdx.x);
    const int value_channel = p.first_channel(kValue, key_head) + element;
    Channel own = load(channel), second{};
    const auto load_rest = [&] {
      if (!has_value) second = {{p.a_log[blockIdx.x], p.dt_bias[blockIdx.x], p.norm_weight[element]}};
      head.fetch_ring();
    };
    if (has_value) second = load(value_channel);
    if (kOneWave) load_rest(), head.weigh(), wait_for_earlier_kernels();
    let_next_kernel_start();
    inputs.read(tokens(channel, first), count, own);
    if constexpr (has_value) {
      Inputs<kType, kCount> values;
      values.read(tokens(value_channel, first), count, second);
      if (!kOneWave) load_rest();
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
      const Matrix& source = element < kWarpSize ? p.b : p.a;
      const int token = first + smaller(t, count - 1);
      const float x = decode(*at<Element>(source.data, token, source.row_stride, blockIdx.x), kType);
      if (!kOneWave) load_rest();
      COREX_UNROLL
      for (int i = 0; i < kCount; ++i) shared.gates[i][element] = second.taps[2] * silu(gates[i]);
      if (element < kCount) shared.beta[t] = sigmoid(x);
      if (element >= kHead - 4 && t < kCount) shared.decay[t] = decay_of(x, second.taps[0], second.taps[1]);
    }
    COREX_UNROLL
    for (int i = 0; i < kCount; ++i)
      shared.vectors[2 * i + role][element] = encode(inputs.convolved(i, own), kType);
  };
  role == kQuery ? read_tokens(std::true_type{}) : read_tokens(std::false_type{});
  stamp(2);
  if (!kOneWave) head.weigh();
  stamp(3);
  wait_for_copies();
  __syncthreads();
  say_history_is_read();
  stamp(4);

  head.find_dots();
  if (kBulk && !(p.skip & 8)) head.barrier().wait(0);
  const float4 of_stored = head.template products<DType::f32>([&](int row, int quad) { return *head.staged(row, quad); });
  __syncthreads();
  stamp(5);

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
  stamp(6);
  if (overflows && !(p.skip & 1)) head.store_true_state();
  wait_for_readers_of_history();
  if (p.owns_history(role, key_head)) inputs.keep(history(channel, done), 1, count);
  stamp(7);
  if (p.stamps && threadIdx.x == 0) for (int i = 0; i < 8; ++i) p.stamps[(blockIdx.y * gridDim.x + blockIdx.x) * 8 + i] = shared.stamps[i];
#endif
}

template <int kCount, bool kOneWave>
auto kernel_for(DType type, bool bulk) {
  if (bulk && type == DType::bf16) return replay_kernel<DType::bf16, kCount, kOneWave, true>;
  return type == DType::f32    ? replay_kernel<DType::f32, kCount, kOneWave>
         : type == DType::bf16 ? replay_kernel<DType::bf16, kCount, kOneWave>
                               : replay_kernel<DType::f16, kCount, kOneWave>;
}

template <int kCount>
auto kernel_for(DType type, bool is_one_wave, bool bulk) {
  return is_one_wave ? kernel_for<kCount, true>(type, bulk) : kernel_for<kCount, false>(type, bulk);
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
  const int64_t span = history.stride_bytes(1) * history.size[1] + history.stride_bytes(2) * history.size[2];
  return takes_steps(a) && ring.decays.size[2] <= kMostEntries<kGroup> &&
         ring.writes.has_aligned_rows() && ring.keys.has_aligned_rows() &&
         is_dense_from(0, a.conv_weight) && larger(history.stride_bytes(0), span) <= INT32_MAX;
}

}  // namespace

bool gdn_replay_head128(const GdnArgs& a, const Cuda& device) {
  if (device.chip.code_arch < 80 || !takes_replay(a)) return false;
  const Sequences& sequences = a.sequences;
  const int64_t heads = a.state.size[1];
  const bool is_one_wave = knob("R_EARLY", sequences.count * heads <= 2 * device.chip.multiprocessors);
  const bool is_single = !sequences.starts && a.ring.decays.size[2] <= kMostEntries<1>;
  const bool bulk = knob("R_BULK", 0);
  const auto kernel = is_single ? kernel_for<1>(a.qkv.dtype, is_one_wave, bulk)
                                : kernel_for<kGroup>(a.qkv.dtype, is_one_wave, bulk);
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), kStateBytes + 60000);
  ReplayParams params{{{params_of(a), sequences}, may_write_history(a, device.chip)},
                      a.ring,
                      Divisor(heads / a.key_heads), knob("R_SKIP", 0), getenv("R_STAMPS") ? (int*)atoll(getenv("R_STAMPS")) : nullptr};
  const dim3 blocks(heads, sequences.count + !is_single);
  for (; params.done < sequences.most_tokens; params.done += kGroup) {
    const bool starts_early = a.static_weights && params.done == 0;
    launch(device, {blocks, kBlock, size_t(kStateBytes + knob("R_PAD", 0)), starts_early, params.cluster()}, kernel, params);
  }
  finish_history(a, params, device);
  return true;
}

}  // namespace corex
