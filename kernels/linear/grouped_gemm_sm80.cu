// grouped_gemm.h: the shape of its tiles.
#include "common/plan.h"
#include "linear/grouped_gemm.h"
#include "linear/grouped_kernel_sm80.cuh"
#include "linear/round_to_fp8.h"

namespace corex {
namespace {

using namespace gemm;

static_assert(kFp8GatedRows == kHalfRows);

const Product& product_of(const GroupedGemmArgs& a, bool is_second, bool is_plain) {
  const Products& products = is_second ? a.second : a.first;
  return is_plain ? products.plain : products.grouped;
}

Method method_of(const Product& product) {
  const Format format = product.weight.format();
  if (format == Format::fp8) return product.x_scales ? Method::all_fp8 : Method::widen_fp8;
  return format == Format::int4 ? Method::widen_int4 : Method::plain;
}

// Of the products that are not plain, which all have the same.
Method method_of(const GroupedGemmArgs& a) {
  Method method = Method::plain;
  for (int i = 0; i < 4; ++i) method = larger(method, method_of(product_of(a, i / 2, i % 2)));
  return method;
}

// Narrow tiles spread a dense product over more multiprocessors, if they all fit in one round.
int boxes_for(const GroupedGemmArgs& a, const Chip& chip) {
  if (a.sizes || a.gated) return 2;
  const View &out = a.first.grouped.out, &plain = a.first.plain.out;
  const int64_t columns = ceil_div(out.size[1], kBoxRows) + ceil_div(plain.size[1], kBoxRows);
  const int rows = (method_of(a) == Method::widen_fp8 ? 6 : 8) * kBandRows;
  return ceil_div(out.size[0], rows) * columns <= chip.multiprocessors ? 1 : 2;
}

int tile_outputs(const GroupedGemmArgs& a, bool is_second, int boxes) {
  return a.gated && !is_second ? kBoxRows : boxes * kBoxRows;
}

// Short tiles leave room for more stages, and spread a small product over more multiprocessors.
int64_t bands_wanted(const Tiling& tiling, int most, const Chip& chip) {
  const int (&columns)[2] = tiling.columns[0];
  if (!tiling.sizes.data) {
    // As short as they can be without one more round of tiles.
    const int64_t width = columns[0] + columns[1];
    const int64_t rounds =
        ceil_div(ceil_div(tiling.rows, most * kBandRows) * width, chip.multiprocessors);
    return ceil_div(tiling.rows, rounds * chip.multiprocessors / width * kBandRows);
  }
  const int64_t work = int64_t{tiling.rows} * columns[0] + int64_t{tiling.plain_rows} * columns[1];
  const int64_t rows = smaller<int64_t>(ceil_div(work, chip.multiprocessors),
                                        ceil_div(int64_t{4} * tiling.rows, tiling.groups));
  return larger<int64_t>(ceil_div(rows, kBandRows), 2);
}

StageLayout layout_of(const Product& product, int boxes, int rows) {
  const Method method = method_of(product);
  const int x_at = boxes * kBoxRows * weight_step_bytes(method), panel_bytes = rows * kStepBytes;
  return {x_at, panel_bytes, x_at + (widens(method) ? 2 : 1) * panel_bytes};
}

int stage_bytes(const GroupedGemmArgs& a, int boxes, int rows) {
  constexpr int kAlignment = 1024;
  static_assert(kInputScalesAt + most_bands(Method::all_fp8, true) * kBandRows * sizeof(float) <=
                kAlignment);
  int most = 0;
  for (int i = 0; i < 4; ++i) {
    const Product& product = product_of(a, i / 2, i % 2);
    if (!product.weight) continue;
    const Format format = product.weight.format();
    const int scales = format == Format::int4  ? (128 >> product.weight.group_shift) * kGroupBytes
                       : format == Format::fp8 ? kAlignment
                                               : 0;
    most = larger(most, layout_of(product, boxes, rows).scales_at + scales);
  }
  return ceil_div(most, kAlignment) * kAlignment;
}

int tail_bytes(const Tiling& tiling) { return sizeof(Tail) + tiling.table_bytes(); }

Tiling tiling_for(const GroupedGemmArgs& a, const Chip& chip) {
  const Product &grouped = a.first.grouped, &plain = a.first.plain;
  Tiling tiling{a.sizes.row(), static_cast<int>(grouped.weight.matrices()),
                static_cast<int>(grouped.out.size[0]), static_cast<int>(plain.out.size[0])};
  const int boxes = boxes_for(a, chip);
  for (int i = 0; i < 4; ++i) {
    tiling.columns[i / 2][i % 2] =
        ceil_div(product_of(a, i / 2, i % 2).out.size[1], tile_outputs(a, i / 2, boxes));
  }

  int most = most_bands(method_of(a), chip.has_wgmma);
  const int room = chip.shared_bytes_per_block - tail_bytes(tiling);
  while (most > 1 && 2 * stage_bytes(a, boxes, most * kBandRows) > room) --most;
  const int64_t bands = bands_wanted(tiling, most, chip);
  tiling.most_rows = smaller<int64_t>(bands, most) * kBandRows;

  // Where L2 would be the limit, pairs halve the reads of the weights.
  const bool has_long_groups = tiling.rows / tiling.groups >= tiling.most_rows;
  const bool is_dense_fp8 =
      !a.sizes && grouped.x_scales && boxes == 2 && tiling.rows >= 8 * tiling.most_rows;
  const bool has_tall_tiles = is_dense_fp8 || (a.sizes && bands >= most && !widens(method_of(a)));
  tiling.partners = chip.has_wgmma && has_long_groups && has_tall_tiles ? 2 : 1;

  // While one tile of the first product runs, the other blocks must find work that is ready.
  // Measured on an H100, tiles of few rows do best with half the lead.
  const int64_t second_work = a.second.grouped.x.size[1] * tiling.columns[1][0];
  const int64_t tile_work = grouped.x.size[1] * chip.multiprocessors / tiling.partners;
  const int64_t ahead = tile_work * 3 / (tiling.most_rows <= kFewBands * kBandRows ? 4 : 2);
  tiling.lead = second_work ? smaller<int64_t>(ahead / second_work + 1, INT32_MAX) : 0;
  return tiling;
}

Operands operands_of(const Product& product, const Chip& chip) {
  const Weight& weight = product.weight;
  const View& w = weight.values;
  Operands operands{{},
                    w.data,
                    product.x.data,
                    product.out.data,
                    w.stride_bytes(0),
                    w.stride_bytes(1),
                    product.x.stride_bytes(0),
                    product.out.stride_bytes(0),
                    static_cast<int>(weight.row_bytes()),
                    static_cast<int>(product.x.size[1] * size_of(product.x.dtype)),
                    static_cast<int>(product.out.size[1]),
                    static_cast<int>(w.size[1])};
  operands.method = method_of(product);
  const int step_bytes = weight_step_bytes(operands.method);
  operands.steps = ceil_div(operands.row_bytes, step_bytes);
  operands.scales = weight.scales.data;
  operands.zeros = weight.zeros.data;
  operands.x_scales = reinterpret_cast<const float*>(product.x_scales.data);
  operands.group_shift = weight.group_shift;
  operands.scales_per_matrix = weight.scales.size[1] * weight.scales.size[2];
  if (w && chip.has_wgmma) {
    operands.map = tensor_map(w.data, {{operands.row_bytes / 2, 0, step_bytes / 2},
                                       {w.size[1], w.stride_bytes(1), operands.box_rows()},
                                       {w.size[0], w.stride_bytes(0), 1}});
  }
  return operands;
}

template <DType kType>
auto kernel_for(Method method) {
  return method == Method::plain       ? grouped_gemm_kernel<kType, Method::plain>
         : method == Method::all_fp8   ? grouped_gemm_kernel<kType, Method::all_fp8>
         : method == Method::widen_fp8 ? grouped_gemm_kernel<kType, Method::widen_fp8>
                                       : grouped_gemm_kernel<kType, Method::widen_int4>;
}

void plan_early_groups(Params& p, const GroupedGemmArgs& a, const Chip& chip) {
  constexpr int64_t kBytes = 12 << 20;  // measured on an H100
  if (!a.some_groups || chip.code_arch < 90) return;
  const Weight& weight = a.first.grouped.weight;
  const int64_t each = weight.rows() * weight.row_bytes();
  p.early_groups = reinterpret_cast<const int32_t*>(a.some_groups.data);
  p.early_count =
      smaller(smaller<int64_t>(a.some_groups.size[0], kWarpSize), ceil_div(kBytes, each));
  p.early_part = Upcoming::first_rows(weight.values.narrow(0, 0, 1), kBytes / p.early_count);
}

// `type` is the activations', before any rounding to FP8.
void launch_gemm(const GroupedGemmArgs& a, DType type, const Cuda& device) {
  const Chip& chip = device.chip;
  Params p{};
  const Tiling& tiling = p.tiling = tiling_for(a, chip);
  p.boxes = boxes_for(a, chip);
  int64_t most_tiles = 0;
  for (int i = 0; i < 4; ++i) {
    const bool is_second = i / 2, is_plain = i % 2;
    const Product& product = product_of(a, is_second, is_plain);
    Operands& operands = p.operands[is_second][is_plain];
    operands = operands_of(product, chip);
    operands.gated = a.gated && !is_second;
    operands.tile_outputs = tile_outputs(a, is_second, p.boxes);
    operands.layout = layout_of(product, p.boxes, tiling.most_rows);
    const int64_t shares =
        is_plain ? tiling.shares(tiling.plain_rows) : tiling.most_grouped_shares();
    most_tiles += shares * tiling.columns[is_second][is_plain];
  }
  p.routes = reinterpret_cast<const int32_t*>(a.routes.data);
  p.counters = reinterpret_cast<uint32_t*>(a.counters.data);
  p.slots = a.slots;
  p.has_second = static_cast<bool>(a.second.grouped.weight);
  p.gives_floats = a.first.grouped.out.dtype == DType::f32;
  p.fills_rest = a.fills_rest;
  p.reads_early = a.reads_early;
  plan_early_groups(p, a, chip);

  constexpr int kWeightBytesInFlight = kMaxStages * kBoxRows * kStepBytes;
  p.stage_bytes = stage_bytes(a, p.boxes, tiling.most_rows);
  const int most_stages = smaller(kWeightBytesInFlight / p.operands[0][0].layout.x_at, +kMaxStages);
  p.stages =
      smaller((chip.shared_bytes_per_block - tail_bytes(tiling)) / p.stage_bytes, most_stages);
  const int blocks =
      smaller<int64_t>(most_tiles, chip.multiprocessors / tiling.partners) * tiling.partners;
  // With one box, each scheduler would have one warp, and nothing to hide its waits.
  const Method method = method_of(a);
  const bool is_by_warp = method == Method::widen_fp8 ||
                          (method != Method::all_fp8 && tiling.most_rows <= kFewBands * kBandRows);
  p.takes_turns = p.boxes == 1 && is_by_warp && most_tiles <= blocks && !a.invariant;
  if (p.takes_turns) p.stages &= ~1;
  const auto kernel = type == DType::bf16 ? kernel_for<DType::bf16>(method_of(a))
                                          : kernel_for<DType::f16>(method_of(a));
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), chip.shared_bytes_per_block);
  const size_t shared_bytes = p.stages * p.stage_bytes + tail_bytes(tiling);
  launch(device, {dim3(blocks), kThreads, shared_bytes, true, tiling.partners}, kernel, p);
}

