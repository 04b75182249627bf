// Sequences with a few queries. A block takes up to 64 rows of a KV head through its share of the
// keys, a tile at a time. A warp scores some keys of a tile for 16 rows, and then sums an eighth of
// the columns over all keys and rows, so that no sums pass between warps.
#include "attention/decode_inputs.cuh"
#include "attention/decode_plan.cuh"

namespace corex::attention {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

template <DType kCacheType, int kHeadSize, int kRowCount>
struct Shape {
  static constexpr DType kCache = kCacheType;
  static constexpr int kSize = kHeadSize, kRows = kRowCount, kRowTiles = kRows / 16;
  static constexpr int kHeadBytes = kSize * kElementBytes<kCache>;
  static constexpr int kKeys = 128 / kElementBytes<kCache>;
  static constexpr int kKeyGroups = kWarps / kRowTiles;
  using Tile = HeadTile<kHeadBytes / 2, kKeys>;
  using Queries = HeadTile<kSize, kRows>;
  using Weights = HeadTile<kKeys, kRows>;  // take the queries' place once those are in registers

  // What the lanes that score a row tell each other.
  struct alignas(kKeyGroups < 4 ? 8 : 16) OfGroups {
    float at[kKeyGroups];
  };
  struct Exchange {
    OfGroups largest[kRows][4];
    float factor[kRows], inverse[kRows];
  };

  static constexpr int kSharedBytes = 2 * Tile::kBytes + Queries::kBytes + sizeof(Exchange);
  static_assert(kSharedBytes <= 99 << 10, "the most that every chip from Ampere on has");
};

#if __CUDA_ARCH__ >= 800

// A block's place in the grid, and its rows: the query heads of a KV head, token after token.
struct Place {
  int kv_head, share, first_row;

  __device__ int query(const Params& p, int row) const { return p.group.divide(first_row + row); }
  __device__ int head(const Params& p, int row) const {
    return (kv_head - query(p, row)) * p.group.value + first_row + row;
  }
};

template <typename S>
struct Shared {
  typename S::Tile keys, values;
  typename S::Queries queries;
  typename S::Weights weights;
  typename S::Exchange& exchange;
  typename S::OfGroups (*totals)[4];  // take the keys' place after the last tile

  __device__ explicit Shared(char* bytes)
      : keys{shared_address(bytes)},
        values{keys.address + keys.kBytes},
        queries{values.address + values.kBytes},
        weights{queries.address},
        exchange(
            *reinterpret_cast<typename S::Exchange*>(bytes + 2 * keys.kBytes + queries.kBytes)),
        totals(reinterpret_cast<decltype(totals)>(bytes)) {}
};

// One row of a tile, which this lane names for the copies.
template <typename S>
struct Cursor {
  static constexpr int kCopiedKeys = S::kKeys / kWarps;
  KeyAndValue own;

  static __device__ int first_row() { return threadIdx.x / kWarpSize * kCopiedKeys; }

  __device__ void locate(const Params& p, const DecodeJob<S::kKeys>& job, int kv_head, int tile) {
    const int position = job.first_key(tile) + first_row() + lane_index() % kCopiedKeys;
    own = position < 0 ? KeyAndValue{} : attention::locate(p, job.sequence, kv_head, position);
  }

  // Mostly without the block table, whose load would return only after the copies before it.
  __device__ void move_to(const Params& p, const DecodeJob<S::kKeys>& job, int kv_head, int tile) {
    if (own.offset >= S::kKeys) {
      own.offset -= S::kKeys;
      own.key -= S::kKeys * p.key.token_bytes, own.value -= S::kKeys * p.value.token_bytes;
    } else {
      locate(p, job, kv_head, tile);
    }
  }

  __device__ void prefetch() const {
    const int line = lane_index() / kCopiedKeys * kPanelRowBytes;
    if (!own.key || line >= S::kHeadBytes) return;
    fetch_to_l2(own.key + line);
    fetch_to_l2(own.value + line);
  }

