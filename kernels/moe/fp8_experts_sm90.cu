// fp8_experts.h. A block stays on its multiprocessor and goes through jobs: one warp deals them
// out, and each slab of x has a warp to gather it and a warpgroup to multiply it.
#include "moe/fp8_experts_dealer_sm90.cuh"
#include "moe/fp8_experts_products_sm90.cuh"
#include "moe/fused_moe.h"

namespace corex {
namespace {

using namespace fp8_experts;

constexpr int kThreads = (kSlabs + 1) * kWarpgroup;

#ifdef COREX_HAS_WGMMA

constexpr int kNotice = 6;  // how many stages before a job's end the next is drawn
constexpr int kPieces = kTile / sizeof(Words);

#ifdef COREX_RACECHECK
constexpr bool kSharesRegisters = false;  // That leaves room for the tool's own code.
#else
constexpr bool kSharesRegisters = true;
#endif

// Zeros for a negative offset. The tensor cores spend less power on those than on stale rows.
__device__ __forceinline__ void copy_or_zero(uint32_t to, const char* x, int offset) {
  asm volatile(
      "{ .reg .pred none; setp.lt.s32 none, %2, 0;"
      "cp.async.cg.shared.global [%0], [%1], 16, none; }" ::"r"(to),
      "l"(x + static_cast<uint32_t>(offset)), "r"(offset)
      : "memory");
}

__device__ __forceinline__ void gather_step(Shared& s, const Job& job, int slab, const char* x,
                                            Turn<kSlabStages>& turn) {
  constexpr int kOwn = kSlabRows * kPieces / kWarpSize;
  const int first = lane() / kPieces * kOwn;
  const uint32_t to = shared_address(s.slabs[slab][turn.at()]) + swizzled(first, lane() % kPieces);
  const int4* const sources = reinterpret_cast<const int4*>(job.sources + slab * kSlabRows + first);
  turn.wait_until_empty();
  COREX_UNROLL
  for (int i = 0; i < kOwn; i += 4) {
    const int4 four = sources[i / 4];
    COREX_UNROLL
    for (int j = i; j < i + 4; ++j) {
      copy_or_zero((to ^ j % 8 * 16) + j * kTile, x, (&four.x)[j % 4]);
    }
  }
  turn.full().arrive_after_copies();
  turn.advance();
}

class WeightFetch {
 public:
  __device__ WeightFetch(const Operands& of, const Job& job)
      : of_(of),
        policy_(cache_policy(uniform(job.is_whole_group))),
        group_(uniform(job.group)),
        across_(uniform(job.is_down() ? kStep : 0)),
        below_(uniform(job.is_down() ? 0 : of.tiles * kTile)),
        end_(of.steps * kStep),
        row_(uniform(job.first_tile) * kTile) {}

  __device__ __forceinline__ void stage(Shared& s, Turn<kWeightStages>& turn) {
    const uint32_t to = shared_address(s.weights[turn.at()]);
    turn.wait_until_empty();
    if (is_elected()) {
      turn.full().arrive_expecting(2 * kBoxBytes);
      copy_box(to, of_.map, at_, row_, group_, turn.full(), policy_, false);
      copy_box(to + kBoxBytes, of_.map, at_ + across_, row_ + below_, group_, turn.full(), policy_,
               false);
    }
    turn.advance();
    if ((at_ += kStep + across_) >= end_) at_ = 0, row_ += kTile;
  }

