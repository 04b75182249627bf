// The serial pass. The rows of a state evolve apart, so a block takes 32 rows of one value head
// through a sequence. Each pair of its warps has one job, and only the first pair's is serial.
#include "common/pipeline_sm90.cuh"
#include "gdn/prefill_state_sm80.cuh"

namespace corex {
namespace {

// In this order, the warps that share a scheduler with the state's have the least to do.
enum Job { kAdvance, kOutput, kCopy, kConvolve, kJobs };

constexpr int kPair = 2 * kLanes, kThreads = kJobs * kPair;
constexpr int kRows = 2 * kTile, kSlices = kHeadSize / kRows, kStages = 3;
constexpr int kSequenceGroups = 4;

// Where a token's 32 values start, in words. The gaps keep writers and readers off each other's
// banks.
COREX_INLINE constexpr int value_word(int token) {
  return token * 20 + token / 8 % 2 * 4 + token / 16 * 16;
}

struct Stage {
  PaddedHeads keys;
  StateTerms terms;
  alignas(16) uint32_t values[value_word(kChunk)];
};

struct Shared {
  Stage stages[kStages];
  StoredTile state[2][kHeadTiles], writes[2][kChunkTiles];
  Pack state_units[kRows / kPack], write_units[kRows / kPack];
};
static_assert(sizeof(Shared) <= 99 << 10, "the most that every chip from Ampere on gives a block");

#if __CUDA_ARCH__ >= 800

// The chunk's stage is full, its old state is shared, and the last chunk is done with.
__device__ void meet_at_chunk() { sync_threads(1, kThreads); }

// The chunk's writes are shared, and its old state is done with. The convolution does not attend.
__device__ void meet_at_writes() { sync_threads(2, kThreads - kPair); }

struct Work {
  Sequence sequence;
  int chunks, head, first_row;
  int member;  // which warp of its pair this is
  const KeyTerms* key_terms;
  const HeadTerms* head_terms;
  int key_heads, heads;

  __device__ const KeyTerms& keys_of(int chunk) const { return key_terms[chunk * key_heads]; }
  __device__ const HeadTerms& terms_of(int chunk) const { return head_terms[chunk * heads]; }
  __device__ int64_t first_token(int chunk) const { return sequence.first + chunk * kChunk; }

  // Which of the 32 rows is a lane's upper or lower one. They are dealt out so that in the output
  // a lane gets eight neighbours.
  __device__ int row(int half) const {
    return lane_index() / 8 * 8 + 4 * member + 2 * half + lane_index() / 4 % 2;
  }
};

// Sixteen rows as a factor. The state can exceed the range of fp16, so there each row is counted
// in a unit of its own, a power of two.
template <DType kType, int kCount>
struct Factor {
  Tile tiles[kCount];
  float unit[2] = {1, 1}, per_unit[2] = {1, 1};

  __device__ explicit Factor(const Sums (&sums)[kCount]) {
    if constexpr (kType == DType::f16) {
      float most[2] = {};
      COREX_FOR(i, kCount) {
        COREX_FOR(h, 2) {
          const auto of_pair = [&](int e) {
            return fmaxf(fabsf(sums[i][e]), fabsf(sums[i][e + 1]));
          };
          most[h] = fmaxf(most[h], fmaxf(of_pair(2 * h), of_pair(2 * h + 4)));
        }
      }
      COREX_FOR(h, 2) {
        COREX_FOR(round, 2) most[h] = fmaxf(most[h], __shfl_xor_sync(~0u, most[h], 1 << round));
        // The largest lands below 2^15, and the unit is at least 2^-24.
        const uint32_t exponent = larger(to_bits(most[h]) >> 23, 117u) - 14;
        unit[h] = from_bits(exponent << 23), per_unit[h] = from_bits((254 - exponent) << 23);
      }
    }
    COREX_FOR(i, kCount) {
      Sums scaled;
      COREX_FOR(e, 8) scaled[e] = sums[i][e] * per_unit[Sums::half(e)];
      tiles[i] = rounded<kType>(scaled);
    }
  }

