// Stands in for all the other tuned CUDA sources in a build for CoreX, which cannot compile them.
// Each declines, so that the portable kernel behind it runs.
#include "attention/paged_attention.h"
#include "gdn/gdn.h"
#include "linear/grouped_gemm.h"
#include "moe/fused_moe.h"
#include "moe/sort_routes.h"

namespace corex {

bool attend_on_tensor_cores(const PagedAttentionArgs&, const Cuda&) { return false; }
bool convolve_four_taps(const CausalConvArgs&, const Cuda&) { return false; }
bool experts_down_in_slabs(const ExpertsDownArgs&, const Cuda&) { return false; }
bool experts_down_streamed(const ExpertsDownArgs&, const Cuda&) { return false; }
bool experts_up_in_slabs(const ExpertsUpArgs&, const Cuda&) { return false; }
bool experts_up_streamed(const ExpertsUpArgs&, const Cuda&) { return false; }
bool gdn_decode_head128(const GdnArgs&, const Cuda&) { return false; }
bool gdn_prefill_head128(const GdnArgs&, const Cuda&) { return false; }
bool gdn_recurrence_head128(const RecurrenceArgs&, const Cuda&) { return false; }
bool gdn_steps_head128(const GdnArgs&, const Cuda&) { return false; }
bool grouped_gemm_takes(const GroupedGemmArgs&, const Cuda&) { return false; }
void grouped_gemm(const GroupedGemmArgs&, const Cuda&) {}
bool grouped_moe(const FusedMoeArgs&, const Cuda&) { return false; }
bool linear_in_slabs(const LinearArgs&, const Cuda&) { return false; }
bool linear_streamed(const LinearArgs&, const Cuda&) { return false; }
bool sort_by_scanning(const SortRoutesArgs&, const Cuda&) { return false; }
bool topk_softmax_in_warps(const TopkSoftmaxArgs&, const Cuda&) { return false; }

}  // namespace corex
