// grouped_gemm.h. A block stays on its multiprocessor and goes through its tiles: one warp fetches
// weights, three gather rows of x, and eight multiply.
#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "linear/grouped_gemm.h"
#include "linear/grouped_products_sm80.cuh"

namespace corex {
namespace {

using namespace gemm;

constexpr int kThreads = kWarpgroup + kMultiplyingWarps * kWarpSize;
constexpr int kGatherThreads = kWarpgroup - kWarpSize, kPieces = kStepBytes / sizeof(Words);
constexpr int kMaxStages = 4, kMaxGroups = 1024;

struct Operands {
  CUtensorMap map;  // of the weights, with wgmma
  const char *weight, *x;
  char* out;
  int64_t group_stride, weight_stride, x_stride, out_stride;  // bytes
  int row_bytes, outputs, weight_rows;

  // Rows outside a tensor map are slow to fill with zeros, so a small weight gets a small box.
  COREX_INLINE int box_rows() const { return smaller(weight_rows, +kBoxRows); }
  __device__ int steps() const { return (row_bytes + kStepBytes - 1) / kStepBytes; }
};

struct Params {
  Operands grouped, plain;
  Tiling tiling;
  const int32_t* routes;
  uint32_t slots;
  int stages, stage_bytes;
  Upcoming upcoming[kMaxUpcoming];
  bool gated, gives_floats, fills_rest, reads_early;

