// The grouped GEMM's kernel. A block stays on its multiprocessor and goes through tiles: one warp
// fetches weights, three gather rows of x, and eight multiply.
#pragma once

#include "common/launch.cuh"
#include "linear/grouped_products_sm80.cuh"
#include "linear/grouped_queue_sm80.cuh"

namespace corex {
namespace gemm {

constexpr int kThreads = kWarpgroup + kMultiplyingWarps * kWarpSize;
constexpr int kGatherThreads = kWarpgroup - kWarpSize, kPieces = kStepBytes / sizeof(Words);
constexpr int kMaxStages = 8;
static_assert(kMaxStages + 2 <= Mailbox::kPlaces);

struct Operands {
  CUtensorMap map;  // of the weights, with wgmma
  const char *weight, *x;
  char* out;
  int64_t group_stride, weight_stride, x_stride, out_stride;  // bytes
  int row_bytes, outputs, weight_rows;
  int tile_outputs;
  bool gated;

  // Rows outside a tensor map are slow to fill with zeros, so a small weight gets a small box.
  COREX_INLINE int box_rows() const { return smaller(weight_rows, +kBoxRows); }
  COREX_INLINE int steps() const { return (row_bytes + kStepBytes - 1) / kStepBytes; }
};

struct Params {
  Operands operands[2][2];  // [is_second][is_plain]
  Tiling tiling;
  const int32_t* routes;
  uint32_t* counters;
  uint32_t slots;
  int boxes;  // of weights in a stage, and as many warpgroups multiply
  int stages, stage_bytes;
  bool gives_floats, fills_rest, reads_early;

  __device__ const Operands& of(const Tile& tile) const {
    return operands[tile.is_second][tile.is_plain];
  }
  __device__ int multiplying_warps() const { return boxes * kWarpgroup / kWarpSize; }
};

// What follows the stages in shared memory.
struct Tail {
  char staging[kMultiplyingWarps][kStagingBytes];
  uint64_t barriers[kMaxStages][2];
  Mailbox mailbox;
};

#if __CUDA_ARCH__ >= 800

// Here and in gather_rows, a stage's rows beyond the tile hold anything. Their results are dropped.
class WeightFetch {
 public:
  __device__ WeightFetch(const Params& p, const Tile& tile)
      : from_(p.of(tile)),
        first_(tile.column * from_.tile_outputs),
        second_(from_.gated ? from_.outputs : kBoxRows),
        boxes_(first_ + second_ < from_.weight_rows ? p.boxes : 1),
        group_(tile.group),
        is_shared_(p.tiling.partners > 1),
        policy_(cache_policy(tile.is_whole_group)) {}

#ifdef COREX_HAS_WGMMA
  // Partners fetch a box each, for both.
  __device__ void step(const Ring& ring, int at) const {
    if (threadIdx.x == 0) {
      ring.empty().wait(ring.parity ^ 1);
      ring.full().arrive_expecting(boxes_ * from_.box_rows() * kStepBytes);
      COREX_UNROLL
      for (int box = 0; box < 2; ++box) {
        if (box >= boxes_ || (is_shared_ && box != blockIdx.x % 2)) continue;
        copy_box(ring.stage() + box * kBoxBytes, from_.map, at / 2, first_ + box * second_, group_,
                 ring.full(), policy_, is_shared_);
      }
    }
    __syncwarp();
  }
#else
  __device__ void step(const Ring& ring, int at) const {
    const int piece = threadIdx.x % kPieces, own_row = threadIdx.x / kPieces;
    const int64_t stride = from_.weight_stride;
    at += piece * sizeof(Words);
    ring.empty().wait(ring.parity ^ 1);
    COREX_NO_UNROLL
    for (int box = 0; box < boxes_; ++box) {
      const int first = first_ + box * second_ + own_row;
      const int rows = at < from_.row_bytes ? from_.weight_rows - first : 0;
      const char* weight = from_.weight + group_ * from_.group_stride + first * stride + at;
#pragma unroll 16
      for (int row = 0; row < kBoxRows; row += kWarpSize / kPieces) {
        copy_async(ring.stage() + box * kBoxBytes + swizzled(own_row + row, piece),
                   weight + row * stride, row < rows);
      }
    }
    ring.full().arrive_after_copies();
  }
#endif

