// round_to_fp8.h after a norm, with a block to each token.
#include "linear/fp8_rounding.cuh"
#include "linear/round_to_fp8.h"
#include "norm/token_norm.cuh"

namespace corex {
namespace {

struct Params {
  PackedRows x;
  TokenNorm norm;
  uint2* values;
  float* scales;
};

template <DType kType, int kPacks>
__global__ void __launch_bounds__(kNormThreads, resident_blocks(kPacks <= 2 ? 12 : 8))
    norm_and_round_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 890
  using Part = RowPart<kType, kPacks, kNormThreads>;
  __shared__ BlockDot squares;
  const int64_t token = blockIdx.x;
  let_next_kernel_start();
  fetch_ahead(p.norm);
  wait_for_earlier_kernels();
  Part row = p.x.load<Part>(token);
  const Part residual = p.norm.residual.load<Part>(token);
  if (p.norm.residual.data) row.add(residual);
  const Part gains = p.norm.weight.load<Part>();
  p.norm.sum_out.store(token, row);
  squares.gather(row, row);
  __syncthreads();
  const float inverse = p.norm.inverse_of(squares);
  uint32_t top = 0;
  COREX_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    // A zero that ptxas cannot see. It would keep a long row's floats from the squares, and spill.
    COREX_UNROLL
    for (uint32_t& word : row.packs[i].at) word ^= kPacks > 2 ? blockIdx.y : 0;
    row.packs[i] = p.norm.scaled(row.packs[i], inverse, gains.packs[i], kType);
    COREX_UNROLL
    for (const uint32_t word : row.packs[i].at) top = larger_sizes<kType>(top, word);
  }
  p.norm.out.store(token, row);
  const GpuTeam block{static_cast<int>(threadIdx.x), kNormThreads};
  const float range = block.max(fmaxf(larger_size<kType>(top), kLeastFp8Range));
  if (threadIdx.x == 0) p.scales[token] = range / kLargestFp8;
  const float factor = kLargestFp8 / range;
  COREX_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    if (const int pack = i * kNormThreads + threadIdx.x; pack < p.x.packs)
      p.values[token * p.x.packs + pack] = pack_in_fp8<kType>(row.packs[i], factor);
  }
#endif
}

template <DType kType>
auto kernel_for(int packs) {
  return packs <= 2 ? norm_and_round_kernel<kType, 2>
                    : norm_and_round_kernel<kType, kMostNormPacks>;
}

}  // namespace

bool norm_and_round(const InputNorm& norm, const View& x, const View& normed,
                    const RoundedRows& rows, const Cuda& device) {
  const RmsNormArgs a = norm.args(x, normed);
  const int packs = rounding_norm_packs(a, device.chip);
  if (packs == 0) return false;
  const Params p{a.x, TokenNorm::of(a), reinterpret_cast<uint2*>(rows.values.data),
                 reinterpret_cast<float*>(rows.scales.data)};
  const auto kernel =
      x.dtype == DType::bf16 ? kernel_for<DType::bf16>(packs) : kernel_for<DType::f16>(packs);
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), 0);
  launch(device, {dim3(x.size[0]), kNormThreads, 0, true}, kernel, p);
  return true;
}

}  // namespace corex
