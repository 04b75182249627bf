// Hopper's parallel pass: all that a chunk needs which does not depend on the state. A warpgroup
// takes one chunk of one key head after another. A block fills its multiprocessor, so that the scan
// has the others to itself.
#include "gdn/prefill_solve_sm90.cuh"

namespace corex::warpgroups {
namespace {

struct alignas(kOperandAlignment) GroupMemory {
  KeyPanels panels;
  Overlaps overlaps;
  Gates gates[kGroupWarps];
};

using Shared = GroupMemory[kGroups];

#ifdef COREX_HAS_WGMMA

struct Group {
  GroupMemory& memory;
  int index, warp;
  bool has_begun = false;

  __device__ void meet() const { sync_threads(1 + index, kWarpgroup); }

  // The groups begin one after another, so that the scan has its first chunks soon.
  template <typename Work>
  __device__ void in_turn(const Work& work) {
    if (!has_begun && index > 0) sync_threads(kGroups + index, 2 * kWarpgroup);
    work();
    if (!has_begun && index + 1 < kGroups) {
      asm volatile("bar.arrive %0, %1;" ::"r"(kGroups + index + 1), "n"(2 * kWarpgroup) : "memory");
    }
    has_begun = true;
  }
};

// Brings a chunk's queries and keys as far as L2.
__device__ __forceinline__ void fetch_inputs(const PrefillArgs& a, const Group& group,
                                             int64_t first, int64_t end, int key_head) {
  const int64_t token = first + group.warp % 2 * kLanes + lane_index();
  if (token >= end) return;
  const Words* head =
      head_at<Words>(a.query, token, (group.warp < 2 ? a.key.size[1] : 0) + key_head);
  fetch_to_l2(head), fetch_to_l2(head + kHeadPieces / 2);
}

// A warp takes half the tokens of the keys or of the queries. Unrolled, this kernel would outgrow
// the instruction cache.
__device__ __forceinline__ void convolve(const PrefillArgs& a, Group& group,
                                         const Sequence& sequence, int64_t first, int key_head) {
  constexpr int kTokens = 8, kOwn = kChunk / 2;
  const bool has_keys = group.warp < 2;
  const int channel = lane_index() * kConvChannels, row = group.warp % 2 * kOwn;
  // The keys follow the queries in qkv.
  const int head = (has_keys ? a.key.size[1] : 0) + key_head;
  const auto window = window_over<kType, kTokens>(a, a.query, 0, head, channel);
  auto next = window.load(sequence, first + row);
  KeyPanels& panels = group.memory.panels;
  char* own =
      (has_keys ? panels.keys : panels.queries)[channel / kPanelChannels] + channel % kPack * 2;
  group.in_turn([&] {
    COREX_NO_UNROLL
    for (int token = row; token < row + kOwn; token += kTokens) {
      const auto inputs = next;
      if (token + kTokens < row + kOwn) next = window.load_later(sequence, first + token + kTokens);
      window.apply_quickly(inputs, [&](int t, uint2 results) {
        *reinterpret_cast<uint2*>(own + token * 128 + swizzled(t, channel / kPack)) = results;
      });
    }
  });
}

// Keeps what lies `gap` or more below the diagonal.
__device__ __forceinline__ Tile lower_part(const Tile& tile, int gap) {
  const int below = Sums::row(0) - Sums::column(0);
  const uint32_t mask = below > gap ? ~0u : below == gap ? 0xffff : 0;
  return {{tile.at[0] & mask, tile.at[1], 0, tile.at[3] & mask}};
}

__device__ __forceinline__ void find_overlaps(const Group& group) {
  const KeyPanels& panels = group.memory.panels;
  Overlaps& overlaps = group.memory.overlaps;
  const SharedOperand keys(shared_address(panels.keys)), queries(shared_address(panels.queries));
  Sums of_keys[kChunkTiles], of_queries[kChunkTiles];
  const auto start = [](Sums(&sums)[kChunkTiles], SharedOperand left, SharedOperand right) {
    begin_products();
    COREX_FOR(d, kHeadTiles) {
      group_product<kType, kChunk>(flat(sums), channels_of(left, d), channels_of(right, d), d > 0);
    }
    close_product_group();
  };
  const int i = group.warp;
  // Four lanes have the diagonal's even rows, and four the odd ones.
  const auto note_scales = [&](Sums(&sums)[kChunkTiles], float* scales) {
    pin(flat(sums));
    COREX_FOR(h, 2) {
      float squares = 0;
      COREX_FOR(j, kChunkTiles) COREX_FOR(c, 2) {
        if (2 * i + lane_index() / 4 % 2 == 2 * j + c) squares = sums[j][6 * h + c];
      }
      const float scale = inverse_length(squares);
      if (lane_index() / 8 == lane_index() % 4) scales[i * kTile + Sums::row(2 * h)] = scale;
    }
  };
  start(of_queries, queries, queries), start(of_keys, keys, keys);
  wait_for_product_groups<0>();
  note_scales(of_queries, overlaps.query_scales), note_scales(of_keys, overlaps.key_scales);
  Sums(&mixed)[kChunkTiles] = of_queries;
  start(mixed, queries, keys);
  group.meet();
  wait_for_product_groups<0>();
  pin(flat(mixed));
  float key_scales[2], query_scales[2];
  COREX_FOR(h, 2) {
    key_scales[h] = -overlaps.key_scales[i * kTile + Sums::row(2 * h)];
    query_scales[h] = overlaps.query_scales[i * kTile + Sums::row(2 * h)];
  }
  COREX_FOR(j, kChunkTiles) {
    if (j > i) continue;
    COREX_FOR(e, 8) {
      const float scale = overlaps.key_scales[j * kTile + Sums::column(e)];
      of_keys[j][e] *= key_scales[Sums::half(e)] * scale;
      mixed[j][e] *= query_scales[Sums::half(e)] * scale;
    }
    Tile with_keys = rounded<kFine>(of_keys[j]), with_queries = rounded<kFine>(mixed[j]);
    if (j == i) with_keys = lower_part(with_keys, 1), with_queries = lower_part(with_queries, 0);
    overlaps.keys[lower_index(i, j)].store<Side::right>(with_keys);
    overlaps.queries[lower_index(i, j)].store<Side::left>(with_queries);
  }
}

__device__ __forceinline__ void store_panels(KeyPanels* to, const KeyPanels& panels) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::
          "l"(to),
      "r"(shared_address(&panels)), "n"(sizeof(KeyPanels))
      : "memory");
}

