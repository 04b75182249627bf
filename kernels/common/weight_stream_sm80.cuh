// The engine of the few-token projections and experts. Every warp copies its job into its own
// buffer in shared memory and multiplies it with the tokens on tensor cores. The first jobs are
// copied before the tokens exist, which keeps memory busy between kernels.
//
// With so few warps an instruction takes 2 to 5 ns, so the code after the wait for the previous
// kernel is kept short: no divisions, and no unrolling of loops that mostly run once.
#pragma once

#include "common/pipeline_sm90.cuh"
#include "common/stream_plan_sm80.cuh"
#include "formats/formats.cuh"

namespace corex {
namespace stream {

#if __CUDA_ARCH__ >= 800

// `threads` threads, of which this is number `thread`, copy a row to shared memory.
__device__ __forceinline__ void copy_row_async(uint32_t to, const char* from, int bytes, int thread,
                                               int threads) {
  COREX_NO_UNROLL
  for (int at = thread * 16; at < bytes; at += threads * 16) copy_async(to + at, from + at);
}

__device__ __forceinline__ void fetch_into_l2(const Job& job) {
#if __CUDA_ARCH__ >= 900
  COREX_NO_UNROLL
  for (int at = lane() % 8 * kStepBytes; at < job.bytes; at += 8 * kStepBytes) {
    COREX_UNROLL
    for (const char* row : job.rows) fetch_to_l2(row + at);
  }
#endif
}

// `describe(j)` gives the block's job j, whose weights are plain or in kFormat. Warp w takes jobs
// w, w + warps, and so on.
template <DType kType, Format kFormat, typename Describe>
class WeightStream {
 public:
  __device__ WeightStream(char* shared, const Buffers& buffers, int tokens, Describe describe)
      : buffer_(shared_address(shared) + buffers.at + warp() * buffers.bytes),
        pitch_(kFormat == Format::plain ? kChunkBytes : buffers.row_pitch),
        job_(warp()),
        describe_(describe) {
#if __CUDA_ARCH__ >= 900
    if (lane() == 0) barrier().init(1);
    publish_to_async_units();
    __syncwarp();
    cache_policy_ = cache_policy(tokens <= kQuad);  // more tokens may read an expert twice
#endif
  }

  __device__ void start(int jobs) {
    jobs_ = jobs;
    fetch(job_or_nothing(job_));
    next_ = job_or_nothing(job_ + warps());
  }

  // Memory serves a multiprocessor in turn, so a burst would hold up the kernel before this one.
  // Here a warp starts when the job of the fourth before it has arrived. The whole block calls
  // this, and none of its jobs may be empty.
  __device__ void start_in_turn(int jobs, const Buffers& buffers) {
#if __CUDA_ARCH__ >= 900
    constexpr int kAtOnce = 4;  // measured on an H100
    __syncthreads();
    if (job_ >= kAtOnce && job_ < jobs)
      Barrier{barrier().address - kAtOnce * buffers.bytes}.wait(0);
#endif
    start(jobs);
  }

  // Keeps memory busy until the tokens come, by bringing the second job as far as L2.
  __device__ void look_ahead(bool after_first_job) const {
#if __CUDA_ARCH__ >= 900
    if (next_.bytes <= 0) return;
    if (after_first_job && bytes_ > 0) barrier().wait(phase_);
    fetch_into_l2(next_);
#endif
  }

  // Before any multiplication: drops what was fetched, because `describe` has changed its mind.
  __device__ void restart(int jobs) {
    wait_for_buffer();
    __syncwarp();
    start(jobs);
  }

  // Multiplies this warp's jobs before `end` with kQuads quads of tokens. `input(j, token, bytes)`
  // is the shared address of the job's chunk of a token, if a chunk takes `bytes` of it. `take(j,
  // quad, product)` is called with this lane's result.
  template <int kQuads, typename Input, typename Take>
  __device__ void multiply_until(int end, Input input, Take take) {
    COREX_NO_UNROLL
    while (job_ < end) {
      const int job = job_;
      job_ += warps();
      float products[kQuads] = {};
      if (kFormat != Format::plain && group_shift_ != 0) {
        multiply<Policy<kFormat>>(job, input, products);
      } else {
        multiply<Policy<Format::plain>>(job, input, products);
      }
      __syncwarp();
      fetch(next_);
      COREX_UNROLL
      for (int q = 0; q < kQuads; ++q) take(job, q, products[q]);
      next_ = job_or_nothing(job_ + warps());
    }
  }

 private:
  template <typename Of, int kQuads, typename Input>
  __device__ __forceinline__ void multiply(int job, Input input, float (&products)[kQuads]) {
    uint32_t inputs[kQuads];
    COREX_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      inputs[q] = input(job, q * kQuad + Of::supplied_token(), kChunkBytes * Of::kInputRatio) +
                  Of::input_offset();
    }
    wait_for_buffer();
    const uint32_t rows = buffer_ + Of::row_offset(pitch_);
    Of::template multiply<kType>({rows, scales(), bytes_, group_shift_, zero_shift_}, inputs,
                                 products);
  }

  __device__ uint32_t scales() const {
    return buffer_ + kTileRows * pitch_ + Buffers::kBarrierBytes;
  }

  __device__ void fetch(const Job& job) {
    bytes_ = job.bytes, group_shift_ = job.group_shift, zero_shift_ = job.zero_shift;
    fetch_rows(job);
    if (group_shift_ != 0) Policy<kFormat>::fetch_scales(job, scales());
  }

  __device__ Job job_or_nothing(int job) const { return job < jobs_ ? describe_(job) : Job{}; }

#if __CUDA_ARCH__ >= 900
  // Hopper's TMA fetches the rows, and counts their bytes on a barrier behind the buffer.
  __device__ Barrier barrier() const { return {buffer_ + kTileRows * pitch_}; }

  __device__ void fetch_rows(const Job& job) {
    if (bytes_ <= 0) return;
    if (lane() == 0) barrier().arrive_expecting(kTileRows * bytes_);
    if (lane() % 8 < 2) {
      const uint32_t to = buffer_ + (lane() / 8 + lane() % 2 * kHalfTile) * pitch_;
      copy_bytes(to, lane() % 2 ? job.rows[1] : job.rows[0], bytes_, barrier(), cache_policy_);
    }
    __syncwarp();
  }

  __device__ void wait_for_buffer() {
    if (bytes_ <= 0) return;
    barrier().wait(phase_);
    phase_ ^= 1;
    if (kFormat == Format::plain) return;
    wait_for_copies();
    __syncwarp();
  }

  uint64_t cache_policy_;
  int phase_ = 0;
#else
  __device__ void fetch_rows(const Job& job) {
    const int piece = lane() % 8 * 16;
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t to = buffer_ + (lane() / 8 + half * kHalfTile) * pitch_ + piece;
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

  uint32_t buffer_;
  int pitch_, job_, jobs_;
  int bytes_, group_shift_, zero_shift_;  // of the job in the buffer
  Describe describe_;
  Job next_;
};

template <DType kType, Format kFormat, typename Describe>
__device__ WeightStream<kType, kFormat, Describe> make_stream(char* shared, const Buffers& buffers,
                                                              int tokens, Describe describe) {
  return {shared, buffers, tokens, describe};
}

#endif  // __CUDA_ARCH__ >= 800

}  // namespace stream
}  // namespace corex