  static __device__ void copy(typename S::Tile to, const char* source, int end_row = INT32_MAX) {
    to.template fetch<kCopiedKeys>(first_row(), source, end_row);
    close_copy_group();
  }
};

// A thread's part in bringing a job's queries into shared memory, and the sequence's last
// `new_rows` keys and values into the first tiles and the cache. One pass takes four tokens.
template <typename S>
class Inputs {
 public:
  __device__ Inputs(const Params& p, const Sequence& sequence, const Place& place, int rows,
                    int new_rows, int pass)
      : p_(p), place_(place) {
    const int row = (pass * kThreads + threadIdx.x) / kQueryLanes;
    const int index = (pass * kHalf + threadIdx.x % kHalf) / kTokenLanes;
    // Lanes without a head repeat the last one, since a warp shuffles as one.
    has_query_ = row - lane_index() / kQueryLanes < rows;
    has_token_ = index - lane_index() / kTokenLanes < new_rows;
    if (has_query_) {
      const int own = smaller(row, rows - 1), token = sequence.first_token + place.query(p, own);
      query_.aim(p.step, p.query.at(0, place.head(p, own), token), p.step.query_weight, token);
      query_row_ = row;
    }
    if (has_token_) {
      own_token_ = sequence.first_token + smaller(index, new_rows - 1);
      const char* source = (is_key() ? p.step.key : p.step.value).at(0, place.kv_head, own_token_);
      token_.aim(p.step, source, is_key() ? p.step.key_weight : nullptr, own_token_);
      fetch_to_l2(p.step.slots.data + own_token_ * p.step.slots.step_bytes);
      token_row_ = S::kKeys - new_rows + index;
    }
  }

  static __device__ bool has_pass(int rows, int new_rows, int pass) {
    return pass * kThreads < rows * kQueryLanes || pass * kHalf < new_rows * kTokenLanes;
  }

  __device__ void load() {
    if (has_query_) query_.load(p_.step);
    if (!has_token_) return;
    token_.load(p_.step);
    slot_ = p_.step.slots.load(own_token_);
  }

  template <DType kType>
  __device__ void store(const Shared<S>& shared, float key_scale, float value_scale) {
    if (has_query_) {
      query_.template normalize_and_rotate<kType>(p_.step);
      store_query<S::kCache, kType>(query_.head, shared.queries, query_row_);
    }
    if (!has_token_) return;
    token_.template normalize_and_rotate<kType>(p_.step);
    if (token_row_ >= S::kKeys) return;
    const int slot = p_.step.slots.value(slot_), block = p_.block_size.divide(slot);
    const char* cached = (is_key() ? p_.key : p_.value)
                             .at(block, place_.kv_head, slot - block * p_.block_size.value);
    const bool writes = slot >= 0 && block < p_.blocks && place_.first_row == 0;
    store_piece<S::kCache, kType>(token_.head.pieces[0], token_.head.piece(0),
                                  is_key() ? key_scale : value_scale,
                                  is_key() ? shared.keys : shared.values, token_row_,
                                  writes ? const_cast<char*>(cached) : nullptr);
  }

 private:
  static constexpr int kQueryLanes = S::kRows == 16 ? 16 : 8, kTokenLanes = S::kSize / kPack;
  static constexpr int kHalf = kThreads / 2;

  // The later warps, which are the first to have no queries.
  static __device__ bool is_key() { return threadIdx.x >= kHalf; }

  const Params& p_;
  const Place& place_;
  bool has_query_, has_token_;
  int query_row_{}, token_row_{}, own_token_{};
  int2 slot_{};
  Input<S::kSize, kQueryLanes> query_;
  Input<S::kSize, kTokenLanes> token_;
};

// One warp's 16 rows, against its keys of each tile. scores[j][2h + c] belongs to row lane / 4 + 8h
// and key 8j + 2 · (lane % 4) + c.
template <typename S>
struct Scorer {
  static constexpr int kScoredKeys = S::kKeys / S::kKeyGroups, kEights = kScoredKeys / 8;
  int row_tile, key_group;
  uint32_t query[S::kSize / 16][4];
  float scores[kEights][4];
  RunningSoftmax softmax[2];

  __device__ int row(int half) const { return 16 * row_tile + lane_index() / 4 + 8 * half; }

  __device__ void load(typename S::Queries queries) {
    const uint32_t own = opaque(queries.at(16 * row_tile + lane_index() % 16, lane_index() / 16));
    COREX_UNROLL
    for (int i = 0; i < S::kSize / 16; ++i) load_matrices(query[i], queries.moved(own, 0, 2 * i));
  }

