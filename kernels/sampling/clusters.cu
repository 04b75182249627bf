// sample.h on aligned 16-bit logits. Few rows are spread over the whole chip: the scan in small
// parts, and from Hopper on the draw over a cluster, whose blocks share any pass over a whole row.
#include "sampling/draw.h"
#include "sampling/offers.h"
#include "sampling/scan.h"

namespace corex {
namespace {

constexpr int kScanThreads = 256, kResidentScans = 4, kInFlight = 4;
constexpr int kMostDrawThreads = kMostWarps * kWarpSize;

struct AlignedLogits {
  using Raw = Words;
  const Raw* packs;
  bool is_f16;

  __device__ explicit AlignedLogits(const Row& row)
      : packs(reinterpret_cast<Raw*>(row.data)), is_f16(row.dtype == DType::f16) {}
  __device__ Raw fetch(int pack) const { return packs[pack]; }
  __device__ Pack decode(const Raw& raw) const {
    return is_f16 ? decode_pack(raw, DType::f16) : decode_pack(raw, DType::bf16);
  }
};

__global__ void __launch_bounds__(kScanThreads, kResidentScans)
    scan_kernel(const __grid_constant__ SampleArgs args, int part_groups) {
  __shared__ ScanMemory memory;
  // Either way, the draw may read all inputs but the logits before its own wait.
  if (!args.static_inputs) wait_for_earlier_kernels();
  let_next_kernel_start();
  const Crew crew{static_cast<int>(threadIdx.x), kScanThreads};
  const Scan scan(args, crew, memory, blockIdx.x, blockIdx.y, part_groups);
  scan.prepare();
  wait_for_earlier_kernels();
  scan.run<AlignedLogits, kInFlight>();
}

template <typename Step>
__global__ void __launch_bounds__(kMostDrawThreads, 1)
    draw_kernel(const __grid_constant__ SampleArgs args, int blocks) {
  __shared__ DrawMemory memory;
  let_next_kernel_start();
  const Crew crew{static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x),
                  static_cast<int>(blockIdx.x), blocks};
  prepare_draw(args, crew, memory, blockIdx.y);
  Step step(args, crew, memory, blockIdx.y);
  wait_for_earlier_kernels();
  step.run();
}

}  // namespace

bool sample_in_clusters(const SampleArgs& a, const Cuda& device) {
  constexpr int kMostGridRows = 65535;
  const int rows = a.rows(), multiprocessors = device.chip.multiprocessors;
  if (a.logits.dtype == DType::f32 || !a.logits.has_aligned_rows() || rows > kMostGridRows)
    return false;

  int part_groups = kInFlight * kScanThreads / kWarpSize;
  while (part_groups < kMostPartGroups &&
         rows * ceil_div(a.groups(), part_groups) > kResidentScans * multiprocessors) {
    part_groups *= 2;
  }
  int blocks = device.chip.code_arch >= 90 ? kMostBlocks : 1;
  // Large clusters cannot fill the chip.
  while (blocks > 1 && rows * blocks > multiprocessors * (blocks > 2 ? 3 : 4) / 4) blocks /= 2;
  const int threads = rows <= multiprocessors ? kMostDrawThreads : kMostDrawThreads / 2;

  const auto second = a.offered.data ? draw_kernel<Offer<AlignedLogits>>
                                     : draw_kernel<Draw<Candidates<AlignedLogits>>>;
  prefer_shared_memory(reinterpret_cast<const void*>(scan_kernel), 0);
  prefer_shared_memory(reinterpret_cast<const void*>(second), 0);
  launch(device, {dim3(rows, ceil_div(a.groups(), part_groups)), kScanThreads, 0, true},
         scan_kernel, a, part_groups);
  launch(device, {dim3(blocks, rows), threads, 0, true, blocks}, second, a, blocks);
  return true;
}

}  // namespace corex
