// Finishes the tiles of a dense launch whose steps several blocks have shared. The order of the sum
// depends on the sizes alone.
#pragma once

#include "common/launch.cuh"
#include "linear/grouped_params_sm80.cuh"
#include "linear/grouped_stores_sm80.cuh"

namespace corex {
namespace gemm {

constexpr int kSumThreads = 128, kLoadsAtOnce = 8;

struct SumParams {
  Tiling tiling;
  DenseOrder order;
  struct {
    char* data;
    int64_t stride;  // bytes
    int outputs, tile_outputs;
  } outs[2];
  const float4* partials;
  DType type;
  bool gated;
};

// A thread takes one float4 of each of kEights eights of rows of x.
template <int kEights>
__global__ void __launch_bounds__(kSumThreads, 8) sum_partials_kernel(const SumParams p) {
#if __CUDA_ARCH__ >= 800
  constexpr int kPartials = kLoadsAtOnce / kEights;
  let_next_kernel_start();
  const int number = p.order.whole_tiles + blockIdx.x;
  const Tile tile = p.order.tile(p.tiling, number);
  const uint32_t before = p.order.steps_before(p.tiling, number);
  const int first = before / p.order.span, last = (before + tile.steps - 1) / p.order.span;
  const int own = blockIdx.y * kSumThreads + threadIdx.x, lane = own % kWarpSize;
  const auto& out = p.outs[tile.product];
  const int column =
      tile.column * out.tile_outputs + own / kWarpSize * (p.gated ? 8 : 16) + lane / 4;
  const int row = blockIdx.z * kEights * 8 + lane % 4 * 2;
  const int rows = first < last && column < out.outputs ? tile.rows - row : 0;
  const int pitch = p.tiling.most_rows / 8 * kFloat4sOfEight;
  const float4* partial = p.partials + (p.order.partial_of(first, number) * pitch +
                                        blockIdx.z * kEights * kFloat4sOfEight + own);
  const int bytes = size_of(p.type), second = !p.gated && column + 8 < out.outputs;
  char* const to = out.data + (tile.first_row + row) * out.stride + column * bytes;
  wait_for_earlier_kernels();

  float sums[kEights][4] = {};
  COREX_NO_UNROLL
  for (int left = last - first + 1; left > 0; left -= kPartials, partial += kPartials * pitch) {
    float4 terms[kLoadsAtOnce] = {};
    COREX_UNROLL
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      if (i / kEights < left && i % kEights * 8 < rows)
        terms[i] = __ldcg(partial + i / kEights * pitch + i % kEights * kFloat4sOfEight);
    }
    COREX_UNROLL
    for (int i = 0; i < 4 * kLoadsAtOnce; ++i)
      sums[i / 4 % kEights][i % 4] += (&terms[i / 4].x)[i % 4];
  }
  COREX_UNROLL
  for (int i = 0; i < 2 * kEights; ++i) {
    const int further = i / 2 * 8 + i % 2;
    if (further >= rows) break;
    const float low = sums[i / 2][i % 2], high = sums[i / 2][2 + i % 2];
    const Row values{to + further * out.stride, 9, 1, p.type};
    values.set(0, p.gated ? activate(low, high) : low);
    if (second) values.set(8, high);
  }
#endif
}

inline void sum_partials(const Params& of, DType type, const Cuda& device) {
  SumParams p{of.tiling,           of.order, {}, of.partials, of.gives_floats ? DType::f32 : type,
              of.operands[0].gated};
  for (int i = 0; i < 2; ++i) {
    const Operands& from = of.operands[i];
    p.outs[i] = {from.out, from.out_stride, from.outputs, from.tile_outputs};
  }
  const int partials =
      ceil_div(of.tiling.steps[0], of.order.span) + (of.tiling.steps[0] % of.order.span > 0);
  const int all = ceil_div(of.x_box_rows(0), 8);
  const int eights = all > 2 && partials <= 2 ? 4 : all > 1 && partials <= 4 ? 2 : 1;
  const auto kernel = eights == 4   ? sum_partials_kernel<4>
                      : eights == 2 ? sum_partials_kernel<2>
                                    : sum_partials_kernel<1>;
  const dim3 blocks(of.split_tiles(), of.boxes * kFloat4sOfEight / 2 / kSumThreads,
                    ceil_div(all, eights));
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), 0);
  launch(device, {blocks, kSumThreads, 0, true}, kernel, p);
}

}  // namespace gemm
}  // namespace corex
