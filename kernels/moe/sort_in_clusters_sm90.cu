// router.h's sort for many tokens. Each block of a cluster takes an eighth of them, and sets a bit
// for each expert that each has chosen. Several clusters each do all that, and share the stores.
#include "common/divisor.h"
#include "common/running_sum.cuh"
#include "moe/clusters_sm90.cuh"
#include "moe/router.h"

namespace corex {
namespace {

constexpr int kThreads = kMaxRoutedExperts;
constexpr int kBlocks = kSortingBlocks;
[[maybe_unused]] constexpr int kAtOnce = 16;

struct Params {
  const int32_t* ids;
  int32_t *positions, *routes, *sizes, *cleared;
  int count, experts, words, cleared_count;  // `words` of 32 tokens, in a block
  Divisor top_k;
};

// Of an expert, in a word of tokens.
struct alignas(8) Chosen {
  uint32_t tokens, before;
};

__global__ void __launch_bounds__(kThreads) sort_in_clusters_kernel(const Params p) {
#if __CUDA_ARCH__ >= 900
  constexpr int kWarps = kThreads / kWarpSize;
  extern __shared__ Chosen chosen[];  // (words, experts)
  __shared__ int of_block[kBlocks][kThreads], firsts[kThreads], of_warp[kWarps];
  let_next_kernel_start();
  const int most = p.words * kWarpSize * p.top_k.value, first = blockIdx.x * most;
  const int count = smaller(most, p.count - first), expert = threadIdx.x;
  COREX_NO_UNROLL
  for (int i = threadIdx.x; i < p.words * p.experts; i += kThreads) chosen[i].tokens = 0;
  meet_cluster();
  wait_for_earlier_kernels();
  COREX_NO_UNROLL
  for (int at = threadIdx.x; at < count; at += kAtOnce * kThreads) {
    int ids[kAtOnce];
    COREX_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      ids[i] = at + i * kThreads < count ? p.ids[first + at + i * kThreads] : -1;
    COREX_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const uint32_t token = p.top_k.quotient(at + i * kThreads);
      if (ids[i] >= 0) atomicOr(&chosen[token / 32 * p.experts + ids[i]].tokens, 1u << token % 32);
    }
  }
  __syncthreads();

  int size = 0;
#pragma unroll 4
  for (int word = 0; word < (expert < p.experts ? p.words : 0); ++word) {
    Chosen& own = chosen[word * p.experts + expert];
    own.before = size, size += __popc(own.tokens);
  }
  COREX_UNROLL
  for (int block = 0; block < kBlocks; ++block) {
    asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(
                     in_block(block, shared_address(&of_block[blockIdx.x][expert]))),
                 "r"(size)
                 : "memory");
  }
  meet_cluster();

  int total = 0, before = 0;
  COREX_UNROLL
  for (int block = 0; block < kBlocks; ++block) {
    before = block == blockIdx.x ? total : before;
    total += of_block[block][expert];
  }
  const int so_far = running_sum(total);
  if (threadIdx.x % kWarpSize == kWarpSize - 1) of_warp[threadIdx.x / kWarpSize] = so_far;
  __syncthreads();
  COREX_UNROLL
  for (int warp = 0; warp < kWarps; ++warp) before += warp < expert / kWarpSize ? of_warp[warp] : 0;
  firsts[expert] = before + so_far - total;
  if (blockIdx.x + blockIdx.y == 0 && expert < p.experts) p.sizes[expert] = total;
  __syncthreads();

  const int own = blockIdx.y * kThreads + threadIdx.x, stride = gridDim.y * kThreads;
  COREX_NO_UNROLL
  for (int at = own; at < count; at += stride) {
    const int id = p.ids[first + at];
    int position = -1;
    if (id >= 0) {
      const uint32_t token = p.top_k.quotient(at);
      const Chosen word = chosen[token / 32 * p.experts + id];
      position = firsts[id] + word.before + __popc(word.tokens & ((1u << token % 32) - 1));
      p.routes[position] = first + at;
    }
    p.positions[first + at] = position;
  }
  COREX_NO_UNROLL
  for (int i = own * kBlocks + blockIdx.x; i < p.cleared_count; i += stride * kBlocks)
    p.cleared[i] = 0;
#endif
}

}  // namespace

bool sort_in_clusters(const RouterArgs& a, const RouterPlan& plan, const Cuda& device) {
  const SortRoutesArgs& sort = a.sort;
  Launch shape{dim3(kBlocks), kThreads, kMostSortingWords * sizeof(Chosen), true, kBlocks};
  if (resident_clusters(reinterpret_cast<const void*>(sort_in_clusters_kernel), shape) == 0)
    return false;
  const Params p{int32s(sort.ids),
                 int32s(sort.positions),
                 int32s(sort.routes),
                 int32s(sort.sizes),
                 int32s(sort.cleared),
                 static_cast<int>(sort.ids.size[0]),
                 static_cast<int>(sort.sizes.size[0]),
                 plan.sorting_words,
                 static_cast<int>(sort.cleared.size[0]),
                 a.block.top_k};
  shape.shared_bytes = p.words * p.experts * sizeof(Chosen);
  shape.blocks.y = plan.sorting_clusters;
  launch(device, shape, sort_in_clusters_kernel, p);
  return true;
}

}  // namespace corex
