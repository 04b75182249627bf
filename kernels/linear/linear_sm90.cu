// linear.h for one token: a block to each tile.
#include "common/gemv_sm90.cuh"
#include "linear/block_norm_sm80.cuh"

namespace corex {
namespace {

using namespace gemv;
using stream::BlockNorm;

struct Segment {
  Cut cut;
  bool gives_floats;
  char* out;
  Row bias;
};

struct Params {
  int first_blocks[kMaxProjections];
  int barrier_at, sums_at, rows_at;  // in shared memory, after the normalised token
  bool throttles;
  BlockNorm norm;
  Segment segments[kMaxProjections];
};

#if __CUDA_ARCH__ >= 900

// Memory serves a multiprocessor's requests in turn, so a long copy would hold up the few loads and
// stores of the kernels before this one. Until they have ended, the tile comes in small pieces.
// Returns how much of each half has come.
__device__ __forceinline__ int fetch_throttled(const Tile& tile, Barrier piece, Barrier released) {
  constexpr int kOfHalf = 8 << 10;  // measured on an H100
  int taken = 0;
  COREX_NO_UNROLL
  for (int phase = 0; taken + kOfHalf < tile.cut.half_bytes() && !released.has_completed(0);
       phase ^= 1) {
    tile.fetch(0, piece, taken, taken + kOfHalf);
    piece.wait(phase);
    taken += kOfHalf;
  }
  return taken;
}

#endif

template <DType kType, Format kFormat>
__global__ void __launch_bounds__(most_linear_threads(kFormat), resident_blocks(2))
    linear_gemv_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(128) char shared[];
  // After quantized weights the next kernel is in tiles too, and would crowd this one.
  if (kFormat == Format::plain) let_next_kernel_start();
  int index = 0;
  COREX_UNROLL
  for (int i = 1; i < kMaxProjections; ++i) index += blockIdx.x >= p.first_blocks[i];
  const Segment& segment = p.segments[index];
  const uint32_t base = shared_address(shared);
  const Tile tile{segment.cut, static_cast<int>(blockIdx.x) - p.first_blocks[index],
                  base + p.rows_at, base + p.sums_at};
  const Barrier arrived{base + p.barrier_at}, piece{arrived.address + 8},
      released{arrived.address + 16};
  if (threadIdx.x < 3) start_barrier({arrived.address + 8 * threadIdx.x});
  Share<kType, kFormat> share(tile, threadIdx.x);
  share.load_scales(0);
  const Words norm_weight = p.norm.weight ? prepare_norm(p.norm, shared) : Words{};
  __syncthreads();
  if (threadIdx.x == 0)
    tile.fetch(0, arrived, p.throttles ? fetch_throttled(tile, piece, released) : 0);
  __syncwarp();

  wait_for_earlier_kernels();
  if (threadIdx.x == kWarpSize) released.arrive();
  let_next_kernel_start();
  if (p.norm.weight) {
    stream::add_and_normalize<kType, 1>(p.norm, shared, norm_weight);
    __syncthreads();
  }
  share.take_input(p.norm.weight ? shared : p.norm.x_rows[0]);
  arrived.wait(0);
  share.multiply();
  __syncthreads();
  finish(tile, blockDim.x, [&](int output, float value) {
    if (segment.bias.data) value += segment.bias[output];
    if (segment.gives_floats) {
      reinterpret_cast<float*>(segment.out)[output] = value;
    } else {
      reinterpret_cast<uint16_t*>(segment.out)[output] = encode(value, kType);
    }
  });
#endif
}

}  // namespace

void launch_gemv(const LinearArgs& a, const Plan& plan, const Cuda& device) {
  const GemvConfig& c = plan.gemv;
  Params p{{}, c.barrier_at, c.sums_at, c.rows_at, a.static_weights && !a.is_urgent};
  p.norm = BlockNorm::of(a, 0, 1, 0, c.squares_at);
  for (int i = 0, blocks = 0; i < kMaxProjections; ++i) {
    p.first_blocks[i] = blocks;
    if (i >= a.count) continue;
    const Projection& from = a.projections[i];
    p.segments[i] = {c.cuts[i], from.out.dtype == DType::f32, from.out.data, from.bias.row()};
    blocks += c.cuts[i].tiles();
  }
  const auto kernel = with_format(plan.format, [&](auto known) {
    return a.x.dtype == DType::bf16 ? linear_gemv_kernel<DType::bf16, known>
                                    : linear_gemv_kernel<DType::f16, known>;
  });
  launch_tiles(device, kernel, p, c, a.static_weights);
}

}  // namespace corex
