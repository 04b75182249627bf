// The engine of the few-token projections and experts. A job is a tile of eight weight rows, 1 KiB
// of each. Every warp copies its job into its own buffer in shared memory and multiplies it with
// the tokens on tensor cores. The first jobs are copied before the tokens exist, which keeps memory
// busy between kernels.
//
// With so few warps an instruction takes 2 to 5 ns, so the code after the wait for the previous
// kernel is kept short: no divisions, and no unrolling of loops that mostly run once.
#pragma once

#include "common/launch.cuh"
#include "common/mma_sm80.cuh"
#include "common/pipeline_sm90.cuh"
#include "common/team.cuh"

// A bulk copy's destination. Chips after Hopper may take a slow path for the cluster-wide name.
#if __CUDA_ARCH__ >= 1000
#define COREX_OWN_SHARED "shared::cta"
#else
#define COREX_OWN_SHARED "shared::cluster"
#endif

namespace corex {
namespace stream {

constexpr int kMinWarps = 6, kSmallBlockWarps = 8, kMaxWarps = 12,
              kMaxThreads = kMaxWarps * kWarpSize;
constexpr int kTileRows = 8, kHalfTile = 4;  // a gated tile: four gate rows, then their up rows
constexpr int kChunkBytes = 1024, kStepBytes = 64;
constexpr int kBufferPitch = kChunkBytes + 16, kBufferBytes = kTileRows * kBufferPitch + 16;
constexpr int kQuad = 4;  // the tokens that one multiplication takes
constexpr int kMaxTokens = 4 * kQuad;

inline bool can_stream(const View& view, DType type) {
  const int64_t row_bytes = view.size[view.rank - 1] * 2;
  return view.dtype == type && size_of(type) == 2 && view.has_aligned_rows() && row_bytes > 0 &&
         row_bytes % kStepBytes == 0 && row_bytes < (1 << 20);
}

// Tokens lie this far apart in shared memory, so that four neighbours use different banks.
inline int token_pitch(int row_bytes) { return (row_bytes + 127) / 128 * 128 + 32; }

// Division by a multiplication, exact while dividend · value < 2^31.
struct Divisor {
  int value;
  uint32_t magic;

  Divisor(int64_t divisor = 1) : value(divisor), magic(ceil_div(int64_t{1} << 31, divisor)) {}
  __device__ int quotient(int dividend) const { return __umulhi(2 * dividend, magic); }
};

// Lays out a block's shared memory: what `take` hands out, then a buffer for each warp.
class SharedPlan {
 public:
  int take(int64_t bytes) {
    const int64_t offset = used_;
    used_ += ceil_div(bytes, 128) * 128;
    return static_cast<int>(offset);
  }

  // As many as `wanted`, if their buffers fit. Zero if too few do to cover memory's latency.
  int warps(const Chip& chip, int wanted) const {
    const int64_t buffers = (chip.shared_bytes_per_block - used_) / kBufferBytes;
    return buffers >= kMinWarps ? smaller<int64_t>(buffers, wanted) : 0;
  }

  int used() const { return static_cast<int>(used_); }

 private:
  int64_t used_ = 0;
};

// Halves the tokens of a launch until `plan`, which gives the warps, finds room for them.
template <typename Plan>
int fit_tokens(int& tokens, Plan plan) {
  while (plan() == 0 && tokens > 1) tokens = (tokens + 1) / 2;
  return plan();
}

template <typename Params>
void launch_streamed(const Cuda& device, void (*kernel)(Params), const Params& params, dim3 blocks,
                     int warps, bool starts_early) {
  prefer_shared_memory(reinterpret_cast<const void*>(kernel), device.chip.shared_bytes_per_block);
  size_t shared_bytes = params.buffers_at + warps * kBufferBytes;
  launch(device, {blocks, warps * kWarpSize, shared_bytes, starts_early}, kernel, params);
}

// A tile as one lane sees it: the lane copies from rows lane / 8 and lane / 8 + 4.
struct Job {
  const char* rows[2];
  int bytes;  // of each row; zero or less for a job with nothing to do
};

// A matrix whose rows, or pairs of gate and up rows, become outputs.
struct TiledMatrix {
  const char* data;
  int64_t row_stride;  // bytes
  int row_bytes, outputs;
  bool gated;

  COREX_INLINE int outputs_per_tile() const { return gated ? kHalfTile : kTileRows; }
  int tiles() const { return ceil_div(outputs, outputs_per_tile()); }
  int chunks() const { return ceil_div(row_bytes, kChunkBytes); }

  // A tile that overhangs the matrix repeats its last row.
  __device__ Job job(int tile, int chunk, int64_t offset = 0) const {
    const int first = tile * outputs_per_tile() + threadIdx.x % kWarpSize / 8;
    const int low = smaller(first, outputs - 1);
    const int high = gated ? outputs + low : smaller(first + kHalfTile, outputs - 1);
    const char* start = data + offset + chunk * kChunkBytes;
    return {{start + low * row_stride, start + high * row_stride},
            smaller(row_bytes - chunk * kChunkBytes, +kChunkBytes)};
  }
};

#if __CUDA_ARCH__ >= 800

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
__device__ __forceinline__ int warps() { return blockDim.x / kWarpSize; }

// A lane supplies the address of one token of a quad, and gets the product of another with one row.
__device__ __forceinline__ int supplied_token() { return lane() % 8 / 2; }
__device__ __forceinline__ int product_token() { return lane() % kQuad; }
__device__ __forceinline__ int product_row() { return lane() / kQuad; }

// `threads` threads, of which this is number `thread`, copy a row to shared memory.
__device__ __forceinline__ void copy_row_async(uint32_t to, const char* from, int bytes, int thread,
                                               int threads) {
  COREX_NO_UNROLL
  for (int at = thread * 16; at < bytes; at += threads * 16) copy_async(to + at, from + at);
}

// `describe(j)` gives the block's job j. Warp w takes jobs w, w + warps, and so on.
template <DType kType, typename Describe>
class WeightStream {
 public:
  __device__ WeightStream(char* buffers, int jobs, int tokens, Describe describe)
      : buffer_(shared_address(buffers) + warp() * kBufferBytes),
        job_(warp()),
        jobs_(jobs),
        describe_(describe) {
#if __CUDA_ARCH__ >= 900
    if (lane() == 0) barrier().init(1);
    publish_to_async_units();
    __syncwarp();
    cache_policy_ = cache_policy(tokens <= kQuad);  // more tokens may read an expert twice
#endif
    start();
  }

