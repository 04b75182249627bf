// router.h in clusters. A block keeps its slice of the router in registers, from before the wait.
// Tokens, partial logits and ids travel between the blocks' shared memories.
#include "common/mma_sm80.cuh"
#include "common/prefetch.cuh"
#include "moe/block_routing_sm80.cuh"
#include "moe/clusters_sm90.cuh"
#include "moe/router.h"
#include "norm/token_norm.cuh"

namespace corex {
namespace {

constexpr int kThreads = kRouterExperts;

struct Params {
  PackedRows x, router, shared_gate;
  TokenNorm norm;  // without a weight, x is the input
  float *weights, *gate;
  int32_t *ids, *positions, *routes, *sizes, *cleared;
  Row padding;
  int tokens, scored, experts, top_k, cleared_count;  // `scored` counts all ranks' experts
  OwnExperts own;
  bool sorts, renormalize, reads_early;
  int routing_clusters;  // later ones only fetch
  Upcoming shared;
};

#if __CUDA_ARCH__ >= 900

constexpr int kWarps = kThreads / kWarpSize, kQuadLanes = 4, kRowsOfLane = 4;
constexpr int kSlicePacks = kThreads / kRouterBlocks;  // for each pack of a thread
static_assert(kRouterBlocks * kRouterSlots == kThreads && 2 * kWarps == kRouterSlots);

template <int kPacks>
struct alignas(16) Shared {
  // Neighbouring tokens start in opposite halves of the banks.
  Words slices[kRouterBlocks][kPacks * kSlicePacks + 4];
  float parts[kRouterBlocks][kRouterExperts];
  // A route's key is its expert's id, which may be -1, times the blocks, plus its token's block.
  int32_t own_keys[kRouterSlots], keys[kRouterBlocks * kRouterSlots];
  BlockRouting<kRouterExperts, kRouterSlots> routing;
  BlockDot squares, gate;
  uint64_t has_slices, has_parts, has_keys;
};

// A block waits for all that is sent to it, so none ends too soon for another.
template <DType kType, int kPacks>
class RouterBlock {
 public:
  __device__ RouterBlock(const Params& p, Shared<kPacks>& shared)
      : p_(p),
        s_(shared),
        token_(blockIdx.y * kRouterBlocks + blockIdx.x),
        tokens_(smaller<int>(p.tokens - blockIdx.y * kRouterBlocks, kRouterBlocks)) {}

  __device__ void run() {
    if (!p_.reads_early) wait_for_earlier_kernels();
    expect_messages();
    load_weights();
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    wait_for_earlier_kernels();
    if (has_token()) share_token();
    if (p_.sorts) clear_counters();
    trim_weights();
    barrier_at(s_.has_slices).wait(0);
    multiply();
    if (has_token()) route();
    if (p_.sorts) sort();
  }

 private:
  static constexpr int kSteps = kPacks * kSlicePacks / kQuadLanes;
  using Part = RowPart<kType, kPacks, kThreads>;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ bool has_token() const { return blockIdx.x < tokens_; }

  // A lane takes whole packs, of tokens too: a sum does not care which element is which.
  __device__ static int pack_of(int step) {
    const int at = step * kQuadLanes;
    return at / kSlicePacks * kThreads + blockIdx.x * kSlicePacks + at % kSlicePacks +
           lane() % kQuadLanes;
  }

  __device__ void expect_messages() const {
    if (threadIdx.x == 0) {
      const auto expect = [](const uint64_t& word, int bytes) {
        barrier_at(word).init(1);
        barrier_at(word).arrive_expecting(bytes);
      };
      expect(s_.has_slices, tokens_ * kPacks * kSlicePacks * sizeof(Words));
      expect(s_.has_parts, sizeof(s_.parts));
      expect(s_.has_keys, tokens_ * sizeof(s_.own_keys));
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    if (threadIdx.x >= tokens_ * kRouterSlots) s_.keys[threadIdx.x] = -1;
    if (threadIdx.x < kRouterSlots) s_.own_keys[threadIdx.x] = -1;
    s_.routing.clear();
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }

  __device__ void load_weights() {
    gains_ = p_.norm.weight.load<Part>();
    gate_ = p_.shared_gate.load<Part>();
    COREX_UNROLL
    for (int i = 0; i < kRowsOfLane; ++i) {
      const int expert = threadIdx.x / kQuadLanes * kRowsOfLane + i;
      const Words* row = p_.router.row(smaller(expert, p_.scored - 1));
      COREX_UNROLL
      for (int step = 0; step < kSteps; ++step)
        router_[i][step] = row[smaller(pack_of(step), p_.x.packs - 1)];
    }
  }

  // Zeros past the rows' ends. Copying once also puts the weights in the products' order of
  // registers, which ptxas would otherwise do for each octet.
  __device__ void trim_weights() {
    COREX_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t mask = pack_of(step) < p_.x.packs ? ~0u : 0;
      COREX_UNROLL
      for (int i = 0; i < 4 * kRowsOfLane; ++i)
        asm volatile("and.b32 %0, %0, %1;" : "+r"(router_[i / 4][step].at[i % 4]) : "r"(mask));
    }
  }

