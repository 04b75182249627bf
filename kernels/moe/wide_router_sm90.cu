// router.h for many tokens. Each block of a cluster keeps an eighth of the router's columns in
// shared memory, and the cluster takes up to 64 tokens a turn. A warp normalises a token and deals
// it out by columns, a warpgroup multiplies, and the partial logits return to that warp.
#include "common/wgmma_sm90.cuh"
#include "linear/fp8_rounding.cuh"
#include "moe/clusters_sm90.cuh"
#include "moe/router.h"
#include "moe/warp_routing_sm80.cuh"
#include "norm/token_norm.cuh"

namespace corex {
namespace {

constexpr int kBlocks = kWideRouterBlocks, kTokenWarps = kWideRouterTokens / kBlocks;
constexpr int kThreads = kWarpgroup + kTokenWarps * kWarpSize;
constexpr int kPanelBytes = 128, kPanels = kWarpSize * sizeof(Words) / kPanelBytes;

struct Params {
  PackedRows x, router, shared_gate;
  TokenNorm norm;  // without a weight, x is the input
  uint2* rounded;
  float *rounded_scales, *weights, *gate;
  int32_t* ids;
  Row padding;
  int tokens, scored, top_k;  // `scored` counts all ranks' experts
  int warps;                  // of a block, that take tokens
  OwnExperts own;
  bool renormalize, reads_early;
};

struct Shared {
  char router[kPanels][kRouterExperts * kPanelBytes];
  char slices[kPanels][kWideRouterTokens * kPanelBytes];
  float4 parts[kTokenWarps][kBlocks][2 * kWarpSize];
  uint64_t has_slices, has_parts;
};
static_assert(sizeof(Shared) <= kWideRouterBytes);

#ifdef COREX_HAS_WGMMA

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int first_token(const Params& p) {
  return blockIdx.y * kBlocks * p.warps;
}
__device__ __forceinline__ int tokens_a_turn(const Params& p) {
  return gridDim.y * kBlocks * p.warps;
}

// Odd tokens' parts start in the other half of the banks.
__device__ __forceinline__ int place_of_part(int token, int four) { return four ^ token % 2 * 4; }

// The rows lie so that a thread's sums come in fours, and fours l and 32 + l are a lane's pack.
__device__ __forceinline__ void load_router(const Params& p, Shared& s) {
  const int pack = blockIdx.x * kWarpSize + lane();
#pragma unroll 4
  for (int row = threadIdx.x / kWarpSize; row < kRouterExperts; row += kWarpgroup / kWarpSize) {
    const int four = row / 16 * 4 + row % 8 / 2;
    const int expert = four % kWarpSize * kPack + four / kWarpSize * 4 + row / 8 % 2 * 2 + row % 2;
    copy_async(shared_address(s.router[lane() / 8]) + swizzled(row, lane() % 8),
               p.router.row(expert) + pack, expert < p.scored && pack < p.x.packs);
  }
  wait_for_copies();
  publish_to_async_units();
  sync_threads(1, kWarpgroup);
}

template <DType kType>
__device__ __forceinline__ void multiply(const Params& p, Shared& s) {
  constexpr int kHalf = kRouterExperts / 2;
  const SharedOperand slices(shared_address(s.slices)), router(shared_address(s.router));
  const int owner = threadIdx.x / kWarpSize * 2;
  int parity = 0;
  COREX_NO_UNROLL
  for (int first = first_token(p); first < p.tokens; first += tokens_a_turn(p), parity ^= 1) {
    if (threadIdx.x == 0)
      barrier_at(s.has_slices).arrive_expecting(sizeof(s.slices) / kTokenWarps * p.warps);
    barrier_at(s.has_slices).wait(parity);
    publish_to_async_units();
    const int token = kept(lane()) / 4;  // Or all the addresses below would stay in registers.
    float sums[2][kHalf / 2] = {};
    pin(sums[0]), pin(sums[1]);
    begin_products();
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      COREX_UNROLL
      for (int i = 0; i < kPanels * 4; ++i) {
        group_product<kType, kHalf>(
            sums[half], slices + (i / 4 * sizeof(s.slices[0]) + i % 4 * 32),
            router + (i / 4 * sizeof(s.router[0]) + half * kHalf * kPanelBytes + i % 4 * 32));
      }
      close_product_group();
    }
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      half == 0 ? wait_for_product_groups<1>() : wait_for_product_groups<0>();
      pin(sums[half]);
      COREX_UNROLL
      for (int i = 0; i < kHalf / 8; ++i) {
        const float* own = sums[half] + i / 2 * 8 + i % 2 * 2;
        const int four = half * kWarpSize + i / 2 * 4 + lane() % 4;
        if (token < p.warps)
          send(owner + i % 2, &s.parts[token][blockIdx.x][place_of_part(token, four)],
               {{to_bits(own[0]), to_bits(own[1]), to_bits(own[4]), to_bits(own[5])}}, s.has_parts);
      }
    }
  }
}

