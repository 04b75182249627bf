#include "moe/quad_exchange.cuh"
#include "moe/sum_routes.h"
#include "norm/token_norm.cuh"

namespace corex {
namespace {

constexpr int kThreads = 128;
constexpr int kFewSlots = 8, kManySlots = 10;  // whose loads travel together

struct Params {
  const Words *outputs, *shared;
  const int32_t* positions;
  const float *weights, *gates;
  Words* out;
  int slots, packs;
  const uint2* codes;
  const uint16_t* scales;
  int coded_rows;
};

// For the block's token. It waits for earlier kernels once it has read the routing.
template <DType kType, int kSlotsAtOnce>
__device__ __forceinline__ Words sum_of_pack(const Params& p, int pack) {
  const int first = blockIdx.x * p.slots;
  const float gate = p.shared ? p.gates[blockIdx.x] : 0.0f;
  Words shared{};
  Pack total{};
  COREX_NO_UNROLL
  for (int done = 0; done < p.slots; done += kSlotsAtOnce) {
    Words values[kSlotsAtOnce];
    float weights[kSlotsAtOnce];
    int positions[kSlotsAtOnce];
    COREX_UNROLL
    for (int s = 0; s < kSlotsAtOnce; ++s) {
      const int route = first + smaller(done + s, p.slots - 1), position = p.positions[route];
      const float weight = p.weights[route];
      positions[s] = done + s < p.slots ? position : -1;
      weights[s] = positions[s] >= 0 ? weight : 0.0f;
    }
    wait_for_earlier_kernels();
    if (p.shared) shared = p.shared[int64_t{blockIdx.x} * p.packs + pack];
    COREX_UNROLL
    for (int s = 0; s < kSlotsAtOnce; ++s)
      values[s] = positions[s] >= 0 ? p.outputs[int64_t{positions[s]} * p.packs + pack] : Words{};
    COREX_UNROLL
    for (int s = 0; s < kSlotsAtOnce; ++s) {
      Pack terms = decode_pack(values[s], kType);
      COREX_UNROLL
      for (float& term : terms.at) term = unfused_product(term, weights[s]);
      terms = decode_pack(encode_pack(terms, kType), kType);
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) total.at[j] += terms.at[j];
    }
  }
  const Pack last = decode_pack(shared, kType);
  COREX_UNROLL
  for (int j = 0; j < kPack; ++j) total.at[j] += sigmoid(gate) * last.at[j];
  return encode_pack(total, kType);
}

// The same from coded rows, by a whole warp, with a lane to each route and one to the shared
// expert. A quad sums the four parts of 32 outputs, and then deals them out as packs.
template <DType kType>
__device__ __forceinline__ Words sum_of_codes(const Params& p, int pack) {
  using namespace fp8_experts;
  constexpr int kAtOnce = kFewSlots + 1, kTilePacks = kTile / kPack;
  const int lane = threadIdx.x % kWarpSize, part = lane % kParts;
  int own_position = -1;
  float own_weight = 0;
  if (lane < p.slots) {
    own_position = p.positions[blockIdx.x * p.slots + lane];
    own_weight = p.weights[blockIdx.x * p.slots + lane];
  } else if (lane == p.slots && p.gates) {
    own_position = gridDim.x * p.slots + blockIdx.x, own_weight = sigmoid(p.gates[blockIdx.x]);
  }
  if (own_position < 0) own_weight = 0;
  const uint2* codes = p.codes + (pack / 8 * 8 + part * 2 + pack / kParts % 2);
  const uint16_t* scales = p.scales + (scales_of_tile(pack / kTilePacks, p.coded_rows) + part);
  wait_for_earlier_kernels();
  Pack total{};
  float factors = 0;
  COREX_NO_UNROLL
  for (int done = 0; done <= p.slots; done += kAtOnce) {
    uint2 values[kAtOnce];
    uint16_t units[kAtOnce];
    COREX_UNROLL
    for (int s = 0; s < kAtOnce; ++s) {
      const int position = __shfl_sync(~0u, own_position, done + s);
      const bool is_live = position >= 0 && pack < p.packs;
      values[s] =
          is_live
              ? codes[uint64_t{static_cast<uint32_t>(position)} * static_cast<uint32_t>(p.packs)]
              : uint2{};
      units[s] = is_live ? scales[static_cast<uint32_t>(position * kRowScales)] : 0;
    }
    COREX_UNROLL
    for (int s = 0; s < kAtOnce; ++s) {
      const float factor = __shfl_sync(~0u, own_weight, done + s) * decode(units[s], DType::bf16);
      factors += factor;
      COREX_UNROLL
      for (int j = 0; j < kPack; ++j) {
        // As the second byte of 2^15, a code adds itself to that.
        const uint32_t raised =
            __byte_perm(j < 4 ? values[s].x : values[s].y, 0x47000000, 0x7404 + j % 4 * 16);
        total.at[j] += from_bits(raised) * factor;
      }
    }
  }
  COREX_UNROLL
  for (float& sum : total.at) sum -= (0x1p15f + kCodeOfZero) * factors;
  return exchanged_in_quad(encode_pack(total, kType));
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 8) sum_codes_kernel(const Params p) {
  let_next_kernel_start();
  const int pack = blockIdx.y * kThreads + threadIdx.x;
  const Words sum = sum_of_codes<kType>(p, pack);
  if (pack < p.packs) p.out[int64_t{blockIdx.x} * p.packs + pack] = sum;
}

template <DType kType>
__global__ void __launch_bounds__(kNormingThreads, resident_blocks(5))
    sum_codes_and_norm_kernel(const Params p, const TokenNorm norm) {
  using Part = RowPart<kType, 1, kNormingThreads>;
  let_next_kernel_start();
  const Part residual = norm.residual.load<Part>(blockIdx.x);
  Part sum{{sum_of_codes<kType>(p, threadIdx.x)}};
  const Part gains = norm.weight.load<Part>();
  sum.add(residual);
  norm.finish(blockIdx.x, sum, gains);
}

template <DType kType, int kSlotsAtOnce>
__global__ void __launch_bounds__(kThreads, kSlotsAtOnce == kFewSlots ? 8 : 5)
    sum_routes_kernel(const Params p) {
  let_next_kernel_start();
  const int pack = blockIdx.y * kThreads + threadIdx.x;
  if (pack < p.packs)
    p.out[int64_t{blockIdx.x} * p.packs + pack] = sum_of_pack<kType, kSlotsAtOnce>(p, pack);
}

template <DType kType>
__global__ void __launch_bounds__(kNormingThreads, 3)
    sum_and_norm_kernel(const Params p, const TokenNorm norm) {
  using Part = RowPart<kType, 1, kNormingThreads>;
  let_next_kernel_start();
  const Part residual = norm.residual.load<Part>(blockIdx.x), gains = norm.weight.load<Part>();
  Part sum{};
  if (threadIdx.x < p.packs) sum.packs[0] = sum_of_pack<kType, kFewSlots>(p, threadIdx.x);
  sum.add(residual);
  norm.finish(blockIdx.x, sum, gains);
}

template <DType kType>
void launch_sum(const Params& p, const SumRoutesArgs& a, const Cuda& device) {
  const int tokens = a.out.size[0];
  const RmsNormArgs norm = a.norm.args(a.out, a.out);
  if (a.norm.weight && sum_takes_norm(norm)) {
    const auto kernel = p.codes ? sum_codes_and_norm_kernel<kType> : sum_and_norm_kernel<kType>;
    // The scales' short loads need the room in L1.
    if (!p.codes) prefer_shared_memory(reinterpret_cast<const void*>(kernel), 0);
    return launch(device, {dim3(tokens), kNormingThreads, 0, true}, kernel, p, TokenNorm::of(norm));
  }
  const auto kernel = p.codes               ? sum_codes_kernel<kType>
                      : p.slots > kFewSlots ? sum_routes_kernel<kType, kManySlots>
                                            : sum_routes_kernel<kType, kFewSlots>;
  launch(device, {dim3(tokens, ceil_div(p.packs, kThreads)), kThreads, 0, true}, kernel, p);
  if (a.norm.weight) rms_norm(norm, device);
}

}  // namespace

void sum_routes(const SumRoutesArgs& a, const Cuda& device) {
  const Params p{reinterpret_cast<const Words*>(a.outputs.data),
                 reinterpret_cast<const Words*>(a.shared.data),
                 reinterpret_cast<const int32_t*>(a.positions.data),
                 reinterpret_cast<const float*>(a.weights.data),
                 reinterpret_cast<const float*>(a.shared_gate.data),
                 reinterpret_cast<Words*>(a.out.data),
                 static_cast<int>(a.weights.size[1]),
                 static_cast<int>(a.out.size[1] / kPack),
                 reinterpret_cast<const uint2*>(a.coded.codes.data),
                 reinterpret_cast<const uint16_t*>(a.coded.scales.data),
                 static_cast<int>(a.coded.codes.size[0])};
  (a.out.dtype == DType::bf16 ? launch_sum<DType::bf16> : launch_sum<DType::f16>)(p, a, device);
}

}  // namespace corex
