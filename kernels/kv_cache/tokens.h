// Moves tokens' keys and values into a paged cache, and out of it. Into FP8 they saturate.
#pragma once

#include "kv_cache/paged_cache.h"

namespace corex {

struct CacheTokensArgs {
  View key, value;  // (T, Hkv, D)
  PagedCache key_cache, value_cache;
  View places;  // see each kernel
};

// Token t goes to slot places[t], which is block * block size + offset. A slot outside the cache is
// skipped: a negative one is padding, and whoever reads the block of a later one gets NaN.
void write_kv(const CacheTokensArgs& args, const Cpu& device);
void write_kv(const CacheTokensArgs& args, const Cuda& device);

// Token t comes from block places[t / block size]. A block outside the cache gives NaN.
void gather_kv(const CacheTokensArgs& args, const Cpu& device);
void gather_kv(const CacheTokensArgs& args, const Cuda& device);

}  // namespace corex