  __device__ void share_token() {
    const TokenNorm& norm = p_.norm;
    Part sum = p_.x.load<Part>(token_);
    const Part residual = norm.residual.load<Part>(token_);
    padding_ = p_.padding.data ? p_.padding.data[token_ * p_.padding.stride] : 0;
    if (norm.residual.data) sum.add(residual);
    s_.squares.gather(sum, sum);
    __syncthreads();
    const float inverse = norm.inverse_of(s_.squares);
    COREX_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      Words& input = input_.packs[i] = sum.packs[i];
      if (norm.weight.data) input = norm.scaled(input, inverse, gains_.packs[i], kType);
      const Words* to = &s_.slices[blockIdx.x][i * kSlicePacks + threadIdx.x % kSlicePacks];
      send(threadIdx.x / kSlicePacks, to, input, s_.has_slices);
    }
    norm.sum_out.store(token_, sum);
    norm.out.store(token_, input_);
  }

  // The slices of absent tokens hold anything, and their sums go nowhere.
  __device__ void multiply() const {
    constexpr int kOctets = kRouterBlocks / 8;
    float sums[kOctets][kRowsOfLane / 2][4] = {};
    COREX_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      COREX_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) {
        const Words x =
            s_.slices[octet * 8 + lane() / kQuadLanes][step * kQuadLanes + lane() % kQuadLanes];
        COREX_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int pair = i % 2, at = i / 2 * 2;
          const Words &top = router_[2 * pair][step], &bottom = router_[2 * pair + 1][step];
          warp_product<kType>(sums[octet][pair],
                              {top.at[at], bottom.at[at], top.at[at + 1], bottom.at[at + 1]},
                              x.at[at], x.at[at + 1]);
        }
      }
    }
    const float* to = &s_.parts[blockIdx.x][threadIdx.x / kQuadLanes * kRowsOfLane];
    COREX_UNROLL
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int odd = i % 2, owner = i / 2 * 8 + lane() % kQuadLanes * 2 + odd;
      const auto& [low, high] = sums[i / 2];
      const Words words{
          {to_bits(low[odd]), to_bits(low[odd + 2]), to_bits(high[odd]), to_bits(high[odd + 2])}};
      if (owner < tokens_) send(owner, to, words, s_.has_parts);
    }
  }

  __device__ void clear_counters() const {
    COREX_NO_UNROLL
    for (int i = blockIdx.x * kThreads + threadIdx.x; i < p_.cleared_count;
         i += kRouterBlocks * kThreads) {
      p_.cleared[i] = 0;
    }
  }

  __device__ float add_parts() const {
    float sums[4];
    COREX_UNROLL
    for (int i = 0; i < kRouterBlocks; ++i) {
      const float part = s_.parts[i][threadIdx.x];
      sums[i % 4] = i < 4 ? part : sums[i % 4] + part;
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // Padding has no candidates, and so keeps its keys of -1.
  __device__ void route() const {
    const bool is_expert = threadIdx.x < p_.scored;
    s_.gate.gather(input_, gate_);  // while the parts travel
    barrier_at(s_.has_parts).wait(0);
    const float logit = s_.routing.compare(add_parts(), is_expert);
    __syncthreads();
    s_.routing.select(logit, is_expert && !padding_, p_.top_k, p_.renormalize);
    __syncthreads();
    if (threadIdx.x == kWarpSize && p_.gate) p_.gate[token_] = s_.gate.total();
    if (warp() > 0) return;
    s_.routing.rank(p_.top_k, [&](int slot, int expert) {
      s_.own_keys[slot] = p_.own.id_of(expert) * kRouterBlocks + blockIdx.x;
    });
    COREX_UNROLL
    for (int i = 0; i < 2 && p_.sorts; ++i) {
      const int slot = (i * 2 + lane() % 2) * 4;
      send(lane() / 2, &s_.keys[blockIdx.x * kRouterSlots + slot],
           *reinterpret_cast<const Words*>(s_.own_keys + slot), s_.has_keys);
    }
    if (lane() >= p_.top_k) return;
    const int route = token_ * p_.top_k + lane(), key = s_.own_keys[lane()];
    p_.ids[route] = key < 0 ? -1 : key / kRouterBlocks;
    p_.weights[route] = s_.routing.weight(lane(), p_.renormalize);
  }

  // A route's position is the count of lower keys. Each warp holds all the keys, and counts for
  // two slots of the block's token and for two experts, in a byte each: no key is below itself.
  __device__ void sort() const {
    const int expert = (blockIdx.x * kWarps + warp()) * 2;
    barrier_at(s_.has_keys).wait(0);
    __syncwarp();
    const int32_t* const own = &s_.keys[blockIdx.x * kRouterSlots + 2 * warp()];
    const uint32_t first = own[0], second = own[1];
    uint32_t counts = 0;
    COREX_UNROLL
    for (int i = 0; i < kThreads / kWarpSize; ++i) {
      const uint32_t key = s_.keys[i / 4 * 4 * kWarpSize + lane() * 4 + i % 4];
      const uint32_t past = key / kRouterBlocks - expert;
      counts += (past < 2 ? 1 << 8 * past : 0) | (key < first) << 16 | (key < second) << 24;
    }
    const int count = __reduce_add_sync(~0u, counts) >> lane() % 4 * 8 & 0xff;
    const int half = lane() % 2, slot = 2 * warp() + half, route = token_ * p_.top_k + slot;
    if (lane() < 2 && expert + half < p_.experts) p_.sizes[expert + half] = count;
    if (lane() / 2 != 1 || slot >= p_.top_k || !has_token()) return;
    const bool is_routed = own[half] >= 0;
    p_.positions[route] = is_routed ? count : -1;
    if (is_routed) p_.routes[count] = route;
  }

  const Params& p_;
  Shared<kPacks>& s_;
  const int token_, tokens_;  // the block's, and how many the cluster has
  Words router_[kRowsOfLane][kSteps];
  Part gains_, gate_, input_;
  uint32_t padding_;
};

#endif

template <DType kType, int kPacks>
__global__ void __launch_bounds__(kThreads, kPacks == 1 ? 2 : 1)
    router_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 900
  __shared__ Shared<kPacks> shared;
  let_next_kernel_start();
  const int spare = blockIdx.y - p.routing_clusters;
  if (spare < 0) return RouterBlock<kType, kPacks>(p, shared).run();
  wait_for_earlier_kernels();
  if (threadIdx.x < kWarpSize)
    p.shared.fetch(spare * kRouterBlocks + blockIdx.x,
                   (gridDim.y - p.routing_clusters) * kRouterBlocks);
#endif
}