// `a` has no second products.
void launch_with_fp8_inputs(GroupedGemmArgs a, const Cuda& device) {
  const DType type = a.first.grouped.x.dtype;
  RoundToFp8Args rounding{};
  int count = 0;
  for (Product* product : {&a.first.grouped, &a.first.plain}) {
    if (product->weight.format() != Format::fp8) continue;
    const View& x = product->x;
    if (count == 0 || x.data != rounding.parts[0].x.data) {
      rounding.parts[count++] = {x, device.host.scratch(DType::e4m3, {x.size[0], x.size[1]}),
                                 device.host.scratch(DType::f32, {x.size[0]})};
    }
    product->x = rounding.parts[count - 1].values;
    product->x_scales = rounding.parts[count - 1].scales;
  }
  a.counters = {};
  a.reads_early = false;
  if (count > 0) {
    a.counters = rounding.cleared = device.host.scratch(DType::i32, {1});
    round_to_fp8(rounding, device);
  }
  launch_gemm(a, type, device);
}

}  // namespace

int64_t grouped_gemm_counters(const GroupedGemmArgs& a, const Cuda& device) {
  const Tiling tiling = tiling_for(a, device.chip);
  return 1 + tiling.shares(tiling.plain_rows) + tiling.most_grouped_shares();
}

void grouped_gemm(const GroupedGemmArgs& a, const Cuda& device) {
  if (!a.fp8_inputs || method_of(a) != Method::widen_fp8 || !has_fp8_tensor_cores(device.chip))
    return launch_gemm(a, a.first.grouped.x.dtype, device);
  // A row's scale needs the whole row, so the second products take a launch of their own.
  GroupedGemmArgs first = a;
  first.second = {};
  launch_with_fp8_inputs(first, device);
  if (a.second.grouped.weight) launch_with_fp8_inputs({a.second, a.sizes}, device);
}

}  // namespace corex
