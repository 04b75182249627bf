// Stands in for all the other tuned CUDA sources in a build for CoreX, which cannot compile them.
// Each declines, so that the portable kernel behind it runs.
#include "attention/gated_attention.h"
#include "gdn/gdn.h"
#include "moe/fused_moe.h"
#include "moe/sort_routes.h"
#include "sampling/sample.h"

namespace corex {

bool attend_on_tensor_cores(const PagedAttentionArgs&, const Cuda&) { return false; }
bool convolve_four_taps(const CausalConvArgs&, const Cuda&) { return false; }
bool gate_on_tensor_cores(const GatedAttentionArgs&, const Cuda&) { return false; }
bool gdn_decode_head128(const GdnArgs&, const Cuda&) { return false; }
bool gdn_prefill_head128(const GdnArgs&, const Cuda&) { return false; }
bool gdn_recurrence_head128(const RecurrenceArgs&, const Cuda&) { return false; }
bool gdn_replay_head128(const GdnArgs&, const Cuda&) { return false; }
bool gdn_steps_head128(const GdnArgs&, const Cuda&) { return false; }
bool grouped_moe(const FusedMoeArgs&, const Cuda&) { return false; }
bool norm_and_project_in_fp8(const LinearArgs&, const Cuda&) { return false; }
bool rms_norm_in_registers(const RmsNormArgs&, const Cuda&) { return false; }
bool sample_in_clusters(const SampleArgs&, const Cuda&) { return false; }
bool sort_by_scanning(const SortRoutesArgs&, const Cuda&) { return false; }
bool topk_softmax_in_warps(const TopkSoftmaxArgs&, const Cuda&) { return false; }

}  // namespace corex