  __device__ void score(typename S::Tile keys) {
    // Few keys would make one long chain of products.
    constexpr int kChains = kEights < 4 ? 2 : 1;
    constexpr DType kType = kOperand<S::kCache>;
    const int lane = lane_index();
    const uint32_t own = opaque(keys.at(key_group * kScoredKeys + lane % 8, lane / 8));
    float sums[kEights][kChains][4] = {};
    COREX_UNROLL
    for (int i = 0; i < S::kHeadBytes / 64; ++i) {
      COREX_UNROLL
      for (int j = 0; j < kEights; ++j) {
        uint32_t key[4];
        load_matrices(key, keys.moved(own, 8 * j, 4 * i));
        if constexpr (kIsFp8<S::kCache>) {
          COREX_UNROLL
          for (int k = 0; k < 4; ++k) {
            const uint2 wide = widen<S::kCache>(key[k]);
            warp_product<kType>(sums[j][k % kChains], query[4 * i + k], wide.x, wide.y);
          }
        } else {
          warp_product<kType>(sums[j][0], query[2 * i], key[0], key[1]);
          warp_product<kType>(sums[j][kChains - 1], query[2 * i + 1], key[2], key[3]);
        }
      }
    }
    COREX_UNROLL
    for (int i = 0; i < 4 * kEights; ++i) {
      scores[i / 4][i % 4] = sums[i / 4][0][i % 4];
      if (kChains > 1) scores[i / 4][i % 4] += sums[i / 4][kChains - 1][i % 4];
    }
  }

  __device__ void mask(const Params& p, const Sequence& sequence, const Place& place,
                       int first_key) {
    const int own_key = first_key + key_group * kScoredKeys + lane_index() % 4 * 2;
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const unsigned seen = sequence.keys_seen(p, place.query(p, opaque(row(half))));
      COREX_UNROLL
      for (int i = 0; i < 2 * kEights; ++i) {
        const unsigned key = own_key + i / 2 * 8 + i % 2;
        if (key >= seen) scores[i / 2][2 * half + i % 2] = -INFINITY;
      }
    }
  }

  __device__ void tell_largest(typename S::Exchange& exchange) const {
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      float largest = -INFINITY;
      COREX_UNROLL
      for (const auto& four : scores)
        largest = fmaxf(largest, fmaxf(four[2 * half], four[2 * half + 1]));
      exchange.largest[row(half)][lane_index() % 4].at[key_group] = largest;
    }
  }

  __device__ void weigh(typename S::Exchange& exchange, float scale, typename S::Weights weights) {
    const int own = lane_index() % 4;
    const uint32_t to = opaque(weights.at(row(0), key_group * kEights) + 4 * own);
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto told = exchange.largest[row(half)][own];
      float largest = told.at[0];
      COREX_UNROLL
      for (float other : told.at) largest = fmaxf(largest, other);
      const float factor = softmax[half].admit(largest, scale);
      COREX_UNROLL
      for (int j = 0; j < kEights; ++j) {
        const float low = softmax[half].weigh(scores[j][2 * half], scale);
        const float high = softmax[half].weigh(scores[j][2 * half + 1], scale);
        store_shared(weights.moved(to, 8 * half, j), encode_pair(low, high, kOperand<S::kCache>));
      }
      if (key_group == 0 && own == 0) exchange.factor[row(half)] = factor;
    }
  }

  __device__ void tell_totals(const Shared<S>& shared) const {
    COREX_UNROLL
    for (int half = 0; half < 2; ++half)
      shared.totals[row(half)][lane_index() % 4].at[key_group] = softmax[half].total;
  }
};

// One warp's columns of all rows.
template <typename S>
struct Summer {
  static constexpr int kColumns = S::kSize / kWarps, kEights = kColumns / 8;
  static constexpr int kPieces = S::kHeadBytes / kWarps / sizeof(Words);
  int warp;
  float sums[S::kRowTiles][kEights][4] = {};

