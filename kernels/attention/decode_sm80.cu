// Sequences with one query. A block takes eight query heads of a KV head over a part of the keys.
// Of each 64 keys a warp scores eight, and then sums an eighth of the columns over all of them, so
// that no sums pass between warps at the end.
#include "attention/tensor_cores.cuh"
#include "common/running_sum.cuh"

namespace corex::attention {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kScorePitch = kDecodeKeys + 8;  // spreads the rows over the banks

template <int kSize>
constexpr int kSharedBytes =
    (2 * kDecodeKeys + kDecodeRows) * kSize * 2 + kDecodeRows * kScorePitch * sizeof(float);

#if __CUDA_ARCH__ >= 800

struct Job {
  Sequence sequence;
  Parts parts;
  int first_key, end_key;

  __device__ explicit operator bool() const { return parts.count > 0; }
};

__device__ __forceinline__ Sequence decode_of_lane(const Params& p, int first) {
  if (first + lane_index() >= p.sequences) return {};
  const Sequence sequence = read_sequence(p, first + lane_index());
  return sequence.queries == 1 ? sequence : Sequence{};
}

__device__ __forceinline__ unsigned tiles_of(const Sequence& sequence) {
  return (sequence.keys + kDecodeKeys - 1u) / kDecodeKeys;
}

// Each decode gets slots in proportion to its keys, and at least one. A spare slot has no job.
__device__ __forceinline__ Job find_job(const Params& p, int slot, Sequence own) {
  unsigned all_tiles = tiles_of(own);
  COREX_NO_UNROLL
  for (int first = kWarpSize; first < p.sequences; first += kWarpSize) {
    all_tiles += tiles_of(decode_of_lane(p, first));
  }
  all_tiles = larger<unsigned>(__reduce_add_sync(kWholeWarp, all_tiles), p.decode_shares);

  COREX_NO_UNROLL
  for (int first = 0, taken = 0;;) {
    const int count = larger<int>(tiles_of(own) * p.decode_shares / all_tiles, own.queries);
    const int end = taken + running_sum(count);
    if (const unsigned beyond = __ballot_sync(kWholeWarp, end > slot)) {
      const int owner = __ffs(beyond) - 1;
      const auto of_owner = [&](int value) { return __shfl_sync(kWholeWarp, value, owner); };
      Job job;
      job.sequence = {first + owner,      of_owner(own.first_token),   1, of_owner(own.cached),
                      of_owner(own.keys), of_owner(own.is_faulty) != 0};
      job.parts = {of_owner(end - count), of_owner(count)};
      const unsigned tiles = tiles_of(job.sequence), part = slot - job.parts.first_slot;
      job.first_key = tiles * part / job.parts.count * kDecodeKeys;
      job.end_key = tiles * (part + 1) / job.parts.count * kDecodeKeys;
      return job;
    }
    first += kWarpSize;
    if (first >= p.sequences) return {};
    taken = __shfl_sync(kWholeWarp, end, kWarpSize - 1);
    own = decode_of_lane(p, first);
  }
}

__device__ __forceinline__ bool are_same(const Sequence& a, const Sequence& b) {
  return (a.first_token == b.first_token) & (a.queries == b.queries) & (a.keys == b.keys) &
         (a.is_faulty == b.is_faulty);
}

// Into L2. Four lanes share a token.
template <int kSize>
__device__ __forceinline__ void prefetch(const KeyAndValue& token) {
  const int offset = lane_index() / 8 * kPanelRowBytes;
  if (!token.key || offset >= 2 * kSize) return;
  fetch_to_l2(token.key + offset);
  fetch_to_l2(token.value + offset);
}

// Waits for the earlier kernels. Finding the job takes longer than a short one does, so it is first
// guessed from the lengths as they are before the wait, and found again only if they have changed.
template <int kSize>
__device__ __forceinline__ Job wait_for_job(const Params& p, int slot, int kv_head, int own_key,
                                            KeyAndValue& first) {
  const auto locate_first = [&](const Job& job) {
    return locate(p, job.sequence, kv_head, job.first_key + own_key);
  };
  const bool guesses = __CUDA_ARCH__ >= 900 && p.sequences <= kWarpSize;
  Sequence guessed{};
  Job job{};
  if (guesses) {
    guessed = decode_of_lane(p, 0);
    job = find_job(p, slot, guessed);
    first = locate_first(job);
    prefetch<kSize>(first);
  }
  wait_for_earlier_kernels();
  const Sequence own = decode_of_lane(p, 0);
  first = locate_first(job);
  if (!guesses || !__all_sync(kWholeWarp, are_same(own, guessed))) {
    job = find_job(p, slot, own);
    first = locate_first(job);
  }
  return job;
}

// An operand has 16 rows, so of each 32 elements the first 16 go in its upper rows, and the rest in
// its lower ones.
template <int kSize>
__device__ __forceinline__ void load_queries(uint32_t (&query)[kSize / 32][4],
                                             HeadTile<kSize, kDecodeRows> queries) {
  const int matrix = lane_index() / 8, piece = matrix % 2 * 2 + matrix / 2;
  COREX_UNROLL
  for (int step = 0; step < kSize / 32; ++step) {
    load_matrices(query[step], queries.at(lane_index() % 8, 4 * step + piece));
  }
}

template <DType kType, int kSize>
__device__ __forceinline__ float2 score(const uint32_t (&query)[kSize / 32][4],
                                        HeadTile<kSize, kDecodeKeys> keys, int first_row) {
  float upper[4] = {}, lower[4] = {};
  COREX_UNROLL
  for (int step = 0; step < kSize / 32; ++step) {
    uint32_t key[4];
    load_matrices(key, keys.at(first_row + lane_index() % 8, 4 * step + lane_index() / 8));
    warp_product<kType>(upper, query[step], key[0], key[1]);
    warp_product<kType>(lower, query[step], key[2], key[3]);
  }
  return {upper[0] + lower[2], upper[1] + lower[3]};
}

// `scores` is this lane's first pair of its row.
template <DType kType, int kSize, int kPieces>
__device__ __forceinline__ void add_values(float (&sums)[kPieces][4], RunningSoftmax& softmax,
                                           const float* scores, float scale,
                                           HeadTile<kSize, kDecodeKeys> values, int first_piece) {
  constexpr int kPairs = kDecodeKeys / 8;
  float2 pairs[kPairs];
  float largest = -INFINITY;
  COREX_UNROLL
  for (int i = 0; i < kPairs; ++i) {
    pairs[i] = *reinterpret_cast<const float2*>(scores + 8 * i);
    largest = fmaxf(largest, fmaxf(pairs[i].x, pairs[i].y));
  }
  const float factor = softmax.admit(largest, scale);
  uint32_t weights[kPairs];
  COREX_UNROLL
  for (int i = 0; i < kPairs; ++i) {
    const float low = softmax.weigh(pairs[i].x, scale);
    weights[i] = encode_pair(low, softmax.weigh(pairs[i].y, scale), kType);
  }
  COREX_UNROLL
  for (int piece = 0; piece < kPieces; ++piece) {
    sums[piece][0] *= factor;
    sums[piece][1] *= factor;
    COREX_UNROLL
    for (int i = 0; i < kPairs; i += 4) {
      uint32_t value[4];
      load_matrices<true>(value, values.at(8 * i + lane_index(), first_piece + piece));
      warp_product<kType>(sums[piece], {weights[i], 0, weights[i + 1], 0}, value[0], value[1]);
      warp_product<kType>(sums[piece], {weights[i + 2], 0, weights[i + 3], 0}, value[2], value[3]);
    }
  }
}

#endif

template <DType kType, int kSize>
__global__ void __launch_bounds__(kThreads, 2)
    split_decode_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  using Tile = HeadTile<kSize, kDecodeKeys>;
  using Queries = HeadTile<kSize, kDecodeRows>;
  constexpr int kPieces = kSize / 8 / kWarps;
  const int warp = threadIdx.x / kWarpSize, lane = lane_index(), row = lane / 4;
  const int kv_head = blockIdx.x % p.kv_heads, slot = blockIdx.x / p.kv_heads;
  const int first_head = kv_head * p.group.value + blockIdx.y * kDecodeRows;
  const int rows = p.group.value - blockIdx.y * kDecodeRows;
  const Tile keys{shared_address(shared)}, values{keys.address + Tile::kBytes};
  const Queries queries{values.address + Tile::kBytes};
  float* const scores = reinterpret_cast<float*>(shared + 2 * Tile::kBytes + Queries::kBytes) +
                        row * kScorePitch + lane % 4 * 2;

