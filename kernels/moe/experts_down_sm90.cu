// The experts' down projection and ordered sum for one token. A block owns a few outputs, and has a
// tile and a few warps for each route. The shared expert is one more route, after the others.
#include "common/gemv_sm90.cuh"
#include "moe/experts.h"

namespace corex {
namespace {

using namespace gemv;

struct Params {
  Cut cuts[2];  // routed, then shared
  Divisor route_warps;
  int slots, routes, experts;
  int sums_at, sums_pitch, rows_at;  // in shared memory, after a barrier for each route
  int64_t route_bytes;
  const char *routed, *shared;
  const int32_t* ids;
  const float *weights, *gate;
  uint16_t* out;
};

#if __CUDA_ARCH__ >= 900

// Reads past L1, where a buffer's earlier contents may linger while kernels overlap.
__device__ int id_of_route(const Params& p, int route) {
  int id = 0;
  if (route < p.slots)
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(id) : "l"(p.ids + route) : "memory");
  return id;
}

// Sixteen lanes make an output: one route's term each, and then the sum in order.
template <DType kType, Format kFormat>
__device__ void sum_routes(const Params& p, uint32_t sums_at, int id, float weight) {
  const int route = threadIdx.x % kMaxDownRoutes;
  const int units = route < p.routes ? p.cuts[route == p.slots].units.value : 0;
  COREX_NO_UNROLL
  for (int row = threadIdx.x / kMaxDownRoutes; row < 2 * kDownHalf;
       row += blockDim.x / kMaxDownRoutes) {
    const uint32_t sums =
        sums_at + route * p.sums_pitch + (row / 2 * 2 * units + row % 2) * sizeof(float);
    float product = 0;
    COREX_NO_UNROLL
    for (int first = 0; first < units; first += 8) {
      COREX_UNROLL
      for (int unit = first; unit < first + 8; ++unit)
        product += unit < units ? load_shared<float>(sums + unit * sizeof(float2)) : 0.0f;
    }
    if (route < p.routes)
      product *= row_scale<kFormat>(p.cuts[route == p.slots], sums_at + route * p.sums_pitch,
                                    row / 2, row % 2);
    const float term = route >= p.routes           ? 0.0f
                       : route == p.slots          ? sigmoid(weight) * product
                       : id < 0 || id >= p.experts ? result_without_expert(id)
                                                   : route_term(product, weight, kType);
    float total = 0;
    COREX_UNROLL
    for (int other = 0; other < kMaxDownRoutes; ++other)
      total += __shfl_sync(~0u, term, other, kMaxDownRoutes);
    const int output = (2 * blockIdx.x + row % 2) * kDownHalf + row / 2;
    if (route == 0 && output < p.cuts[0].outputs) p.out[output] = encode(total, kType);
  }
}

#endif

template <DType kType, Format kFormat>
__global__ void __launch_bounds__(most_expert_threads(kFormat), resident_blocks(2))
    experts_down_gemv_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(128) char shared[];
  let_next_kernel_start();
  const int route = smaller(p.route_warps.quotient(threadIdx.x / kWarpSize), p.slots);
  const int thread = threadIdx.x - route * p.route_warps.value * kWarpSize;
  const bool is_shared = route == p.slots;
  // The ids are nearly always there before the activations. So the weights start on a first look
  // at them, which is checked once the previous kernel has ended.
  int id = id_of_route(p, route);
  const uint32_t base = shared_address(shared);
  const Tile tile{p.cuts[is_shared], static_cast<int>(blockIdx.x),
                  base + p.rows_at + route * 2 * p.cuts[0].half_bytes(),
                  base + p.sums_at + route * p.sums_pitch};
  const Barrier arrived{base + route * static_cast<uint32_t>(sizeof(uint64_t))};
  if (thread == 0) start_barrier(arrived);
  Share<kType, kFormat> share(tile, thread);
  const char* x = is_shared ? p.shared : p.routed + route * p.route_bytes;
  const int summed = threadIdx.x % kMaxDownRoutes;
  const float* weight_at = summed < p.slots    ? p.weights + summed
                           : summed < p.routes ? p.gate
                                               : p.weights;

  int phase = 0, summed_id;
  float weight;
  COREX_NO_UNROLL
  for (;; phase ^= 1) {
    const int matrix = id < p.experts ? id : -1;
    share.load_scales(matrix);
    if (thread == 0) tile.fetch(matrix, arrived);
    wait_for_earlier_kernels();
    summed_id = id_of_route(p, summed);
    weight = *weight_at;
    share.take_input(x);
    const int settled = __shfl_sync(~0u, summed_id, route);
    const bool has_changed = __syncthreads_or(settled != id);
    arrived.wait(phase);
    if (!has_changed) break;
    id = settled;
    wait_for_copies();  // of the wrong expert's row scales
    __syncthreads();
  }
  share.multiply();
  __syncthreads();
  sum_routes<kType, kFormat>(p, base + p.sums_at, summed_id, weight);
#endif
}

}  // namespace

void launch_gemv(const ExpertsDownArgs& a, const Plan& plan, const Cuda& device) {
  const GemvConfig& c = plan.gemv;
  Params p{{c.cuts[0], c.cuts[1]}, c.cuts[0].threads() / kWarpSize};
  p.slots = a.ids.size[1];
  p.routes = p.slots + static_cast<bool>(a.shared.activated);
  p.experts = a.w2.matrices();
  p.sums_at = c.sums_at;
  p.sums_pitch = c.sums_pitch;
  p.rows_at = c.rows_at;
  p.route_bytes = a.activated.stride_bytes(1);
  p.routed = a.activated.data;
  p.shared = a.shared.activated.data;
  p.ids = reinterpret_cast<const int32_t*>(a.ids.data);
  p.weights = reinterpret_cast<const float*>(a.weights.data);
  p.gate = reinterpret_cast<const float*>(a.shared.gate.data);
  p.out = reinterpret_cast<uint16_t*>(a.out.data);
  const auto kernel = with_format(plan.format, [&](auto known) {
    return a.out.dtype == DType::bf16 ? experts_down_gemv_kernel<DType::bf16, known>
                                      : experts_down_gemv_kernel<DType::f16, known>;
  });
  launch_tiles(device, kernel, p, c, a.static_weights);
}

}  // namespace corex
