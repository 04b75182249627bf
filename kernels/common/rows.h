// Two ways for a portable kernel to reach the rows of its views. The kernel is a template
// over them, and `with_rows` picks one.
#pragma once

#include <initializer_list>

#include "common/view.h"

namespace corex {

struct AnyRows {
  static COREX_INLINE Row of(const View& view) { return view.row(); }
  static COREX_INLINE Row of(const View& view, int64_t i) { return view.row(i); }
  static COREX_INLINE Row of(const View& view, int64_t i, int64_t j) { return view.row(i, j); }
};

// A Row of whole, aligned packs in a 16-bit format that the compiler knows. With no branches
// between them, a thread's loads all travel together.
template <DType kType>
struct AlignedRow {
  static constexpr DType dtype = kType;
  uint16_t* data;

  COREX_INLINE AlignedRow slice(int64_t first, int64_t) const { return {data + first}; }
  COREX_INLINE float operator[](int64_t i) const { return decode(data[i], kType); }
  COREX_INLINE void set(int64_t i, float value) const { data[i] = encode(value, kType); }
  COREX_INLINE Pack load(int64_t i) const {
    const Words words = *reinterpret_cast<const Words*>(data + i);
    return decode_pack(words, kType);
  }
  COREX_INLINE void store(int64_t i, const Pack& pack) const {
    *reinterpret_cast<Words*>(data + i) = encode_pack(pack, kType);
  }
};

template <DType kType>
struct AlignedRows {
  static COREX_INLINE AlignedRow<kType> of(const View& view, int64_t i = 0, int64_t j = 0) {
    return {reinterpret_cast<uint16_t*>(view.data) + i * view.stride[0] + j * view.stride[1]};
  }
};

// Calls `run` with the quickest way that suits all of `views`. Absent ones do not count.
template <typename Run>
void with_rows(std::initializer_list<View> views, Run run) {
  const DType type = views.begin()->dtype;
  bool is_aligned = size_of(type) == 2;
  for (const View& view : views)
    is_aligned &= !view || (view.dtype == type && view.has_aligned_rows());
  if (!is_aligned) return run(AnyRows{});
  if (type == DType::bf16) return run(AlignedRows<DType::bf16>{});
  run(AlignedRows<DType::f16>{});
}

// A task's row and head. On a GPU a 64-bit division costs as much as the rest of a small task.
struct TokenAndHead {
  int64_t token, head;

  COREX_INLINE TokenAndHead(int64_t task, int64_t heads)
      : token(heads == 1 ? task : task / heads), head(task - token * heads) {}
};

}  // namespace corex
