// The grouped GEMM's kernel. A block stays on its multiprocessor and goes through tiles: one warp
// fetches weights, three gather rows of x, and eight multiply.
#pragma once

#include "common/launch.cuh"
#include "linear/grouped_fetch_sm80.cuh"
#include "linear/grouped_products_sm80.cuh"
#include "linear/grouped_stores_sm80.cuh"

namespace corex {
namespace gemm {

constexpr int kThreads = kWarpgroup + kMultiplyingWarps * kWarpSize;
constexpr int kMaxStages = 8;
static_assert(kMaxStages + 2 <= Mailbox::kPlaces);

// What follows the stages in shared memory.
struct Tail {
  char staging[kMultiplyingWarps][kStagingBytes];
  uint64_t barriers[kMaxStages][2];
  Mailbox mailbox;
};

#if __CUDA_ARCH__ >= 800

template <DType kType, Method kMethod, int kMost>
__device__ __forceinline__ void multiply_by_method(const Operands& of, Sums<kMost>& sums,
                                                   Ring& ring, const Work& work) {
  if (kMethod != Method::plain) {
    const StageLayout& layout = of.layout;
    ring.layout = {uniform(layout.x_at), uniform(layout.panel_bytes), uniform(layout.scales_at)};
  }
  if (kMethod == Method::plain || uniform(of.method == Method::plain)) {
    multiply<kMethod>(sums, ring, work, DirectReader<kType>(work));
  } else if constexpr (kMethod == Method::widen_fp8) {
    multiply<kMethod>(sums, ring, work, Fp8Reader<kType>(work));
  } else if constexpr (kMethod == Method::widen_int4) {
    multiply<kMethod>(sums, ring, work, Int4Reader<kType>(work, uniform(of.group_shift), of.zeros));
  } else if constexpr (kMethod == Method::all_fp8) {
    multiply<kMethod>(sums, ring, work, DirectReader<DType::e4m3>(work));
  }
}

template <DType kType, Method kMethod, int kMost>
__device__ __forceinline__ void multiply_tile(const Params& p, const Tile& tile, Ring& ring,
                                              int warp, char* staging) {
  const Operands& of = p.of(tile);
  Sums<kMost> sums;
  // mma needs this. So does ptxas, which would keep undefined sums through the other kind of tile.
  if (kUsesMma<kMethod>) sums = {};
  ring.at = uniform(ring.at);
  constexpr bool kMayTakeTurns = kMost == kFewBands || kMethod == Method::widen_fp8;
  const bool takes_turns = kMayTakeTurns && kMethod != Method::all_fp8 && p.takes_turns;
  const Work work{takes_turns ? warp % 4 : warp, tile.rows,   uniform(of.steps),
                  uniform(of.gated) != 0,        takes_turns, takes_turns && warp >= 4};
  multiply_by_method<kType, kMethod>(of, sums, ring, work);
  if (takes_turns) join_turns(sums, ring, work);
  if (work.is_second_turn) return;
  const int first = tile.column * of.tile_outputs;
  const Destination to{of.out + tile.first_row * of.out_stride + first * (p.gives_floats ? 4 : 2),
                       static_cast<uint32_t>(of.out_stride), tile.rows, of.outputs - first};
  if (of.gated) {
    store_gated<kType>(sums, to, warp, staging);
  } else if (p.gives_floats) {
    store_floats(sums, to, warp);
  } else {
    store_rounded<kType>(sums, to, warp, staging);
  }
  if (sums.input_scales) release(sums.held, ring.partners);
}

template <DType kType, Method kMethod>
__device__ __forceinline__ void multiply_tiles(const Params& p, Tiles tiles, Queue queue, Ring ring,
                                               int warp, char* staging) {
  for (Tile tile; tiles.find(queue.take(), tile);) {
    if (!kUsesMma<kMethod> || tile.rows > kFewBands * kBandRows) {
      multiply_tile<kType, kMethod, kMostBands<kMethod>>(p, tile, ring, warp, staging);
    } else if constexpr (kUsesMma<kMethod>) {
      multiply_tile<kType, kMethod, kFewBands>(p, tile, ring, warp, staging);
    }
    if (p.has_second && !tile.is_second) queue.report(tile);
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

template <DType kType, Method kMethod>
__device__ __forceinline__ void run_block(const Params& p) {
  extern __shared__ __align__(1024) char shared[];
  Tail& tail = *reinterpret_cast<Tail*>(shared + p.stages * p.stage_bytes);
  const Ring ring{shared_address(shared), shared_address(tail.barriers), p.stages, p.stage_bytes,
                  p.tiling.partners,      p.operands[0][0].layout};
  const Queue queue(p.counters, tail.mailbox, p.tiling.partners);
  if (threadIdx.x < Mailbox::kPlaces) queue.init(threadIdx.x);
  if (threadIdx.x < p.stages) {
    Ring own = ring;
    own.at = threadIdx.x;
    own.empty().init(p.multiplying_warps() * (kArrivingLanes + p.tiling.partners - 1));
#ifdef COREX_HAS_WGMMA
    own.full().init((kMethod == Method::plain ? kGatherThreads : kWarpgroup) + 1);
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
      fetch_weights<kMethod>(p, tiles, queue, ring, first_number);
    } else {
      wait_for_earlier_kernels();
      gather_rows<kMethod>(p, tiles, queue, ring);
    }
    meet_partner(p);
  } else {
#ifdef COREX_HAS_WGMMA
    raise_registers_to<208>();
#endif
    wait_for_earlier_kernels();
    if (warp == kMultiplyingWarps - 1) fetch_early_groups(p);
    if (warp < p.multiplying_warps() || p.takes_turns)
      multiply_tiles<kType, kMethod>(p, tiles, queue, ring, warp, tail.staging[warp]);
    if (p.fills_rest) fill_rest<kType>(p, tiles);
    meet_partner(p);
  }
}

#endif

// Each product is plain, or by kMethod.
template <DType kType, Method kMethod>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kMethod != Method::all_fp8 || __CUDA_ARCH__ >= 890) run_block<kType, kMethod>(p);
#endif
}

}  // namespace gemm
}  // namespace corex
