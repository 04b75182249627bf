// Copies whole blocks, bit for bit, between one layer's cache and a staging buffer. A block outside
// the cache is skipped, and sets the flag to 1.
#pragma once

#include "common/device.h"

namespace corex {

struct BlockTransferArgs {
  View cache;       // (2, N, P)
  View staging;     // (R, 2, P, 1)
  View blocks;      // (R)
  View error_flag;  // (1), int32
  bool into_cache;
};

void transfer_blocks(const BlockTransferArgs& args, const Cpu& device);
void transfer_blocks(const BlockTransferArgs& args, const Cuda& device);

}  // namespace corex
