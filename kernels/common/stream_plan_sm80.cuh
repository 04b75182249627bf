// The weight stream's launch.
#pragma once

#include "common/launch.cuh"
#include "common/plan.h"
#include "common/stream_tiles_sm80.cuh"

namespace corex {
namespace stream {

// What a kernel is compiled for.
template <DType kActivations, Format kWeights, int kTokenQuads, int kChunkElements>
struct Known {
  static constexpr DType kType = kActivations;
  static constexpr Format kFormat = kWeights;
  static constexpr int kQuads = kTokenQuads, kChunk = kChunkElements;
  static constexpr int kInputRatio = traits_of(kFormat).input_ratio;
  static constexpr int kChunkBytes = 2 * kChunk / kInputRatio, kLines = kChunkBytes / kLineBytes;
  static constexpr int kJobBytes = job_bytes(kFormat, kChunk);
  static constexpr int kRegisters = registers_for(kQuads, kChunk, COREX_NVIDIA_ARCH >= 900);
  using Plain = Known<kType, Format::plain, kQuads, kChunk>;
};

// Calls `choose` with a Known.
template <int kQuads, int kChunk, typename Choose>
auto with_known(DType type, Format format, Choose choose) {
  return with_format(format, [&](auto known) {
    return type == DType::bf16 ? choose(Known<DType::bf16, known, kQuads, kChunk>{})
                               : choose(Known<DType::f16, known, kQuads, kChunk>{});
  });
}

template <typename Params>
void launch_streamed(const Cuda& device, void (*kernel)(Params), const Params& params, dim3 blocks,
                     const StreamConfig& c, bool starts_early) {
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), device.chip.shared_bytes_per_block);
  const size_t shared_bytes = c.shared_bytes;
  launch(device, {blocks, c.warps * kWarpSize, shared_bytes, starts_early}, kernel, params);
}

}  // namespace stream
}  // namespace corex