  // Before any multiplication: drops what was fetched, because `describe` has changed its mind.
  __device__ void restart(int jobs) {
    wait_for_buffer();
    __syncwarp();
    jobs_ = jobs;
    start();
  }

  // Multiplies this warp's jobs before `end` with kQuads quads of tokens. `input(j, quad)` is the
  // shared address of the job's chunk of the supplied token, and `take(j, quad, product)` is called
  // with this lane's result.
  template <int kQuads, typename Input, typename Take>
  __device__ void multiply_until(int end, Input input, Take take) {
    COREX_NO_UNROLL
    while (job_ < end) {
      const int job = job_;
      job_ += warps();
      uint32_t inputs[kQuads];
      COREX_UNROLL
      for (int q = 0; q < kQuads; ++q)
        inputs[q] = input(job, q) + lane() % 2 * 16 + (lane() & 8) * 4;
      wait_for_buffer();
      float sums[2][kQuads][4] = {};
      if (bytes_ == kChunkBytes) {
        COREX_UNROLL
        for (int i = 0; i < kChunkBytes / kStepBytes; ++i)
          step(i * kStepBytes, inputs, sums[i % 2]);
      } else {
        COREX_NO_UNROLL
        for (int at = 0; at < bytes_; at += kStepBytes) step(at, inputs, sums[0]);
      }
      __syncwarp();
      fetch(next_);
      COREX_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        take(job, q, (sums[0][q][0] + sums[0][q][3]) + (sums[1][q][0] + sums[1][q][3]));
      }
      next_ = job_or_nothing(job_ + warps());
    }
  }

 private:
  __device__ void start() {
    fetch(job_or_nothing(job_));
    next_ = job_or_nothing(job_ + warps());
  }

  __device__ Job job_or_nothing(int job) const { return job < jobs_ ? describe_(job) : Job{}; }

#if __CUDA_ARCH__ >= 900
  // Hopper's copy engine fetches the rows, and counts their bytes on a barrier behind the buffer.
  __device__ Barrier barrier() const { return {buffer_ + kTileRows * kBufferPitch}; }

  __device__ void fetch(const Job& job) {
    bytes_ = job.bytes;
    if (bytes_ <= 0) return;
    if (lane() == 0) barrier().arrive_expecting(kTileRows * bytes_);
    if (lane() % 8 < 2) {
      const uint32_t to = buffer_ + (lane() / 8 + lane() % 2 * kHalfTile) * kBufferPitch;
      const char* from = lane() % 2 ? job.rows[1] : job.rows[0];
      asm volatile("cp.async.bulk." COREX_OWN_SHARED
                   ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
                   "[%1], %2, [%3], %4;" ::"r"(to),
                   "l"(from), "r"(bytes_), "r"(barrier().address), "l"(cache_policy_)
                   : "memory");
    }
    __syncwarp();
  }

  __device__ void wait_for_buffer() {
    if (bytes_ <= 0) return;
    barrier().wait(phase_);
    phase_ ^= 1;
  }

  uint64_t cache_policy_;
  int phase_ = 0;
#else
  __device__ void fetch(const Job& job) {
    bytes_ = job.bytes;
    const int piece = lane() % 8 * 16;
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t to = buffer_ + (lane() / 8 + half * kHalfTile) * kBufferPitch + piece;
      COREX_UNROLL
      for (int at = 0; at < kChunkBytes; at += 128) {
        if (at + piece < bytes_) copy_async(to + at, job.rows[half] + piece + at);
      }
    }
  }

  __device__ void wait_for_buffer() {
    wait_for_copies();
    __syncwarp();
  }
#endif

  // The 16 × 16 operand is the tile's even 16-byte pieces over its odd ones, and the 8 columns are
  // four tokens split the same way. So a row's product is the sum of two of the results.
  template <int kQuads>
  __device__ __forceinline__ void step(int at, const uint32_t (&inputs)[kQuads],
                                       float (&sums)[kQuads][4]) const {
    uint32_t w[4], x[2];
    load_matrices(w, buffer_ + lane() % 8 * kBufferPitch + lane() / 8 * 16 + at);
    COREX_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                   : "=r"(x[0]), "=r"(x[1])
                   : "r"(inputs[q] + at)
                   : "memory");
      warp_product<kType>(sums[q], w, x[0], x[1]);
    }
  }

  uint32_t buffer_;
  int job_, jobs_, bytes_;
  Describe describe_;
  Job next_;
};

template <DType kType, typename Describe>
__device__ WeightStream<kType, Describe> start_stream(char* buffers, int jobs, int tokens,
                                                      Describe describe) {
  return {buffers, jobs, tokens, describe};
}

#endif  // __CUDA_ARCH__ >= 800

}  // namespace stream
}  // namespace corex
