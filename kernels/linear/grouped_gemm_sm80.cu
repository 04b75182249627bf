// grouped_gemm.h: its launches.
#include "common/plan.h"
#include "linear/grouped_gemm.h"
#include "linear/linear.h"
#include "linear/sum_partials_sm80.cuh"

namespace corex {
namespace {

using namespace gemm;

static_assert(kFp8GatedRows == kHalfRows);

Operands operands_of(const Product& product, int number, const Params& p, const Chip& chip) {
  const Weight& weight = product.weight;
  const View &w = weight.values, &x = product.x;
  Operands operands{{},
                    {},
                    w.data,
                    x.data,
                    product.out.data,
                    w.stride_bytes(0),
                    w.stride_bytes(1),
                    x.stride_bytes(0),
                    product.out.stride_bytes(0),
                    static_cast<int>(weight.row_bytes()),
                    static_cast<int>(x.size[1] * size_of(x.dtype)),
                    static_cast<int>(product.out.size[1]),
                    static_cast<int>(w.size[1])};
  operands.box_rows = smaller(operands.weight_rows, p.method.box_rows());
  operands.is_quantized = weight.format() != Format::plain;
  operands.scales = weight.scales.data;
  operands.zeros = weight.zeros.data;
  operands.x_scales = reinterpret_cast<const float*>(product.x_scales.data);
  operands.group_shift = weight.group_shift;
  operands.row_shift = weight.row_shift;
  operands.row_scales = weight.row_scales();
  operands.scales_per_matrix = weight.scales.size[1] * weight.scales.size[2];
  if (!w || !chip.has_wgmma) return operands;
  operands.map = tensor_map(
      w.data, {{operands.row_bytes / 2, 0, product.method(p.method.is_short).step_bytes() / 2},
               {w.size[1], w.stride_bytes(1), operands.box_rows},
               {w.size[0], w.stride_bytes(0), 1}});
  if (p.tiling.sizes.data) return operands;
  operands.x_map = tensor_map(x.data, {{operands.x_bytes / 2, 0, kStepBytes / 2},
                                       {x.size[0], x.stride_bytes(0), p.x_box_rows(number)},
                                       {1, 0, 1}});
  return operands;
}

template <DType kType>
Entry entry_for(Method method) {
  return method.is_tall ? tall_kernel_for<kType>(method) : kernel_for<kType>(method);
}

// `type` is the activations', before any rounding to FP8.
void launch_gemm(const GroupedGemmArgs& a, DType type, const Cuda& device) {
  const Chip& chip = device.chip;
  Params p{plan_gemm(a, chip, chip.has_wgmma ? resident_clusters() : Clusters{})};
  for (int i = 0; i < kProducts; ++i) {
    Operands& operands = p.operands[i];
    operands = operands_of(a.product(i), i, p, chip);
    operands.gated = a.is_gated(i);
    operands.tile_outputs = a.tile_outputs(i, p);
    if (p.outbox_bytes && operands.out) {
      p.out_maps[i] = tensor_map(operands.out, {{operands.outputs, 0, kPanelOutputs},
                                                {p.tiling.rows, operands.out_stride,
                                                 smaller(p.order.share_rows[i], p.tiling.rows)}});
    }
  }
  p.routes = reinterpret_cast<const int32_t*>(a.routes.data);
  p.counters = reinterpret_cast<uint32_t*>(a.counters.data);
  p.slots = a.slots;
  p.has_second = static_cast<bool>(a.second.grouped.weight);
  p.gives_floats = a.first.grouped.out.dtype == DType::f32;
  p.fills_rest = a.fills_rest;
  p.reads_early = a.reads_early;
  if (p.split_tiles() > 0) {
    const View partials = device.host.scratch(
        DType::f32, {p.blocks + p.split_tiles(), p.tiling.most_rows, kTileRows});
    p.partials = reinterpret_cast<float4*>(partials.data);
  }

  const Entry kernel =
      type == DType::bf16 ? entry_for<DType::bf16>(p.method) : entry_for<DType::f16>(p.method);
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), chip.shared_bytes_per_block);
  const size_t shared_bytes = p.shared_bytes();
  launch(device, {dim3(p.blocks), kThreads, shared_bytes, true, p.cluster_blocks()}, kernel, p);
  if (p.partials) sum_partials(p, type, device);
}

// `a` has no second products.
void launch_with_fp8_inputs(GroupedGemmArgs a, const Cuda& device) {
  const DType type = a.first.grouped.x.dtype;
  RoundToFp8Args rounding{};
  int count = 0;
  for (Product* product : {&a.first.grouped, &a.first.plain}) {
    if (product->weight.format() != Format::fp8) continue;
    if (!a.rounded.values && (count == 0 || product->x.data != rounding.x[0].data)) {
      rounding.x[count] = product->x;
      rounding.out[count++] = RoundedRows::scratch_for(product->x, device.host);
    }
    const RoundedRows& rows = count > 0 ? rounding.out[count - 1] : a.rounded;
    product->x = rows.values, product->x_scales = rows.scales;
  }
  a.reads_early &= !a.sizes;
  if (count > 0) {
    rounding.cleared = device.host.scratch(DType::i32, {1});
    if (a.sizes) a.counters = rounding.cleared;
    round_to_fp8(rounding, device);
  }
  launch_gemm(a, type, device);
}

}  // namespace

int64_t grouped_gemm_counters(const GroupedGemmArgs& a, const Cuda& device) {
  const Tiling tiling = plan_gemm(a, device.chip).tiling;
  return 1 + tiling.plain_shares + tiling.most_grouped_shares();
}

void grouped_gemm(const GroupedGemmArgs& a, const Cuda& device) {
  bool has_fp8 = false;
  for (int i = 0; i < kProducts; ++i) has_fp8 |= a.product(i).weight.format() == Format::fp8;
  if (!a.fp8_inputs || !has_fp8 || !has_fp8_tensor_cores(device.chip))
    return launch_gemm(a, a.first.grouped.x.dtype, device);
  // A row's scale needs the whole row, so the second products take a launch of their own.
  GroupedGemmArgs first = a;
  first.second = {};
  launch_with_fp8_inputs(first, device);
  if (a.second.grouped.weight) launch_with_fp8_inputs({a.second, a.sizes}, device);
}

bool norm_and_project_in_fp8(const LinearArgs& a, const Cuda& device) {
  const LinearArgs rest = a.after_norm();
  if (!a.fp8_inputs || plan_for(rest, device.chip).kernel != Kernel::gemm) return false;
  GroupedGemmArgs gemm = gemm_of(rest);
  if (!gemm.fp8_inputs || !gemm.has_first(Format::fp8)) return false;
  gemm.rounded = RoundedRows::scratch_for(a.x, device.host);
  const View normed = gemm.has_first(Format::plain) ? a.normed : View{};
  if (!norm_and_round(a.norm, a.x, normed, gemm.rounded, device)) return false;
  grouped_gemm(gemm, device);
  return true;
}

}  // namespace corex