 private:
  static constexpr int kStep = kTile / 2;  // in the map's elements
  const Operands& of_;
  const uint64_t policy_;
  const int group_, across_, below_, end_;  // the second box is across or below
  int row_, at_ = 0;
};

// The last slab is the least often used, so its warp also fetches the weights.
__device__ __forceinline__ void fetch(const Params& p, Shared& s, int slab) {
  Turn weights(s.of_weights);
  Turn rows(s.of_slabs[slab]);
  for (Turn turn(s.of_jobs);; turn.release()) {
    turn.wait_until_full();
    const Job& job = s.jobs[turn.at()];
    int left = uniform(job.stages);
    if (left == 0) break;
    const Operands& of = p.operands[uniform(job.product)];
    const int notice = smaller(left, kNotice);
    const int steps_of_stage = 1 + uniform(job.is_down());
    int steps = uniform(job.rows) > slab * kSlabRows ? of.steps : 0;
    const char* x = of.x + lane() % kPieces * sizeof(Words);
    WeightFetch boxes(of, job);
    COREX_NO_UNROLL
    for (; left > 0; --left) {
      if (slab == kSlabs - 1) {
        if (left == notice && is_elected()) barrier_at(s.wants_job).arrive();
        boxes.stage(s, weights);
      }
      COREX_NO_UNROLL
      for (int i = smaller(steps, steps_of_stage); i > 0; --i, --steps, x += kTile)
        gather_step(s, job, slab, kept(x), rows);
    }
  }
  wait_for_copies();
}

#endif

__global__ void __launch_bounds__(kThreads, 1)
    fp8_experts_kernel(const __grid_constant__ Params p) {
#ifdef COREX_HAS_WGMMA
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const gemm::Tiles groups(p.tiling, reinterpret_cast<int2*>(memory + kSharedBytes));
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x == kWarpSize) init_barriers(shared);
  if (warp == 2 && lane() < gemm::kProducts && p.operands[lane()].steps)
    prefetch_map(p.operands[lane()].map);
  __syncthreads();
  // The first turn is a rehearsal, which brings the code to its cache.
  COREX_NO_UNROLL
  for (int left = 2; left > 0; --left) {
    if (left == 1) wait_for_earlier_kernels(), let_next_kernel_start();
    if (warp == 0) groups.make_table(left > 1);
  }
  if (warp <= kSlabs) {
    if (kSharesRegisters) lower_registers_to<32>();
    warp == 0 ? Dealer(p, shared).run(groups) : fetch(p, shared, warp - 1);
  } else {
    if (kSharesRegisters) raise_registers_to<160>();
    Multiplier(p, shared, warp / 4 - 1).run();
  }
#endif
}

Operands operands_of(const Weight& stack, const View& x, bool is_gated) {
  const View& w = stack.values;
  if (!w) return {};
  return {tensor_map(w.data, {{w.size[2] / 2, 0, kTile / 2},
                              {w.size[1], w.stride_bytes(1), kTile},
                              {w.size[0], w.stride_bytes(0), 1}}),
          reinterpret_cast<const float*>(stack.scales.data), x.data,
          static_cast<int>(w.size[2] / kTile), static_cast<int>(w.size[1] / kTile >> is_gated)};
}

}  // namespace

CodedRows run_fp8_experts(const Fp8ExpertsArgs& a, const Fp8ExpertsPlan& plan, const Cuda& device) {
  const FusedMoeArgs& b = a.block;
  const gemm::Tiling& tiling = plan.tiling;
  Host& host = device.host;
  const int64_t rows = tiling.rows + tiling.plain_rows, hidden = b.x.size[1];
  const CodedRows out{
      host.scratch(DType::u8, {rows, hidden}),
      host.scratch(DType::bf16, {ceil_div(hidden, kScaleTiles * kTile), rows, kRowScales})};
  const auto down = [&](const Weight& w2, int64_t count) {
    return operands_of(w2, w2 ? host.scratch(DType::e4m3, {count, w2.columns()}) : View{}, false);
  };
  const Params p{
      plan,
      {operands_of(b.w13, a.x.values, true), operands_of(b.shared_w13.as_stack(), a.x.values, true),
       down(b.w2, tiling.rows), down(b.shared_w2.as_stack(), tiling.plain_rows)},
      reinterpret_cast<const float*>(a.x.scales.data),
      reinterpret_cast<float*>(host.scratch(DType::f32, {rows, kMostDownSteps}).data),
      reinterpret_cast<const int32_t*>(a.routes.data),
      reinterpret_cast<uint32_t*>(a.counters.data),
      out.codes.data,
      reinterpret_cast<uint16_t*>(out.scales.data),
      static_cast<uint32_t>(b.top_k),
      static_cast<uint32_t>(rows)};
  prefer_shared_memory(reinterpret_cast<const void*>(fp8_experts_kernel),
                       device.chip.shared_bytes_per_block);
  const size_t shared_bytes = kSharedBytes + tiling.table_bytes();
  launch(device, {dim3(plan.blocks), kThreads, shared_bytes, true}, fp8_experts_kernel, p);
  return out;
}

}  // namespace corex
