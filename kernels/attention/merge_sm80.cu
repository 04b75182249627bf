// The last kernel of a call. It joins the results over parts of a row's keys, and fills the rows
// of no sequence. A warp takes some columns of one head, for up to 32 tokens.
#include "attention/tensor_cores.cuh"

namespace corex::attention {
namespace {

constexpr int kWarps = 8;
constexpr int kMostRowsOfManyParts = 256;  // more rows have fewer parts each

#if __CUDA_ARCH__ >= 800

// The tokens that are in a sequence.
struct Attended {
  int first, end;
  bool can_be_right;
};

__device__ __forceinline__ Attended attended_tokens(const Params& p) {
  if (!p.starts.data) return {0, p.tokens, true};
  Attended own{INT32_MAX, 0, true};
  COREX_NO_UNROLL
  for (int b = lane_index(); b < p.sequences; b += kWarpSize) {
    const int first = p.starts(b), end = p.starts(b + 1);
    own.can_be_right &=
        0 <= first && first <= end && end <= p.tokens && end - first <= p.most_queries;
    own.first = smaller(own.first, first), own.end = end;
  }
  return {__reduce_min_sync(kWholeWarp, own.first), __reduce_max_sync(kWholeWarp, own.end),
          __all_sync(kWholeWarp, own.can_be_right) != 0};
}

struct Merged {
  float4 out;
  float lse;
};

template <int kLanes>
__device__ __forceinline__ float sum_over_parts(float value) {
  COREX_UNROLL
  for (int gap = kLanes; gap < kWarpSize; gap *= 2)
    value += __shfl_xor_sync(kWholeWarp, value, gap);
  return value;
}

// kLanes lanes read a part's columns, so a warp reads kAtOnce parts at once, and kBatch times over.
template <int kSize, int kLanes>
__device__ __forceinline__ Merged merge(const Params& p, Parts parts, int column) {
  constexpr int kAtOnce = kWarpSize / kLanes, kBatch = 9;
  float top = -FLT_MAX, total = 0;
  float4 sum{};
  COREX_NO_UNROLL
  for (int first = 0; first < parts.count; first += kAtOnce * kBatch) {
    const int own = first + lane_index() / kLanes;
    const float* part_lse = p.part_lse + parts.first_slot + own;
    const float* part_out = p.part_out + int64_t{parts.first_slot + own} * kSize + column;
    float lse[kBatch], raised = top;
    float4 out[kBatch];
    COREX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      lse[i] = -INFINITY;
      out[i] = {};
      if (i * kAtOnce < parts.count - own) {
        lse[i] = part_lse[i * kAtOnce];
        out[i] = *reinterpret_cast<const float4*>(part_out + i * kAtOnce * kSize);
      }
    }
    COREX_UNROLL
    for (int i = 0; i < kBatch; ++i) raised = fmaxf(raised, lse[i]);
    COREX_UNROLL
    for (int gap = kLanes; gap < kWarpSize; gap *= 2)
      raised = fmaxf(raised, __shfl_xor_sync(kWholeWarp, raised, gap));
    const auto weight_of = [&](float x) { return power_of_two((x - raised) * float{M_LOG2E}); };
    const float factor = weight_of(top);
    top = raised;
    total *= factor;
    sum = {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
    COREX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const float weight = weight_of(lse[i]);
      total += weight;
      sum = {sum.x + weight * out[i].x, sum.y + weight * out[i].y, sum.z + weight * out[i].z,
             sum.w + weight * out[i].w};
    }
  }
  total = sum_over_parts<kLanes>(total);
  const float inverse = total == 0 ? 0 : __fdividef(1, total);
  const auto mean = [&](float own) { return sum_over_parts<kLanes>(own) * inverse; };
  return {{mean(sum.x), mean(sum.y), mean(sum.z), mean(sum.w)}, top + __logf(total)};
}

#endif

template <DType kType, int kSize, int kLanes>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    merge_parts_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  const int lane = lane_index(), warp = blockIdx.y * kWarps + threadIdx.x / kWarpSize;
  const int first_element = (warp * kLanes + lane % kLanes) * 4;
  const int head = first_element / kSize, column = first_element % kSize;
  const int own_token = blockIdx.x + gridDim.x * lane;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (head >= p.heads) return;

  Parts own = own_token < p.tokens ? p.parts[own_token * p.heads + head] : Parts{};
  const Attended attended = attended_tokens(p);
  if (!attended.can_be_right || own_token < attended.first || own_token >= attended.end) own = {};
  unsigned due = __ballot_sync(kWholeWarp, own_token < p.tokens && own.count != 1);
  for (; due != 0; due &= due - 1) {
    const int owner = __ffs(due) - 1, token = blockIdx.x + gridDim.x * owner;
    const Parts parts{__shfl_sync(kWholeWarp, own.first_slot, owner),
                      __shfl_sync(kWholeWarp, own.count, owner)};
    uint2 gates{};
    if (p.gate.data)
      gates = *reinterpret_cast<const uint2*>(p.gate.at(0, head, token) + 2 * column);
    // No parts at all give zeros and -inf.
    Merged merged = merge<kSize, kLanes>(p, parts, column);
    const float nan = not_a_number();
    if (!attended.can_be_right) merged = {{nan, nan, nan, nan}, nan};
    const int64_t at = token * p.heads + head;
    if (lane >= kLanes) continue;
    const float4 out = merged.out;
    uint2 pairs{encode_pair(out.x, out.y, kType), encode_pair(out.z, out.w, kType)};
    if (p.gate.data)
      pairs = {times_sigmoid(kType, pairs.x, gates.x), times_sigmoid(kType, pairs.y, gates.y)};
    *reinterpret_cast<uint2*>(p.out + at * kSize + column) = pairs;
    if (column == 0) p.lse[at] = merged.lse;
  }
#endif
}

template <DType kType, int kSize>
void launch_instance(const Params& p, const Cuda& device) {
  const int lanes = p.tokens * p.heads <= kMostRowsOfManyParts ? 4 : kWarpSize;
  const auto kernel = lanes == 4 ? merge_parts_kernel<kType, kSize, 4>
                                 : merge_parts_kernel<kType, kSize, kWarpSize>;
  const int turns = larger<int>(smaller(p.tokens, 128), ceil_div(p.tokens, kWarpSize));
  const dim3 blocks(turns, ceil_div(p.heads * kSize, kWarps * lanes * 4));
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), 0);
  launch(device, {blocks, kWarps * kWarpSize, 0, true}, kernel, p);
}

}  // namespace

void launch_merge(const Params& p, int head_size, const Cuda& device) {
  const bool is_wide = head_size == 256;
  if (p.dtype == DType::bf16) {
    (is_wide ? launch_instance<DType::bf16, 256> : launch_instance<DType::bf16, 128>)(p, device);
  } else {
    (is_wide ? launch_instance<DType::f16, 256> : launch_instance<DType::f16, 128>)(p, device);
  }
}

}  // namespace corex::attention
