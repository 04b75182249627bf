// The numbers that come from measurements, and the chips that can be planned for in their absence.
#pragma once

#include "common/device.h"

namespace corex {

// A dense GEMM's time in nanoseconds, fitted to 2,700 tilings of eight shapes.
struct GemmCosts {
  float product = 3.3f;          // of a row of x, for a panel of a whole tile
  float lone_warpgroup = 0.62f;  // its share of a whole tile's time, for half the tile
  float step = 170, tile = 2200, stored_row = 10, sum = 2650;
  // Bytes in a nanosecond: from memory, into one block, and of partial sums.
  float memory = 3700, fetch = 82, partials = 2000;
  float overload = 175;    // of a block that has more to fetch than the others
  float rereading = 0.4f;  // of the weights, by shares that are out of step
};

struct Tuning {
  // The weight stream starts and ends sooner than the GEMM, but slows with each quad of tokens. It
  // takes four if rows are short and the launch is small, or middling and in FP8. Otherwise it
  // takes two, or one of large packed weights. Under `fewest_gemm_weights`, cuBLAS comes next.
  int fewest_gemm_weights = 8 << 20, fewest_middling_weights = 16 << 20,
      fewest_large_weights = 28 << 20;
  int fewest_head_outputs = 1 << 16, head_block_tiles = 8;
  int expert_warps = 12;
  int fewest_invariant_gemm_outputs = 2048;
  // Beyond these cuBLAS is ahead on plain weights. For two of them it needs two launches.
  int most_gemm_tokens = 64, most_joint_gemm_tokens = 128;
  int most_direct_moe_tokens = 8;  // beyond, sorting them by expert pays
  int most_portable_tokens = 4;    // beyond, a library's GEMM beats the portable kernel
  // From here FP8 tensor cores gain more than rounding the inputs costs.
  int fewest_fp8_tokens = 65, fewest_large_fp8_tokens = 33, fewest_fp8_moe_tokens = 513;
  int fewest_narrow_fp8_moe_tokens = 64;  // for the experts that have their own kernel
  // With more rows an FP8 expert's down jobs are longer: they fetch x less often, but end less
  // evenly.
  int fewest_middling_expert_rows = 48, fewest_long_expert_rows = 192;
  int fewest_wide_router_tokens = 192, most_sorting_clusters = 4;
  // Each cluster reads the whole router. Rows of over 2048 halve its tokens.
  int most_cluster_tokens = 512, most_tuned_norm_tokens = 512;
  // Memory idles during the routing, so these fetch the GEMM's first weights into L2: the shared
  // expert, and once enough tokens make them likely, the lowest experts.
  int fetching_clusters = 2, fetching_blocks = 128, most_shared_fetch_tokens = 512;
  int fewest_expert_fetch_tokens = 17, expert_fetch_bytes = 16 << 20;
  // Of a GEMV's block. Each repeats the norm, which is quicker in a small one.
  int gemv_threads = 512, norm_gemv_threads = 256;
  // With short rows and a norm, a second wave of its blocks beats the stream and a launch.
  int most_gemv_bytes = 56 << 20, longest_gemv_row = 2560;
  int small_tile_bytes = 32 << 10, large_tile_bytes = 64 << 10;
  // Small blocks multiply as their weights arrive, and leave room for the next kernel's.
  int expert_gemv_threads = 128;

  // Of the GEMM's weights on their way to a block, and until earlier kernels end.
  int bytes_in_flight = 64 << 10, first_bytes_in_flight = 32 << 10;
  int stripe_rows = 1536, most_partials = 16;
  GemmCosts costs{};
};

inline constexpr Tuning kHopper{};  // measured on an H100 and an H200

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
