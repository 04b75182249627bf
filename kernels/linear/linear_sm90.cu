// linear.h for one token: a block to each slab.
#include "common/slab_sm90.cuh"
#include "linear/block_norm_sm80.cuh"

namespace corex {
namespace {

using namespace slab;
using stream::BlockNorm;

constexpr int kSmallSlab = 32 << 10, kLargeSlab = 64 << 10;  // measured on an H100

// Few registers leave room for the next kernels, so that they start early.
constexpr int most_threads(Format format) { return format == Format::int4 ? 512 : 640; }

struct Segment {
  Cut cut;
  bool gives_floats;
  char* out;
  Row bias;
};

struct Params {
  int first_blocks[kMaxProjections];
  int barrier_at, sums_at, rows_at;  // in shared memory, after the normalised token
  bool sips;
  BlockNorm norm;
  Segment segments[kMaxProjections];
};

#if __CUDA_ARCH__ >= 900

// Memory serves a multiprocessor's requests in turn, so a long copy would hold up the few loads and
// stores of the kernels before this one. Until they have ended, the slab comes a sip at a time.
// Returns how much of each half has come.
__device__ __forceinline__ int sip(const Slab& slab, Barrier sipped, Barrier released) {
  constexpr int kOfHalf = 8 << 10;  // measured on an H100
  int taken = 0;
  COREX_NO_UNROLL
  for (int phase = 0; taken + kOfHalf < slab.cut.half_bytes() && !released.has_completed(0);
       phase ^= 1) {
    slab.fetch(0, sipped, taken, taken + kOfHalf);
    sipped.wait(phase);
    taken += kOfHalf;
  }
  return taken;
}

#endif

template <DType kType, Format kFormat>
__global__ void __launch_bounds__(most_threads(kFormat), resident_blocks(2))
    linear_slab_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(128) char shared[];
  // After quantized weights the next kernel is in slabs too, and would crowd this one.
  if (kFormat == Format::plain) let_next_kernel_start();
  int index = 0;
  COREX_UNROLL
  for (int i = 1; i < kMaxProjections; ++i) index += blockIdx.x >= p.first_blocks[i];
  const Segment& segment = p.segments[index];
  const uint32_t base = shared_address(shared);
  const Slab slab{segment.cut, static_cast<int>(blockIdx.x) - p.first_blocks[index],
                  base + p.rows_at, base + p.sums_at};
  const Barrier arrived{base + p.barrier_at}, sipped{arrived.address + 8},
      released{arrived.address + 16};
  if (threadIdx.x < 3) start_barrier({arrived.address + 8 * threadIdx.x});
  Share<kType, kFormat> share(slab, threadIdx.x);
  share.load_scales(0);
  const Words norm_weight = p.norm.weight ? prepare_norm(p.norm, shared) : Words{};
  __syncthreads();
  if (threadIdx.x == 0) slab.fetch(0, arrived, p.sips ? sip(slab, sipped, released) : 0);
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
  finish(slab, blockDim.x, [&](int output, float value) {
    if (segment.bias.data) value += segment.bias[output];
    if (segment.gives_floats) {
      reinterpret_cast<float*>(segment.out)[output] = value;
    } else {
      reinterpret_cast<uint16_t*>(segment.out)[output] = encode(value, kType);
    }
  });
#endif
}

bool can_take(const LinearArgs& a, Format& format) {
  const DType type = a.x.dtype;
  for (int i = 0; i < a.count; ++i) {
    const View& out = a.projections[i].out;
    const bool takes_out = out.stride[1] == 1 && (out.dtype == type || out.dtype == DType::f32);
    if (!takes_out || !takes(a.projections[i].weight, type, format)) return false;
  }
  return a.x.size[0] == 1 && a.count > 0 && !a.invariant && stream::can_stream(a.x, type) &&
         (!a.norm.weight || BlockNorm::takes(a));
}

}  // namespace

bool linear_in_slabs(const LinearArgs& a, const Cuda& device) {
  Format format = Format::plain;
  if (device.chip.code_arch < 90 || !can_take(a, format)) return false;
  int64_t longest_row = 0, bytes = 0;
  for (int i = 0; i < a.count; ++i) {
    const Weight& weight = a.projections[i].weight;
    longest_row = larger(longest_row, weight.row_bytes());
    bytes += weight.rows() * weight.row_bytes();
  }
  // Each block repeats the norm, which is quicker in a small one.
  const int threads = threads_for(longest_row, a.norm.weight ? 256 : 512);
  if (a.norm.weight && threads > stream::kMaxWarps * kWarpSize) return false;
  const int slab_bytes =
      bytes > 2 * kSmallSlab * device.chip.multiprocessors ? kLargeSlab : kSmallSlab;

  Params p{};
  int blocks = 0, sums_bytes = 0, rows_bytes = 0;
  for (int i = 0; i < kMaxProjections; ++i) {
    p.first_blocks[i] = blocks;
    if (i >= a.count) continue;
    const Projection& from = a.projections[i];
    const Cut cut = Cut::for_block(from.weight.as_stack(), from.gated, threads, slab_bytes);
    if (!cut.has_whole_runs()) return false;
    p.segments[i] = {cut, from.out.dtype == DType::f32, from.out.data, from.bias.row()};
    blocks += cut.slabs();
    sums_bytes = larger(sums_bytes, cut.sums_bytes());
    rows_bytes = larger(rows_bytes, 2 * cut.half_bytes());
  }
  stream::SharedPlan shared;
  shared.take(a.norm.weight ? 2 * a.x.size[1] : 0);
  p.norm = BlockNorm::of(a, 0, 1, 0, shared.take(BlockNorm::kSquaresBytes));
  p.barrier_at = shared.take(3 * sizeof(uint64_t));
  p.sums_at = shared.take(sums_bytes);
  p.rows_at = shared.take(rows_bytes);
  p.sips = a.static_weights && !a.is_urgent;
  const auto kernel = with_format(format, [&](auto known) {
    return a.x.dtype == DType::bf16 ? linear_slab_kernel<DType::bf16, known>
                                    : linear_slab_kernel<DType::f16, known>;
  });
  return launch_slabs(device, kernel, most_threads(format), p,
                      {dim3(blocks), threads, shared.used(), a.static_weights});
}

}  // namespace corex
