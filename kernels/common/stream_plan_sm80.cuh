// The weight stream's launch.
#pragma once

#include "common/launch.cuh"
#include "common/plan.h"
#include "common/stream_tiles_sm80.cuh"

namespace corex {
namespace stream {

template <typename Params>
void launch_streamed(const Cuda& device, void (*kernel)(Params), const Params& params, dim3 blocks,
                     int warps, bool starts_early) {
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), device.chip.shared_bytes_per_block);
  const size_t shared_bytes = params.buffers.at + warps * params.buffers.bytes;
  launch(device, {blocks, warps * kWarpSize, shared_bytes, starts_early}, kernel, params);
}

}  // namespace stream
}  // namespace corex
