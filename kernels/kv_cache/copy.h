// Copies that keep every bit: a page of the cache may hold bytes that are no numbers of its dtype.
#pragma once

#include "common/view.h"

namespace corex {

template <typename Unit>
COREX_INLINE void copy_unit(const char* from, char* to) {
  *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
}

// For one lane's few elements. Rounds if the dtypes differ.
COREX_INLINE void copy_elements(const Row& from, const Row& to) {
  const int64_t bytes = from.size * size_of(from.dtype);
  if (from.dtype != to.dtype) {
    for (int64_t i = 0; i < from.size; i += kPack) to.store(i, from.load(i));
  } else if (from.stride == 1 && to.stride == 1 && bytes % sizeof(Words) == 0 &&
             is_aligned(from.data) && is_aligned(to.data)) {
    for (int64_t i = 0; i < bytes; i += sizeof(Words)) copy_unit<Words>(from.data + i, to.data + i);
  } else if (from.dtype == DType::f32) {
    for (int64_t i = 0; i < from.size; ++i) copy_unit<uint32_t>(from.address(i), to.address(i));
  } else if (size_of(from.dtype) == 1) {
    for (int64_t i = 0; i < from.size; ++i) copy_unit<uint8_t>(from.address(i), to.address(i));
  } else {
    for (int64_t i = 0; i < from.size; ++i) copy_unit<uint16_t>(from.address(i), to.address(i));
  }
}

}  // namespace corex
