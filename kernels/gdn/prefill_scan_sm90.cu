// Hopper's serial pass. A pair of blocks takes one value head through a sequence, 64 rows of its
// state each. A block's warpgroups have a job each, and meet once a chunk.
#include "gdn/scan_norm_sm90.cuh"
#include "gdn/scan_state_sm90.cuh"

namespace corex::warpgroups {
namespace {

enum Job { kServe, kNormalize, kConvolve, kAdvance };

constexpr int kSequenceGroups = 4;
// What a multiprocessor does of the parallel pass while the scan takes one chunk.
constexpr double kTasksInChunk = 0.25;

#ifdef COREX_HAS_WGMMA

// The values' convolution happens here, so that they cross memory once.
__device__ __forceinline__ void convolve(const Args& a, const Work& work, ScanMemory& shared) {
  constexpr int kAcross = kRows / kConvChannels, kTokens = kChunk * kAcross / kWarpgroup;
  const PrefillArgs& p = a.prefill;
  const int channel = threadIdx.x % kAcross * kConvChannels;
  const int token = threadIdx.x % kWarpgroup / kAcross * kTokens;
  const auto window = window_over<kType, kTokens>(p, p.value, 2 * p.key.size[1], own_head(),
                                                  own_half() * kRows + channel);
  auto next = window.load(work.sequence, work.first_token(0) + token);
  COREX_NO_UNROLL
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const auto inputs = next;
    next = window.load_later(work.sequence, work.first_token(chunk + 1) + token);
    char* own = shared.values[chunk & 1] + token * 128 + channel % kPack * 2;
    window.apply_quickly(inputs, [&](int t, uint2 results) {
      *reinterpret_cast<uint2*>(own + swizzled(t, channel / kPack)) = results;
    });
    work.meet(chunk);
  }
  work.meet(work.chunks);
}

// The sequence's and its checkpoint's, after a swap: both blocks have then read the counts.
__device__ __forceinline__ void empty_rings(const Args& a, const Sequence& sequence) {
  const Sequences& sequences = a.prefill.sequences;
  const int64_t slot = own_half() ? sequence.checkpoint_slot : sequence.slot;
  if (sequences.is_padding(slot) || slot >= sequences.pool_size) return;
  for (int token = threadIdx.x % kWarpgroup; token < a.unsettled.counts.size[2];
       token += kWarpgroup) {
    a.unsettled.count(slot, own_head(), token) = 0;
  }
}

// Fills the stages as their chunks get ready, and brings the values and gates as far as L2.
__device__ __forceinline__ void copy(const Args& a, const Work& work, ScanMemory& shared,
                                     Cursor& cursor) {
  const PrefillArgs& p = a.prefill;
  const int key_heads = p.key.size[1], heads = p.value.size[1];
  const int first_task = work.place * key_heads + own_head() / p.heads_per_key;
  int ready = 0;
  COREX_NO_UNROLL
  for (int chunk = 0; chunk < work.chunks + kStages; ++chunk) {
    if (chunk == kStages) work.meet(0);
    if (chunk >= kStages) work.meet(chunk - kStages + 1);
    if (chunk >= work.chunks) continue;
    COREX_FOR(i, kChunk / kLanes) {
      const int64_t token = work.first_token(chunk + 1) + i * kLanes + lane_index();
      if (token >= work.sequence.end) continue;
      fetch_to_l2(head_at<Words>(p.value, token, own_head()) + own_half() * kRows / kPack);
      fetch_to_l2(head_at<Words>(a.gate, token, own_head()) + own_half() * kRows / kPack);
    }
    while (ready <= chunk) {
      const int own = smaller(ready + lane_index(), work.chunks - 1);
      uint32_t flag;
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                   : "=r"(flag)
                   : "l"(a.flags + first_task + own * key_heads)
                   : "memory");
      ready += __clz(__brev(__ballot_sync(~0u, !flag)));
      if (ready > chunk) asm volatile("fence.proxy.async.global;" ::: "memory");
    }
    if (is_elected()) {
      Stage& stage = shared.stages[cursor.index];
      const Barrier filled = cursor.filled(shared);
      const HeadChunk& own = a.head_chunks[int64_t{work.place + chunk} * heads + own_head()];
      const uint64_t policy = cache_policy(false);
      const auto start = [&](void* to, const void* from, int bytes) {
        copy_bytes(shared_address(to), static_cast<const char*>(from), bytes, filled, policy);
      };
      filled.arrive_expecting(sizeof(KeyPanels) + sizeof(HeadChunk));
      start(&stage.panels, a.key_panels + first_task + chunk * key_heads, sizeof(KeyPanels));
      start(&stage.factors, &own.factors, sizeof(ChunkFactors));
      COREX_FOR(i, kTriangles) COREX_FOR(j, kChunkTiles) {
        start(&stage.triangles[i][j][j], &own.triangles[i][first_of_column(j)],
              (kChunkTiles - j) * sizeof(PlainTile));
      }
    }
    __syncwarp();
    cursor.step();
  }
}

// The first meeting comes after every read of the old inputs. A key head's fall to its first pair.
__device__ __forceinline__ void remember(const Args& a, const Work& work) {
  const PrefillArgs& p = a.prefill;
  const int key_heads = p.key.size[1], key_head = own_head() / p.heads_per_key;
  const int of_values = (2 * key_heads + own_head()) * kHeadSize + own_half() * kRows;
  const int of_others = (own_half() * key_heads + key_head) * kHeadSize;
  const int count = kRows + (own_head() % p.heads_per_key == 0 ? kHeadSize : 0);
  work.meet(0);
  COREX_NO_UNROLL
  for (int i = threadIdx.x % kWarpgroup - kLanes; i < count; i += kChoreThreads) {
    remember_inputs(a.conv, work.sequence, i < kRows ? of_values + i : of_others + i - kRows);
  }
  __syncwarp();
}