// A lane has a pack of each block's columns. Absent tokens are zeros.
template <DType kType>
class TokenWarp {
 public:
  __device__ TokenWarp(const Params& p, Shared& shared)
      : p_(p), s_(shared), warp_((threadIdx.x - kWarpgroup) / kWarpSize) {}

  // Once a token's parts are read, its places in all the blocks are free for the next.
  __device__ __forceinline__ void run() {
    if (warp_ >= p_.warps) return;
    int parity = 1;
    COREX_NO_UNROLL
    for (int first = first_token(p_);; first += tokens_a_turn(p_), parity ^= 1) {
      const int token = first + blockIdx.x * p_.warps + warp_, last = token - tokens_a_turn(p_);
      const bool has_turn = first < p_.tokens;
      Token input{};
      Pack logits;
      if (token < p_.tokens) input = normalized(token);
      if (last >= 0) logits = add_parts(parity);
      if (has_turn) share(input);
      if (token < p_.tokens) store(token, input);
      if (last >= 0 && last < p_.tokens) route(last, logits);
      if (!has_turn) return;
    }
  }

 private:
  using Token = RowPart<kType, kBlocks, kWarpSize>;

  __device__ __forceinline__ void fetch_row_to_l2(const PackedRows& rows, int token) const {
    if (lane() * 8 < rows.packs && token < p_.tokens) fetch_to_l2(rows.row(token) + lane() * 8);
  }

  // The squares add up in the portable kernel's order.
  __device__ __forceinline__ Token normalized(int token) const {
    const TokenNorm& norm = p_.norm;
    Token sum = p_.x.load<Token>(token);
    const Token residual = norm.residual.load<Token>(token), gains = norm.weight.load<Token>();
    if (norm.residual.data) sum.add(residual);
    fetch_row_to_l2(p_.x, token + tokens_a_turn(p_));
    fetch_row_to_l2(norm.residual, token + tokens_a_turn(p_));
    if (!norm.weight.data) return sum;
    norm.sum_out.store(token, sum);
    BlockDot squares;
    COREX_UNROLL
    for (int i = 0; i < kBlocks; ++i)
      squares.of_warp[i] = this_warp().sum(dot(sum.packs[i], sum.packs[i]));
    const float inverse = norm.inverse_of(squares);
    COREX_UNROLL
    for (int i = 0; i < kBlocks; ++i)
      sum.packs[i] = norm.scaled(sum.packs[i], inverse, gains.packs[i], kType);
    return sum;
  }

  __device__ __forceinline__ static float dot(const Words& a, const Words& b) {
    const Pack left = decode_pack(a, kType), right = decode_pack(b, kType);
    float sum = 0;
    COREX_UNROLL
    for (int j = 0; j < kPack; ++j) sum += left.at[j] * right.at[j];
    return sum;
  }

  __device__ __forceinline__ void share(const Token& input) const {
    if (threadIdx.x == kWarpgroup)
      barrier_at(s_.has_parts).arrive_expecting(sizeof(s_.parts[0]) * p_.warps);
    const char* to = s_.slices[lane() / 8] + swizzled(blockIdx.x * kTokenWarps + warp_, lane() % 8);
    COREX_UNROLL
    for (int i = 0; i < kBlocks; ++i) send(i, to, input.packs[i], s_.has_slices);
  }