  __device__ void add(const typename S::Exchange& exchange, typename S::Weights weights,
                      typename S::Tile values) {
    const int lane = lane_index();
    const uint32_t own_values = opaque(values.at(lane, warp * kPieces));
    const uint32_t own_weights = opaque(weights.at(lane % 16, lane / 16));
    COREX_UNROLL
    for (int i = 0; i < 2 * S::kRowTiles; ++i) {
      const float factor = exchange.factor[8 * i + lane / 4];
      COREX_UNROLL
      for (auto& four : sums[i / 2]) four[i % 2 * 2] *= factor, four[i % 2 * 2 + 1] *= factor;
    }
    COREX_UNROLL
    for (int first = 0; first < S::kKeys; first += 32) {
      uint32_t value[kEights][4];
      COREX_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        uint32_t loaded[4];
        load_matrices<true>(loaded, values.moved(own_values, first, piece));
        COREX_UNROLL
        for (int i = 0; i < 4; ++i) {
          if constexpr (kIsFp8<S::kCache>) {
            // Two columns of two keys. One product takes the even columns, and one the odd.
            const uint2 wide = widen<S::kCache>(__byte_perm(loaded[i], 0, 0x3120));
            value[2 * piece][i] = wide.x, value[2 * piece + 1][i] = wide.y;
          } else {
            value[piece][i] = loaded[i];
          }
        }
      }
      COREX_UNROLL
      for (int i = 0; i < 2 * S::kRowTiles; ++i) {
        const int tile = i % S::kRowTiles, k = i / S::kRowTiles * 2;
        uint32_t weight[4];
        load_matrices(weight, weights.moved(own_weights, 16 * tile, first / 8 + k));
        COREX_UNROLL
        for (int j = 0; j < kEights; ++j)
          warp_product<kOperand<S::kCache>>(sums[tile][j], weight, value[j][k], value[j][k + 1]);
      }
    }
  }

  // This lane's pair j of neighbouring columns, in row 8i + lane / 4.
  __device__ float2 pair(int i, int j, float factor) const {
    const auto& row = sums[i / 2];
    const int h = i % 2 * 2;
    if (kIsFp8<S::kCache>) return {row[j & ~1][h + j % 2] * factor, row[j | 1][h + j % 2] * factor};
    return {row[j][h] * factor, row[j][h + 1] * factor};
  }

  __device__ int column(int j) const {
    const int own = lane_index() % 4;
    return warp * kColumns +
           (kIsFp8<S::kCache> ? j / 2 * 16 + 4 * own + j % 2 * 2 : 8 * j + 2 * own);
  }
};

