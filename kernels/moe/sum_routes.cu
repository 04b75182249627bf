#include "common/launch.cuh"
#include "moe/sum_routes.h"

namespace corex {
namespace {

constexpr int kThreads = 128;
constexpr int kSlotsAtOnce = 8;  // whose loads travel together

struct Params {
  const Words *outputs, *shared;
  const int32_t* positions;
  const float *weights, *gates;
  Words* out;
  int slots, packs;
};

template <DType kType>
__global__ void __launch_bounds__(kThreads, 8) sum_routes_kernel(const Params p) {
  let_next_kernel_start();
  const int pack = blockIdx.y * kThreads + threadIdx.x, first = blockIdx.x * p.slots;
  if (pack >= p.packs) return;
  const int64_t own = int64_t{blockIdx.x} * p.packs + pack;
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
    if (p.shared) shared = p.shared[own];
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
  p.out[own] = encode_pack(total, kType);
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
                 static_cast<int>(a.out.size[1] / kPack)};
  const auto kernel =
      a.out.dtype == DType::bf16 ? sum_routes_kernel<DType::bf16> : sum_routes_kernel<DType::f16>;
  launch(device, {dim3(a.out.size[0], ceil_div(p.packs, kThreads)), kThreads, 0, true}, kernel, p);
}

}  // namespace corex
