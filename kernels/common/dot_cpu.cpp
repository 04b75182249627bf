// The dot product under every CPU projection.
#include "common/tasks.h"
#include "common/weight.h"

#if defined(__x86_64__) && defined(__GLIBC__)
#define COREX_FOR_EACH_ISA __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define COREX_FOR_EACH_ISA
#endif

namespace corex {
namespace {

// Enough running sums to hide the adder's latency. The same number on every instruction set
// keeps the result the same.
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

COREX_FOR_EACH_ISA float dot_contiguous(const void* a, const void* b, int64_t words, DType type) {
  const auto *left = static_cast<const uint32_t*>(a), *right = static_cast<const uint32_t*>(b);
  if (type == DType::f32) return dot_words<DType::f32>(left, right, words);
  if (type == DType::f16) return dot_words<DType::f16>(left, right, words);
  return dot_words<DType::bf16>(left, right, words);
}

// Without denormals, which are slow on some CPUs, or branches.
COREX_INLINE float widen_e4m3(uint32_t bits) {
  const int32_t magnitude = bits & 0x7f, is_small = -(magnitude < 8);
  const uint32_t normal = ((magnitude << 20) + (120 << 23)) | (magnitude == 0x7f ? 0x7fc00000 : 0);
  return from_bits((bits & 0x80) << 24 | (to_bits(magnitude * 0x1p-9f) & is_small) |
                   (normal & ~is_small));
}

struct Group {
  const uint8_t* values;
  const char* x;
  int size, zero;  // FP8 has no zero point, and -1 here
  float scale;
};

template <DType kType>
COREX_INLINE void add_group(float (&sums)[kSums], const Group& group) {
  using Bits = std::conditional_t<kType == DType::f32, uint32_t, uint16_t>;
  static_assert(kSums == 32, "the elements of 16 bytes of four bits");
  for (int first = 0; first < group.size; first += kSums) {
    const Bits* x = reinterpret_cast<const Bits*>(group.x) + first;
    if (group.zero < 0) {
#pragma omp simd
      for (int j = 0; j < kSums; ++j)
        sums[j] += widen_e4m3(group.values[first + j]) * group.scale * decode(x[j], kType);
      continue;
    }
    uint16_t codes[8];
    memcpy(codes, group.values + first / 2, sizeof codes);
    for (int a = 0; a < 4; ++a) {
#pragma omp simd
      for (int b = 0; b < 8; ++b)
        sums[8 * a + b] +=
            ((codes[b] >> 4 * a & 15) - group.zero) * group.scale * decode(x[8 * a + b], kType);
    }
  }
}

COREX_FOR_EACH_ISA void add_group(float (&sums)[kSums], const Group& group, DType type) {
  float own[kSums];
  memcpy(own, sums, sizeof own);  // in registers, since nothing else can point at these
  if (type == DType::f32) add_group<DType::f32>(own, group);
  if (type == DType::f16) add_group<DType::f16>(own, group);
  if (type == DType::bf16) add_group<DType::bf16>(own, group);
  memcpy(sums, own, sizeof own);
}

}  // namespace

float WeightRow::dot_whole_groups(const Row& x, int64_t& done) const {
  if (values.stride != 1 || x.stride != 1) return 0;
  const bool is_int4 = values.dtype == DType::u8;
  float sums[kSums] = {};
  for (int64_t group = 0; group < x.size >> group_shift; ++group, done += 1 << group_shift) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(values.data) + (done >> is_int4);
    add_group(
        sums,
        {bytes, x.address(done), 1 << group_shift, is_int4 ? zero_of(group) : -1, scales[group]},
        x.dtype);
  }
  return total_of(sums);
}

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
