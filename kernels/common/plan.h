// The planner's interface: which kernel takes a call on a chip, and with what configuration. It
// reads sizes, strides and addresses but no memory, and needs no GPU.
#pragma once

#include <string>

#include "common/clusters.h"
#include "common/gemm_layout.h"
#include "common/gemv_layout.h"

#if defined(__CUDACC__) && !defined(COREX_ILUVATAR)
#define COREX_TUNED_KERNELS
#endif

namespace corex {

struct ExpertsDownArgs;
struct ExpertsUpArgs;
struct FusedMoeArgs;
struct GroupedGemmArgs;
struct LinearArgs;

constexpr int kMaxProjections = 4;

// Why a tuned kernel does not take a call. Empty if it does.
using Why = std::string;

enum class Kernel { portable, gemv, stream, gemm };

// Offsets are into a block's shared memory.
struct GemvConfig {
  gemv::Cut cuts[kMaxProjections];
  int blocks[2], threads;
  int64_t shared_bytes;
  int squares_at, barrier_at, sums_at, sums_pitch, rows_at;
};

struct StreamConfig {
  int tokens;  // of one pass over the weights
  int quads, chunk, warps, shared_bytes;
  int block_tiles[kMaxProjections];
  stream::Queues queues[2];  // of the plain weights and the quantized, or the routed and the shared
  stream::RoundsLayout rounds;
  int routes_at, release_at, gates_at, products_at;
};

// With `Kernel::portable`, an op that has a norm or routing in front runs that first, and plans
// the rest again.
struct Plan {
  Kernel kernel = Kernel::portable;
  Why why_portable{};
  Format format = Format::plain;  // of the weights that are not plain
  GemvConfig gemv{};
  StreamConfig stream{};
};

Plan plan_for(const LinearArgs& args, const Chip& chip);
Plan plan_for(const ExpertsUpArgs& args, const Chip& chip);
Plan plan_for(const ExpertsDownArgs& args, const Chip& chip);

Why why_no_tensor_cores(const Chip& chip, DType type);
inline bool has_fp8_tensor_cores(const Chip& chip) { return chip.code_arch >= 89; }

GroupedGemmArgs gemm_of(const LinearArgs& args);
Why why_no_gemm(const LinearArgs& args, const Chip& chip);
Why why_no_gemm(const GroupedGemmArgs& args, const Chip& chip);
Why why_no_gemm(const FusedMoeArgs& args, const Chip& chip);
GemmConfig plan_gemm(const GroupedGemmArgs& args, const Chip& chip, const Clusters& clusters = {});
bool groups_tokens(const FusedMoeArgs& args, const Chip& chip);

// What a model's sizes decide. A call's strides may still keep it off these kernels.
Why why_attention_is_untuned(const Chip& chip, DType type, int64_t head_size);
Why why_gdn_is_unchunked(const Chip& chip, DType type, int64_t key_size, int64_t value_size,
                         int64_t taps);  // 0: no convolution

constexpr int kGdnHeadSize = 128, kGdnTaps = 4;
constexpr int kFp8GatedRows = 16;  // of the GEMM, which share a scale

constexpr int kMaxRoutedExperts = 2 * kWarpLanes * kPack;  // two packs of scores a lane

inline bool can_route_in_warp(const View& logits) {
  const int64_t experts = logits.size[1];
  return logits.dtype == DType::f32 && experts <= kMaxRoutedExperts && experts % kPack == 0 &&
         logits.stride[0] == experts && logits.has_aligned_rows();
}

// The launches, in builds that have tuned kernels.
void launch_gemv(const LinearArgs& args, const Plan& plan, const Cuda& device);
void launch_gemv(const ExpertsUpArgs& args, const Plan& plan, const Cuda& device);
void launch_gemv(const ExpertsDownArgs& args, const Plan& plan, const Cuda& device);
void launch_stream(const LinearArgs& args, const Plan& plan, const Cuda& device);
void launch_stream(const ExpertsUpArgs& args, const Plan& plan, const Cuda& device);
void launch_stream(const ExpertsDownArgs& args, const Plan& plan, const Cuda& device);

// Returns false, having launched nothing, if the plan is for the portable kernel.
template <typename Args, typename Device>
bool launch_planned([[maybe_unused]] const Args& args, [[maybe_unused]] const Device& device) {
#ifdef COREX_TUNED_KERNELS
  const Plan plan = plan_for(args, device.chip);
  if (plan.kernel == Kernel::gemv) launch_gemv(args, plan, device);
  if (plan.kernel == Kernel::stream) launch_stream(args, plan, device);
  if constexpr (std::is_same_v<Args, LinearArgs>) {
    if (plan.kernel == Kernel::gemm) grouped_gemm(gemm_of(args), device);
  }
  return plan.kernel != Kernel::portable;
#else
  return false;
#endif
}

}  // namespace corex