  let_next_kernel_start();
  KeyAndValue next;
  const Job job = wait_for_job<kSize>(p, slot, kv_head, 8 * warp + lane % 8, next);
  if (!job) return;
  const Sequence& sequence = job.sequence;
  if (warp < kDecodeRows / 4) {
    const int own = 4 * warp + lane;
    const char* source = p.query.at(0, first_head + own, sequence.first_token);
    queries.template fetch<4>(4 * warp, own < rows ? source : nullptr);
  }
  keys.template fetch<8>(8 * warp, next.key);
  close_copy_group();
  values.template fetch<8>(8 * warp, next.value);
  close_copy_group();
  const bool is_whole = job.parts.count == 1;
  const auto column_of = [&](int piece) { return (warp * kPieces + piece) * 8 + lane % 4 * 2; };
  uint32_t gates[kPieces] = {};
  if (p.gate.data && is_whole && row < rows) {
    const char* head = p.gate.at(0, first_head + row, sequence.first_token);
    COREX_UNROLL
    for (int piece = 0; piece < kPieces; ++piece)
      gates[piece] = *reinterpret_cast<const uint32_t*>(head + 2 * column_of(piece));
  }
  wait_for_copy_groups<1>();
  __syncthreads();
  uint32_t query[kSize / 32][4];
  load_queries(query, queries);

