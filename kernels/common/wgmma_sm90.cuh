// A warpgroup's asynchronous matrix products: sums (64 × N) += a (64 × 16) · b (16 × N).
// Thread t holds sums[4j + 2h + c] for row 16 · (t / 32) + t % 32 / 4 + 8h and column
// 8j + 2 · (t % 4) + c. Only Hopper has them: guard kernels with COREX_HAS_WGMMA, and launches with
// Chip::has_wgmma.
#pragma once

#include "common/pipeline_sm90.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define COREX_HAS_WGMMA
#endif

namespace corex {

constexpr int kWarpgroup = 128;

// An operand in shared memory, made of `swizzled` tiles that start at multiples of 1024 bytes.
// Plain: a row holds 64 of the summed dimension, and the next 16 start 32 bytes on.
// Transposed: a row holds 64 of the other dimension, the next 16 rows start 2048 bytes on, and
// `tile_bytes` leads to the other dimension's next 64.
struct SharedOperand {
  uint64_t bits;

  __device__ explicit SharedOperand(uint32_t address, uint32_t tile_bytes = 16)
      : bits(uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | tile_bytes / 16 << 16 |
             (address & 0x3ffff) / 16) {}

  // For a plain operand that takes only some groups of eight rows.
  __device__ SharedOperand with_eight_rows_every(uint32_t bytes) const {
    SharedOperand spread = *this;
    spread.bits += uint64_t{bytes / 16 - 1024 / 16} << 32;
    return spread;
  }

