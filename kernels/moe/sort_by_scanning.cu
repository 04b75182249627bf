// sort_routes.h in one launch. Each expert's block scans all the ids, and so needs no other block.
// One more block takes the ids that are no expert's.
#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "common/running_sum.cuh"
#include "moe/sort_routes.h"

namespace corex {
namespace {

constexpr int kMaxWarps = 32, kMaxExperts = 1024, kMaxWords = 10 << 10;

struct Params {
  const uint32_t* ids;
  int32_t *positions, *routes, *sizes, *cleared;
  int count, experts, words_per_warp, cleared_count;
  Upcoming upcoming;
};

__device__ int sum_of_warp(int value) {
  return __shfl_sync(~0u, running_sum(value), kWarpSize - 1);
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize) sort_kernel(const Params p) {
  extern __shared__ uint32_t matches[];  // a bit for each route
  __shared__ int lower_in_warp[kMaxWarps], own_in_warp[kMaxWarps];
  let_next_kernel_start();
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int first = warp * p.words_per_warp, end = first + p.words_per_warp;
  const uint32_t expert = blockIdx.x;
  wait_for_earlier_kernels();
  if (warp == 0) p.upcoming.fetch(blockIdx.x, gridDim.x);
  for (int i = threadIdx.x * gridDim.x + expert; i < p.cleared_count; i += blockDim.x * gridDim.x)
    p.cleared[i] = 0;

  int lower = 0, own = 0;
  for (int word = first; word < end; word += 4) {
    uint32_t ids[4];
    COREX_UNROLL
    for (int i = 0; i < 4; ++i) ids[i] = p.ids[smaller((word + i) * kWarpSize + lane, p.count - 1)];
    COREX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const bool is_route = (word + i) * kWarpSize + lane < p.count;
      const uint32_t id = is_route ? smaller<uint32_t>(ids[i], p.experts) : ~0u;
      const uint32_t bits = __ballot_sync(~0u, id == expert);
      if (lane == 0) matches[word + i] = bits;
      lower += id < expert;
      own += __popc(bits);
    }
  }
  lower = sum_of_warp(lower);
  if (lane == 0) lower_in_warp[warp] = lower, own_in_warp[warp] = own;
  __syncthreads();

  const bool is_warp = lane * kWarpSize < blockDim.x, is_expert = expert < p.experts;
  own = is_warp ? own_in_warp[lane] : 0;
  int next = sum_of_warp((is_warp ? lower_in_warp[lane] : 0) + (lane < warp ? own : 0));
  for (int word = first + lane; word - lane < end; word += kWarpSize) {
    uint32_t bits = word < end ? matches[word] : 0;
    const int so_far = running_sum(__popc(bits));
    for (int position = next + so_far - __popc(bits); bits; bits &= bits - 1, ++position) {
      const int route = word * kWarpSize + __ffs(bits) - 1;
      p.positions[route] = is_expert ? position : -1;
      p.routes[position] = is_expert ? route : -1;
    }
    next += __shfl_sync(~0u, so_far, kWarpSize - 1);
  }
  if (is_expert && warp == 0) {
    own = sum_of_warp(own);
    if (lane == 0) p.sizes[expert] = own;
  }
}

}  // namespace

bool sort_by_scanning(const SortRoutesArgs& a, const Cuda& device) {
  const int64_t count = a.ids.size[0], experts = a.sizes.size[0],
                words = ceil_div(count, kWarpSize);
  if (a.ids.dtype != DType::i32 || a.ids.stride[0] != 1 || count == 0 || words > kMaxWords ||
      experts > kMaxExperts) {
    return false;
  }
  const int words_per_warp = ceil_div(words, 4 * kMaxWarps) * 4;
  const int warps = ceil_div(words, words_per_warp);
  const Params p{reinterpret_cast<const uint32_t*>(a.ids.data),
                 int32s(a.positions),
                 int32s(a.routes),
                 int32s(a.sizes),
                 int32s(a.cleared),
                 static_cast<int>(count),
                 static_cast<int>(experts),
                 words_per_warp,
                 static_cast<int>(a.cleared.size[0]),
                 Upcoming::first_rows(a.upcoming)};
  const size_t shared_bytes = warps * words_per_warp * sizeof(uint32_t);
  launch(device, {dim3(experts + 1), warps * kWarpSize, shared_bytes, true}, sort_kernel, p);
  return true;
}

}  // namespace corex