  RunningSoftmax softmax;
  float sums[kPieces][4] = {};
  COREX_NO_UNROLL
  for (int first = job.first_key; first < job.end_key; first += kDecodeKeys) {
    const bool is_faulty = __any_sync(kWholeWarp, next.is_faulty);
    const bool is_last = first + kDecodeKeys >= job.end_key;
    if (!is_last) next = locate(p, sequence, kv_head, first + kDecodeKeys + 8 * warp + lane % 8);
    wait_for_copy_groups<1>();
    __syncwarp();
    const float2 pair = score<kType>(query, keys, 8 * warp);
    const int left = sequence.keys - (first + 8 * warp + lane % 4 * 2);
    float2 masked{left > 0 ? pair.x : -INFINITY, left > 1 ? pair.y : -INFINITY};
    if (is_faulty) masked.x = not_a_number();
    *reinterpret_cast<float2*>(scores + 8 * warp) = masked;
    __syncwarp();
    if (!is_last) keys.template fetch<8>(8 * warp, next.key);
    close_copy_group();

    wait_for_copy_groups<1>();
    __syncthreads();
    add_values<kType>(sums, softmax, scores, p.scale, values, warp * kPieces);
    if (is_last) break;
    __syncthreads();
    values.template fetch<8>(8 * warp, next.value);
    close_copy_group();
  }
  wait_for_copies();

  const auto [inverse, lse] = softmax.finish(sequence.is_faulty);
  if (row >= rows) return;
  const int64_t at = int64_t{is_whole ? sequence.first_token : slot} * p.heads + first_head + row;
  COREX_UNROLL
  for (int piece = 0; piece < kPieces; ++piece) {
    const int64_t element = at * kSize + column_of(piece);
    const float2 pair{sums[piece][0] * inverse, sums[piece][1] * inverse};
    if (is_whole) {
      *reinterpret_cast<uint32_t*>(p.out + element) = gated<kType>(p, pair, gates[piece]);
    } else {
      *reinterpret_cast<float2*>(p.part_out + element) = pair;
    }
  }
  if (warp == 0 && lane % 4 == 0) (is_whole ? p.lse : p.part_lse)[at] = lse;
  if (threadIdx.x == 0 && first_head == 0 && slot == job.parts.first_slot) {
    p.parts[sequence.first_token] = job.parts;
  }
#endif
}

}  // namespace

void launch_decode(const Params& p, Format format, const Cuda& device) {
  with_format(format, [&](auto type, auto size) {
    constexpr int kSize = decltype(size)::value;
    const auto kernel = split_decode_kernel<decltype(type)::value, kSize>;
    const dim3 blocks(p.decode_slots * p.kv_heads, ceil_div(p.group.value, kDecodeRows));
    prefer_shared_memory(reinterpret_cast<const void*>(kernel), kSharedBytes<kSize>);
    launch(device, {blocks, kThreads, kSharedBytes<kSize>, true}, kernel, p);
  });
}

}  // namespace corex::attention
