// How the decode kernel's blocks divide the keys. The tiles of all its sequences stand in one line,
// and each share is an equal run of it, so it may hold a part of one sequence or several whole.
// A sequence's tiles count back from its end: the first holds every key that a query may not see.
#pragma once

#include "attention/tensor_cores.cuh"
#include "common/running_sum.cuh"

namespace corex::attention {

#if __CUDA_ARCH__ >= 800

__device__ __forceinline__ Extent extent_of(const Params& p, int index) {
  return {p, smaller(index, p.sequences - 1)};
}

// A sequence of the prefill's has no queries here.
__device__ __forceinline__ Sequence decode_of(const Params& p, int index, const Extent& extent) {
  const Sequence sequence = sequence_of(p, index, extent);
  return index < p.sequences && sequence.queries <= p.decode_queries ? sequence : Sequence{index};
}

__device__ __forceinline__ Sequence read_decode(const Params& p, int index) {
  return decode_of(p, index, extent_of(p, index));
}

__device__ __forceinline__ bool are_same(const Extent& a, const Extent& b) {
  const auto differ = [](int2 one, int2 other) { return (one.x ^ other.x) | (one.y ^ other.y); };
  return (differ(a.length, b.length) | differ(a.first, b.first) | differ(a.end, b.end)) == 0;
}

// Queries without keys take a tile too, which gives their zeros.
template <int kKeys>
__device__ __forceinline__ int tiles_of(const Sequence& sequence) {
  return sequence.queries > 0 ? larger((sequence.keys + kKeys - 1u) / kKeys, 1u) : 0;
}

// A block that turns to another sequence loses some tiles' time. So each sequence starts a share of
// its own, if that lengthens the shares but little: memory needs only most of the chip. Otherwise a
// gap after each sequence stands for that time.
struct Line {
  static constexpr int kGap = 3;
  unsigned quota, length;  // of a share, and of all
  bool is_aligned;

  static __device__ unsigned quota_of(const Params& p, int length) {
    return larger(p.decode_shares.divide(length + p.decode_shares.value - 1), 1);
  }

  // For a whole warp. Lane b has the tiles of sequence b. One loop tries each layout, since a block
  // waits for every instruction that it has not run before.
  template <int kKeys>
  static __device__ Line of(const Params& p, int own_tiles) {
    enum { kPacked, kTight, kSpaced, kLoose };
    const int more_tiles =
        p.sequences > kWarpSize ? tiles_of<kKeys>(read_decode(p, kWarpSize + lane_index())) : 0;
    Line line{1, 0, true}, spaced{};
    COREX_NO_UNROLL
    for (int layout = kPacked;; ++layout) {
      unsigned own = line.units_of(own_tiles) + line.units_of(more_tiles);
      COREX_NO_UNROLL
      for (int first = 2 * kWarpSize; first < p.sequences; first += kWarpSize)
        own += line.units_of(tiles_of<kKeys>(read_decode(p, first + lane_index())));
      const unsigned units = __reduce_add_sync(kWholeWarp, own), quota = quota_of(p, units);
      if (line.is_aligned && quota == 1) return {line.quota, units * line.quota, true};
      if (layout == kLoose) return spaced;
      spaced = {quota, units, false};
      line = {layout == kSpaced ? quota + quota / 16 : quota, 0, layout != kTight};
    }
  }

  // What a sequence takes of the line: shares if that is aligned, or else tiles.
  __device__ int units_of(int tiles) const {
    return is_aligned ? (tiles + quota - 1) / quota : tiles > 0 ? tiles + kGap : 0;
  }

  __device__ int room_of(int tiles) const { return units_of(tiles) * (is_aligned ? quota : 1); }
};

// One sequence's tiles within a share. The whole warp holds the same.
template <int kKeys>
struct DecodeJob {
  Sequence sequence;
  int first_tile, end_tile;  // within the sequence
  int first_share, parts;
  int next_start;  // in the line

  // Of the only sequence. A spare share has a job without queries.
  __device__ static DecodeJob of_one(const Line& line, int share, const Sequence& sequence) {
    const int first = share * line.quota, end = smaller(first + line.quota, line.length);
    const int parts = (line.length + line.quota - 1) / line.quota;
    return {first < end ? sequence : Sequence{}, first, end, 0, parts, INT32_MAX};
  }

  // The share's first job. Lane b holds sequence b in `own`.
  __device__ static DecodeJob first_of(const Params& p, const Line& line, int share, Sequence own) {
    DecodeJob job{};
    const int share_start = share * line.quota;
    COREX_NO_UNROLL
    for (int first = 0, before = 0; share_start < line.length;
         own = read_decode(p, first + lane_index())) {
      const int tiles = tiles_of<kKeys>(own), room = line.room_of(tiles);
      const int start = before + running_sum(room) - room;
      if (const unsigned beyond =
              __ballot_sync(kWholeWarp, tiles > 0 && start + tiles > share_start)) {
        const int owner = __ffs(beyond) - 1;
        const auto of_owner = [&](int value) { return __shfl_sync(kWholeWarp, value, owner); };
        if (of_owner(start) >= share_start + line.quota) break;
        job.sequence = {first + owner,         of_owner(own.first_token),
                        of_owner(own.queries), of_owner(own.cached),
                        of_owner(own.keys),    of_owner(own.is_faulty) != 0};
        job.place(line, share, of_owner(start));
        break;
      }
      if ((first += kWarpSize) >= p.sequences) break;
      before = __shfl_sync(kWholeWarp, start + room, kWarpSize - 1);
    }
    return job;
  }

  // False after the share's last job.
  __device__ bool advance(const Params& p, const Line& line, int share) {
    if (sequence.queries == 0 || next_start >= smaller((share + 1) * line.quota, line.length))
      return false;
    do {
      sequence = read_decode(p, sequence.index + 1);
    } while (sequence.queries == 0);
    place(line, share, next_start);
    return true;
  }

  // Negative where the tile starts before the sequence does.
  __device__ int first_key(int tile) const { return sequence.keys - (tile + 1) * kKeys; }

 private:
  __device__ void place(const Line& line, int share, int start) {
    const int tiles = tiles_of<kKeys>(sequence);
    first_share = start / line.quota, parts = (start + tiles - 1) / line.quota - first_share + 1;
    next_start = start + (line.is_aligned ? parts * line.quota : tiles + Line::kGap);
    int first = share * line.quota - start, count = line.quota;
    if (line.is_aligned)
      count = (tiles + parts - 1u) / parts, first = (share - first_share) * count;
    first_tile = larger(first, 0), end_tile = smaller(first + count, tiles);
  }
};

#endif

}  // namespace corex::attention
