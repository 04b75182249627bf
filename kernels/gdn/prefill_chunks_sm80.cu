// The parallel pass: all that a chunk needs which does not depend on the state. A block takes one
// chunk of one key head. Half its warps work on k · k' and half on q · k', 16 rows each.
#include "common/pipeline_sm90.cuh"
#include "gdn/prefill_gates_sm80.cuh"

namespace corex {
namespace {

constexpr int kWarps = 2 * kChunkTiles, kThreads = kWarps * kLanes;
constexpr int kHeadsAtOnce = kWarps;  // a warp works out one value head's gates

#if __CUDA_ARCH__ >= 800

// The inverse's entries are about one at most, so it can use the format with more digits.
constexpr DType kFine = DType::f16;

enum Half { kKeys, kQueries };

struct Shared {
  union {
    PaddedHeads rows[2];
    StoredTile system[2][kLowerTiles];  // transposed, and on the diagonal inverted
  };
  float scales[2][kChunk];
  Gates gates[kHeadsAtOnce];
};

// Sixteen rows of a lower triangular matrix.
struct TileRow {
  Sums before[kChunkTiles - 1], diagonal;
};

__device__ int64_t sequence_at_place(const Sequences& sequences, int64_t place) {
  return run_holding(place, sequences.count, [&](int64_t b) {
    return PrefillArgs::first_place(b, sequences.starts.row().integer(b));
  });
}

// Rows `i` of q · k' or k · k'. Also notes each row's scale, and stores the queries.
template <DType kType>
__device__ TileRow multiply_by_keys(Shared& shared, Half half, int i, bool normalizes,
                                    StoredTile* queries) {
  using Right = TileReader<Side::right>;
  TileRow products = {};
  Sums squares = {};
  COREX_FOR(d, kHeadTiles) {
    const Tile rows = TileReader<Side::left>::load(shared.rows[half], i, d);
    if (queries) queries[d].store<Side::left>(rows);
    add_product<kType>(squares, rows, rows);
    add_product<kType>(products.diagonal, rows, Right::load(shared.rows[kKeys], i, d));
    COREX_FOR(j, kChunkTiles - 1) {
      if (j < i)
        add_product<kType>(products.before[j], rows, Right::load(shared.rows[kKeys], j, d));
    }
  }
  COREX_FOR(e, 8) {
    if (Sums::row(e) != Sums::column(e)) continue;
    const float scale = inverse_length(squares[e]) * (half == kKeys ? 1 : inverse_sqrt(kHeadSize));
    shared.scales[half][i * kTile + Sums::row(e)] = normalizes ? scale : 1.0f;
  }
  return products;
}

// Tile (i, j) of the products, by its rows' factors, its keys' scales and the decay in between.
__device__ Sums weighted(const Sums& products, int i, int j, const float (&factors)[2],
                         const Shared& shared, const Gates& gates) {
  Sums result;
  COREX_FOR(e, 8) {
    const int row = i * kTile + Sums::row(e), column = j * kTile + Sums::column(e);
    const float decay = quick_exp2(gates.log_decay[row] - gates.log_decay[column]);
    result[e] = products[e] * factors[Sums::half(e)] * shared.scales[kKeys][column] * decay;
  }
  return result;
}

// Keeps what lies `gap` or more below the diagonal.
__device__ Sums lower_part(Sums tile, int gap) {
  COREX_FOR(e, 8) tile[e] = Sums::row(e) - Sums::column(e) >= gap ? tile[e] : 0.0f;
  return tile;
}

// The inverse of I - lower. Each round joins the inverses of neighbouring diagonal blocks.
__device__ Sums invert(const Sums& lower) {
  const auto joining = [&](int size) {
    Sums part;
    COREX_FOR(e, 8) part[e] = (Sums::row(e) ^ Sums::column(e)) / size == 1 ? lower[e] : 0.0f;
    return part;
  };
  Sums inverse = joining(1);
  COREX_FOR(e, 8) inverse[e] += Sums::row(e) == Sums::column(e);
  COREX_FOR(round, 3) {
    const Tile blocks = rounded<kFine>(inverse);
    Sums partial = {};
    add_product<kFine>(partial, blocks, transposed(rounded<kFine>(joining(2 << round))));
    add_product<kFine>(inverse, rounded<kFine>(partial), transposed(blocks));
  }
  return inverse;
}

// Rows `i` of the solution, by substitution from the diagonal leftwards.
template <DType kType>
__device__ void solve(const TileRow& products, int i, const Shared& shared, const Gates& gates,
                      StoredTile* system, StateTerms& terms) {
  float factors[2];
  COREX_FOR(h, 2) {
    const int row = i * kTile + Sums::row(2 * h);
    factors[h] = -gates.beta[row] * shared.scales[kKeys][row];
  }
  const auto share = [&](int j, const Sums& tile) {
    system[lower_index(i, j)].store<Side::right>(transposed(rounded<kFine>(tile)));
  };
  const auto shared_tile = [&](int row, int j) {
    return system[lower_index(row, j)].load<Side::right>();
  };
  const auto emit = [&](int j, Sums tile) {
    COREX_FOR(e, 8) tile[e] *= gates.beta[j * kTile + Sums::column(e)];
    terms.solution[lower_index(i, j)].store<Side::right>(rounded<kType>(tile));
  };
  const Sums diagonal =
      invert(lower_part(weighted(products.diagonal, i, i, factors, shared, gates), 1));
  share(i, diagonal);
  COREX_FOR(j, kChunkTiles - 1) {
    if (j < i) share(j, weighted(products.before[j], i, j, factors, shared, gates));
  }
  emit(i, diagonal);
  sync_threads(1, kChunkTiles * kLanes);

  Tile solved[kChunkTiles - 1];
  COREX_UNROLL
  for (int j = kChunkTiles - 2; j >= 0; --j) {
    if (j >= i) continue;
    Sums partial = {}, tile = {};
    add_product<kFine>(partial, rounded<kFine>(diagonal), shared_tile(i, j));
    COREX_FOR(m, kChunkTiles - 1) {
      if (m > j && m < i) add_product<kFine>(partial, solved[m], shared_tile(m, j));
    }
    add_product<kFine>(tile, rounded<kFine>(partial), shared_tile(j, j));
    solved[j] = rounded<kFine>(tile);
    emit(j, tile);
  }
}

// Rows `i` of the scores, and those tokens' factors.
template <DType kType>
__device__ void score(const TileRow& products, int i, const Shared& shared, const Gates& gates,
                      HeadTerms& terms) {
  float factors[2];
  COREX_FOR(h, 2) factors[h] = shared.scales[kQueries][i * kTile + Sums::row(2 * h)];
  const auto emit = [&](int j, const Sums& tile) {
    terms.scores[lower_index(i, j)].store<Side::left>(rounded<kType>(tile));
  };
  emit(i, lower_part(weighted(products.diagonal, i, i, factors, shared, gates), 0));
  COREX_FOR(j, kChunkTiles - 1) {
    if (j < i) emit(j, weighted(products.before[j], i, j, factors, shared, gates));
  }
  if (lane_index() >= kTile) return;
  const int token = i * kTile + lane_index();
  const float so_far = gates.log_decay[token], decay = quick_exp2(so_far);
  const float key_scale = shared.scales[kKeys][token];
  terms.read[token] = decay * shared.scales[kQueries][token];
  terms.state.recall[token] = decay * key_scale;
  terms.state.keep[token] = quick_exp2(gates.log_decay[kChunk - 1] - so_far) * key_scale;
  if (token == kChunk - 1) terms.state.carry = decay;
}

#endif

template <DType kType>
__global__ void __launch_bounds__(kThreads, 2)
    prepare_kernel(const __grid_constant__ PrefillArgs a) {
#if __CUDA_ARCH__ >= 800
  __shared__ Shared shared;
  let_next_kernel_start();
  const int key_heads = gridDim.x, key_head = blockIdx.x, place = blockIdx.y;
  const int64_t b = sequence_at_place(a.sequences, place);
  const Sequence sequence = a.sequences[b];
  const int64_t first = sequence.first + (place - a.first_place(b, sequence.first)) * kChunk;
  if (!a.takes(sequence) || first < sequence.first || first >= sequence.end) {
    return wait_for_earlier_kernels();
  }

  const int warp = __shfl_sync(~0u, threadIdx.x / kLanes, 0);
  const Half half = warp < kChunkTiles ? kKeys : kQueries;
  // Warps that share a tensor core get a long row and a short one.
  const int i = half == kKeys ? warp : kWarps - 1 - warp;
  KeyTerms& key_terms = a.key_terms[place * key_heads + key_head];
  const bool stores_key_terms = blockIdx.z == 0;

  const auto window =
      window_over<kType, kTile>(a, half == kKeys ? a.key : a.query, half == kKeys ? key_heads : 0,
                                key_head, lane_index() * kConvChannels);
  const auto inputs = window.load(sequence, first + i * kTile);
  const int tokens = smaller<int64_t>(sequence.end - first, +kChunk);
  wait_for_earlier_kernels();
  window.apply(inputs, [&](int t, uint2 results) {
    reinterpret_cast<uint2*>(shared.rows[half][i * kTile + t])[lane_index()] = results;
    if (half == kKeys && stores_key_terms) {
      reinterpret_cast<uint2*>(key_terms.keys[i * kTile + t])[lane_index()] = results;
    }
  });
  const int first_head = key_head * a.heads_per_key + blockIdx.z * kHeadsAtOnce;
  const int head_count = smaller<int>(a.heads_per_key - blockIdx.z * kHeadsAtOnce, +kHeadsAtOnce);
  // The gates fall to the warps with the shortest rows.
  const int gated = 2 * i + half;
  GateInputs gate_inputs;
  if (gated < head_count) gate_inputs = load_gates(a, first_head + gated, first, tokens);
  __syncthreads();

  StoredTile* queries = half == kQueries && stores_key_terms ? key_terms.queries[i] : nullptr;
  const TileRow products = multiply_by_keys<kType>(shared, half, i, bool(a.a_log), queries);
  if (gated < head_count) compute_gates(a, gate_inputs, tokens, shared.gates[gated]);
  __syncthreads();

  COREX_NO_UNROLL
  for (int h = 0; h < head_count; ++h) {
    HeadTerms& terms = a.head_terms[place * a.value.size[1] + first_head + h];
    if (half == kKeys) {
      solve<kType>(products, i, shared, shared.gates[h], shared.system[h % 2], terms.state);
    } else {
      score<kType>(products, i, shared, shared.gates[h], terms);
    }
  }
#endif
}

}  // namespace

void prepare_chunks(const PrefillArgs& a, bool starts_early, const Cuda& device) {
  const auto kernel =
      a.key.dtype == DType::bf16 ? prepare_kernel<DType::bf16> : prepare_kernel<DType::f16>;
  const dim3 blocks(a.key.size[1], a.places(), ceil_div(a.heads_per_key, kHeadsAtOnce));
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), 0);
  launch(device, {blocks, kThreads, 0, starts_early}, kernel, a);
}

}  // namespace corex
