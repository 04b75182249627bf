// A task takes a tile of rows, each a query head of a token, that share a sequence and a KV head.
// Everything in scratch has the rows as its last dimension, so both products run along them and the
// softmax needs no reduction between lanes. A lane owns a strip: eight keys, or eight columns.
#include "attention/paged_attention.h"

#include "common/tasks.h"

#ifdef __CUDACC__
#define COREX_VECTORISE COREX_UNROLL
#else
#define COREX_VECTORISE _Pragma("omp simd")
#endif

namespace corex {
namespace {

// Wider heads go a panel of columns at a time. The gap spreads a GPU's lanes over the banks.
#ifdef __CUDACC__
constexpr int kTileRows = 8, kTileKeys = 256, kPanel = 256, kStripGap = 4;
#else
constexpr int kTileRows = 64, kTileKeys = 64, kPanel = 256, kStripGap = 16;
#endif

struct alignas(4 * kStripGap) Strip {
  float at[kPack][kTileRows];
  float gap[kStripGap];
};

struct Scratch {
  Strip query[kPanel / kPack], out[kPanel / kPack];
  Strip scores[kTileKeys / kPack];          // and then their weights
  char *key[kTileKeys], *value[kTileKeys];  // null past the last one
  float top[kTileRows], total[kTileRows], rescale[kTileRows];
};

constexpr int64_t kScratchFloats = (sizeof(Scratch) + alignof(Scratch)) / sizeof(float);
#ifdef __CUDACC__
static_assert(kScratchFloats <= kMaxGpuScratchFloats);
#endif

COREX_DEVICE Scratch& scratch_of(const Team& team) {
  char* bytes = reinterpret_cast<char*>(team.scratch);
  return *reinterpret_cast<Scratch*>(bytes +
                                     -reinterpret_cast<uintptr_t>(bytes) % alignof(Scratch));
}

struct Tile {
  int64_t sequence, first_token, queries, cached;
  int64_t kv_head, group;
  int64_t first_row;  // within the sequence
  int rows;
  int64_t first_column;  // of the output

