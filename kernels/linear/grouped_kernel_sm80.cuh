// The grouped GEMM's kernel. A block stays on its multiprocessor and goes through tiles: one warp
// finds them and fetches weights, three gather rows of x or one fetches them, and eight multiply.
#pragma once

#include "common/launch.cuh"
#include "linear/grouped_fetch_sm80.cuh"
#include "linear/grouped_joins_sm80.cuh"
#include "linear/grouped_products_sm80.cuh"

namespace corex {
namespace gemm {

static_assert(kMaxStages + 2 <= Mailbox::kPlaces);

// What follows the stages in shared memory.
struct Tail {
  char staging[kMultiplyingWarps][kStagingBytes];
  uint64_t barriers[kMaxStages][Ring::kBarrierBytes / 8];
  Mailbox mailbox;
};
static_assert(sizeof(Tail) <= kTailBytes);

// Of a thread: at launch, and then for fetching and multiplying.
struct Registers {
  int each, fetching, multiplying;
};

template <typename Known>
constexpr Registers kRegisters =
    Known::kIsShort ? Registers{128, 80, 152} : Registers{168, 88, 208};

#if __CUDA_ARCH__ >= 800

template <DType kType, typename Known, int kMost>
__device__ __forceinline__ void multiply_tile(const Params& p, const Tile& tile, Ring& ring,
                                              int warp, char* staging) {
  const int product = uniform(tile.product);
  const Operands& of = p.operands[product];
  Sums<kMost> sums;
  // mma needs this. So does ptxas, which would keep undefined sums through the other kinds of tile.
  sums = {};
  const bool takes_turns = p.takes_turns, is_cut = kHasWgmma && p.order.cuts > 1;
  const int turn = takes_turns ? warp / 4 : 0;
  warp -= 4 * turn;
  ring.at = uniform(ring.at) + turn, ring.stride = 1 + takes_turns;
  const int steps = (uniform(tile.steps) + takes_turns - turn) >> takes_turns;
  const Work work{warp,
                  uniform(tile.rows),
                  steps,
                  of.gated,
                  !Known::kIsTall && p.gathers(),
                  of.zeros != nullptr,
                  of.group_shift,
                  Known::kBoxRows,
                  p.is_staggered};
  const int first = tile.column * of.tile_outputs;
  if (!Known::kIsPlain) ring.layout = p.layouts[product];
  if (Known::kIsPlain || !of.is_quantized) {
    const bool is_idle = !p.gathers() && !of.gated && !is_cut && !takes_turns &&
                         uniform(first) + warp / 4 * Known::kBoxRows >= of.outputs;
    if (is_idle) return pass_steps(ring, steps);
    multiply<Known>(sums, ring, work, DirectReader<kType>(work));
  } else if constexpr (!Known::kIsPlain) {
    const uint32_t aside = shared_address(staging) + threadIdx.x % kWarpSize * sizeof(Words);
    if (has_row_scales<Known::kFormat>(of)) put_row_scales_aside(ring, work, aside);
    with_reader<kType>(Known{}, work, [&](auto reader) __attribute__((always_inline)) {
      multiply<Known>(sums, ring, work, reader);
    });
    if (has_row_scales<Known::kFormat>(of)) take_row_scales(sums, aside);
  }
  if (Known::kIsTall || takes_turns || is_cut) sums.settle(work.rows, ring.partners);
  if (takes_turns) join_turns(sums, ring, work.rows, turn);
  if (turn) return;
#ifdef COREX_HAS_WGMMA
  if (is_cut) return lay_down(sums, p, ring, work);
#endif
  const Destination to{of.out + tile.first_row * of.out_stride + first * (p.gives_floats ? 4 : 2),
                       static_cast<uint32_t>(of.out_stride), tile.rows, of.outputs - first};
  if (!Known::kIsTall && tile.partial >= 0) {
    store_partial(sums, p.partials + tile.partial * (p.tiling.most_rows / 8 * kFloat4sOfEight),
                  tile.rows, warp);
  } else if (!Known::kIsTall && p.gives_floats) {
    store_floats(sums, to, warp);
#ifdef COREX_HAS_WGMMA
  } else if (!Known::kIsShort && kMost > kFewBands && p.outbox_bytes) {
    store_by_outbox<kType>(sums, p, tile, of.gated, warp, ring.first_stage);
#endif
  } else {
    store_rounded<kType>(sums, to, of.gated, warp, staging);
  }
  if (sums.input_scales) release(sums.held, ring.partners);
}

// A tile's stages fill only after earlier kernels have ended, so these warps need not wait too.
template <DType kType, typename Known>
__device__ __forceinline__ void multiply_tiles(const Params& p, Mailbox& mailbox, Ring ring,
                                               int warp, char* staging) {
  Inbox inbox(mailbox);
  Reporter reporter(mailbox);
  // Else ptxas finds the one anew in each step, and spills the other for the fetching warps' sake.
  ring.first_stage = uniform(ring.first_stage), ring.barriers = uniform(ring.barriers);
  while (inbox.next()) {
    const Tile& tile = inbox.tile();
    if (!Known::kUsesMma || uniform(tile.rows) > kFewBands * kBandRows) {
      multiply_tile<kType, Known, Known::kMostBands>(p, tile, ring, warp, staging);
    } else if constexpr (Known::kUsesMma) {
      multiply_tile<kType, Known, kFewBands>(p, tile, ring, warp, staging);
    }
    if (p.has_second && !tile.is_second())
      kHasReporter<Known> ? reporter.hand_over(tile.share) : report(p, tile.share);
  }
  if (kHasReporter<Known> && p.has_second) reporter.hand_over(-1);
}

template <DType kType>
__device__ __forceinline__ void fill_rest(const Params& p, const Tiles& tiles) {
  const Operands& of = p.operands[0];
  const uint16_t filler = encode(tiles.is_possible() ? 0.0f : not_a_number(), kType);
  for (int row = tiles.grouped_rows() + blockIdx.x; row < p.tiling.rows; row += gridDim.x) {
    uint16_t* out = reinterpret_cast<uint16_t*>(of.out + row * of.out_stride);
    for (int i = threadIdx.x - kWarpgroup; i < of.outputs; i += kThreads - kWarpgroup)
      out[i] = filler;
  }
}

// A launch's arguments are new to every cache. Left to their first uses, the misses would follow
// one another.
__device__ __forceinline__ void bring_to_cache(const Params& p, int warp) {
  constexpr int kLine = 64 / sizeof(int), kLines = (sizeof(Params) - sizeof(p.out_maps)) / 64;
  int all = 0;
  COREX_UNROLL
  for (int i = 0; i < kLines; i += kMultiplyingWarps)
    all |= reinterpret_cast<const int*>(&p)[smaller(i + warp, kLines - 1) * kLine];
  if (all == 0x5eed0bad) __nanosleep(0);  // A use, so that the loads stay.
}

// No block may use another's shared memory before that is ready, or after it has gone.
__device__ __forceinline__ void meet_cluster_if(bool is_due) {
#ifdef COREX_HAS_WGMMA
  if (is_due) meet_cluster();
#endif
}

template <DType kType, typename Known>
__device__ __forceinline__ void run_block(const Params& p) {
  extern __shared__ __align__(1024) char shared[];
  if (threadIdx.x >= kWarpgroup) bring_to_cache(p, (threadIdx.x - kWarpgroup) / kWarpSize);
  char* const end = shared + p.stages * p.stage_bytes + p.outbox_bytes;
  Tail& tail = *reinterpret_cast<Tail*>(end);
  Mailbox& mailbox = tail.mailbox;
  const Ring ring{shared_address(shared), shared_address(tail.barriers),           p.stages,
                  p.stage_bytes,          Known::kIsShort ? 1 : p.tiling.partners, p.layouts[0]};
  if (threadIdx.x < Mailbox::kPlaces) {
    mailbox.barrier(mailbox.has_tile, threadIdx.x).init(1);
    mailbox.barrier(mailbox.has_number, threadIdx.x).init(1);
    Ring own = ring;
    own.at = threadIdx.x;
    if (own.at < p.stages) init_stage<Known>(p, own);
    if (kHasReporter<Known> && own.at == Mailbox::kPlaces - 1) Reporter(mailbox).init(p);
#ifdef COREX_HAS_WGMMA
    publish_to_async_units();
  } else if (threadIdx.x == kWarpSize) {
    prefetch_map(p.operands[0].map);
    if (!p.gathers() || p.has_second)
      prefetch_map(p.has_second ? p.operands[2].map : p.operands[0].x_map);
#endif
  }
  meet_cluster_if(p.tiling.partners > 1);
  __syncthreads();
  const Tiles groups(p.tiling, reinterpret_cast<int2*>(end + kTailBytes));

  const int warp = uniform(threadIdx.x / kWarpSize) - kWarpgroup / kWarpSize;
  if (warp < 0) {
#ifdef COREX_HAS_WGMMA
    lower_registers_to<kRegisters<Known>.fetching>();
#endif
    if (warp != -kWarpgroup / kWarpSize) start(p);
    if (warp == -kWarpgroup / kWarpSize) {
      fetch_weights<Known>(p, Dealer(p, mailbox), groups, ring);
    } else if (kHasReporter<Known> && warp == -1 && p.gathers()) {
      if (p.has_second) Reporter(mailbox).run(p);
    } else if (!Known::kIsTall && p.gathers()) {
      gather_rows<Known>(p, Inbox(mailbox), ring);
#ifdef COREX_HAS_WGMMA
    } else if (warp == -1) {
      fetch_rows<Known>(p, Inbox(mailbox), ring);
#endif
    }
    meet_cluster_if(p.order.cuts > 1);
    meet_cluster_if(p.cluster_blocks() > 1);
  } else {
#ifdef COREX_HAS_WGMMA
    raise_registers_to<kRegisters<Known>.multiplying>();
#endif
    start(p);
    if (warp < p.multiplying_warps() || p.takes_turns)
      multiply_tiles<kType, Known>(p, mailbox, ring, warp, tail.staging[warp]);
    wait_for_earlier_kernels();
    if (p.fills_rest) fill_rest<kType>(p, groups);
#ifdef COREX_HAS_WGMMA
    if (p.outbox_bytes) wait_until_boxes_are_read();
    meet_cluster_if(p.order.cuts > 1);
    if (p.order.cuts > 1) join_cuts<kType>(p, mailbox.tiles[0], ring.first_stage);
#endif
    meet_cluster_if(p.cluster_blocks() > 1);
  }
}

#endif

// Each product is plain, or by the Known method. Only Hopper has the short and tall kernels.
template <DType kType, typename Known>
__global__ void __maxnreg__(kRegisters<Known>.each)
    grouped_gemm_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  if constexpr ((kHasWgmma || !(Known::kIsShort || Known::kIsTall)) &&
                (!Known::kHasFp8Inputs || __CUDA_ARCH__ >= 890))
    run_block<kType, Known>(p);
#endif
}

template <DType kType, bool kIsShort>
Entry kernel_of_height(Method method) {
  if (method.has_fp8_inputs) return grouped_gemm_kernel<kType, Known<Format::fp8, true, kIsShort>>;
  return with_format(method.format, [](auto format) {
    return grouped_gemm_kernel<kType, Known<format, false, kIsShort>>;
  });
}

template <DType kType>
Entry kernel_for(Method method) {
  return method.is_short ? kernel_of_height<kType, true>(method)
                         : kernel_of_height<kType, false>(method);
}

template <DType kType>
Entry tall_kernel_for(Method method) {
  if (method.has_fp8_inputs)
    return grouped_gemm_kernel<kType, Known<Format::fp8, true, false, true>>;
  return with_format(method.format, [](auto format) -> Entry {
    if constexpr (Layout<format>::kTraits.is_packed)
      return grouped_gemm_kernel<kType, Known<format, false, false, true>>;
    return nullptr;
  });
}

}  // namespace gemm
}  // namespace corex