  template <Side kSide>
  __device__ void share(const Work& work, StoredTile* to, Pack* units) const {
    COREX_FOR(i, kCount) to[i].template store<kSide>(tiles[i]);
    if (kType == DType::f16 && lane_index() % 4 == 0) {
      COREX_FOR(h, 2) reinterpret_cast<float*>(units)[work.row(h)] = unit[h];
    }
  }
};

// Everything here is transposed: rows are the state's, and columns are tokens or key elements.
template <DType kType>
__device__ __forceinline__ void advance_chunk(Sums (&state)[kHeadTiles], const Work& work,
                                              const Stage& stage, Shared& shared) {
  const Factor<kType, kHeadTiles> old(state);
  // Reordering its words for the output's product is left to the warps that have the time.
  old.template share<Side::left>(work, shared.state[work.member], shared.state_units);
  meet_at_chunk();

  Sums errors[kChunkTiles] = {};
  COREX_FOR(d, kHeadTiles) {
    COREX_FOR(j, kChunkTiles) {
      add_product<kType>(errors[j], old.tiles[d], TileReader<Side::right>::load(stage.keys, j, d));
    }
  }
  if constexpr (kType == DType::bf16) {
    COREX_FOR(d, kHeadTiles) COREX_FOR(e, 8) state[d][e] *= stage.terms.carry;
  }
  using Values = TileReader<Side::left, true>;
  const uint32_t* own = &stage.values[value_word(Values::row()) + 8 * work.member];
  COREX_FOR(j, kChunkTiles) {
    const Tile values = Values::load(own + value_word(j * kTile) + 4 * Values::piece());
    COREX_FOR(e, 8) {
      const float recall = stage.terms.recall[j * kTile + Sums::column(e)];
      errors[j][e] =
          half_of<kType>(values.at[e / 2], e % 2) - recall * old.unit[Sums::half(e)] * errors[j][e];
    }
  }

  const Factor<kType, kChunkTiles> error(errors);
  Sums writes[kChunkTiles] = {};
  COREX_FOR(j, kChunkTiles) {
    COREX_FOR(i, kChunkTiles) {
      if (i < j) continue;
      const Tile solution = stage.terms.solution[lower_index(i, j)].template load<Side::right>();
      add_product<kType>(writes[i], error.tiles[j], solution);
    }
  }
  COREX_FOR(i, kChunkTiles) COREX_FOR(e, 8) writes[i][e] *= error.unit[Sums::half(e)];
  Factor<kType, kChunkTiles>(writes).template share<Side::right>(work, shared.writes[work.member],
                                                                 shared.write_units);
  COREX_FOR(i, kChunkTiles) {
    COREX_FOR(e, 8) writes[i][e] *= stage.terms.keep[i * kTile + Sums::column(e)];
  }
  meet_at_writes();

  const Factor<kType, kChunkTiles> kept(writes);
  if constexpr (kType == DType::f16) {
    COREX_FOR(d, kHeadTiles) {
      COREX_FOR(e, 8) state[d][e] *= stage.terms.carry * kept.per_unit[Sums::half(e)];
    }
  }
  COREX_FOR(j, kChunkTiles) {
    COREX_FOR(d, kHeadTiles) {
      const Tile keys = TileReader<Side::right, true>::load(stage.keys, j, d);
      add_product<kType>(state[d], kept.tiles[j], keys);
    }
  }
  COREX_FOR(d, kHeadTiles) COREX_FOR(e, 8) state[d][e] *= kept.unit[Sums::half(e)];
}

template <DType kType>
__device__ __forceinline__ void advance(const PrefillArgs& a, const Work& work, Shared& shared) {
  const Sequence& sequence = work.sequence;
  Sums state[kHeadTiles] = {};
  const StateRows rows{
      a.state, work.head, {work.first_row + work.row(0), work.first_row + work.row(1)}};
  if (sequence.has_state) rows.load(state, sequence.slot);
  const int checkpoint = sequence.checkpoint_offset / kChunk;
  for (int chunk = 0; chunk < work.chunks;) {
    const int stop = chunk < checkpoint ? checkpoint : work.chunks;
    COREX_NO_UNROLL
    for (; chunk < stop; ++chunk) {
      advance_chunk<kType>(state, work, shared.stages[chunk % kStages], shared);
    }
    rows.store(state, stop == checkpoint ? sequence.checkpoint_slot : sequence.slot);
  }
}

// A warp takes two tiles of tokens, an early and a late one. No other warp needs their queries and
// scores, so those go straight to registers, a chunk ahead.
template <DType kType>
__device__ __forceinline__ void output(const PrefillArgs& a, const Work& work, Shared& shared) {
  const int tiles[2] = {work.member, kChunkTiles - 1 - work.member};
  Tile queries[2][kHeadTiles], scores[2][kChunkTiles] = {};
  float reads[2][2];
  const auto has_scores = [&](int i, int j) { return j < 2 * i + 2 && j <= tiles[i]; };
  const auto load_queries = [&](int chunk) {
    COREX_FOR(i, 2) {
      COREX_FOR(d, kHeadTiles) {
        queries[i][d] = work.keys_of(chunk).queries[tiles[i]][d].template load<Side::left>();
      }
    }
  };
  const auto load_scores = [&](int chunk) {
    const HeadTerms& terms = work.terms_of(chunk);
    COREX_FOR(i, 2) {
      COREX_FOR(h, 2) reads[i][h] = terms.read[tiles[i] * kTile + Sums::row(2 * h)];
      COREX_FOR(j, kChunkTiles) {
        if (!has_scores(i, j)) continue;
        scores[i][j] = terms.scores[lower_index(tiles[i], j)].template load<Side::left>();
      }
    }
  };
  const auto units_of = [](const Pack* units) {
    return kType == DType::f16 ? units[lane_index() % 4] : Pack{{1, 1, 1, 1, 1, 1, 1, 1}};
  };
  const auto neighbour = [](int member, int e) { return 4 * member + e / 4 * 2 + e % 2; };

  load_queries(0);
  load_scores(0);
  COREX_NO_UNROLL
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const int next = smaller(chunk + 1, work.chunks - 1);
    meet_at_chunk();
    Sums sums[2][2] = {};
    COREX_FOR(d, kHeadTiles) {
      COREX_FOR(m, 2) {
        const Tile state = shared.state[m][d].template load<Side::left>();
        COREX_FOR(i, 2) add_product<kType>(sums[i][m], queries[i][d], state);
      }
    }
    const Pack state_units = units_of(shared.state_units);
    COREX_FOR(i, 2) COREX_FOR(m, 2) COREX_FOR(e, 8) {
      sums[i][m][e] *= reads[i][Sums::half(e)] * state_units.at[neighbour(m, e)];
    }
    load_queries(next);
    meet_at_writes();

    const Pack write_units = units_of(shared.write_units);
    if constexpr (kType == DType::f16) {
      COREX_FOR(i, 2) COREX_FOR(m, 2) COREX_FOR(e, 8) {
        sums[i][m][e] *= __fdividef(1, write_units.at[neighbour(m, e)]);
      }
    }
    COREX_FOR(j, kChunkTiles) {
      COREX_FOR(m, 2) {
        const Tile writes = shared.writes[m][j].template load<Side::right>();
        COREX_FOR(i, 2) {
          if (has_scores(i, j)) add_product<kType>(sums[i][m], scores[i][j], writes);
        }
      }
    }
    load_scores(next);
    COREX_FOR(i, 2) COREX_FOR(h, 2) {
      const int64_t token = work.first_token(chunk) + tiles[i] * kTile + Sums::row(2 * h);
      if (token >= work.sequence.end) continue;
      Pack results;
      COREX_FOR(m, 2) COREX_FOR(e, 8) {
        const int n = neighbour(m, e);
        if (Sums::half(e) == h) results.at[n] = sums[i][m][e] * write_units.at[n];
      }
      const int piece = work.first_row / kPack + lane_index() % 4;
      if (kType == DType::f16 || a.core.dtype == DType::f32) {
        head_at<Pack>(a.core, token, work.head)[piece] = results;
      } else {
        head_at<Words>(a.core, token, work.head)[piece] = encode_pack(results, kType);
      }
    }
  }
}

// Fills the stages two chunks ahead, and brings what the other warps load as far as L2.
__device__ __forceinline__ void copy(const PrefillArgs& a, const Work& work, Shared& shared) {
  constexpr int kLine = 128, kTermPieces = sizeof(StateTerms) / sizeof(uint4);
  constexpr int kQueryLines = sizeof(KeyTerms::queries) / kLine / kSlices;
  constexpr int kScoreLines = (sizeof(HeadTerms) - offsetof(HeadTerms, scores)) / kLine;
  const int thread = threadIdx.x % kPair, slice = work.first_row / kRows;
  const auto start = [&](int chunk) {
    if (chunk < work.chunks) {
      Stage& stage = shared.stages[chunk % kStages];
      const KeyTerms& keys = work.keys_of(chunk);
      const HeadTerms& terms = work.terms_of(chunk);
      COREX_FOR(i, kChunk * kHeadPieces / kPair) {
        const int row = i * (kPair / kHeadPieces) + thread / kHeadPieces;
        const int piece = thread % kHeadPieces;
        copy_async(shared_address(&stage.keys[row][piece]), &keys.keys[row][piece]);
      }
      COREX_FOR(i, (kTermPieces + kPair - 1) / kPair) {
        const int piece = i * kPair + thread;
        if (piece >= kTermPieces) continue;
        copy_async(shared_address(&stage.terms) + piece * sizeof(uint4),
                   reinterpret_cast<const uint4*>(&terms.state) + piece);
      }
      const int line = thread < kQueryLines ? slice * kQueryLines + thread
                                            : (thread - kQueryLines) * kSlices + slice;
      const void* lines = thread < kQueryLines ? keys.queries[0] : terms.scores;
      if (thread < kQueryLines || line < kScoreLines) {
        fetch_to_l2(static_cast<const char*>(lines) + line * kLine);
      }
      const int64_t token = work.first_token(chunk + 2) + thread;
      if (token < work.sequence.end) {
        fetch_to_l2(head_at<Words>(a.value, token, work.head) + work.first_row / kPack);
      }
    }
    close_copy_group();
  };
  COREX_NO_UNROLL
  for (int chunk = 1 - kStages; chunk < work.chunks; ++chunk) {
    if (chunk >= 0) {
      wait_for_copy_groups<kStages - 2>();
      meet_at_chunk();
      // The last chunk's stage is free by now, but racecheck reports a copy that follows at once.
      meet_at_writes();
    }
    start(chunk + kStages - 1);
  }
}

// The values' convolution happens here, so that they cross memory once.
template <DType kType>
__device__ __forceinline__ void convolve(const PrefillArgs& a, const Work& work, Shared& shared) {
  constexpr int kGroups = kRows / kConvChannels, kTokens = kChunk * kGroups / kPair;
  const int group = threadIdx.x % kGroups, token = threadIdx.x % kPair / kGroups * kTokens;
  const auto window = window_over<kType, kTokens>(a, a.value, 2 * work.key_heads, work.head,
                                                  work.first_row + group * kConvChannels);
  // The inverse of Work::row.
  const int word = value_word(token) + group % 2 * 8 + group / 2;
  auto next = window.load(work.sequence, work.first_token(0) + token);
  COREX_NO_UNROLL
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const auto inputs = next;
    next = window.load(work.sequence, work.first_token(chunk + 1) + token);
    uint32_t* values = shared.stages[chunk % kStages].values + word;
    window.apply(inputs, [&](int t, uint2 results) {
      values[value_word(t)] = results.x, values[value_word(t) + 4] = results.y;
    });
    meet_at_chunk();
  }
}

