// The numbers that come from measurements, and the chips that can be planned for in their absence.
#pragma once

#include "common/device.h"

namespace corex {

// A dense GEMM's time in nanoseconds, fitted to 7,400 timed tilings of Qwen3.5's shapes.
struct StepCosts {
  float row;              // a warpgroup's products with a row of x, for a panel of a whole tile
  float tall, chain;      // factors on those: in a tall tile, and with its own work between them
  float wait, tall_wait;  // of a warpgroup in each step, which only the other one can fill
};

struct GemmCosts {
  StepCosts plain{1.67f, 0.57f, 1.18f, 116, 100}, in_fp8{1.75f, 0.845f, 0.0467f, 324, 215},
      widened{2.07f, 0.874f, 0.00752f, 211, 159};
  float mma_row = 4.19f, mma_wait = 3.32f;
  float widening = 1.8f;    // a warpgroup's part of the format's own figure
  float paired = 0.954f;    // a factor on a step
  float sharing = 0.0566f;  // how far the busiest block's time is from the mean
  float serial = 0.0389f;   // how much of the lesser of that and memory's time is not hidden
  float step = 184, tile = 1160;
  float sum = 1390, straddling = 163, join = 825, cut = 405, pairing = 16.3f, outbox = 239;
  float late_start = 2070;  // beside the short kernel, whose neighbours start early
  float crowding = 2350;    // of a launch that leaves no multiprocessor to the next
  // Of a row of results: in each tile, and once more in the last.
  float stored_row = 10, boxed_row = 7.37f, last_row = 3.71f, turns_row = 2.64f;
  // Bytes in a nanosecond: from memory, in all and for each block; from L2; and into one block.
  float memory = 5180, block_memory = 405, l2 = 33600, fetch = 105;
  float overload = 121;                   // of a block that has more to fetch than the others
  float partials = 3110, joined = 77.6f;  // of all partial sums, and of a block's in a cluster
  float rereading = 1.13f;                // of the weights, by shares that are out of step
};

struct Tuning {
  // The weight stream starts and ends sooner than the GEMM, but slows with each quad of tokens. It
  // takes one quad of large packed weights. It takes only two of wide packed ones, of FP8 ones that
  // are over middling, and of rows that do not suit it. Otherwise it takes four.
  int fewest_middling_weights = 16 << 20, fewest_large_weights = 28 << 20, most_narrow_rows = 4224;
  int fewest_head_outputs = 1 << 16, head_block_tiles = 8;
  // A projection in 4 bits is bound by widening, not by memory. With one quad of tokens it takes
  // long chunks of the stream, and if it is wide, two blocks on each multiprocessor.
  int fewest_widening_weights = 7 << 20, fewest_paired_rows = 8192;
  int expert_warps = 12;
  int fewest_invariant_gemm_outputs = 2048;
  // Beyond these cuBLAS is ahead on plain weights. The first is for a gated weight, and for a lone
  // one or a pair that is large enough. The second is for other pairs, and for a lone one with long
  // rows. A small one goes from the stream to cuBLAS.
  int most_gemm_tokens = 64, most_lesser_gemm_tokens = 32;
  int fewest_gemm_weights = 7 << 20, fewest_joint_weights = 20 << 20,
      fewest_lone_weights = 64 << 20;
  int most_direct_moe_tokens = 8;  // beyond, sorting them by expert pays
  int most_portable_tokens = 4;    // beyond, a library's GEMM beats the portable kernel
  // From here FP8 tensor cores gain more than rounding the inputs costs: in a tiny projection, a
  // small one, and the MoE block. Any other gains at once, or after four quads if its rows are
  // long.
  int fewest_tiny_fp8_tokens = 65, fewest_small_fp8_tokens = 33, fewest_fp8_moe_tokens = 513;
  int fewest_small_weights = 5 << 20, longest_early_fp8_row = 8192;
  int fewest_narrow_fp8_moe_tokens = 64;  // for the experts that have their own kernel
  // With more rows an FP8 expert's down jobs are longer: they fetch x less often, but end less
  // evenly.
  int fewest_middling_expert_rows = 48, fewest_long_expert_rows = 192;
  int fewest_wide_router_tokens = 192, most_sorting_clusters = 4;
  // Each cluster reads the whole router. Rows of over 2048 halve its tokens.
  int most_cluster_tokens = 512;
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
