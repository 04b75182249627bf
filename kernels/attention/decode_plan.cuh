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

// One sequence's tiles within a share. The whole warp holds the same.
template <int kKeys>
struct DecodeJob {
  Sequence sequence;
  int first_tile, end_tile;  // within the sequence
  int first_share, parts;

  // The share's first job. Lane b holds sequence b in `own`.
  __device__ static DecodeJob first_of(const Params& p, int share, Sequence own) {
    unsigned all_tiles = tiles_of(own);
    COREX_NO_UNROLL
    for (int first = kWarpSize; first < p.sequences; first += kWarpSize) {
      all_tiles += tiles_of(read_decode(p, first + lane_index()));
    }
    DecodeJob job{};
    job.all_tiles_ = __reduce_add_sync(kWholeWarp, all_tiles);
    job.quota_ = p.decode_shares.divide(job.all_tiles_ + p.decode_shares.value - 1);
    const int start = share * job.quota_;
    if (start >= job.all_tiles_) return job;

    COREX_NO_UNROLL
    for (int first = 0, before = 0;; own = read_decode(p, (first += kWarpSize) + lane_index())) {
      const int end = before + running_sum(tiles_of(own));
      if (const unsigned beyond = __ballot_sync(kWholeWarp, end > start)) {
        const int owner = __ffs(beyond) - 1;
        const auto of_owner = [&](int value) { return __shfl_sync(kWholeWarp, value, owner); };
        job.sequence = {first + owner,         of_owner(own.first_token),
                        of_owner(own.queries), of_owner(own.cached),
                        of_owner(own.keys),    of_owner(own.is_faulty) != 0};
        job.place(share, of_owner(end - tiles_of(own)));
        return job;
      }
      before = __shfl_sync(kWholeWarp, end, kWarpSize - 1);
    }
  }

  // False after the share's last job. A spare share has one without queries.
  __device__ bool advance(const Params& p, int share) {
    const int end = before_ + tiles_of(sequence);
    if (sequence.queries == 0 || end >= smaller((share + 1) * quota_, all_tiles_)) return false;
    do {
      sequence = read_decode(p, sequence.index + 1);
    } while (sequence.queries == 0);
    place(share, end);
    return true;
  }

  // Negative where the tile starts before the sequence does.
  __device__ int first_key(int tile) const { return sequence.keys - (tile + 1) * kKeys; }

  int all_tiles_, quota_, before_;

 private:
  // Queries without keys take a tile too, which gives their zeros.
  static __device__ int tiles_of(const Sequence& sequence) {
    return sequence.queries > 0 ? larger((sequence.keys + kKeys - 1u) / kKeys, 1u) : 0;
  }

  __device__ void place(int share, int before) {
    const int tiles = tiles_of(sequence);
    before_ = before;
    first_tile = larger(share * quota_ - before, 0);
    end_tile = smaller((share + 1) * quota_ - before, tiles);
    first_share = static_cast<unsigned>(before) / quota_;
    parts = (before + tiles - 1u) / quota_ - first_share + 1;
  }
};

#endif

}  // namespace corex::attention
