// rms_norm.h with a block to each token, which makes one trip to memory.
#include "norm/token_norm.cuh"

namespace corex {
namespace {

// At 8K registers, a block fits beside two of the grouped GEMM's.
template <DType kType, int kPacks>
__global__ void __launch_bounds__(kNormThreads, 8)
    token_norm_kernel(const PackedRows x, const TokenNorm norm) {
  using Part = RowPart<kType, kPacks, kNormThreads>;
  let_next_kernel_start();
  fetch_ahead(norm);
  wait_for_earlier_kernels();
  Part sum = x.load<Part>(blockIdx.x), gains;
  const Part residual = norm.residual.load<Part>(blockIdx.x);
  if (kPacks <= 2) gains = norm.weight.load<Part>();
  if (norm.residual.data) sum.add(residual);
  // A long row's weight takes the residual's registers.
  if (kPacks > 2) gains = norm.weight.load<Part>();
  norm.finish(blockIdx.x, sum, gains);
}

template <DType kType>
auto kernel_for(int packs) {
  return packs <= 2 ? token_norm_kernel<kType, 2> : token_norm_kernel<kType, kMostNormPacks>;
}

}  // namespace

bool rms_norm_in_registers(const RmsNormArgs& a, const Cuda& device) {
  const int packs = norm_packs(a, device.chip);
  if (packs == 0) return false;
  const auto kernel =
      a.x.dtype == DType::bf16 ? kernel_for<DType::bf16>(packs) : kernel_for<DType::f16>(packs);
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), 0);
  launch(device, {dim3(a.x.size[0]), kNormThreads, 0, true}, kernel, PackedRows(a.x),
         TokenNorm::of(a));
  return true;
}

}  // namespace corex
