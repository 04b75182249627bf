// sample.h on aligned 16-bit logits. Few rows are spread over the whole chip: the scan in small
// parts, and from Hopper on the draw over a cluster, whose blocks share any pass over a whole row.
#include <cstdlib>

#include "sampling/draw.h"
#include "sampling/scan.h"

namespace corex {
namespace {

constexpr int kScanThreads = 256, kMostDrawThreads = 512, kMostBlocks = 8;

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

template <int kResident>
__global__ void __launch_bounds__(kScanThreads, resident_blocks(kResident))
    scan_kernel(const __grid_constant__ SampleArgs args, int part_groups, int fetch) {
  __shared__ ScanMemory memory;
  wait_for_earlier_kernels();
  // Only now, so that the draw may read the op's inputs before its own wait.
  let_next_kernel_start();
  const int first = blockIdx.y * part_groups * kGroupTokens;
  // The first logits travel while one lane finds out whose row this is.
  const int ahead = threadIdx.x * 64;
  if (fetch && ahead < part_groups * kGroupTokens && first + ahead < args.tokens()) {
    fetch_to_l2(args.logits.row(blockIdx.x).address(first + ahead));
  }
  const Crew crew{static_cast<int>(threadIdx.x), kScanThreads};
  Scan(args, crew, memory, blockIdx.x, blockIdx.y, part_groups).run<AlignedLogits>();
}

template <int kResident>
__global__ void __launch_bounds__(kMostDrawThreads, kResident)
    draw_kernel(const __grid_constant__ SampleArgs args, int blocks) {
  __shared__ DrawMemory memory;
  let_next_kernel_start();
  const Crew crew{static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x),
                  static_cast<int>(blockIdx.x), blocks};
  const int row = blockIdx.y;
  prepare_draw(args, crew, memory, row);
  // A step leaves no code in any cache, so the usual rows get a short stretch of their own.
  Draw<AlignedLogits, true> draw(args, crew, memory, row);
  wait_for_earlier_kernels();
  if (draw.run()) return;
  sync_block();
  Draw<AlignedLogits>(args, crew, memory, row).run();
}

int knob(const char* name, int value) {
  const char* text = getenv(name);
  return text && *text ? atoi(text) : value;
}

void launch_both(const SampleArgs& a, const Cuda& device) {
  const int rows = a.rows(), multiprocessors = device.chip.multiprocessors;
  int part_groups = 16;
  while (part_groups < kMostPartGroups &&
         rows * ceil_div(a.groups(), part_groups) > 6 * multiprocessors) {
    part_groups *= 2;
  }
  int blocks = device.chip.code_arch >= 90 ? kMostBlocks : 1;
  while (blocks > 1 && rows * blocks > multiprocessors) blocks /= 2;
  int threads = rows <= 2 * multiprocessors ? 512 : 256;
  part_groups = knob("K_PART", part_groups), blocks = knob("K_BLOCKS", blocks);
  threads = knob("K_THREADS", threads);

  const auto scan = knob("K_SCAN", 6) == 6 ? scan_kernel<6> : scan_kernel<4>;
  const auto draw =
      knob("K_RES", rows <= multiprocessors ? 1 : 2) == 1 ? draw_kernel<1> : draw_kernel<2>;
  prefer_shared_memory(reinterpret_cast<const void*>(scan), 0);
  prefer_shared_memory(reinterpret_cast<const void*>(draw), 0);
  launch(device, {dim3(rows, ceil_div(a.groups(), part_groups)), kScanThreads, 0, true}, scan, a,
         part_groups, knob("K_FETCH", 1));
  if (knob("K_DRAW", 1))
    launch(device, {dim3(blocks, rows), threads, 0, true, blocks}, draw, a, blocks);
}

}  // namespace

bool sample_in_clusters(const SampleArgs& a, const Cuda& device) {
  constexpr int kMostGridRows = 65535;
  if (a.logits.dtype == DType::f32 || !a.logits.has_aligned_rows() || a.rows() > kMostGridRows) {
    return false;
  }
  launch_both(a, device);
  return true;
}

}  // namespace corex