 private:
  const Operands& from_;
  int first_, second_, boxes_, group_;
  bool is_shared_;
  uint64_t policy_;
};

__device__ __forceinline__ void fetch_weights(const Params& p, Tiles tiles, Queue queue, Ring ring,
                                              int number) {
  for (Tile tile;;) {
    if (queue.is_drawer()) queue.post(number);
    __syncwarp();
    if (!tiles.find(queue.take(), tile)) break;
    const WeightFetch fetch(p, tile);
    // As late as hides the wait: tiles with neighbouring numbers then start together.
    const int steps = p.of(tile).steps(), drawing_step = larger(steps - 2, 0);
    COREX_NO_UNROLL
    for (int step = 0; step < steps; ++step, ring.advance()) {
      if (step == drawing_step && queue.is_drawer()) number = queue.draw();
      fetch.step(ring, step * kStepBytes);
    }
  }
  wait_for_copies();
}

__device__ __forceinline__ void gather_rows(const Params& p, Tiles tiles, Queue queue, Ring ring) {
  constexpr int kRowsAtOnce = kGatherThreads / kPieces;
  constexpr int kPasses = (kMaxSlabs * kSlab + kRowsAtOnce - 1) / kRowsAtOnce;
  static_assert(2 * kRowsAtOnce % 8 == 0, "every other pass must be swizzled alike");
  const int piece = threadIdx.x % kPieces, own_row = (threadIdx.x - kWarpSize) / kPieces;
  uint32_t places[] = {swizzled(own_row, piece), swizzled(own_row + kRowsAtOnce, piece)};
  // Recomputed at each use, these would make the copies the limit.
  asm volatile("" : "+r"(places[0]), "+r"(places[1]));
  for (Tile tile; tiles.find(queue.take(), tile);) {
    const Operands& from = p.of(tile);
    uint32_t sources[kPasses];
    COREX_UNROLL
    for (int i = 0; i < kPasses; ++i)
      sources[i] = tile.first_row + smaller(own_row + i * kRowsAtOnce, tile.rows - 1);
    if (tile.is_second) {
      const int blocks = p.tiling.columns[0][tile.is_plain] * p.tiling.partners;
      queue.wait_for_reports(tile, blocks * p.multiplying_warps());
    } else if (p.routes && !tile.is_plain) {
      COREX_UNROLL
      for (uint32_t& source : sources) source = __ldcg(p.routes + source);
      COREX_UNROLL
      for (uint32_t& source : sources) source /= p.slots;
    }
    const int own_rows = tile.rows - own_row, own_bytes = piece * sizeof(Words);
    const uint32_t stride = from.x_stride;
    const char* x = from.x + own_bytes;
    COREX_NO_UNROLL
    for (int left = from.row_bytes; left > 0; left -= kStepBytes, x += kStepBytes, ring.advance()) {
      // Left to itself the compiler passes all the addresses through one pair of registers, so that
      // each copy waits for the one before, and the copies become the limit.
      const char* rows[kPasses];
      COREX_UNROLL
      for (int i = 0; i < kPasses; ++i)
        asm volatile("mad.wide.u32 %0, %1, %2, %3;"
                     : "=l"(rows[i])
                     : "r"(sources[i]), "r"(stride), "l"(x));
      const uint32_t to[] = {ring.x() + places[0], ring.x() + places[1]};
      ring.empty().wait(ring.parity ^ 1);
      COREX_UNROLL
      for (int i = 0; i < kPasses; ++i) {
        if (i * kRowsAtOnce < own_rows)
          copy_async(to[i % 2] + i / 2 * 2 * kRowsAtOnce * kStepBytes, rows[i], own_bytes < left);
      }
      ring.full().arrive_after_copies();
    }
  }
  wait_for_copies();
}

template <DType kType>
__device__ __forceinline__ void multiply_tiles(const Params& p, Tiles tiles, Queue queue, Ring ring,
                                               int warp, char* staging) {
  for (Tile tile; tiles.find(queue.take(), tile);) {
    const Operands& of = p.of(tile);
    Sums sums;
    ring.at = uniform(ring.at);
    multiply<kType>(sums, ring, warp, uniform(of.gated), (tile.rows + kSlab - 1) / kSlab,
                    uniform(of.steps()));
    const int first = tile.column * of.tile_outputs;
    const Destination to{of.out + tile.first_row * of.out_stride + first * (p.gives_floats ? 4 : 2),
                         of.out_stride, tile.rows, of.outputs - first};
    if (of.gated) {
      store_gated<kType>(sums, to, warp, staging);
    } else if (p.gives_floats) {
      store_floats(sums, to, warp);
    } else {
      store_rounded<kType>(sums, to, warp, staging);
    }
    if (p.counters && !tile.is_second) queue.report(tile);
  }
}

template <DType kType>
__device__ __forceinline__ void fill_rest(const Params& p, const Tiles& tiles) {
  const Operands& of = p.operands[0][0];
  const uint16_t filler = encode(tiles.is_possible() ? 0.0f : not_a_number(), kType);
  for (int row = tiles.grouped_rows() + blockIdx.x; row < p.tiling.rows; row += gridDim.x) {
    uint16_t* out = reinterpret_cast<uint16_t*>(of.out + row * of.out_stride);
    for (int i = threadIdx.x - kWarpgroup; i < of.outputs; i += kThreads - kWarpgroup)
      out[i] = filler;
  }
}

// Neither may write to the other's shared memory before it is ready, or after it has gone.
__device__ __forceinline__ void meet_partner(const Params& p) {
#ifdef COREX_HAS_WGMMA
  __syncwarp();
  if (p.tiling.partners > 1)
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

#endif

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(1024) char shared[];
  Tail& tail = *reinterpret_cast<Tail*>(shared + p.stages * p.stage_bytes);
  const Ring ring{shared_address(shared), shared_address(tail.barriers), p.stages,
                  p.stage_bytes,          p.boxes * kBoxBytes,           p.tiling.partners};
  const Queue queue(p.counters, tail.mailbox, p.tiling.partners);
  if (threadIdx.x < Mailbox::kPlaces) queue.init(threadIdx.x);
  if (threadIdx.x < p.stages) {
    Ring own = ring;
    own.at = threadIdx.x;
    own.empty().init(p.multiplying_warps() * p.tiling.partners);
#ifdef COREX_HAS_WGMMA
    own.full().init(kGatherThreads + 1);
    publish_to_async_units();
#else
    own.full().init(kWarpgroup);
#endif
  }
  meet_partner(p);
  if (!p.reads_early) wait_for_earlier_kernels();
  let_next_kernel_start();
  const int first_number = queue.is_drawer() ? queue.draw() : 0;
  const Tiles tiles(p.tiling, reinterpret_cast<int2*>(&tail + 1));

  const int warp = uniform(threadIdx.x / kWarpSize) - kWarpgroup / kWarpSize;
  if (warp < 0) {
#ifdef COREX_HAS_WGMMA
    lower_registers_to<88>();
#endif
    if (warp == -kWarpgroup / kWarpSize) {
      fetch_weights(p, tiles, queue, ring, first_number);
    } else {
      wait_for_earlier_kernels();
      gather_rows(p, tiles, queue, ring);
    }
    meet_partner(p);
  } else {
#ifdef COREX_HAS_WGMMA
    raise_registers_to<208>();
#endif
    wait_for_earlier_kernels();
    if (warp < p.multiplying_warps())
      multiply_tiles<kType>(p, tiles, queue, ring, warp, tail.staging[warp]);
    if (p.fills_rest) fill_rest<kType>(p, tiles);
    meet_partner(p);
  }
#endif
}

}  // namespace gemm
}  // namespace corex