template <DType kType>
auto kernel_for(int packs) {
  return packs == 1 ? router_kernel<kType, 1> : router_kernel<kType, kMostRouterPacks>;
}

// Clusters of over eight blocks are not promised to fit.
bool has_room_for_cluster(const void* kernel) {
  return asked_once(kernel, [&](int) {
    prefer_shared_memory(kernel, 0);
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
               "allowing large clusters");
    const cudaLaunchConfig_t config{dim3(kRouterBlocks), dim3(kThreads)};
    int blocks;
    check_cuda(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config), "sizing a cluster");
    return blocks >= kRouterBlocks;
  });
}

}  // namespace

Reached route_in_clusters(const RouterArgs& a, const RouterPlan& plan, const Cuda& device) {
  if (plan.by_clusters == Reached::input) return Reached::input;
  const FusedMoeArgs& block = a.block;
  const auto kernel = block.x.dtype == DType::bf16 ? kernel_for<DType::bf16>(plan.packs)
                                                   : kernel_for<DType::f16>(plan.packs);
  if (!has_room_for_cluster(reinterpret_cast<const void*>(kernel))) return Reached::input;
  const Params p{block.x,
                 block.router.values,
                 block.shared_gate.values,
                 TokenNorm::of(block.norm.args(block.x, a.normed)),
                 reinterpret_cast<float*>(a.routing.weights.data),
                 reinterpret_cast<float*>(a.gate.data),
                 int32s(a.sort.ids),
                 int32s(a.sort.positions),
                 int32s(a.sort.routes),
                 int32s(a.sort.sizes),
                 int32s(a.sort.cleared),
                 block.padding.row(),
                 static_cast<int>(block.x.size[0]),
                 static_cast<int>(block.router.rows()),
                 static_cast<int>(a.sort.sizes.size[0]),
                 static_cast<int>(block.top_k),
                 static_cast<int>(a.sort.cleared.size[0]),
                 a.routing.own,
                 plan.by_clusters == Reached::sorted,
                 block.renormalize,
                 block.static_weights,
                 static_cast<int>(ceil_div(block.x.size[0], kRouterBlocks)),
                 Upcoming::first_rows(a.sort.upcoming)};
  const dim3 blocks(kRouterBlocks, p.routing_clusters + plan.fetching_clusters);
  launch(device, {blocks, kThreads, 0, true, kRouterBlocks}, kernel, p);
  return plan.by_clusters;
}

}  // namespace corex