  COREX_DEVICE int64_t query(int row) const { return (first_row + row) / group; }
  COREX_DEVICE int64_t token(int row) const { return first_token + query(row); }
  COREX_DEVICE int64_t head(int row) const { return kv_head * group + (first_row + row) % group; }
  COREX_DEVICE int padded_rows() const { return (rows + kPack - 1) / kPack * kPack; }
};

// The host does not know the lengths, so each sequence is allowed one tile that is not full.
COREX_INLINE int64_t tiles_before(int64_t sequence, int64_t token, int64_t group) {
  return token * group / kTileRows + sequence;
}

// False for a spare tile, and for one whose sequence cannot be right.
COREX_DEVICE bool find_tile(const PagedAttentionArgs& a, int64_t index, Tile& tile) {
  const int64_t tokens = a.query.size[0], last = a.sequences() - 1;
  int64_t b = 0;
  for (int64_t high = last; b < high;) {
    const int64_t middle = (b + high + 1) / 2;
    const int64_t start = larger<int64_t>(smaller(a.start(middle), tokens), 0);
    if (tiles_before(middle, start, tile.group) <= index) {
      b = middle;
    } else {
      high = middle - 1;
    }
  }
  const int64_t first = a.start(b), end = a.start(b + 1);
  if (first < 0 || first >= end || end > tokens) return false;
  if (a.only_decodes && end - first > a.decode_queries) return false;
  if ((b > 0 && a.start(b - 1) > first) || (b < last && a.start(b + 2) < end)) return false;
  tile.sequence = b;
  tile.first_token = first;
  tile.queries = end - first;
  tile.cached = a.lengths.row().integer(b);
  tile.first_row = (index - tiles_before(b, first, tile.group)) * kTileRows;
  const int64_t rows_left = tile.queries * tile.group - tile.first_row;
  if (tile.first_row < 0 || rows_left <= 0) return false;
  tile.rows = smaller<int64_t>(rows_left, kTileRows);
  return tile.cached >= (a.queries_are_cached() ? tile.queries : 0) && tile.cached <= a.capacity();
}

COREX_DEVICE int panel_strips(int64_t size, int64_t first_column) {
  return ceil_div(smaller<int64_t>(size - first_column, kPanel), kPack);
}

// Eight columns of eight heads, a head after another.
constexpr int kSquare = kPack * kPack;
using Square = float[kSquare];

// Zeros stand for the heads and columns that do not exist.
template <typename Element>
COREX_DEVICE void fetch(const PagedCache& cache, char* const* heads, int64_t column, int64_t size,
                        Element (&square)[kSquare]) {
  struct alignas(sizeof(Element) == 1 ? kPack : sizeof(Words)) Whole {
    Element at[kPack];
  };
  const int64_t count = smaller<int64_t>(size - column, kPack), first = cache.bytes_to(column);
  const int64_t step = cache.view.stride_bytes(4);
  const bool is_one_run = count == kPack && cache.run_from(column) >= kPack;
  int64_t bytes[kPack];
  COREX_FOR_ELEMENT(j) bytes[j] = is_one_run ? first + j * step : cache.bytes_to(column + j);
  COREX_FOR_ELEMENT(i) {
    const char* head = heads[i];
    if (head && is_one_run && step == sizeof(Element) &&
        reinterpret_cast<uintptr_t>(head + first) % alignof(Whole) == 0) {
      const Whole whole = *reinterpret_cast<const Whole*>(head + first);
      memcpy(square + i * kPack, &whole, sizeof(Whole));
    } else if (head && count == kPack) {
      COREX_FOR_ELEMENT(j)
        square[i * kPack + j] = *reinterpret_cast<const Element*>(head + bytes[j]);
    } else {
      COREX_FOR_ELEMENT(j) {
        square[i * kPack + j] =
            head && j < count ? *reinterpret_cast<const Element*>(head + bytes[j]) : 0;
      }
    }
  }
}

COREX_DEVICE void load_square(const PagedCache& cache, char* const* heads, int64_t column,
                              int64_t size, float scale, Square& square) {
  if (cache.view.dtype == DType::f32) return fetch(cache, heads, column, size, square);
  if (is_fp8(cache.view.dtype)) {
    uint8_t bytes[kSquare];
    fetch(cache, heads, column, size, bytes);
    COREX_VECTORISE for (int i = 0; i < kSquare; ++i) square[i] =
        decode_fp8(bytes[i], cache.view.dtype) * scale;
    return;
  }
  uint16_t bits[kSquare];
  fetch(cache, heads, column, size, bits);
  if (cache.view.dtype == DType::f16) {
    COREX_VECTORISE for (int i = 0; i < kSquare; ++i) square[i] = decode(bits[i], DType::f16);
  } else {
    COREX_VECTORISE for (int i = 0; i < kSquare; ++i) square[i] = decode(bits[i], DType::bf16);
  }
}

template <bool kTransposed, int kRows>
COREX_DEVICE void add_product_rows(const Square& square, const Strip& in, Strip& sums,
                                   int first_row) {
  COREX_FOR_ELEMENT(i) {
    const auto term = [&](int j, int row) {
      return square[kTransposed ? j * kPack + i : i * kPack + j] * in.at[j][row];
    };
    COREX_VECTORISE for (int r = 0; r < kRows; ++r) {
      const int row = first_row + r;
      sums.at[i][row] += ((term(0, row) + term(1, row)) + (term(2, row) + term(3, row))) +
                         ((term(4, row) + term(5, row)) + (term(6, row) + term(7, row)));
    }
  }
}

// sums += square * in, or its transpose * in.
template <bool kTransposed>
COREX_DEVICE void add_product(const Square& square, const Strip& in, Strip& sums, int rows) {
  int row = 0;
  if constexpr (kTileRows > kPack) {
    for (; row + 2 * kPack <= rows; row += 2 * kPack) {
      add_product_rows<kTransposed, 2 * kPack>(square, in, sums, row);
    }
  }
  if (row < rows) add_product_rows<kTransposed, kPack>(square, in, sums, row);
}

COREX_DEVICE void clear(Strip* strips, int count, int rows, const Team& team) {
  COREX_FOR_LANE(strip, team, count) {
    for (int first = 0; first < rows; first += kPack) {
      COREX_FOR_ELEMENT(i)
        COREX_FOR_ELEMENT(r) strips[strip].at[i][first + r] = 0;
    }
  }
}

COREX_DEVICE void load_queries(const PagedAttentionArgs& a, const Tile& tile, int64_t first_column,
                               Scratch& s, const Team& team) {
  const int strips = panel_strips(a.query.size[2], first_column);
  for (int row = 0; row < tile.padded_rows(); ++row) {
    const int source = smaller(row, tile.rows - 1);
    const Row query = a.query.row(tile.token(source), tile.head(source));
    COREX_FOR_LANE(strip, team, strips) {
      const Pack pack = query.load(first_column + strip * kPack);
      COREX_FOR_ELEMENT(j) s.query[strip].at[j][row] = pack.at[j];
    }
  }
}

// Up to kTileKeys keys, all cached or all new.
struct Keys {
  bool are_new;
  int64_t first;  // among the sequence's cached ones, or among its new ones
  int count;