#endif

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) scan_kernel(const __grid_constant__ PrefillArgs a) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  let_next_kernel_start();
  const int warp = __shfl_sync(~0u, threadIdx.x / kLanes, 0);
  const int key_heads = a.key.size[1], heads = a.value.size[1], head = blockIdx.x / kSlices;
  // A lane looks at a sequence, since most may be decodes.
  for (int base = blockIdx.y; base < a.sequences.count; base += kLanes * gridDim.y) {
    const int own = base + lane_index() * gridDim.y;
    uint32_t taken = __ballot_sync(~0u, own < a.sequences.count && a.takes(a.sequences[own]));
    for (; taken; taken &= taken - 1) {
      const int b = base + (__ffs(taken) - 1) * gridDim.y;
      const Sequence sequence = a.sequences[b];
      const int64_t place = a.first_place(b, sequence.first);
      const Work work{sequence,
                      static_cast<int>(ceil_div(sequence.end - sequence.first, kChunk)),
                      head,
                      static_cast<int>(blockIdx.x % kSlices * kRows),
                      warp % 2,
                      a.key_terms + place * key_heads + head / a.heads_per_key,
                      a.head_terms + place * heads + head,
                      key_heads,
                      heads};
      wait_for_earlier_kernels();
      if (warp / 2 == kAdvance) {
        advance<kType>(a, work, shared);
      } else if (warp / 2 == kOutput) {
        output<kType>(a, work, shared);
      } else if (warp / 2 == kCopy) {
        copy(a, work, shared);
      } else {
        convolve<kType>(a, work, shared);
      }
      __syncthreads();
    }
  }
  wait_for_earlier_kernels();
#endif
}

}  // namespace

void scan_chunks(const PrefillArgs& a, const Cuda& device) {
  const auto kernel =
      a.key.dtype == DType::bf16 ? scan_kernel<DType::bf16> : scan_kernel<DType::f16>;
  const dim3 blocks(a.value.size[1] * kSlices,
                    smaller<int64_t>(a.sequences.count, kSequenceGroups));
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), sizeof(Shared));
  launch(device, {blocks, kThreads, sizeof(Shared), true}, kernel, a);
}

}  // namespace corex
