// Strided tensors as kernels see them. Offsets are 64-bit, and the dtype is a run-time value, so
// that one compiled kernel serves every mix of formats.
#pragma once

#include "common/scalar.h"

namespace corex {

constexpr int kPack = 8;

// The unit of vector access: eight neighbouring elements.
struct alignas(16) Pack {
  float at[kPack];
};

// Sixteen bytes as they lie in memory.
struct alignas(16) Words {
  uint32_t at[4];
};

COREX_INLINE Pack decode_pack(const Words& words, DType type) {
  Pack pack;
  COREX_UNROLL
  for (int i = 0; i < 4; ++i) {
    pack.at[2 * i] = decode(words.at[i] & 0xffff, type);
    pack.at[2 * i + 1] = decode(words.at[i] >> 16, type);
  }
  return pack;
}

COREX_INLINE Words encode_pack(const Pack& pack, DType type) {
  Words words;
  COREX_UNROLL
  for (int i = 0; i < 4; ++i) {
    words.at[i] = encode_pair(pack.at[2 * i], pack.at[2 * i + 1], type);
  }
  return words;
}

COREX_INLINE bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(Words) == 0;
}

// One dimension of a view.
struct Row {
  char* data;
  int64_t size, stride;
  DType dtype;

  COREX_INLINE char* address(int64_t i) const { return data + i * stride * size_of(dtype); }

  COREX_INLINE Row slice(int64_t first, int64_t count) const {
    return {address(first), count, stride, dtype};
  }

  COREX_INLINE float operator[](int64_t i) const {
    const char* at = data + i * stride * (dtype == DType::f32 ? 4 : 2);
    return decode(dtype == DType::f32 ? *reinterpret_cast<const uint32_t*>(at)
                                      : *reinterpret_cast<const uint16_t*>(at),
                  dtype);
  }

  COREX_INLINE int64_t integer(int64_t i) const {
    if (dtype == DType::boolean) return *address(i) != 0;
    if (dtype == DType::i64) return *reinterpret_cast<const int64_t*>(address(i));
    return *reinterpret_cast<const int32_t*>(address(i));
  }

  COREX_INLINE void set(int64_t i, float value) const {
    if (dtype == DType::f32) {
      *reinterpret_cast<float*>(address(i)) = value;
    } else {
      *reinterpret_cast<uint16_t*>(address(i)) = static_cast<uint16_t>(encode(value, dtype));
    }
  }

  // Elements i to i + 7, with zeros past the end.
  COREX_INLINE Pack load(int64_t i) const {
    if (is_whole_pack(i)) {
      if (dtype == DType::f32) return *reinterpret_cast<const Pack*>(address(i));
      const Words words = *reinterpret_cast<const Words*>(address(i));
      return dtype == DType::f16 ? decode_pack(words, DType::f16) : decode_pack(words, DType::bf16);
    }
    Pack pack;
    COREX_UNROLL
    for (int j = 0; j < kPack; ++j) pack.at[j] = i + j < size ? (*this)[i + j] : 0.0f;
    return pack;
  }

  // Elements i to i + 7, as far as the end.
  COREX_INLINE void store(int64_t i, const Pack& pack) const {
    if (!is_whole_pack(i)) {
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) {
        if (i + j < size) set(i + j, pack.at[j]);
      }
    } else if (dtype == DType::f32) {
      *reinterpret_cast<Pack*>(address(i)) = pack;
    } else {
      *reinterpret_cast<Words*>(address(i)) =
          dtype == DType::f16 ? encode_pack(pack, DType::f16) : encode_pack(pack, DType::bf16);
    }
  }

 private:
  COREX_INLINE bool is_whole_pack(int64_t i) const {
    return stride == 1 && i + kPack <= size && is_aligned(address(i));
  }
};

constexpr int kMaxRank = 5;

// A tensor. The default one, of rank 0, stands for an optional argument that was left out.
struct View {
  char* data = nullptr;
  DType dtype = DType::f32;
  int rank = 0;
  int64_t size[kMaxRank] = {}, stride[kMaxRank] = {};  // strides count elements

  COREX_INLINE explicit operator bool() const { return rank != 0; }

  // The dimension after the ones indexed.
  COREX_INLINE Row row() const { return row_at(0, 0); }
  COREX_INLINE Row row(int64_t i) const { return row_at(i * stride[0], 1); }
  COREX_INLINE Row row(int64_t i, int64_t j) const {
    return row_at(i * stride[0] + j * stride[1], 2);
  }
  COREX_INLINE Row row(int64_t i, int64_t j, int64_t k) const {
    return row_at(i * stride[0] + j * stride[1] + k * stride[2], 3);
  }

  COREX_INLINE int64_t stride_bytes(int dim) const { return stride[dim] * size_of(dtype); }

  // These three leave an absent view absent.
  View narrow(int dim, int64_t first, int64_t count) const {
    View view = *this;
    if (!view) return view;
    view.data += first * stride_bytes(dim);
    view.size[dim] = count;
    return view;
  }

  // Splits `dim` into (outer, inner).
  View split(int dim, int64_t outer, int64_t inner) const {
    View view = *this;
    if (!view) return view;
    for (int d = view.rank++; d > dim; --d) {
      view.size[d] = size[d - 1];
      view.stride[d] = stride[d - 1];
    }
    view.size[dim] = outer;
    view.size[dim + 1] = inner;
    view.stride[dim] = stride[dim] * inner;
    return view;
  }

  View swap(int a, int b) const {
    View view = *this;
    view.size[a] = size[b], view.size[b] = size[a];
    view.stride[a] = stride[b], view.stride[b] = stride[a];
    return view;
  }

  // Whether every row is contiguous and starts and ends on a 16-byte boundary.
  bool has_aligned_rows() const {
    for (int d = 0; d + 1 < rank; ++d) {
      if (size[d] > 1 && stride_bytes(d) % sizeof(Words) != 0) return false;
    }
    return is_aligned(data) && stride[rank - 1] == 1 &&
           size[rank - 1] * size_of(dtype) % sizeof(Words) == 0;
  }

 private:
  COREX_INLINE Row row_at(int64_t offset, int dim) const {
    return {data + offset * size_of(dtype), size[dim], stride[dim], dtype};
  }
};

}  // namespace corex
