// paged_attention.h on the CPU's vector kernels. A tile's rows are query heads of tokens that share
// a sequence and a KV head. They meet keys and values that are widened once for all of them.
#include <algorithm>
#include <array>
#include <vector>

#include "attention/paged_attention.h"
#include "cpu/workers.h"

namespace corex {
namespace {

constexpr int64_t kTileRows = 96, kTileKeys = 64, kKeysAhead = 6;
constexpr int64_t kSpanKeys = 1024;  // a decode step shares its keys among threads in such spans

struct Tile {
  int64_t sequence, first_token, queries, cached, keys;  // of the whole sequence
  int64_t kv_head, group, first_row = 0, rows = 0;
  int64_t first_span = 0, spans = 0;

  int64_t query(int64_t row) const { return (first_row + row) / group; }
  int64_t token(int64_t row) const { return first_token + query(row); }
  int64_t head(int64_t row) const { return kv_head * group + (first_row + row) % group; }
  int64_t seen(int64_t row, bool causal) const {
    return keys - (causal ? queries - 1 - query(row) : 0);
  }
};

// A tile's sums over some of its keys.
struct Span {
  int64_t tile, first_key, end_key;
  std::vector<float> out{};
  std::vector<RunningSoftmax> softmax{};
};

std::array<float, 256> numbers_of(DType type) {
  std::array<float, 256> numbers;
  for (int bits = 0; bits < 256; ++bits) numbers[bits] = decode_fp8(bits, type);
  return numbers;
}

void widen_fp8(const Row& from, float scale, float* to) {
  static const auto e4m3 = numbers_of(DType::e4m3), e5m2 = numbers_of(DType::e5m2);
  const auto& numbers = from.dtype == DType::e4m3 ? e4m3 : e5m2;
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(from.data);
  for (int64_t i = 0; i < from.size; ++i) to[i] = numbers[bytes[i * from.stride]] * scale;
}

class Attender {
 public:
  Attender(const PagedAttentionArgs& args, const VectorKernels& kernels)
      : a_(args),
        kernels_(kernels),
        size_(args.query.size[2]),
        pitch_(whole_steps(size_)),
        queries_(kTileRows * pitch_),
        keys_(kTileKeys * pitch_),
        values_(kTileKeys * pitch_),
        scores_(kTileRows * kTileKeys),
        rescale_(kTileRows) {}

  void attend(const Tile& tile, Span& span) const {
    span.out.assign(ceil_div(tile.rows, ValueSums::kRowUnit) * ValueSums::kRowUnit * pitch_, 0);
    span.softmax.assign(tile.rows, {-INFINITY, 0});
    for (int64_t row = 0; row < tile.rows; ++row)
      kernels_.widen(a_.query.row(tile.token(row), tile.head(row)), queries_ + row * pitch_);
    char* const key_bytes = reinterpret_cast<char*>(+keys_);
    const Weight keys{{key_bytes, DType::f32, 3, {1, kTileKeys, pitch_}, {0, pitch_, 1}}};

    for (int64_t first = span.first_key; first < span.end_key; first += kTileKeys) {
      const int64_t count = smaller(span.end_key - first, +kTileKeys);
      for (int64_t k = 0; k < count; ++k) {
        widen_head(a_.key_cache, a_.new_key, tile, first + k, keys_ + k * pitch_);
        widen_head(a_.value_cache, a_.new_value, tile, first + k, values_ + k * pitch_);
      }
      kernels_.multiply(
          {keys, 0, 0, count, pitch_, queries_, tile.rows, pitch_, scores_, kTileKeys});
      for (int64_t row = 0; row < tile.rows; ++row) {
        const int64_t seen = std::clamp<int64_t>(tile.seen(row, a_.causal) - first, 0, count);
        rescale_[row] =
            kernels_.weigh(scores_ + row * kTileKeys, seen, kTileKeys, a_.scale, span.softmax[row]);
      }
      kernels_.add_values(
          {span.out.data(), rescale_, scores_, values_, tile.rows, count, kTileKeys, pitch_});
    }
  }

 private:
  char* cached_head(const PagedCache& cache, const Tile& tile, int64_t position) const {
    const int64_t block = a_.block_table.row(tile.sequence).integer(position / cache.block_size());
    return cache.head(block, tile.kv_head, position % cache.block_size());
  }

