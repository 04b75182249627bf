// grouped_gemm.h: what the kernel takes, and the shape of its tiles.
#include "linear/grouped_gemm.h"
#include "linear/grouped_kernel_sm80.cuh"

namespace corex {
namespace {

using namespace gemm;

constexpr int kMaxGroups = kWarpSize * kWarpSize;

bool takes(const Product& product, const GroupedGemmArgs& a) {
  const View &x = product.x, &weight = product.weight, &out = product.out;
  const DType type = a.first.grouped.x.dtype;
  const bool takes_out = out.dtype == DType::f32 ? out.stride[1] == 1 && !a.gated && !a.fills_rest
                                                 : out.dtype == type && out.has_aligned_rows();
  // A tensor map takes no stride of zero.
  const bool is_mappable = weight.stride[1] > 0 && (weight.stride[0] > 0 || weight.size[0] == 1);
  return size_of(type) == 2 && x.dtype == type && weight.dtype == type && x.has_aligned_rows() &&
         weight.has_aligned_rows() && is_mappable && takes_out &&
         out.dtype == a.first.grouped.out.dtype && x.stride_bytes(0) <= UINT32_MAX &&
         x.size[1] > 0 && x.size[1] <= 1 << 24 && out.size[0] > 0 && out.size[0] <= 1 << 28 &&
         out.size[1] > 0 && out.size[1] <= 1 << 20 && out.size[0] * out.size[1] <= int64_t{1} << 38;
}

const Product& product_of(const GroupedGemmArgs& a, bool is_second, bool is_plain) {
  const Products& products = is_second ? a.second : a.first;
  return is_plain ? products.plain : products.grouped;
}

// Narrow tiles spread a dense product over more multiprocessors, if they all fit in one round.
int boxes_for(const GroupedGemmArgs& a, const Chip& chip) {
  if (a.sizes || a.gated) return 2;
  const View &out = a.first.grouped.out, &plain = a.first.plain.out;
  const int64_t columns = ceil_div(out.size[1], kBoxRows) + ceil_div(plain.size[1], kBoxRows);
  return ceil_div(out.size[0], 8 * kSlab) * columns <= chip.multiprocessors ? 1 : 2;
}

int tile_outputs(const GroupedGemmArgs& a, bool is_second, int boxes) {
  return a.gated && !is_second ? kBoxRows : boxes * kBoxRows;
}

// Short tiles leave room for more stages, and spread a small product over more multiprocessors.
int64_t slabs_wanted(const Tiling& tiling, const Chip& chip) {
  const int (&columns)[2] = tiling.columns[0];
  if (!tiling.sizes.data) {
    const int shares_in_a_round = larger(chip.multiprocessors / (columns[0] + columns[1]), 1);
    return larger<int64_t>(ceil_div(tiling.rows, shares_in_a_round * kSlab), 2);
  }
  const int64_t work = int64_t{tiling.rows} * columns[0] + int64_t{tiling.plain_rows} * columns[1];
  const int64_t rows = smaller<int64_t>(ceil_div(work, chip.multiprocessors),
                                        ceil_div(int64_t{4} * tiling.rows, tiling.groups));
  return larger<int64_t>(ceil_div(rows, kSlab), 2);
}

Tiling tiling_for(const GroupedGemmArgs& a, const Chip& chip) {
  const Product &grouped = a.first.grouped, &plain = a.first.plain;
  Tiling tiling{a.sizes.row(), static_cast<int>(grouped.weight.size[0]),
                static_cast<int>(grouped.out.size[0]), static_cast<int>(plain.out.size[0])};
  const int boxes = boxes_for(a, chip);
  for (int i = 0; i < 4; ++i) {
    tiling.columns[i / 2][i % 2] =
        ceil_div(product_of(a, i / 2, i % 2).out.size[1], tile_outputs(a, i / 2, boxes));
  }

  const int64_t slabs = slabs_wanted(tiling, chip);
  tiling.most_rows =
      smaller<int64_t>(slabs, chip.has_wgmma ? kSlabsWithWgmma : kSlabsWithMma) * kSlab;

  const bool has_long_groups = tiling.rows / tiling.groups >= tiling.most_rows;
  tiling.partners =
      chip.has_wgmma && a.sizes && has_long_groups && slabs >= kSlabsWithWgmma ? 2 : 1;

  // While one tile of the first product runs, the other blocks must find work that is ready.
  const int64_t second_work = a.second.grouped.x.size[1] * tiling.columns[1][0];
  const int64_t tile_work = grouped.x.size[1] * chip.multiprocessors / tiling.partners;
  tiling.lead = second_work ? smaller<int64_t>(tile_work * 3 / 2 / second_work + 1, INT32_MAX) : 0;
  return tiling;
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

}  // namespace

bool grouped_gemm_takes(const GroupedGemmArgs& a, const Cuda& device) {
  const int64_t groups = a.first.grouped.weight.size[0];
  bool is_taken = device.chip.code_arch >= 80 && groups > 0 && groups <= kMaxGroups &&
                  takes(a.first.grouped, a);
  for (const Product* product : {&a.first.plain, &a.second.grouped, &a.second.plain})
    is_taken = is_taken && (!product->weight || takes(*product, a));
  return is_taken;
}

int64_t grouped_gemm_counters(const GroupedGemmArgs& a, const Cuda& device) {
  const Tiling tiling = tiling_for(a, device.chip);
  return 1 + tiling.shares(tiling.plain_rows) + tiling.most_grouped_shares();
}

void grouped_gemm(const GroupedGemmArgs& a, const Cuda& device) {
  const Chip& chip = device.chip;
  Params p{};
  const Tiling& tiling = p.tiling = tiling_for(a, chip);
  p.boxes = boxes_for(a, chip);
  int64_t most_tiles = 0;
  for (int i = 0; i < 4; ++i) {
    const bool is_second = i / 2, is_plain = i % 2;
    Operands& operands = p.operands[is_second][is_plain];
    operands = operands_of(product_of(a, is_second, is_plain), chip);
    operands.gated = a.gated && !is_second;
    operands.tile_outputs = tile_outputs(a, is_second, p.boxes);
    const int64_t shares =
        is_plain ? tiling.shares(tiling.plain_rows) : tiling.most_grouped_shares();
    most_tiles += shares * tiling.columns[is_second][is_plain];
  }
  p.routes = reinterpret_cast<const int32_t*>(a.routes.data);
  p.counters = reinterpret_cast<uint32_t*>(a.counters.data);
  p.slots = a.slots;
  p.gives_floats = a.first.grouped.out.dtype == DType::f32;
  p.fills_rest = a.fills_rest;
  p.reads_early = a.reads_early;

  const int tail_bytes = sizeof(Tail) + tiling.table_bytes();
  p.stage_bytes = p.boxes * kBoxBytes + tiling.most_rows * kStepBytes;
  p.stages =
      smaller((chip.shared_bytes_per_block - tail_bytes) / p.stage_bytes, kMaxStages / p.boxes);
  const int blocks =
      smaller<int64_t>(most_tiles, chip.multiprocessors / tiling.partners) * tiling.partners;
  const auto kernel = a.first.grouped.x.dtype == DType::bf16 ? grouped_gemm_kernel<DType::bf16>
                                                             : grouped_gemm_kernel<DType::f16>;
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), chip.shared_bytes_per_block);
  const size_t shared_bytes = p.stages * p.stage_bytes + tail_bytes;
  launch(device, {dim3(blocks), kThreads, shared_bytes, true, tiling.partners}, kernel, p);
}

}  // namespace corex