template <typename S>
__device__ __forceinline__ void store(const Params& p, const DecodeJob<S::kKeys>& job,
                                      const Place& place, int rows, const Scorer<S>& scorer,
                                      const Summer<S>& summer, const Shared<S>& shared,
                                      float value_scale, bool is_faulty) {
  constexpr int kPairs = Summer<S>::kEights;
  auto& exchange = shared.exchange;
  const Sequence& sequence = job.sequence;
  // A row's parts lie side by side. The sequence's slots end where the next one's start.
  const int head_rows = p.decode_queries * p.group.value;
  const int first_slot = (sequence.index + job.first_share) * head_rows * p.kv_heads +
                         (place.kv_head * head_rows + place.first_row) * job.parts;
  const int part = place.share - job.first_share;
  const auto token_of = [&](int row) { return sequence.first_token + place.query(p, row); };

  if (scorer.key_group < 2) {
    const int row = opaque(scorer.row(scorer.key_group));
    const auto told = shared.totals[row][lane_index() % 4];
    RunningSoftmax softmax{scorer.key_group ? scorer.softmax[1].reference
                                            : scorer.softmax[0].reference};
    COREX_UNROLL
    for (float total : told.at) softmax.total += total;
    const auto [inverse, lse] = softmax.finish(is_faulty);
    if (row < rows && lane_index() % 4 == 0) {
      const int at = token_of(row) * p.heads + place.head(p, row);
      const Parts parts{first_slot + row * job.parts, job.parts};
      exchange.inverse[row] = inverse * value_scale;
      *(job.parts == 1 ? p.lse + at : p.part_lse + parts.first_slot + part) = lse;
      if (part == 0) p.parts[at] = parts;
    }
  }
  __syncthreads();

  const int own_row = opaque(lane_index() / 4);
  if (job.parts > 1) {
    COREX_UNROLL
    for (int i = 0; i < 2 * S::kRowTiles; ++i) {
      const int row = 8 * i + own_row;
      if (row >= rows) break;
      float* to = p.part_out + int64_t{first_slot + row * job.parts + part} * S::kSize;
      const float inverse = exchange.inverse[row];
      COREX_UNROLL
      for (int j = 0; j < kPairs; j += 2) {
        const float2 low = summer.pair(i, j, inverse), high = summer.pair(i, j + 1, inverse);
        if (kIsFp8<S::kCache>) {
          *reinterpret_cast<float4*>(to + summer.column(j)) = {low.x, low.y, high.x, high.y};
        } else {
          *reinterpret_cast<float2*>(to + summer.column(j)) = low;
          *reinterpret_cast<float2*>(to + summer.column(j + 1)) = high;
        }
      }
    }
    return;
  }
  uint32_t gates[2 * S::kRowTiles][kPairs] = {};
  COREX_UNROLL
  for (int i = 0; i < 2 * S::kRowTiles; ++i) {
    const int row = 8 * i + own_row;
    if (row >= rows || !p.gate.data) break;
    const char* gate = p.gate.at(0, place.head(p, row), token_of(row));
    COREX_UNROLL
    for (int j = 0; j < kPairs; ++j)
      gates[i][j] = *reinterpret_cast<const uint32_t*>(gate + 2 * summer.column(j));
  }
  COREX_UNROLL
  for (int i = 0; i < 2 * S::kRowTiles; ++i) {
    const int row = 8 * i + own_row;
    if (row >= rows) break;
    uint16_t* to = p.out + int64_t{token_of(row) * p.heads + place.head(p, row)} * S::kSize;
    COREX_UNROLL
    for (int j = 0; j < kPairs; ++j) {
      *reinterpret_cast<uint32_t*>(to + summer.column(j)) =
          gated(p, model_type<S::kCache>(p), summer.pair(i, j, exchange.inverse[row]), gates[i][j]);
    }
  }
}

// Finding a job and its addresses takes longer than a short one does. So a block's first job is a
// guess, from the indices as they are before its wait, which are read again with the job's inputs.
// A wrong guess writes nothing but new tokens to their own slots. Returns false for one.
template <typename S>
__device__ __forceinline__ bool attend(const Params& p, const DecodeJob<S::kKeys>& job,
                                       const Place& place, const Shared<S>& shared, bool is_guess,
                                       const Extent& guessed) {
  const Sequence& sequence = job.sequence;
  const int rows = smaller(sequence.queries * p.group.value - place.first_row, +S::kRows);
  const bool has_new_rows =
      rows > 0 && p.step.slots.data && job.first_tile == 0 && sequence.keys > 0;
  const int new_rows = has_new_rows ? sequence.queries : 0;
  Cursor<S> cursor{};
  if (rows > 0) cursor.locate(p, job, place.kv_head, job.first_tile);
  if (is_guess) cursor.prefetch();

  bool is_stale = false;
  float key_scale = 1, value_scale = 1;
  int pass = 0;
  COREX_NO_UNROLL
  do {
    Inputs<S> inputs(p, sequence, place, rows, new_rows, pass);
    if (is_guess) wait_for_earlier_kernels();
    inputs.load();
    if (kIsFp8<S::kCache>)
      key_scale = p.key_scale.load(place.kv_head), value_scale = p.value_scale.load(place.kv_head);
    if (pass == 0 && rows > 0) {
      cursor.copy(shared.keys, cursor.own.key, S::kKeys - new_rows);
      cursor.copy(shared.values, cursor.own.value, S::kKeys - new_rows);
    }
    const Extent extent = extent_of(p, lane_index());
    const int2 block =
        cursor.own.entry < 0 ? int2{} : p.table.load(cursor.own.entry, sequence.index);
    key_scale = HeadScales::checked(key_scale), value_scale = HeadScales::checked(value_scale);
    if (model_type<S::kCache>(p) == DType::bf16) {
      inputs.template store<DType::bf16>(shared, key_scale, value_scale);
    } else {
      inputs.template store<DType::f16>(shared, key_scale, value_scale);
    }
    is_stale = is_guess && (!are_same(extent, guessed) || p.table.value(block) != cursor.own.block);
  } while (Inputs<S>::has_pass(rows, new_rows, ++pass));
  bool has_met_fault = cursor.own.is_faulty;
  wait_for_copy_groups<1>();
  if (__syncthreads_or(is_stale)) {
    wait_for_copies();
    __syncthreads();
    return false;
  }
  if (rows <= 0) return true;

  const int warp = threadIdx.x / kWarpSize;
  Scorer<S> scorer{warp % S::kRowTiles, warp / S::kRowTiles};
  Summer<S> summer{warp};
  scorer.load(shared.queries);
  bool is_faulty;
  COREX_NO_UNROLL
  for (int tile = job.first_tile;; ++tile) {
    const bool is_last = tile + 1 == job.end_tile;
    scorer.score(shared.keys);
    const int first_key = job.first_key(tile);
    if (tile == 0 || first_key < 0) scorer.mask(p, sequence, place, first_key);
    scorer.tell_largest(shared.exchange);
    if (!is_last) cursor.move_to(p, job, place.kv_head, tile + 1);
    __syncthreads();
    if (is_last) {
      close_copy_group();
    } else {
      has_met_fault |= cursor.own.is_faulty;
      cursor.copy(shared.keys, cursor.own.key);
    }
    scorer.weigh(shared.exchange, p.scale * key_scale, shared.weights);
    if (is_last) scorer.tell_totals(shared);
    wait_for_copy_groups<1>();
    is_faulty = __syncthreads_or(has_met_fault);
    summer.add(shared.exchange, shared.weights, shared.values);
    if (is_last) break;
    __syncthreads();
    cursor.copy(shared.values, cursor.own.value);
    wait_for_copy_groups<1>();
    __syncthreads();
  }
  store(p, job, place, rows, scorer, summer, shared, value_scale, is_faulty || sequence.is_faulty);
  return true;
}