  // Other heads lie between two tokens' ones, which keeps the CPU from fetching the next by itself.
  void fetch_head(const PagedCache& cache, const Tile& tile, int64_t position) const {
    if (position < tile.cached)
      fetch_row(cache.run(cached_head(cache, tile, position), cache.run_from(0)));
  }

  void widen_head(const PagedCache& cached, const PagedCache& fresh, const Tile& tile,
                  int64_t position, float* to) const {
    fetch_head(cached, tile, position + kKeysAhead);
    const PagedCache& cache = position < tile.cached ? cached : fresh;
    char* head = position < tile.cached
                     ? cached_head(cached, tile, position)
                     : cache.head(0, tile.kv_head, tile.first_token + position - tile.cached);
    for (int64_t i = 0; i < size_; i += cache.run_from(0)) {
      const Row run = cache.run(head + cache.bytes_to(i), cache.run_from(0));
      if (is_fp8(run.dtype)) {
        widen_fp8(run, cache.scale.of(tile.kv_head), to + i);
      } else {
        kernels_.widen(run, to + i);
      }
    }
  }

  const PagedAttentionArgs& a_;
  const VectorKernels& kernels_;
  int64_t size_, pitch_;
  FloatBuffer queries_, keys_, values_, scores_, rescale_;
};

// Joins the tile's spans into its outputs, and frees them.
void finish(const PagedAttentionArgs& a, const Tile& tile, Span* spans,
            const VectorKernels& kernels) {
  const int64_t pitch = whole_steps(a.query.size[2]);
  const FloatBuffer out(pitch);
  for (int64_t row = 0; row < tile.rows; ++row) {
    float top = -INFINITY, total = 0;
    for (int64_t s = 0; s < tile.spans; ++s) top = larger(top, spans[s].softmax[row].top);
    const auto share = [&](int64_t s) {
      return top == -INFINITY ? 1.0f : expf(spans[s].softmax[row].top - top);
    };
    for (int64_t s = 0; s < tile.spans; ++s) total += spans[s].softmax[row].total * share(s);
    std::fill_n(+out, pitch, 0.0f);
    for (int64_t s = 0; s < tile.spans && total != 0; ++s)
      kernels.add_terms(out, &spans[s].out[row * pitch], share(s) / total, DType::f32, pitch);
    kernels.narrow(out, a.out.row(tile.token(row), tile.head(row)));
    a.lse.row(tile.token(row)).set(tile.head(row), top + logf(total));
  }
  for (int64_t s = 0; s < tile.spans; ++s) spans[s] = {};
}

}  // namespace

bool attend_in_vectors(const PagedAttentionArgs& a, const Cpu& device) {
  if (!device.vectors) return false;
  const int64_t kv_heads = a.key_cache.view.size[1], group = a.query.size[1] / kv_heads;
  std::vector<Tile> tiles;
  std::vector<Span> spans;
  for (int64_t b = 0; b < a.sequences(); ++b) {
    const int64_t queries = a.start(b + 1) - a.start(b), cached = a.lengths.row().integer(b);
    const int64_t rows = queries * group, keys = cached + (a.new_key.view ? queries : 0);
    const bool is_split = rows <= kTileRows && !a.invariant;
    // Later tiles see more keys, and so go first.
    for (int64_t i = ceil_div(rows, kTileRows) * kv_heads - 1; i >= 0; --i) {
      Tile tile{b, a.start(b), queries, cached, keys, i % kv_heads, group};
      tile.first_row = i / kv_heads * kTileRows;
      tile.rows = smaller(rows - tile.first_row, +kTileRows);
      tile.first_span = spans.size();
      const int64_t end = tile.seen(tile.rows - 1, a.causal), length = is_split ? kSpanKeys : end;
      for (int64_t first = 0; tile.spans == 0 || first < end; first += length, ++tile.spans)
        spans.push_back({static_cast<int64_t>(tiles.size()), first, smaller(first + length, end)});
      tiles.push_back(tile);
    }
  }
  std::vector<std::atomic<int64_t>> done(tiles.size());
  draw_tasks(device, spans.size(), [&] {
    return [&, attender = Attender(a, *device.vectors)](int64_t task) {
      const int64_t index = spans[task].tile;
      const Tile& tile = tiles[index];
      attender.attend(tile, spans[task]);
      if (++done[index] == tile.spans) finish(a, tile, &spans[tile.first_span], *device.vectors);
    };
  });
  return true;
}

}  // namespace corex
