// The dot product under the portable kernels on a CPU.
#include "common/tasks.h"

namespace corex {
namespace {

// Enough running sums to hide the adder's latency.
constexpr int kSums = 32;

COREX_INLINE float total_of(float (&sums)[kSums]) {
  for (int j = 0; j < 16; ++j) sums[j] += sums[j + 16];
  for (int j = 0; j < 4; ++j) sums[j] = (sums[j] + sums[j + 4]) + (sums[j + 8] + sums[j + 12]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Takes a 16-bit format two elements to a word, which needs no shuffles.
template <DType kType>
COREX_INLINE float dot_words(const uint32_t* a, const uint32_t* b, int64_t words) {
  float sums[kSums] = {};
  for (int64_t i = 0; i < words; i += kSums) {
#pragma omp simd
    for (int j = 0; j < kSums; ++j) {
      uint32_t left, right;
      memcpy(&left, a + i + j, 4);
      memcpy(&right, b + i + j, 4);
      float product = decode(left, kType) * decode(right, kType);
      if (kType != DType::f32) product += decode(left >> 16, kType) * decode(right >> 16, kType);
      sums[j] += product;
    }
  }
  return total_of(sums);
}

float dot_contiguous(const void* a, const void* b, int64_t words, DType type) {
  const auto *left = static_cast<const uint32_t*>(a), *right = static_cast<const uint32_t*>(b);
  if (type == DType::f32) return dot_words<DType::f32>(left, right, words);
  if (type == DType::f16) return dot_words<DType::f16>(left, right, words);
  return dot_words<DType::bf16>(left, right, words);
}

}  // namespace

float dot_cpu(const Row& a, const Row& b) {
  float total = 0;
  int64_t done = 0;
  if (a.stride == 1 && b.stride == 1 && a.dtype == b.dtype) {
    const int per_word = 4 / size_of(a.dtype);
    const int64_t words = a.size / (per_word * kSums) * kSums;
    total = dot_contiguous(a.data, b.data, words, a.dtype);
    done = words * per_word;
  }
  for (int64_t i = done; i < a.size; ++i) total += a[i] * b[i];
  return total;
}

}  // namespace corex
