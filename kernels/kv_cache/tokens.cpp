#include "kv_cache/tokens.h"

#include "common/rows.h"
#include "common/tasks.h"
#include "kv_cache/copy.h"

namespace corex {
namespace {

enum class Direction { into_cache, out_of_cache };

// Up to a pack of elements.
COREX_DEVICE void move_fp8(Direction direction, const Row& plain, const Row& cached, float scale) {
  const auto byte = [&](int64_t i) { return reinterpret_cast<uint8_t*>(cached.address(i)); };
  if (direction == Direction::out_of_cache) {
    for (int64_t i = 0; i < plain.size; ++i)
      plain.set(i, decode_fp8(*byte(i), cached.dtype) * scale);
    return;
  }
  const Fp8Pack bytes = quantize(plain.load(0), 1 / scale, cached.dtype);
  if (cached.size == kPack && cached.stride == 1 &&
      reinterpret_cast<uintptr_t>(cached.data) % sizeof(Fp8Pack) == 0) {
    *reinterpret_cast<Fp8Pack*>(cached.data) = bytes;
    return;
  }
  COREX_FOR_ELEMENT(j) {
    if (j < cached.size) *byte(j) = bytes.at[j / 4] >> j % 4 * 8;
  }
}

COREX_DEVICE void move_head(Direction direction, const Row& plain, const PagedCache& cache,
                            int64_t block, int64_t index, int64_t offset, const Team& team) {
  char* head = cache.head(block, index, offset);
  COREX_FOR_PACK(first, team, plain.size) {
    const int64_t end = smaller<int64_t>(first + kPack, plain.size);
    for (int64_t i = first, count; i < end; i += count) {
      count = smaller(cache.run_from(i), end - i);
      const Row cached = cache.run(head + cache.bytes_to(i), count);
      if (is_fp8(cached.dtype)) {
        move_fp8(direction, plain.slice(i, count), cached, cache.scale.of(index));
      } else if (direction == Direction::into_cache) {
        copy_elements(plain.slice(i, count), cached);
      } else {
        copy_elements(cached, plain.slice(i, count));
      }
    }
  }
}

void move_tokens(Direction direction, const CacheTokensArgs& a, const Target& device) {
  const int64_t heads = a.key.size[1], size = a.key.size[2], block_size = a.key_cache.block_size();
  for_each_task(
      device, {a.key.size[0] * heads, size}, COREX_TASK(int64_t task, const Team& team) {
        const TokenAndHead at(task, heads);
        const Row key = a.key.row(at.token, at.head), value = a.value.row(at.token, at.head);
        int64_t block, offset;
        if (direction == Direction::into_cache) {
          const int64_t slot = a.places.row().integer(at.token);
          block = slot < 0 ? -1 : slot / block_size;
          offset = slot % block_size;
        } else {
          block = a.places.row().integer(at.token / block_size);
          offset = at.token % block_size;
        }
        if (a.key_cache.has_block(block)) {
          move_head(direction, key, a.key_cache, block, at.head, offset, team);
          move_head(direction, value, a.value_cache, block, at.head, offset, team);
        } else if (direction == Direction::out_of_cache) {
          COREX_FOR_LANE(i, team, size) {
            key.set(i, not_a_number());
            value.set(i, not_a_number());
          }
        }
      });
}

bool moves_as_words(const View& plain, const PagedCache& cache) {
  return (plain.dtype == cache.view.dtype || is_fp8(cache.view.dtype)) &&
         size_of(plain.dtype) == 2 && cache.view.size[3] == 1 && plain.has_aligned_rows() &&
         cache.view.has_aligned_rows();
}

// A decode step waits for this, so the slot, the key and the value are all loaded at once.
void write_words(const CacheTokensArgs& a, const Target& device) {
  const int64_t heads = a.key.size[1], size = a.key.size[2], block_size = a.key_cache.block_size();
  for_each_task(
      device, {a.key.size[0] * heads, size}, COREX_TASK(int64_t task, const Team& team) {
        const TokenAndHead at(task, heads);
        const auto place = [&](const View& view, int64_t first, int64_t offset, int64_t i) {
          const int64_t element =
              first * view.stride[0] + at.head * view.stride[1] + offset * view.stride[2] + i;
          return view.data + size_of(view.dtype) * element;
        };
        COREX_FOR_PACK(i, team, size) {
          const Words key = *reinterpret_cast<const Words*>(place(a.key, at.token, 0, i));
          const Words value = *reinterpret_cast<const Words*>(place(a.value, at.token, 0, i));
          const int64_t slot = a.places.row().integer(at.token);
          const int64_t block = slot / block_size, offset = slot - block * block_size;
          if (slot < 0 || !a.key_cache.has_block(block)) return;
          const auto store = [&](const Words& own, DType type, const PagedCache& cache) {
            char* to = place(cache.view, block, offset, i);
            if (!is_fp8(cache.view.dtype)) {
              *reinterpret_cast<Words*>(to) = own;
              return;
            }
            *reinterpret_cast<Fp8Pack*>(to) =
                quantize(decode_pack(own, type), 1 / cache.scale.of(at.head), cache.view.dtype);
          };
          store(key, a.key.dtype, a.key_cache);
          store(value, a.value.dtype, a.value_cache);
        }
      });
}

}  // namespace

void write_kv(const CacheTokensArgs& a, const Target& device) {
  if (moves_as_words(a.key, a.key_cache) && moves_as_words(a.value, a.value_cache)) {
    return write_words(a, device);
  }
  move_tokens(Direction::into_cache, a, device);
}

void gather_kv(const CacheTokensArgs& a, const Target& device) {
  move_tokens(Direction::out_of_cache, a, device);
}

}  // namespace corex
