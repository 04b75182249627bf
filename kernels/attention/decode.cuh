// Sequences with a few queries. A block takes up to 128 rows of a KV head through its share of the
// keys, a tile at a time. `Products` does the arithmetic, and this file orders it. Include it after
// the products' header, which defines COREX_HAS_DECODE_PRODUCTS where they compile.
#pragma once

#include "attention/decode_loads.cuh"
#include "attention/decode_store.cuh"

namespace corex::attention {

#if __CUDA_ARCH__ >= 800

// Finding a job and its addresses takes longer than a short one does. So a block's first job is a
// guess, from the indices as they are before its wait, which are read again with the job's inputs.
// A wrong guess writes nothing but new tokens to their own slots. Returns false for one.
template <typename S, typename Products>
__device__ __forceinline__ bool attend(const Params& p, const DecodeJob<S::kKeys>& job,
                                       const Place& place, const Shared<S>& shared, bool is_guess,
                                       const Extent& guessed) {
  const Sequence& sequence = job.sequence;
  const int rows = smaller(sequence.queries * p.group.value - place.first_row, place.most_rows);
  const bool has_new_rows =
      rows > 0 && p.step.slot_count > 0 && job.first_tile == 0 && sequence.keys > 0;
  const int new_rows = has_new_rows ? sequence.queries : 0;
  Cursor<S> cursor{};
  bool is_stale = false;
  float key_scale = 1, value_scale = 1;
  int pass = 0;
  COREX_NO_UNROLL
  do {
    Inputs<S> inputs(p, sequence, place, rows, new_rows, pass);
    if (pass == 0 && rows > 0) cursor.locate(p, job, place.kv_head, job.first_tile);
    if (is_guess && pass == 0) cursor.prefetch();
    inputs.guess_angles();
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
    with_model_type<S::kCache>(p, [&](auto type) {
      inputs.template store<decltype(type)::value>(shared, key_scale, value_scale);
    });
    is_stale = is_guess && (!are_same(extent, guessed) || p.table.value(block) != cursor.own.block);
  } while (Inputs<S>::has_pass(rows, new_rows, ++pass));
  bool has_met_fault = cursor.own.is_faulty;
  wait_for_copy_groups<1>();
  Products::publish();
  if (__syncthreads_or(is_stale)) {
    wait_for_copies();
    __syncthreads();
    return false;
  }
  if (rows <= 0) return true;

  Products products(shared, rows, p.scale * key_scale);
  bool is_faulty;
  COREX_NO_UNROLL
  for (int tile = job.first_tile;; ++tile) {
    const bool is_last = tile + 1 == job.end_tile;
    products.score(shared);
    const int first_key = job.first_key(tile);
    if (tile == 0 || first_key < 0) products.mask(p, sequence, place, first_key);
    products.tell_largest(shared);
    if (!is_last) cursor.move_to(p, job, place.kv_head, tile + 1);
    __syncthreads();
    if (is_last) {
      close_copy_group();
    } else {
      has_met_fault |= cursor.own.is_faulty;
      cursor.copy(shared.keys, cursor.own.key);
    }
    products.weigh(shared);
    if (is_last) products.tell_totals(shared);
    wait_for_copy_groups<1>();
    Products::publish();
    is_faulty = __syncthreads_or(has_met_fault);
    products.add(shared);
    if (is_last) break;
    __syncthreads();
    cursor.copy(shared.values, cursor.own.value);
    wait_for_copy_groups<1>();
    if (!kIsFp8<S::kCache>) Products::publish();  // FP8 passes through registers
    __syncthreads();
  }
  store(p, job, place, rows, products, shared, value_scale, is_faulty || sequence.is_faulty);
  return true;
}

#endif

// The bounds only set the registers. With 168 a block can start beside a projection's, and never
// beside another of its own, which would leave some multiprocessor idle.
template <typename S, template <typename> class Products>
__global__ void __launch_bounds__(S::kRows <= 32 ? 384 : kDecodeThreads, 1)
    split_decode_kernel(const __grid_constant__ Params p) {
#ifdef COREX_HAS_DECODE_PRODUCTS
  extern __shared__ __align__(1024) char bytes[];
  const Shared<S> shared(bytes);
  let_next_kernel_start();
  bool is_guess = __CUDA_ARCH__ >= 900 && p.sequences <= kWarpSize;
  if (!is_guess) wait_for_earlier_kernels();
  Line line{};
  Place place{};
  DecodeJob<S::kKeys> job{};
  COREX_NO_UNROLL
  for (bool has_job = false;; is_guess = false) {
    Extent extent;
    if (!has_job) {
      extent = extent_of(p, lane_index());
      if (__builtin_expect(p.sequences == 1, true)) {
        const Sequence only = decode_of(p, 0, extent);
        // Two parts at least. The merge starts anyway, and applies the gate sooner than one block.
        const unsigned tiles = only.queries > 0 ? larger(tiles_of<S::kKeys>(only), 2) : 0;
        line = {Line::quota_of(p, tiles), tiles};
        place = Place::of<S>(p, line);
        job = job.of_one(line, place.share, only);
      } else {
        const Sequence own = decode_of(p, lane_index(), extent);
        line = Line::of<S::kKeys>(p, tiles_of<S::kKeys>(own));
        place = Place::of<S>(p, line);
        job = job.first_of(p, line, place.share, own);
      }
    }
    has_job = attend<S, Products<S>>(p, job, place, shared, is_guess, extent);
    if (has_job && !job.advance(p, line, place.share)) return;
  }
#endif
}

template <typename S, template <typename> class Products>
void launch_shape(const Params& p, const Cuda& device) {
  const auto kernel = split_decode_kernel<S, Products>;
  const dim3 blocks(p.kv_heads, ceil_div(p.decode_queries * p.group.value, S::kRows),
                    p.decode_shares.value);
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), S::kSharedBytes);
  launch(device, {blocks, kDecodeThreads, S::kSharedBytes, true}, kernel, p);
}

}  // namespace corex::attention