  __device__ const Operands& of(const Tile& tile) const { return tile.is_plain ? plain : grouped; }
  COREX_INLINE int tile_outputs() const { return gated ? kBoxRows : 2 * kBoxRows; }
};

// What follows the stages in shared memory.
struct Tail {
  char staging[kMultiplyingWarps][kStagingBytes];
  uint64_t barriers[kMaxStages][2];
};

#if __CUDA_ARCH__ >= 800

// Keeps a value in its register. Recomputed at each use, these would make the copies the limit.
template <typename T>
__device__ __forceinline__ T kept(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// Here and in gather_rows, a stage's rows beyond the tile hold anything. Their results are dropped.
__device__ __forceinline__ void fetch_weights(const Params& p, Tiles tiles, Ring ring) {
  for (Tile tile; tiles.next(tile);) {
    const Operands& from = p.of(tile);
    const int first = tile.column * p.tile_outputs(), second = p.gated ? from.outputs : kBoxRows;
    const int row_bytes = kept(from.row_bytes);
#ifdef COREX_HAS_WGMMA
    const bool has_second = first + second < from.weight_rows;
    const int bytes = kept((has_second ? 2 : 1) * from.box_rows() * kStepBytes);
    const uint64_t policy = cache_policy(tile.is_whole_group);
    COREX_NO_UNROLL
    for (int at = 0; at < row_bytes; at += kStepBytes, ring.advance()) {
      if (threadIdx.x == 0) {
        ring.empty().wait(ring.parity ^ 1);
        ring.full().arrive_expecting(bytes);
        copy_box(ring.stage(), from.map, at / 2, first, tile.group, ring.full(), policy);
        if (has_second) {
          copy_box(ring.stage() + kBoxBytes, from.map, at / 2, first + second, tile.group,
                   ring.full(), policy);
        }
      }
      __syncwarp();
    }
#else
    constexpr int kRowsAtOnce = kWarpSize / kPieces;
    const int piece = threadIdx.x % kPieces, own_row = threadIdx.x / kPieces;
    const int64_t stride = kept(from.weight_stride);
    const int rows = kept(from.weight_rows - first - own_row);
    const char* weight =
        kept(from.weight + tile.group * from.group_stride + (first + own_row) * stride);
    COREX_NO_UNROLL
    for (int at = piece * sizeof(Words); at < row_bytes + piece * 16;
         at += kStepBytes, ring.advance()) {
      ring.empty().wait(ring.parity ^ 1);
#pragma unroll 16
      for (int row = 0; row < 2 * kBoxRows; row += kRowsAtOnce) {
        const int source = row / kBoxRows * second + row % kBoxRows;
        copy_async(ring.stage() + swizzled(own_row + row, piece), weight + source * stride + at,
                   at < row_bytes && source < rows);
      }
      ring.full().arrive_after_copies();
    }
#endif
  }
  wait_for_copies();
}

__device__ __forceinline__ void gather_rows(const Params& p, Tiles tiles, Ring ring) {
  constexpr int kRowsAtOnce = kGatherThreads / kPieces;
  constexpr int kPasses = (kMaxSlabs * kSlab + kRowsAtOnce - 1) / kRowsAtOnce;
  static_assert(2 * kRowsAtOnce % 8 == 0, "every other pass must be swizzled alike");
  const int piece = threadIdx.x % kPieces, own_row = (threadIdx.x - kWarpSize) / kPieces;
  const uint32_t places[] = {kept(kWeightBytes + swizzled(own_row, piece)),
                             kept(kWeightBytes + swizzled(own_row + kRowsAtOnce, piece))};
  for (Tile tile; tiles.next(tile);) {
    const Operands& from = p.of(tile);
    uint32_t sources[kPasses];
    COREX_UNROLL
    for (int i = 0; i < kPasses; ++i)
      sources[i] = tile.first_row + smaller(own_row + i * kRowsAtOnce, tile.rows - 1);
    if (p.routes && !tile.is_plain) {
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
      const uint32_t to[] = {ring.stage() + places[0], ring.stage() + places[1]};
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
__device__ __forceinline__ void multiply_tiles(const Params& p, Tiles tiles, Ring ring, int warp,
                                               char* staging) {
  for (Tile tile; tiles.next(tile);) {
    const Operands& of = p.of(tile);
    Sums sums;
    multiply<kType>(sums, ring, warp, p.gated, (tile.rows + kSlab - 1) / kSlab, of.steps());
    const int first = tile.column * p.tile_outputs();
    const Destination to{of.out + tile.first_row * of.out_stride + first * (p.gives_floats ? 4 : 2),
                         of.out_stride, tile.rows, of.outputs - first};
    if (p.gated) {
      store_gated<kType>(sums, to, warp, staging);
    } else if (p.gives_floats) {
      store_floats(sums, to, warp);
    } else {
      store_rounded<kType>(sums, to, warp, staging);
    }
  }
}

template <DType kType>
__device__ __forceinline__ void fill_rest(const Params& p, const Tiles& tiles) {
  const uint16_t filler = encode(tiles.is_possible() ? 0.0f : not_a_number(), kType);
  for (int row = tiles.grouped_rows() + blockIdx.x; row < p.tiling.rows; row += gridDim.x) {
    uint16_t* out = reinterpret_cast<uint16_t*>(p.grouped.out + row * p.grouped.out_stride);
    for (int i = threadIdx.x - kWarpgroup; i < p.grouped.outputs; i += kThreads - kWarpgroup)
      out[i] = filler;
  }
}

#endif

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(1024) char shared[];
  Tail& tail = *reinterpret_cast<Tail*>(shared + p.stages * p.stage_bytes);
  const Ring ring{shared_address(shared), shared_address(tail.barriers), p.stages, p.stage_bytes};
  if (threadIdx.x < p.stages) {
    Ring own = ring;
    own.at = threadIdx.x;
    own.empty().init(kMultiplyingWarps);
#ifdef COREX_HAS_WGMMA
    own.full().init(kGatherThreads + 1);
    publish_to_async_units();
#else
    own.full().init(kWarpgroup);
#endif
  }
  if (threadIdx.x >= kWarpgroup) {
    COREX_UNROLL
    for (const Upcoming& part : p.upcoming)
      part.fetch(threadIdx.x - kWarpgroup, kThreads - kWarpgroup);
  }
  if (!p.reads_early) wait_for_earlier_kernels();
  let_next_kernel_start();
  const Tiles tiles(p.tiling, reinterpret_cast<int2*>(&tail + 1));

  const int warp = uniform(threadIdx.x / kWarpSize) - kWarpgroup / kWarpSize;
  if (warp < 0) {
#ifdef COREX_HAS_WGMMA
    lower_registers_to<88>();
#endif
    if (threadIdx.x < kWarpSize) {
      fetch_weights(p, tiles, ring);
    } else {
      wait_for_earlier_kernels();
      gather_rows(p, tiles, ring);
    }
  } else {
#ifdef COREX_HAS_WGMMA
    raise_registers_to<208>();
#endif
    wait_for_earlier_kernels();
    multiply_tiles<kType>(p, tiles, ring, warp, tail.staging[warp]);
    if (p.fills_rest) fill_rest<kType>(p, tiles);
  }
#endif
}

bool takes(const Product& product, const GroupedGemmArgs& a) {
  const View &x = product.x, &weight = product.weight, &out = product.out;
  const DType type = a.grouped.x.dtype;
  const bool takes_out = out.dtype == DType::f32 ? out.stride[1] == 1 && !a.gated && !a.fills_rest
                                                 : out.dtype == type && out.has_aligned_rows();
  // A tensor map takes no stride of zero.
  const bool is_mappable = weight.stride[1] > 0 && (weight.stride[0] > 0 || weight.size[0] == 1);
  return size_of(type) == 2 && x.dtype == type && weight.dtype == type && x.has_aligned_rows() &&
         weight.has_aligned_rows() && is_mappable && takes_out &&
         out.dtype == a.grouped.out.dtype && x.stride_bytes(0) <= UINT32_MAX && x.size[1] > 0 &&
         x.size[1] <= 1 << 24 && out.size[0] > 0 && out.size[0] <= 1 << 28 && out.size[1] > 0 &&
         out.size[1] <= 1 << 20 && out.size[0] * out.size[1] <= int64_t{1} << 38;
}

Operands operands_of(const Product& product, const Chip& chip) {
  const View& w = product.weight;
  Operands operands{{},
                    w.data,
                    product.x.data,
                    product.out.data,
                    w.stride_bytes(0),
                    w.stride_bytes(1),
                    product.x.stride_bytes(0),
                    product.out.stride_bytes(0),
                    static_cast<int>(w.size[2] * 2),
                    static_cast<int>(product.out.size[1]),
                    static_cast<int>(w.size[1])};
  if (w && chip.has_wgmma) {
    operands.map = tensor_map(w.data, {{w.size[2], 0, kStepBytes / 2},
                                       {w.size[1], w.stride_bytes(1), operands.box_rows()},
                                       {w.size[0], w.stride_bytes(0), 1}});
  }
  return operands;
}

// Short tiles leave room for more stages, and spread a small product over more multiprocessors.
int most_rows(const Tiling& tiling, const Chip& chip) {
  const int64_t row_columns =
      int64_t{tiling.rows} * tiling.columns + int64_t{tiling.plain_rows} * tiling.plain_columns;
  const int64_t wanted = smaller<int64_t>(ceil_div(row_columns, chip.multiprocessors),
                                          ceil_div(int64_t{4} * tiling.rows, tiling.groups));
  const int slabs = chip.has_wgmma ? kSlabsWithWgmma : kSlabsWithMma;
  return smaller<int64_t>(larger<int64_t>(ceil_div(wanted, kSlab), tiling.groups > 1 ? 2 : 4),
                          slabs) *
         kSlab;
}

}  // namespace

bool grouped_gemm_takes(const GroupedGemmArgs& a, const Cuda& device) {
  const int64_t groups = a.grouped.weight.size[0];
  return device.chip.code_arch >= 80 && groups > 0 && groups <= kMaxGroups && takes(a.grouped, a) &&
         (!a.plain.x || takes(a.plain, a));
}

void grouped_gemm(const GroupedGemmArgs& a, const Cuda& device) {
  const Chip& chip = device.chip;
  Params p{operands_of(a.grouped, chip), operands_of(a.plain, chip)};
  p.routes = reinterpret_cast<const int32_t*>(a.routes.data);
  p.slots = a.slots;
  p.gated = a.gated;
  p.gives_floats = a.grouped.out.dtype == DType::f32;
  p.fills_rest = a.fills_rest;
  p.reads_early = a.reads_early;
  Tiling& tiling = p.tiling;
  tiling.sizes = a.sizes.row();
  tiling.groups = a.grouped.weight.size[0];
  tiling.rows = a.grouped.out.size[0];
  tiling.columns = ceil_div(p.grouped.outputs, p.tile_outputs());
  tiling.plain_rows = a.plain.out.size[0];
  tiling.plain_columns = ceil_div(p.plain.outputs, p.tile_outputs());
  tiling.most_rows = most_rows(tiling, chip);

  const int tail_bytes = sizeof(Tail) + tiling.table_bytes();
  p.stage_bytes = kWeightBytes + tiling.most_rows * kStepBytes;
  p.stages = smaller((chip.shared_bytes_per_block - tail_bytes) / p.stage_bytes, +kMaxStages);
  const int64_t most_shares = tiling.rows / tiling.most_rows + smaller(tiling.groups, tiling.rows);
  const int blocks =
      smaller<int64_t>(most_shares * tiling.columns + tiling.plain_tiles(), chip.multiprocessors);
  for (int i = 0; i < kMaxUpcoming; ++i) p.upcoming[i] = {a.upcoming[i], blocks};
  const auto kernel = a.grouped.x.dtype == DType::bf16 ? grouped_gemm_kernel<DType::bf16>
                                                       : grouped_gemm_kernel<DType::f16>;
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), chip.shared_bytes_per_block);
  const size_t shared_bytes = p.stages * p.stage_bytes + tail_bytes;
  launch(device, {dim3(blocks), kThreads, shared_bytes, true}, kernel, p);
}

}  // namespace corex