// The outputs of the tokens that no live sequence has. A lane looks at a token.
__device__ __forceinline__ void fill_idle_tokens(const Args& a) {
  const Sequences& sequences = a.prefill.sequences;
  const int tokens = sequences.tokens, pieces = a.out.size[1] * kHeadPieces;
  const int blocks = gridDim.x * gridDim.y, block = blockIdx.y * gridDim.x + blockIdx.x;
  COREX_NO_UNROLL
  for (int64_t base = block; base < tokens; base += blocks * kChoreThreads) {
    const int64_t own = base + (threadIdx.x % kWarpgroup - kLanes) * blocks;
    const Sequence sequence = sequences.holding(own);
    const uint32_t own_filler = encode_pair(sequence.filler, sequence.filler, kType);
    uint32_t idle = __ballot_sync(~0u, own < tokens && !sequence.is_live);
    for (; idle; idle &= idle - 1) {
      const int lane = __ffs(idle) - 1;
      const uint32_t filler = __shfl_sync(~0u, own_filler, lane);
      uint4* row = head_at<uint4>(a.out, own + (lane - lane_index()) * blocks, 0);
      for (int i = lane_index(); i < pieces; i += kLanes) row[i] = {filler, filler, filler, filler};
    }
  }
}

#endif

// All before the parallel pass has ended when this starts, and that pass is waited for by its
// flags.
__global__ void __launch_bounds__(kThreads, 1) group_scan_kernel(const __grid_constant__ Args a) {
#ifdef COREX_HAS_WGMMA
  ScanMemory& shared = aligned_shared<ScanMemory>();
  let_next_kernel_start();
  const int warp = uniform(threadIdx.x / kLanes), job = warp / kGroupWarps;
  if (threadIdx.x < kStages) Barrier{shared_address(shared.filled + threadIdx.x)}.init(1);
  if (threadIdx.x < 2 * kGroupWarps) {
    Barrier{shared_address(&shared.squares_landed[threadIdx.x % 2][threadIdx.x / 2])}.init(
        kTile / kLaneTokens);
  }
  if (warp / kChunkTiles > warp % kChunkTiles) {
    COREX_FOR(i, kStages) COREX_FOR(t, kTriangles) {
      shared.stages[i].triangles[t][warp / kChunkTiles][warp % kChunkTiles].store({});
    }
  }
  publish_to_async_units();
  meet_cluster();

  if (job == kAdvance) {
    raise_registers_to<232>();
    Cursor cursor;
    for_each_work(a,
                  [&](const Work& work) { advance(a, work, shared, warp % kGroupWarps, cursor); });
  } else if (job == kConvolve) {
    lower_registers_to<104>();
    for_each_work(a, [&](const Work& work) { convolve(a, work, shared); });
  } else if (job == kNormalize) {
    lower_registers_to<104>();
    int swaps = 0;
    for_each_work(a, [&](const Work& work) {
      normalize(a, work, shared, warp % kGroupWarps, swaps);
      if (a.unsettled) empty_rings(a, work.sequence);
    });
  } else {
    lower_registers_to<72>();
    if (warp % kGroupWarps == 0) {
      Cursor cursor;
      for_each_work(a, [&](const Work& work) { copy(a, work, shared, cursor); });
    } else {
      for_each_work(a, [&](const Work& work) { remember(a, work); });
      fill_idle_tokens(a);
    }
  }
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  wait_for_earlier_kernels();
#endif
}

}  // namespace
}  // namespace corex::warpgroups

namespace corex {

void prefill_in_warpgroups(const PrefillLayer& layer, const Cuda& device) {
  using namespace warpgroups;
  const PrefillArgs& p = layer.prefill;
  const int64_t tasks = p.places() * p.key.size[1], chunks = p.places() * p.value.size[1];
  const int64_t bytes = tasks * (sizeof(KeyPanels) + sizeof(uint32_t)) + chunks * sizeof(HeadChunk);
  Args a{layer};
  a.key_panels = reinterpret_cast<KeyPanels*>(device.host.scratch(DType::f32, {bytes / 4}).data);
  a.head_chunks = reinterpret_cast<HeadChunk*>(a.key_panels + tasks);
  a.flags = reinterpret_cast<uint32_t*>(a.head_chunks + chunks);

  // The parallel pass keeps the multiprocessors that the scan leaves. What those could not do in
  // the scan's time, all do before it.
  const dim3 blocks(kPair * p.value.size[1], smaller<int64_t>(p.sequences.count, kSequenceGroups));
  const int all = larger(device.chip.multiprocessors / kPair, 1) * kPair;
  const int64_t most = ceil_div(tasks, kPair) * kPair;
  a.staying = smaller(larger<int64_t>(all - int64_t{blocks.x} * blocks.y, 0), most);
  const int64_t beside = kTasksInChunk * a.staying * p.places() / blocks.y;
  a.head_start = larger<int64_t>(tasks - beside, 0);
  // A part of a round would hold the scan up as long as a whole one.
  if (a.staying && a.head_start < all) a.head_start = 0;
  prepare(a, a.head_start ? smaller<int64_t>(all, most) : a.staying, device);
  constexpr int kBytes = sizeof(ScanMemory) + kOperandAlignment;
  prefer_shared_memory(reinterpret_cast<const void*>(group_scan_kernel), kBytes);
  launch(device, {blocks, kThreads, kBytes, true, kPair}, group_scan_kernel, a);
}

}  // namespace corex
