// linear.h for one token: a block to each tile.
#include "common/gemv_sm90.cuh"
#include "linear/gemv_norm_sm90.cuh"
#include "linear/linear.h"

namespace corex {
namespace {

using namespace gemv;

struct Segment {
  Cut cut;
  bool gives_floats;
  char* out;
  Row bias;
};

struct Params {
  int first_blocks[kMaxProjections];
  int squares_at, barrier_at, sums_at, rows_at;  // in shared memory, after the normalised token
  bool throttles;
  const char* x;
  TokenNorm norm;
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
  const bool has_norm = p.norm.weight.data;
  float* const squares = reinterpret_cast<float*>(shared + p.squares_at);
  const Words norm_weight = has_norm ? prepare_norm(p.norm, squares) : Words{};
  __syncthreads();
  if (threadIdx.x == 0)
    tile.fetch(0, arrived, p.throttles ? fetch_throttled(tile, piece, released) : 0);
  __syncwarp();

  wait_for_earlier_kernels();
  if (threadIdx.x == kWarpSize) released.arrive();
  let_next_kernel_start();
  if (has_norm) {
    add_and_normalize<kType>(p.norm, reinterpret_cast<const Words*>(p.x), norm_weight,
                             reinterpret_cast<Words*>(shared), squares);
    __syncthreads();
  }
  share.take_input(has_norm ? shared : p.x);
  arrived.wait(0);
  share.multiply();
  __syncthreads();
  finish<kFormat>(tile, blockDim.x, [&](int output, float value) {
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
  Params p{{},           c.squares_at,
           c.barrier_at, c.sums_at,
           c.rows_at,    a.static_weights && !a.is_urgent,
           a.x.data,     TokenNorm::of(a.norm.args(a.x, a.normed))};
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