  COREX_DEVICE int strips() const { return (count + kPack - 1) / kPack; }
};

// False, in every lane, if a block lies outside the cache.
COREX_DEVICE bool locate(const PagedAttentionArgs& a, const Tile& tile, const Keys& keys,
                         Scratch& s, const Team& team) {
  int32_t is_outside = 0;
  COREX_FOR_LANE(k, team, keys.strips() * kPack) {
    s.key[k] = s.value[k] = nullptr;
    if (k >= keys.count) continue;
    const int64_t position = keys.first + k, block_size = a.key_cache.block_size();
    if (keys.are_new) {
      s.key[k] = a.new_key.head(0, tile.kv_head, tile.first_token + position);
      s.value[k] = a.new_value.head(0, tile.kv_head, tile.first_token + position);
      continue;
    }
    const int64_t block = a.block_table.row(tile.sequence).integer(position / block_size);
    if (a.key_cache.has_block(block)) {
      s.key[k] = a.key_cache.head(block, tile.kv_head, position % block_size);
      s.value[k] = a.value_cache.head(block, tile.kv_head, position % block_size);
    } else {
      is_outside = 1;
    }
  }
  team.sync();
  return team.max(is_outside) == 0;
}

COREX_DEVICE void score(const PagedAttentionArgs& a, const Tile& tile, const Keys& keys, Scratch& s,
                        const Team& team) {
  const PagedCache cache = keys.are_new ? a.new_key : a.key_cache;
  const float scale = cache.scale.of(tile.kv_head);
  const int64_t size = a.query.size[2];
  clear(s.scores, keys.strips(), tile.padded_rows(), team);
  for (int64_t first_column = 0; first_column < size; first_column += kPanel) {
    if (size > kPanel) {
      load_queries(a, tile, first_column, s, team);
      team.sync();
    }
    const int column_strips = panel_strips(size, first_column);
    COREX_FOR_LANE(strip, team, keys.strips()) {
      COREX_NO_UNROLL
      for (int c = 0; c < column_strips; ++c) {
        alignas(Strip) Square square;
        load_square(cache, s.key + strip * kPack, first_column + c * kPack, size, scale, square);
        add_product<false>(square, s.query[c], s.scores[strip], tile.padded_rows());
      }
    }
    team.sync();
  }
}

// How many of the cached keys, or of the new ones, a row sees.
COREX_DEVICE int64_t keys_seen(const PagedAttentionArgs& a, const Tile& tile, bool are_new,
                               int row) {
  const int64_t later_queries = tile.queries - 1 - tile.query(row);
  if (are_new) return tile.queries - (a.causal ? later_queries : 0);
  return tile.cached - (a.queries_are_cached() ? later_queries : 0);
}

// Turns scores into weights relative to each row's largest score so far.
COREX_DEVICE void weigh(const PagedAttentionArgs& a, const Tile& tile, const Keys& keys, Scratch& s,
                        const Team& team) {
  COREX_FOR_LANE(row, team, tile.rows) {
    const int64_t seen_from_here = keys_seen(a, tile, keys.are_new, row) - keys.first;
    const unsigned seen = larger<int64_t>(smaller<int64_t>(seen_from_here, keys.count), 0);
    const auto entry = [&](unsigned k) -> float& { return s.scores[k / kPack].at[k % kPack][row]; };
    float top = s.top[row], total = 0;
    for (unsigned k = 0; k < seen; ++k) top = larger(top, unfused_product(entry(k), a.scale));
    const float base = top == -INFINITY ? 0.0f : top;
    for (unsigned k = 0; k < seen; ++k) {
      total += entry(k) = exponential(unfused_product(entry(k), a.scale) - base);
    }
    for (int k = seen; k < keys.strips() * kPack; ++k) entry(k) = 0;
    s.rescale[row] = exponential(s.top[row] - base);
    s.total[row] = s.total[row] * s.rescale[row] + total;
    s.top[row] = top;
  }
  team.sync();
}

COREX_DEVICE void add_values(const PagedAttentionArgs& a, const Tile& tile, const Keys& keys,
                             Scratch& s, const Team& team) {
  const PagedCache cache = keys.are_new ? a.new_value : a.value_cache;
  const float scale = cache.scale.of(tile.kv_head);
  const int64_t size = a.query.size[2];
  COREX_FOR_LANE(strip, team, panel_strips(size, tile.first_column)) {
    for (int first = 0; first < tile.padded_rows(); first += kPack) {
      Pack rescale;
      COREX_FOR_ELEMENT(r) rescale.at[r] = s.rescale[first + r];
      COREX_FOR_ELEMENT(j)
        COREX_FOR_ELEMENT(r) s.out[strip].at[j][first + r] *= rescale.at[r];
    }
    COREX_NO_UNROLL
    for (int k = 0; k < keys.strips(); ++k) {
      alignas(Strip) Square square;
      load_square(cache, s.value + k * kPack, tile.first_column + strip * kPack, size, scale,
                  square);
      add_product<true>(square, s.scores[k], s.out[strip], tile.padded_rows());
    }
  }
  team.sync();
}

COREX_DEVICE void store(const PagedAttentionArgs& a, const Tile& tile, const Scratch& s,
                        const Team& team) {
  const int strips = panel_strips(a.query.size[2], tile.first_column);
  for (int row = 0; row < tile.rows; ++row) {
    const float total = s.total[row], inverse = total == 0 ? 0.0f : 1.0f / total;
    const Row out = a.out.row(tile.token(row), tile.head(row));
    COREX_FOR_LANE(strip, team, strips) {
      Pack pack;
      COREX_FOR_ELEMENT(j) pack.at[j] = s.out[strip].at[j][row] * inverse;
      out.store(tile.first_column + strip * kPack, pack);
    }
    if (team.lane == 0 && tile.first_column == 0) {
      a.lse.row(tile.token(row)).set(tile.head(row), s.top[row] + logf(total));
    }
  }
}

COREX_DEVICE void attend(const PagedAttentionArgs& a, const Tile& tile, const Team& team) {
  Scratch& s = scratch_of(team);
  const int64_t size = a.query.size[2];
  if (size <= kPanel) load_queries(a, tile, 0, s, team);
  clear(s.out, panel_strips(size, tile.first_column), tile.padded_rows(), team);
  COREX_FOR_LANE(row, team, kTileRows) {
    s.top[row] = -INFINITY;
    s.total[row] = s.rescale[row] = 0;
  }
  team.sync();
  COREX_NO_UNROLL
  for (int pass = 0; pass < (a.new_key.view ? 2 : 1); ++pass) {
    const int64_t end = keys_seen(a, tile, pass == 1, tile.rows - 1);
    for (int64_t first = 0; first < end; first += kTileKeys) {
      const Keys keys{pass == 1, first, static_cast<int>(smaller<int64_t>(end - first, kTileKeys))};
      if (!locate(a, tile, keys, s, team)) return;
      score(a, tile, keys, s, team);
      weigh(a, tile, keys, s, team);
      add_values(a, tile, keys, s, team);
    }
  }
  store(a, tile, s, team);
}

// Zeros for padding, and NaN where a tile is due, which stays if the tile finds a fault.
void fill_outputs(const PagedAttentionArgs& a, const Target& device) {
  const int64_t tokens = a.query.size[0], heads = a.query.size[1], size = a.query.size[2];
  for_each_task(
      device, {tokens * heads, size}, COREX_TASK(int64_t task, const Team& team) {
        const int64_t token = task / heads, head = task % heads;
        const int64_t first = a.start(0), end = a.start(a.sequences());
        const int64_t last = a.sequences() - 1;
        const bool ascends = last < 0 || (first <= a.start(1) && a.start(last) <= end);
        const bool is_padding = ascends && 0 <= first && first <= end && end <= tokens &&
                                (token < first || token >= end);
        Pack filler;
        COREX_FOR_ELEMENT(j) filler.at[j] = is_padding ? 0.0f : not_a_number();
        COREX_FOR_PACK(i, team, size) a.out.row(token, head).store(i, filler);
        if (team.lane == 0) a.lse.row(token).set(head, is_padding ? -INFINITY : not_a_number());
      });
}

}  // namespace

void paged_attention(const PagedAttentionArgs& a, const Target& device) {
  if (attend_on_tensor_cores(a, device)) return;
  fill_outputs(a, device);
  if (a.query.size[0] == 0 || a.sequences() == 0 || attend_in_vectors(a, device)) return;
  const int64_t kv_heads = a.key_cache.view.size[1], group = a.query.size[1] / kv_heads;
  const int64_t tiles = tiles_before(a.sequences(), a.query.size[0], group);
  const int64_t panels = ceil_div(a.query.size[2], kPanel);
  const Tasks tasks{tiles * kv_heads * panels, kTileKeys * kPanel, kScratchFloats, true, true};
  for_each_task(
      device, tasks, COREX_TASK(int64_t task, const Team& team) {
        Tile tile;
        tile.group = group;
        tile.kv_head = task / tiles % kv_heads;
        tile.first_column = task / (tiles * kv_heads) * kPanel;
        // Later tiles see more keys. Taking from both ends in turn evens out the CPU's threads.
        const int64_t turn = task % tiles, index = turn % 2 ? turn / 2 : tiles - 1 - turn / 2;
        if (find_tile(a, index, tile)) attend(a, tile, team);
      });
}

}  // namespace corex
