// Widening FP8 in shared memory slows Hopper's prefill by a third, and every tile of a prompt would
// do it again. So a launch before it widens the keys and values of long prompts once, as far as a
// buffer of fixed size goes. The prefill widens the rest itself, to the same bits.
#pragma once

#include "attention/tensor_cores.cuh"

namespace corex::attention {

constexpr int kWidenedStep = 80;  // keys

struct WidenedCache {
  static constexpr int kLeastRows = 8 * kPrefillRows;  // of a prompt that gains
  char* data;  // (2, Hkv, keys, D) in fp16: keys, then values. Null if no prompt can be so long
  int keys;

  // A sequence's first `count` keys lie from `first` on, with zeros behind its end.
  struct Span {
    int first, count;
  };

#if __CUDA_ARCH__ >= 800
  static __device__ int keys_wanted(const Params& p, int index) {
    const Sequence sequence = read_sequence(p, index);
    if (sequence.queries <= p.decode_queries || sequence.queries * p.group.value < kLeastRows)
      return 0;
    return (sequence.keys + kWidenedStep - 1) / kWidenedStep * kWidenedStep;
  }

  // For a whole warp.
  __device__ Span span_of(const Params& p, int index) const {
    if (!data) return {};
    int before = 0;
    for (int b = lane_index(); b < index; b += kWarpSize)
      before = smaller(before + keys_wanted(p, b), keys);
    before = smaller(__reduce_add_sync(kWholeWarp, before), keys);
    return {before, smaller(keys_wanted(p, index), keys - before)};
  }
#endif
};

WidenedCache launch_widening(const Params& p, Format format, const Cuda& device);

}  // namespace corex::attention
