// A paged cache of keys or of values, in any layout.
#pragma once

#include "common/device.h"
#include "kv_cache/fp8.h"

namespace corex {

// A view of (blocks, heads, block size, parts, x). A head's D elements lie in D / x parts, so that
// layouts which interleave the tokens of a block are views too.
struct PagedCache {
  View view;
  HeadScales scale{};  // only with FP8

  COREX_INLINE int64_t blocks() const { return view.size[0]; }
  COREX_INLINE int64_t block_size() const { return view.size[2]; }
  COREX_INLINE bool has_block(int64_t block) const { return block >= 0 && block < blocks(); }

  // The address of a head's first element.
  COREX_INLINE char* head(int64_t block, int64_t head, int64_t offset) const {
    return view.row(block, head, offset).data;
  }

  // How many bytes after its first element a head has its element i.
  COREX_INLINE int64_t bytes_to(int64_t i) const {
    const int64_t part = part_of(i);
    return part * view.stride_bytes(3) + (i - part * view.size[4]) * view.stride_bytes(4);
  }

  // How many elements, from i on, are evenly spaced.
  COREX_INLINE int64_t run_from(int64_t i) const { return (part_of(i) + 1) * view.size[4] - i; }

  COREX_INLINE Row run(char* first, int64_t count) const {
    return {first, count, view.stride[4], view.dtype};
  }

 private:
  COREX_INLINE int64_t part_of(int64_t i) const { return i < view.size[4] ? 0 : i / view.size[4]; }
};

}  // namespace corex