  __device__ __forceinline__ void store(int token, const Token& input) const {
    const Token gate = p_.shared_gate.load<Token>();
    p_.norm.out.store(token, input);
    if (p_.rounded) {
      uint32_t top = 0;
      COREX_UNROLL
      for (int i = 0; i < 4 * kBlocks; ++i)
        top = larger_sizes<kType>(top, input.packs[i / 4].at[i % 4]);
      const float own = fmaxf(larger_size<kType>(top), kLeastFp8Range);
      const float range = from_bits(__reduce_max_sync(~0u, to_bits(own))),
                  factor = kLargestFp8 / range;
      if (lane() == 0) p_.rounded_scales[token] = range / kLargestFp8;
      COREX_UNROLL
      for (int i = 0; i < kBlocks; ++i) {
        if (const int pack = i * kWarpSize + lane(); pack < p_.x.packs)
          p_.rounded[int64_t{token} * p_.x.packs + pack] =
              pack_in_fp8<kType>(input.packs[i], factor);
      }
    }
    if (!p_.gate) return;
    float sum = 0;
    COREX_UNROLL
    for (int i = 0; i < kBlocks; ++i) sum += dot(input.packs[i], gate.packs[i]);
    sum = this_warp().sum(sum);
    if (lane() == 0) p_.gate[token] = sum;
  }

  __device__ __forceinline__ Pack add_parts(int parity) const {
    barrier_at(s_.has_parts).wait(parity);
    Pack logits{};
    COREX_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const float4 part = s_.parts[warp_][i / 2][place_of_part(warp_, i % 2 * kWarpSize + lane())];
      COREX_UNROLL
      for (int j = 0; j < 4; ++j) logits.at[i % 2 * 4 + j] += (&part.x)[j];
    }
    return logits;
  }

  __device__ __forceinline__ void route(int token, const Pack& logits) const {
    const bool is_padding = p_.padding.data && p_.padding.data[token * p_.padding.stride];
    const int64_t first = int64_t{token} * p_.top_k;
    route_in_warp(logits, p_.scored, p_.top_k, p_.renormalize, p_.own.unless(is_padding),
                  p_.ids + first, p_.weights + first);
  }

  const Params& p_;
  Shared& s_;
  const int warp_;
};

#endif

// A block waits for all that is sent to it, so none ends too soon for another.
template <DType kType>
__global__ void __launch_bounds__(kThreads, 1)
    wide_router_kernel(const __grid_constant__ Params p) {
#ifdef COREX_HAS_WGMMA
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    barrier_at(shared.has_slices).init(1);
    barrier_at(shared.has_parts).init(1);
  }
  meet_cluster();
  if (uniform(threadIdx.x / kWarpgroup) == 0) {
    if (!p.reads_early) wait_for_earlier_kernels();
    load_router(p, shared);
    multiply<kType>(p, shared);
  } else {
    if (threadIdx.x % 8 == 0) {
      const int pack = threadIdx.x - kWarpgroup;
      if (pack < p.norm.weight.packs) fetch_to_l2(p.norm.weight.row(0) + pack);
      if (pack < p.shared_gate.packs) fetch_to_l2(p.shared_gate.row(0) + pack);
    }
    wait_for_earlier_kernels();
    TokenWarp<kType>(p, shared).run();
  }
#endif
}

}  // namespace

bool route_many_tokens(const RouterArgs& a, const Cuda& device) {
  const FusedMoeArgs& block = a.block;
  const auto kernel = block.x.dtype == DType::bf16 ? wide_router_kernel<DType::bf16>
                                                   : wide_router_kernel<DType::f16>;
  Launch shape{dim3(kBlocks), kThreads, sizeof(Shared), true, kBlocks};
  const int most = resident_clusters(reinterpret_cast<const void*>(kernel), shape);
  if (most == 0) return false;
  // A turn lasts as long as its messages, so all turns and clusters get as few tokens as will do.
  const int64_t eighths = ceil_div(block.x.size[0], kBlocks);
  const int warps = ceil_div(eighths, most * ceil_div(eighths, most * kTokenWarps));
  const Params p{block.x,
                 block.router.values,
                 block.shared_gate.values,
                 TokenNorm::of(block.norm.args(block.x, a.normed_is_read ? a.normed : View{})),
                 reinterpret_cast<uint2*>(a.rounded.values.data),
                 reinterpret_cast<float*>(a.rounded.scales.data),
                 reinterpret_cast<float*>(a.routing.weights.data),
                 reinterpret_cast<float*>(a.gate.data),
                 int32s(a.sort.ids),
                 block.padding.row(),
                 static_cast<int>(block.x.size[0]),
                 static_cast<int>(block.router.rows()),
                 static_cast<int>(block.top_k),
                 warps,
                 a.routing.own,
                 block.renormalize,
                 block.static_weights};
  shape.blocks.y = smaller<int64_t>(ceil_div(eighths, warps), most);
  launch(device, shape, kernel, p);
  return true;
}

}  // namespace corex