__device__ __forceinline__ void prepare_chunk(const Args& a, Group& group, const Sequence& sequence,
                                              int64_t first, int task, int key_head) {
  const PrefillArgs& p = a.prefill;
  GroupMemory& memory = group.memory;
  const int tokens = smaller<int64_t>(sequence.end - first, +kChunk);
  // Where there are warps to spare, two share a head. Groups start at different schedulers.
  const int turn = (group.warp + group.index) % kGroupWarps;
  const bool shares = 2 * p.heads_per_key <= kGroupWarps;
  const int columns = !shares ? 0b1111 : turn % 2 ? 0b0110 : 0b1001;
  const bool is_leader = turn == kGroupWarps - 1 && lane_index() == 0;
  const int own_head = shares ? turn / 2 : turn;
  Gates& gates = memory.gates[group.warp];

  // Every warp goes through the first turn, whose gates load while the key head's work is done.
  COREX_NO_UNROLL
  for (int head = own_head; head == own_head || head < p.heads_per_key; head += kGroupWarps) {
    const GateInputs gate_inputs = load_gates(
        p, key_head * p.heads_per_key + smaller(head, p.heads_per_key - 1), first, tokens);
    if (head == own_head) {
      convolve(p, group, sequence, first, key_head);
      publish_to_async_units();
      group.meet();
      if (is_leader) store_panels(a.key_panels + task, memory.panels);
      __syncwarp();
      find_overlaps(group);
      group.meet();
    }
    if (head >= p.heads_per_key) break;
    HeadChunk& chunk = a.head_chunks[int64_t{task} * p.heads_per_key + head];
    compute_gates(p, gate_inputs, tokens, gates);
    __syncwarp();
    if (columns & 2) write_factors(memory.overlaps, gates, chunk.factors);
    solve(memory.overlaps, gates, columns, chunk);
    __syncwarp();
  }
  if (is_leader) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  group.meet();
  if (is_leader)
    asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(a.flags + task) : "memory");
  __syncwarp();
}