  __device__ SharedOperand operator+(uint32_t bytes) const {
    SharedOperand moved = *this;
    moved.bits = bits >> 32 << 32 | static_cast<uint32_t>(bits) + bytes / 16;  // spares a carry
    return moved;
  }
};

// Before the first product of a batch, if its registers have been touched.
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void close_product_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_product_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of `sums` across the calls above.
template <int kUsed = INT32_MAX, int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
  COREX_UNROLL
  for (int i = 0; i < smaller(kUsed, kCount); ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// A whole warpgroup hands registers back, or takes them up.
template <int kRegisters>
__device__ __forceinline__ void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// PTX names every register, so each N needs its own lists.
#define COREX_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define COREX_SUMS_8 COREX_FOUR(0)
#define COREX_SUMS_16 COREX_SUMS_8, COREX_FOUR(4)
#define COREX_SUMS_32 COREX_SUMS_16, COREX_FOUR(8), COREX_FOUR(12)
#define COREX_SUMS_48 COREX_SUMS_32, COREX_FOUR(16), COREX_FOUR(20)
#define COREX_SUMS_64 COREX_SUMS_48, COREX_FOUR(24), COREX_FOUR(28)
#define COREX_SUMS_80 COREX_SUMS_64, COREX_FOUR(32), COREX_FOUR(36)
#define COREX_SUMS_96 COREX_SUMS_80, COREX_FOUR(40), COREX_FOUR(44)
#define COREX_SUMS_112 COREX_SUMS_96, COREX_FOUR(48), COREX_FOUR(52)
#define COREX_SUMS_128 COREX_SUMS_112, COREX_FOUR(56), COREX_FOUR(60)
#define COREX_SUMS_144 COREX_SUMS_128, COREX_FOUR(64), COREX_FOUR(68)
#define COREX_SUMS_160 COREX_SUMS_144, COREX_FOUR(72), COREX_FOUR(76)
#define COREX_SUMS_176 COREX_SUMS_160, COREX_FOUR(80), COREX_FOUR(84)
#define COREX_SUMS_192 COREX_SUMS_176, COREX_FOUR(88), COREX_FOUR(92)
#define COREX_SUMS_208 COREX_SUMS_192, COREX_FOUR(96), COREX_FOUR(100)
#define COREX_SUMS_224 COREX_SUMS_208, COREX_FOUR(104), COREX_FOUR(108)
#define COREX_SUMS_240 COREX_SUMS_224, COREX_FOUR(112), COREX_FOUR(116)
#define COREX_SUMS_256 COREX_SUMS_240, COREX_FOUR(120), COREX_FOUR(124)
#define COREX_NAMES_8 "%0,%1,%2,%3"
#define COREX_NAMES_16 COREX_NAMES_8 ",%4,%5,%6,%7"
#define COREX_NAMES_32 COREX_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define COREX_NAMES_48 COREX_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define COREX_NAMES_64 COREX_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define COREX_NAMES_80 COREX_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define COREX_NAMES_96 COREX_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define COREX_NAMES_112 COREX_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define COREX_NAMES_128 COREX_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define COREX_NAMES_144 COREX_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define COREX_NAMES_160 COREX_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define COREX_NAMES_176 COREX_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define COREX_NAMES_192 COREX_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define COREX_NAMES_208 COREX_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define COREX_NAMES_224 COREX_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define COREX_NAMES_240 COREX_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define COREX_NAMES_256 COREX_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
// With each N, the numbers of the seven operands after its sums.
#define COREX_EACH_N(X)                      \
  X(8, 4, 5, 6, 7, 8, 9, 10);                \
  X(16, 8, 9, 10, 11, 12, 13, 14);           \
  X(32, 16, 17, 18, 19, 20, 21, 22);         \
  X(48, 24, 25, 26, 27, 28, 29, 30);         \
  X(64, 32, 33, 34, 35, 36, 37, 38);         \
  X(80, 40, 41, 42, 43, 44, 45, 46);         \
  X(96, 48, 49, 50, 51, 52, 53, 54);         \
  X(112, 56, 57, 58, 59, 60, 61, 62);        \
  X(128, 64, 65, 66, 67, 68, 69, 70);        \
  X(144, 72, 73, 74, 75, 76, 77, 78);        \
  X(160, 80, 81, 82, 83, 84, 85, 86);        \
  X(176, 88, 89, 90, 91, 92, 93, 94);        \
  X(192, 96, 97, 98, 99, 100, 101, 102);     \
  X(208, 104, 105, 106, 107, 108, 109, 110); \
  X(224, 112, 113, 114, 115, 116, 117, 118); \
  X(240, 120, 121, 122, 123, 124, 125, 126); \
  X(256, 128, 129, 130, 131, 132, 133, 134)
#define COREX_WGMMA_AS(depth, format, n, keep, operands, ...)                              \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #keep                              \
               ", 0;"                                                                      \
               "wgmma.mma_async.sync.aligned.m64n" #n "k" #depth ".f32." format "." format \
               " {" COREX_NAMES_##n "}, " operands "; }"                                   \
               : COREX_SUMS_##n                                                            \
               : "r"(int{accumulates}), __VA_ARGS__)
#define COREX_WGMMA(n, ...)                                                                  \
  if constexpr (kN == n && kType == DType::bf16) COREX_WGMMA_AS(16, "bf16", n, __VA_ARGS__); \
  if constexpr (kN == n && kType == DType::f16) COREX_WGMMA_AS(16, "f16", n, __VA_ARGS__)

// Uses the first kN / 2 of `sums`. Unless it `accumulates`, it overwrites them. In FP8 the
// products are 32 long, and neither operand may be transposed.
template <DType kType, int kN, bool kTransposedA = false, bool kTransposedB = false, int kCount>
__device__ __forceinline__ void group_product(float (&sums)[kCount], SharedOperand a,
                                              SharedOperand b, bool accumulates = true) {
  static_assert((kN == 8 || kN % 16 == 0) && kN <= 256 && kN <= 2 * kCount);
#define COREX_FROM_SHARED(n, keep, i, j, k, l, ...)                                             \
  COREX_WGMMA(n, keep, "%" #i ", %" #j ", keep, 1, 1, %" #k ", %" #l, "l"(a.bits), "l"(b.bits), \
              "n"(int{kTransposedA}), "n"(int{kTransposedB}))
#define COREX_IN_FP8(n, keep, i, j, ...)         \
  if constexpr (kN == n && kType == DType::e4m3) \
  COREX_WGMMA_AS(32, "e4m3", n, keep, "%" #i ", %" #j ", keep, 1, 1", "l"(a.bits), "l"(b.bits))
  COREX_EACH_N(COREX_FROM_SHARED);
  COREX_EACH_N(COREX_IN_FP8);
#undef COREX_FROM_SHARED
#undef COREX_IN_FP8
}

// With a in registers, laid out as 16 columns of sums are, two to a word. In FP8, four.
template <DType kType, int kN, bool kTransposedB = false, int kCount>
__device__ __forceinline__ void group_product(float (&sums)[kCount], const uint32_t (&a)[4],
                                              SharedOperand b, bool accumulates = true) {
  static_assert((kN == 8 || kN % 16 == 0) && kN <= 256 && kN <= 2 * kCount);
#define COREX_FROM_REGISTERS(n, keep, i, j, k, l, m, o)                                   \
  COREX_WGMMA(n, keep, "{%" #i ", %" #j ", %" #k ", %" #l "}, %" #m ", keep, 1, 1, %" #o, \
              "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits), "n"(int{kTransposedB}))
#define COREX_IN_FP8(n, keep, i, j, k, l, m, o)                                                    \
  if constexpr (kN == n && kType == DType::e4m3)                                                   \
  COREX_WGMMA_AS(32, "e4m3", n, keep, "{%" #i ", %" #j ", %" #k ", %" #l "}, %" #m ", keep, 1, 1", \
                 "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits))
  COREX_EACH_N(COREX_FROM_REGISTERS);
  COREX_EACH_N(COREX_IN_FP8);
#undef COREX_FROM_REGISTERS
#undef COREX_IN_FP8
}

}  // namespace corex
