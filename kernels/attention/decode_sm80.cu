// Sequences with a few queries. A block takes up to 64 rows of a KV head through its share of the
// keys, a tile at a time.
#include "attention/decode_loads.cuh"
#include "attention/decode_store.cuh"

namespace corex::attention {
namespace {

#if __CUDA_ARCH__ >= 800

// Finding a job and its addresses takes longer than a short one does. So a block's first job is a
// guess, from the indices as they are before its wait, which are read again with the job's inputs.
// A wrong guess writes nothing but new tokens to their own slots. Returns false for one.
template <typename S>
__device__ __forceinline__ bool attend(const Params& p, const DecodeJob<S::kKeys>& job,
                                       const Place& place, const Shared<S>& shared, bool is_guess,
                                       const Extent& guessed) {
  const Sequence& sequence = job.sequence;
  const int rows = smaller(sequence.queries * p.group.value - place.first_row, +S::kRows);
  const bool has_new_rows =
      rows > 0 && p.step.slots.data && job.first_tile == 0 && sequence.keys > 0;
  const int new_rows = has_new_rows ? sequence.queries : 0;
  Cursor<S> cursor{};
  if (rows > 0) cursor.locate(p, job, place.kv_head, job.first_tile);
  if (is_guess) cursor.prefetch();

  bool is_stale = false;
  float key_scale = 1, value_scale = 1;
  int pass = 0;
  COREX_NO_UNROLL
  do {
    Inputs<S> inputs(p, sequence, place, rows, new_rows, pass);
    if (is_guess) wait_for_earlier_kernels();
    inputs.load();
    if (kIsFp8<S::kCache>)
      key_scale = p.key_scale.load(place.kv_head), value_scale = p.value_scale.load(place.kv_head);
    if (pass == 0 && rows > 0) {
      cursor.copy(shared.keys, cursor.own.key, S::kKeys - new_rows);
      cursor.copy(shared.values, cursor.own.value, S::kKeys - new_rows);
    }
    const Extent extent = extent_of(p, lane_index());
    const int2 block =
        cursor.own.entry < 0 ? int2{} : p.table.load(cursor.own.entry, sequence.index);
    key_scale = HeadScales::checked(key_scale), value_scale = HeadScales::checked(value_scale);
    if (model_type<S::kCache>(p) == DType::bf16) {
      inputs.template store<DType::bf16>(shared, key_scale, value_scale);
    } else {
      inputs.template store<DType::f16>(shared, key_scale, value_scale);
    }
    is_stale = is_guess && (!are_same(extent, guessed) || p.table.value(block) != cursor.own.block);
  } while (Inputs<S>::has_pass(rows, new_rows, ++pass));
  bool has_met_fault = cursor.own.is_faulty;
  wait_for_copy_groups<1>();
  if (__syncthreads_or(is_stale)) {
    wait_for_copies();
    __syncthreads();
    return false;
  }
  if (rows <= 0) return true;

  const int warp = threadIdx.x / kWarpSize;
  Scorer<S> scorer{warp % S::kRowTiles, warp / S::kRowTiles};
  Summer<S> summer{warp};
  scorer.load(shared.queries);
  bool is_faulty;
  COREX_NO_UNROLL
  for (int tile = job.first_tile;; ++tile) {
    const bool is_last = tile + 1 == job.end_tile;
    scorer.score(shared.keys);
    const int first_key = job.first_key(tile);
    if (tile == 0 || first_key < 0) scorer.mask(p, sequence, place, first_key);
    scorer.tell_largest(shared.exchange);
    if (!is_last) cursor.move_to(p, job, place.kv_head, tile + 1);
    __syncthreads();
    if (is_last) {
      close_copy_group();
    } else {
      has_met_fault |= cursor.own.is_faulty;
      cursor.copy(shared.keys, cursor.own.key);
    }
    scorer.weigh(shared.exchange, p.scale * key_scale, shared.weights);
    if (is_last) scorer.tell_totals(shared);
    wait_for_copy_groups<1>();
    is_faulty = __syncthreads_or(has_met_fault);
    summer.add(shared.exchange, shared.weights, shared.values);
    if (is_last) break;
    __syncthreads();
    cursor.copy(shared.values, cursor.own.value);
    wait_for_copy_groups<1>();
    __syncthreads();
  }
  store(p, job, place, rows, scorer, summer, shared, value_scale, is_faulty || sequence.is_faulty);
  return true;
}

#endif

// The bounds only set the registers. With 168 a block can start beside a projection's, and never
// beside another of its own, which would leave some multiprocessor idle.
template <typename S>
__global__ void __launch_bounds__(S::kRows <= 32 ? 384 : kDecodeThreads, 1)
    split_decode_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char bytes[];
  const Shared<S> shared(bytes);
  const Place place{static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.z),
                    static_cast<int>(blockIdx.y) * S::kRows};
  let_next_kernel_start();
  bool is_guess = __CUDA_ARCH__ >= 900 && p.sequences <= kWarpSize;
  if (!is_guess) wait_for_earlier_kernels();
  DecodeJob<S::kKeys> job{};
  COREX_NO_UNROLL
  for (bool has_job = false;; is_guess = false) {
    Extent extent;
    if (!has_job) {
      extent = extent_of(p, lane_index());
      job = job.first_of(p, place.share, decode_of(p, lane_index(), extent));
    }
    has_job = attend<S>(p, job, place, shared, is_guess, extent);
    if (has_job && !job.advance(p, place.share)) return;
  }
#endif
}

template <typename S>
void launch_shape(const Params& p, const Cuda& device) {
  const auto kernel = split_decode_kernel<S>;
  const dim3 blocks(p.kv_heads, ceil_div(p.decode_queries * p.group.value, S::kRows),
                    p.decode_shares.value);
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), S::kSharedBytes);
  launch(device, {blocks, kDecodeThreads, S::kSharedBytes, true}, kernel, p);
}

}  // namespace

// No Qwen3.5 has heads of 128, so those get one instance.
int decode_rows(int rows, int head_size) {
  return head_size == 128 ? 32 : rows <= 16 ? 16 : rows <= 32 ? 32 : 64;
}

void launch_decode(const Params& p, Format format, const Cuda& device) {
  const int rows = decode_rows(p.decode_queries * p.group.value, format.size);
  with_format(format, [&](auto cache, auto size) {
    constexpr DType kCache = decltype(cache)::value;
    constexpr int kSize = decltype(size)::value;
    if constexpr (kSize == 256) {
      if (rows == 16) return launch_shape<Shape<kCache, kSize, 16>>(p, device);
      if (rows == 64) return launch_shape<Shape<kCache, kSize, 64>>(p, device);
    }
    launch_shape<Shape<kCache, kSize, 32>>(p, device);
  });
}

}  // namespace corex::attention