// The decode kernel has read these inputs of a sequence that it took.
__device__ __noinline__ void remember_key_head(const Args& a, int b, int key_head) {
  const PrefillArgs& p = a.prefill;
  const int key_heads = p.key.size[1];
  const Sequence sequence = p.sequences[b];
  COREX_NO_UNROLL
  for (int i = 0; i < 2 + p.heads_per_key; ++i) {
    const int head =
        i < 2 ? i * key_heads + key_head : 2 * key_heads + key_head * p.heads_per_key + i - 2;
    remember_inputs(a.conv, sequence, head * kHeadSize + threadIdx.x % kWarpgroup);
  }
}

#endif

__global__ void __launch_bounds__(kThreads, 1)
    group_prepare_kernel(const __grid_constant__ Args a) {
#ifdef COREX_HAS_WGMMA
  const PrefillArgs& p = a.prefill;
  const int warp = uniform(threadIdx.x / kLanes), index = warp / kGroupWarps;
  Group group{aligned_shared<Shared>()[index], index, warp % kGroupWarps};
  const int key_heads = p.key.size[1], tasks = p.places() * key_heads;
  const int first_task = index * gridDim.x + blockIdx.x, stride = kGroups * gridDim.x;
  const int early_rounds = (a.head_start - first_task + stride - 1) / stride;
  // Groups that missed the head start's last round go first after it.
  const int place_after = (index + kGroups - a.head_start / gridDim.x % kGroups) % kGroups;
  const auto task_in = [&](int round) {
    if (round < early_rounds) return first_task + round * stride;
    if (blockIdx.x >= a.staying) return tasks;
    return a.head_start + ((round - early_rounds) * kGroups + place_after) * a.staying +
           int(blockIdx.x);
  };
  wait_for_earlier_kernels();
  // The scan does not wait for this kernel. So it starts only once all before has ended, and the
  // flags are down.
  for (int round = threadIdx.x % kWarpgroup; task_in(round) < tasks; round += kWarpgroup) {
    a.flags[task_in(round)] = 0;
    __threadfence();
  }
  __syncthreads();
  let_next_kernel_start();

  COREX_NO_UNROLL
  for (int round = 0, task; (task = task_in(round)) < tasks; ++round) {
    const int place = a.by_key_heads.quotient(task), key_head = task - place * key_heads;
    const int b = run_holding(place, a.batch.count,
                              [&](int i) { return p.first_place(i, a.batch.starts.at(i)); });
    const Sequence sequence = a.batch[b];
    const int64_t first = sequence.first + (place - p.first_place(b, sequence.first)) * kChunk;
    const bool has_tokens = sequence.is_live && first >= sequence.first && first < sequence.end;
    if (uniform(has_tokens && p.takes(sequence))) {
      fetch_inputs(p, group, first, sequence.end, key_head);
      prepare_chunk(a, group, sequence, first, task, key_head);
      continue;
    }
    if (has_tokens) remember_key_head(a, b, key_head);
    // With offsets out of order, the scan may ask for any place.
    if (threadIdx.x % kWarpgroup == 0) *static_cast<volatile uint32_t*>(a.flags + task) = 1;
  }
  group.in_turn([] {});
#endif
}

}  // namespace

void prepare(const Args& a, int blocks, const Cuda& device) {
  constexpr int kBytes = sizeof(Shared) + kOperandAlignment;
  prefer_shared_memory(reinterpret_cast<const void*>(group_prepare_kernel), kBytes);
  // In pairs, so as to leave pairs of multiprocessors to the scan.
  launch(device, {dim3(blocks), kThreads, kBytes, true, kPair}, group_prepare_kernel, a);
}

}  // namespace corex::warpgroups
