// The numbers that come from measurements, and the chips that can be planned for in their absence.
#pragma once

#include "common/device.h"

namespace corex {

struct Tuning {
  // The weight stream makes a pass for each 16 tokens, and slows before that. The GEMM makes one,
  // but in tiles so large that it fills the chip only if there are many.
  int fewest_gemm_tokens = 5, fewest_gemm_outputs = 8192, fewest_invariant_gemm_outputs = 2048;
  // Beyond these cuBLAS is ahead on plain weights. It catches up sooner at an LM head.
  int most_gemm_tokens = 128, most_head_gemm_tokens = 64, fewest_head_outputs = 65536;
  int most_direct_moe_tokens = 4;  // beyond, sorting them by expert pays
  int most_portable_tokens = 4;    // beyond, a library's GEMM beats the portable kernel
  // From here FP8 tensor cores gain more than rounding the inputs costs.
  int fewest_fp8_tokens = 129, fewest_fp8_moe_tokens = 513;
  // Each cluster reads the whole router. Rows of over 2048 halve its tokens.
  int most_cluster_tokens = 512, most_tuned_norm_tokens = 512;
  // Memory idles during the routing, so these fetch the GEMM's first weights into L2: the shared
  // expert, and once enough tokens make them likely, the lowest experts.
  int fetching_clusters = 2, fetching_blocks = 128, most_shared_fetch_tokens = 512;
  int fewest_expert_fetch_tokens = 17, expert_fetch_bytes = 16 << 20;
  // Of a GEMV's block. Each repeats the norm, which is quicker in a small one.
  int gemv_threads = 512, norm_gemv_threads = 256;
  int small_tile_bytes = 32 << 10, large_tile_bytes = 64 << 10;
  // Small blocks multiply as their weights arrive, and leave room for the next kernel's.
  int expert_gemv_threads = 128;
};

inline constexpr Tuning kHopper{};  // measured on an H100

// No other chip has been measured.
inline const Tuning& tuning_for(const Chip&) { return kHopper; }

// Up to these many tokens the CPU's kernels beat oneDNN, by the instructions that it has for the
// dtype. With none it is several times slower at any size.
constexpr int kMostCpuTokensBesideAmx = 12, kMostCpuTokensBesideVectors = 64;
constexpr int kMostDirectCpuTokens = 4, kMostPortableCpuTokensAnExpert = 2;

// For each compute capability, a common card that runs its own code.
inline constexpr Chip kKnownChips[] = {
    {75, 40, 64 << 10, 64 << 10, false},      // T4
    {80, 108, 163 << 10, 164 << 10, false},   // A100
    {86, 82, 99 << 10, 100 << 10, false},     // RTX 3090
    {89, 128, 99 << 10, 100 << 10, false},    // RTX 4090
    {90, 132, 227 << 10, 228 << 10, true},    // H100 and H200
    {100, 148, 227 << 10, 228 << 10, false},  // B200
    {120, 170, 99 << 10, 100 << 10, false},   // RTX 5090
    {121, 48, 99 << 10, 100 << 10, false},    // DGX Spark
};

}  // namespace corex