#endif

// The bounds only set the registers. With 168 a block can start beside a projection's, and never
// beside another of its own, which would leave some multiprocessor idle.
template <typename S>
__global__ void __launch_bounds__(S::kRows <= 32 ? 384 : kThreads, 1)
    split_decode_kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char bytes[];
  const Shared<S> shared(bytes);
  const Place place{static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.z),
                    static_cast<int>(blockIdx.y) * S::kRows};
  let_next_kernel_start();
  bool is_guess = __CUDA_ARCH__ >= 900 && p.sequences <= kWarpSize;
  if (!is_guess) wait_for_earlier_kernels();
  DecodeJob<S::kKeys> job{};
  COREX_NO_UNROLL
  for (bool has_job = false;; is_guess = false) {
    Extent extent;
    if (!has_job) {
      extent = extent_of(p, lane_index());
      job = job.first_of(p, place.share, decode_of(p, lane_index(), extent));
    }
    has_job = attend<S>(p, job, place, shared, is_guess, extent);
    if (has_job && !job.advance(p, place.share)) return;
  }
#endif
}

template <typename S>
void launch_shape(const Params& p, const Cuda& device) {
  const auto kernel = split_decode_kernel<S>;
  const dim3 blocks(p.kv_heads, ceil_div(p.decode_queries * p.group.value, S::kRows),
                    p.decode_shares.value);
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), S::kSharedBytes);
  launch(device, {blocks, kThreads, S::kSharedBytes, true}, kernel, p);
}

}  // namespace

// No Qwen3.5 has heads of 128, so those get one instance.
int decode_rows(int rows, int head_size) {
  return head_size == 128 ? 32 : rows <= 16 ? 16 : rows <= 32 ? 32 : 64;
}

void launch_decode(const Params& p, Format format, const Cuda& device) {
  const int rows = decode_rows(p.decode_queries * p.group.value, format.size);
  with_format(format, [&](auto cache, auto size) {
    constexpr DType kCache = decltype(cache)::value;
    constexpr int kSize = decltype(size)::value;
    if constexpr (kSize == 256) {
      if (rows == 16) return launch_shape<Shape<kCache, kSize, 16>>(p, device);
      if (rows == 64) return launch_shape<Shape<kCache, kSize, 64>>(p, device);
    }
    launch_shape<Shape<kCache, kSize, 32>>(p, device);
  });
}

}  // namespace corex::attention
