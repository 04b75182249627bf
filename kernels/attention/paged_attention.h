// Attention over a paged cache with a running softmax, in memory that does not grow with length.
//
// A sequence's keys are its cached tokens and then, if there are new keys, one for each of its
// queries. Under a causal mask its queries are its last tokens. Nothing else of the cache is read.
// A query with no keys, or in no sequence, gives zeros and an lse of -inf. On a GPU offsets,
// lengths or blocks that cannot be right give NaN.
#pragma once

#include "kv_cache/paged_cache.h"

namespace corex {

constexpr int kMostDecodeQueries = 32;

struct PagedAttentionArgs {
  View query, out;  // (T, Hq, D)
  View lse;         // (T, Hq), fp32
  PagedCache key_cache, value_cache;
  PagedCache new_key, new_value;  // one block of T tokens, or absent
  View block_table;               // (B, blocks)
  View lengths;                   // (B), of the cached tokens
  View starts;                    // (B + 1), ascending. Absent: sequence b has query b
  float scale;
  bool causal;
  bool invariant;      // a query's bits do not depend on the other queries, of any sequence
  int decode_queries;  // sequences with up to this many take the tuned kernel for decodes
  bool only_decodes;   // no sequence has more
  View gate{};         // as `out`, which its sigmoid multiplies. Only for tensor cores

  COREX_INLINE int64_t sequences() const { return lengths.size[0]; }
  COREX_INLINE int64_t start(int64_t b) const { return starts ? starts.row().integer(b) : b; }
  COREX_INLINE int64_t capacity() const { return block_table.size[1] * key_cache.block_size(); }
  COREX_INLINE bool queries_are_cached() const { return causal && !new_key.view; }
};

void paged_attention(const PagedAttentionArgs& args, const Cpu& device);
void paged_attention(const PagedAttentionArgs& args, const Cuda& device);

// The tuned kernels. Returns false, having launched nothing, for arguments they cannot take.
bool attend_on_tensor_cores(const PagedAttentionArgs& args, const Cuda& device);
inline bool attend_on_tensor_cores(const PagedAttentionArgs&, const Cpu&) { return false; }

// Likewise on the CPU's vector kernels, which leave the queries of no sequence alone.
bool attend_in_vectors(const PagedAttentionArgs& args, const Cpu& device);
inline bool attend_in_vectors(const PagedAttentionArgs&, const Cuda&) { return false; }

}  // namespace corex
