// The last kernel of a call. It joins the results over parts of a token's keys, and fills the rows
// of no sequence. A block takes one head of up to 32 tokens, and a warp 32 of its columns.
#include "attention/tensor_cores.cuh"

namespace corex::attention {
namespace {

// Eight lanes read a part's columns, so a warp reads four parts at once, and kBatch times over.
constexpr int kPartsAtOnce = 4, kBatch = 8;

__device__ __forceinline__ bool offsets_can_be_right(const Params& p) {
  bool is_right = true;
  for (int b = lane_index(); b < p.sequences; b += kWarpSize) {
    const int first = p.starts(b), end = p.starts(b + 1);
    is_right &= 0 <= first && first <= end && end <= p.tokens;
  }
  return __all_sync(kWholeWarp, is_right);
}

struct Merged {
  float4 out;
  float lse;
};

__device__ __forceinline__ float sum_over_parts(float value) {
  value += __shfl_xor_sync(kWholeWarp, value, 8);
  return value + __shfl_xor_sync(kWholeWarp, value, 16);
}

template <int kSize>
__device__ __forceinline__ Merged merge(const Params& p, Parts parts, int head, int column) {
  float top = -FLT_MAX, total = 0;
  float4 sum{};
  COREX_NO_UNROLL
  for (int first = 0; first < parts.count; first += kPartsAtOnce * kBatch) {
    float lse[kBatch], raised = top;
    float4 out[kBatch];
    COREX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int part = first + i * kPartsAtOnce + lane_index() / 8;
      const int64_t at = int64_t{parts.first_slot + part} * p.heads + head;
      lse[i] = -INFINITY;
      out[i] = {};
      if (part < parts.count) {
        lse[i] = p.part_lse[at];
        out[i] = *reinterpret_cast<const float4*>(p.part_out + at * kSize + column);
      }
    }
    COREX_UNROLL
    for (int i = 0; i < kBatch; ++i) raised = fmaxf(raised, lse[i]);
    raised = fmaxf(raised, __shfl_xor_sync(kWholeWarp, raised, 8));
    raised = fmaxf(raised, __shfl_xor_sync(kWholeWarp, raised, 16));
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
  total = sum_over_parts(total);
  const float inverse = total == 0 ? 0 : __fdividef(1, total);
  return {{sum_over_parts(sum.x) * inverse, sum_over_parts(sum.y) * inverse,
           sum_over_parts(sum.z) * inverse, sum_over_parts(sum.w) * inverse},
          top + __logf(total)};
}

// A prompt's merge is bound by its instructions, so it takes an instance without the gate's.
template <DType kType, int kSize, bool kGated>
__global__ void __launch_bounds__(kSize) merge_parts_kernel(const __grid_constant__ Params p) {
  const int lane = lane_index(), head = blockIdx.y;
  const int column = threadIdx.x - lane + lane % 8 * 4;
  const int64_t own_token = blockIdx.x + int64_t{gridDim.x} * lane;
  let_next_kernel_start();
  wait_for_earlier_kernels();

  bool is_right = true, is_attended = own_token < p.tokens;
  if (p.starts.data) {
    is_attended &= p.starts(0) <= own_token && own_token < p.starts(p.sequences);
    is_right = offsets_can_be_right(p);
  }
  const Parts own = is_right && is_attended ? p.parts[own_token] : Parts{};
  unsigned due = __ballot_sync(kWholeWarp, own_token < p.tokens && own.count != 1);
  for (; due != 0; due &= due - 1) {
    const int owner = __ffs(due) - 1;
    const Parts parts{__shfl_sync(kWholeWarp, own.first_slot, owner),
                      __shfl_sync(kWholeWarp, own.count, owner)};
    const int64_t token = blockIdx.x + int64_t{gridDim.x} * owner;
    uint2 gates{};
    if (kGated) gates = *reinterpret_cast<const uint2*>(p.gate.at(0, head, token) + 2 * column);
    // No parts at all give zeros and -inf.
    Merged merged = merge<kSize>(p, parts, head, column);
    const float nan = not_a_number();
    if (!is_right) merged = {{nan, nan, nan, nan}, nan};
    // Worked out sooner, this costs the merge its branches round the loads of absent parts.
    const int64_t at = token * p.heads + head;
    if (lane < 8) {
      const auto stored = [&](float first, float second, uint32_t gate) {
        return kGated ? gated<kType>(p, {first, second}, gate) : encode_pair(first, second, kType);
      };
      *reinterpret_cast<uint2*>(p.out + at * kSize + column) = {
          stored(merged.out.x, merged.out.y, gates.x), stored(merged.out.z, merged.out.w, gates.y)};
    }
    if (threadIdx.x == 0) p.lse[at] = merged.lse;
  }
}

}  // namespace

void launch_merge(const Params& p, Format format, const Cuda& device) {
  with_format(format, [&](auto type, auto size) {
    constexpr int kSize = decltype(size)::value;
    constexpr DType kType = decltype(type)::value;
    const auto kernel = p.gate.data ? merge_parts_kernel<kType, kSize, true>
                                    : merge_parts_kernel<kType, kSize, false>;
    const int columns = larger<int>(smaller(p.tokens, kWarpSize), ceil_div(p.tokens, kWarpSize));
    prefer_shared_memory(reinterpret_cast<const void*>(kernel), 0);
    launch(device, {dim3(columns, p.heads), kSize, 0, true}, kernel, p);
  });
}

}  // namespace corex::attention
