#include "common/launch.cuh"
#include "common/team.cuh"
#include "linear/fp8_rounding.cuh"
#include "linear/round_to_fp8.h"

namespace corex {
namespace {

constexpr int kHeld = 4;  // packs that a lane keeps in registers
constexpr int kSmallBlock = 128;

struct Part {
  const char* x;
  uint2* values;
  float* scales;
  int64_t stride;  // bytes
  int rows, packs;
};

struct Params {
  Part parts[2];
  int width_shift;  // of the team that takes a row
  int first_blocks;
  int32_t* cleared;
};

template <DType kType>
__global__ void __launch_bounds__(kMaxTeamWidth, resident_blocks(6))
    round_to_fp8_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 890
  // Last rows first: those were written last, and are still in L2.
  const int block = gridDim.x - 1 - blockIdx.x;
  const bool is_second = block >= p.first_blocks;
  const Part& part = p.parts[is_second];
  const int width = 1 << p.width_shift;
  const GpuTeam team{static_cast<int>(threadIdx.x & (width - 1)), width, nullptr, true};
  const int64_t thread = int64_t{block - is_second * p.first_blocks} * blockDim.x + threadIdx.x;
  const int64_t row = thread >> p.width_shift;
  const int packs = row < part.rows ? part.packs : 0;
  const Words* x = reinterpret_cast<const Words*>(part.x + row * part.stride);
  Words held[kHeld];
  const auto load = [&](int first) {
    COREX_UNROLL
    for (int i = 0; i < kHeld; ++i)
      held[i] = first + i * width < packs ? x[first + i * width] : Words{};
  };
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (blockIdx.x + threadIdx.x == 0) *p.cleared = 0;

  uint32_t top = 0;
  int last = -1;
  COREX_NO_UNROLL
  for (int first = team.lane; first < packs; first += kHeld * width) {
    load(last = first);
    COREX_UNROLL
    for (int i = 0; i < 4 * kHeld; ++i) top = larger_sizes<kType>(top, held[i / 4].at[i % 4]);
  }
  const float range = team.max(fmaxf(larger_size<kType>(top), kLeastFp8Range));
  if (last == -1) return;
  if (team.lane == 0) part.scales[row] = range / kLargestFp8;
  const float factor = kLargestFp8 / range;
  COREX_NO_UNROLL
  for (int first = last; first >= 0; first -= kHeld * width) {
    if (first != last) load(first);
    COREX_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * width < packs)
        part.values[row * packs + first + i * width] = pack_in_fp8<kType>(held[i], factor);
    }
  }
#endif
}

}  // namespace

void round_to_fp8(const RoundToFp8Args& a, const Cuda& device) {
  Params p{};
  for (int i = 0; i < 2; ++i) {
    const View& x = a.x[i];
    const auto& [values, scales] = a.out[i];
    p.parts[i] = {x.data,
                  reinterpret_cast<uint2*>(values.data),
                  reinterpret_cast<float*>(scales.data),
                  x.stride_bytes(0),
                  static_cast<int>(x.size[0]),
                  static_cast<int>(x.size[1] / kPack)};
  }
  p.cleared = reinterpret_cast<int32_t*>(a.cleared.data);
  int width = 1;
  for (; width < kMaxTeamWidth && width * kHeld < p.parts[0].packs; width *= 2) ++p.width_shift;
  const int threads = width > kWarpSize ? width : kSmallBlock;
  p.first_blocks = ceil_div(p.parts[0].rows, threads / width);
  const int blocks = p.first_blocks + ceil_div(p.parts[1].rows, threads / width);
  const auto kernel = a.x[0].dtype == DType::bf16 ? round_to_fp8_kernel<DType::bf16>
                                                  : round_to_fp8_kernel<DType::f16>;
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), 0);
  launch(device, {dim3(blocks), threads, 0, true}, kernel, p);
}

}  // namespace corex
