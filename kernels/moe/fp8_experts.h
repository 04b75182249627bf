// Both products of narrow experts in block FP8, for many tokens on Hopper. Writing and reading the
// routes' outputs would take longer than multiplying, so they are kept in eight bits.
#pragma once

#include "linear/grouped_gemm.h"

namespace corex {
namespace fp8_experts {

constexpr int kSlabRows = 64, kSlabs = 3;  // of x, for a warpgroup; and those of a block
constexpr int kMostRows = kSlabs * kSlabRows;
constexpr int kTile = kFp8Block;  // outputs, and elements of a step
constexpr int kMostUpSteps = 63, kMostDownSteps = 4, kMostDownTiles = 8;
constexpr int kSharedBytes = 218 << 10;  // before the table of groups

// A tile of an output row has four parts, with a scale each: part c is outputs 8j + 2c and
// 8j + 2c + 1. Their two codes lie at byte 64 · (j / 8) + 16c + 2 · (j % 8).
constexpr int kParts = 4, kCodeOfZero = 128;

// A row's scales for four tiles fill a sector. Where a tile's lie for the first of `rows` rows.
constexpr int kScaleTiles = 4, kRowScales = kScaleTiles * kParts;
COREX_INLINE int64_t scales_of_tile(uint32_t tile, uint32_t rows) {
  return int64_t{tile / kScaleTiles * kRowScales} * rows + tile % kScaleTiles * kParts;
}

}  // namespace fp8_experts

// The routes' rows, and then the shared expert's. Both are contiguous.
struct CodedRows {
  View codes;   // (M, H) bytes
  View scales;  // (H / kTile / kScaleTiles, M, kRowScales) bf16, rounded up
};

// A job is a share of an expert's rows by one tile of gate and up, or by `down_tiles` of down.
struct Fp8ExpertsPlan {
  gemm::Tiling tiling;
  int blocks, down_tiles;

  int counters() const { return 1 + tiling.plain_shares + tiling.most_grouped_shares(); }
};

struct FusedMoeArgs;
bool has_fp8_experts(const FusedMoeArgs& args, const Chip& chip);
Fp8ExpertsPlan plan_fp8_experts(const FusedMoeArgs& args, const View& sizes, const Chip& chip);

struct Fp8ExpertsArgs {
  const FusedMoeArgs& block;
  RoundedRows x;
  View routes;    // as `sort_routes` gives them
  View counters;  // int32 zeros, which the launch uses up
};

// Lets the next kernel start only once earlier ones have ended.
CodedRows run_fp8_experts(const Fp8ExpertsArgs& args, const Fp8ExpertsPlan& plan,
                          const Cuda& device);

}  // namespace corex
