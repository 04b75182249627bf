// Fetches into L2, while memory would be idle, what will be read later. Hopper and later only.
#pragma once

#include "common/launch.cuh"
#include "common/pipeline_sm90.cuh"
#include "common/team.cuh"

namespace corex {

// Part of a later kernel's weight, which that kernel cannot start on before its input exists.
class Upcoming {
 public:
  Upcoming() = default;

  // For a kernel that asks for all its weights at once.
  static Upcoming first_rows(const View& weight, int64_t most_bytes = 8 << 20) {
    return {weight.data, smaller(bytes_of(weight), most_bytes) / kPiece, kRun};
  }

  // For a kernel that streams. L2 is little quicker than memory, so it helps most if both work at
  // once. The first third is left out, since that kernel has time to fetch it.
  static Upcoming spread(const View& weight) {
    constexpr int64_t kFewestRuns = (12 << 20) / kRun;  // measured on an H100
    const int64_t all = bytes_of(weight) / kRun, rest = all - all / 3;
    const int64_t runs = smaller(rest, smaller(larger(all / 4, kFewestRuns), 2 * kFewestRuns));
    if (runs == 0) return {};
    return {weight.data + all / 3 * kRun, runs * kRunPieces, rest * kRunPieces / runs * kPiece};
  }

  COREX_INLINE explicit operator bool() const { return pieces_ > 0; }

  // By one warp of each block. `lanes` of it fetch a piece each, for as long as `goes_on()`.
  template <typename GoesOn>
  __device__ void fetch(int block, int blocks, int lanes, GoesOn goes_on) const {
#if __CUDA_ARCH__ >= 900
    const int lane = threadIdx.x % kWarpSize;
    COREX_NO_UNROLL
    for (int first = block * kNeighbours; first < pieces_ && goes_on(); first += blocks * lanes) {
      const uint32_t piece = first + lane / kNeighbours * blocks * kNeighbours + lane % kNeighbours;
      if (lane < lanes && piece < pieces_) {
        const char* from = data_ + piece / kRunPieces * stride_ + piece % kRunPieces * kPiece;
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "n"(kPiece)
                     : "memory");
      }
      __syncwarp();
    }
#endif
  }

  __device__ void fetch(int block, int blocks) const {
    fetch(block, blocks, kWarpSize, [] { return true; });
  }

  // At about memory's speed, with a block to each multiprocessor. A burst would hold up the few
  // loads of other warps.
  template <typename GoesOn>
  __device__ void fetch_at_pace(int block, int blocks, GoesOn goes_on) const {
    constexpr int kPace = 330;  // cycles, measured on an H100
    int64_t due = clock64();
    fetch(block, blocks, kNeighbours, [&] {
      while (clock64() < due) {
      }
      due += kPace;
      return goes_on();
    });
  }

 private:
  static constexpr int kNeighbours = 4;  // pieces that one block takes together
  static constexpr int kPiece = 1024;    // measured on an H100, longer pieces help less
  static constexpr int kRunPieces = 32, kRun = kRunPieces * kPiece;

  COREX_INLINE Upcoming(const char* data, int64_t pieces, int64_t stride)
      : data_(data), stride_(stride), pieces_(pieces) {}

  // Zero unless the weight lies in one piece.
  static int64_t bytes_of(const View& weight) {
    if (!weight || !weight.has_aligned_rows()) return 0;
    int64_t bytes = size_of(weight.dtype);
    for (int d = weight.rank - 1; d >= 0; bytes *= weight.size[d--]) {
      if (weight.size[d] > 1 && weight.stride_bytes(d) != bytes) return 0;
    }
    return bytes;
  }

  const char* data_ = nullptr;
  int64_t stride_ = 0;  // between runs
  int pieces_ = 0;
};

// Tells a warp that fetches early when the kernels before its own have ended.
struct Release {
  Barrier barrier;

  // The whole block calls this, and at least its first warp the next. That warp must not fetch.
  __device__ void prepare() const {
    if (threadIdx.x == 0) barrier.init(1);
    __syncthreads();
  }

  __device__ void after_earlier_kernels() const {
    wait_for_earlier_kernels();
    if (threadIdx.x == 0) barrier.arrive();
  }

  __device__ bool is_pending() const {
#if __CUDA_ARCH__ >= 900
    return __all_sync(~0u, !barrier.has_completed(0));
#else
    return false;
#endif
  }
};

}  // namespace corex
