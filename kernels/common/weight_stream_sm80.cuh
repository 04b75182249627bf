// The engine of the few-token projections and experts. A warp keeps one chunk of the tokens in
// registers, and goes down that chunk of the weight's rows. It has a queue of its own in shared
// memory, which fills before the tokens exist, and waits for no other warp.
//
// Loads through L1 return in order, so a spilled register would wait for a job's scales.
#pragma once

#include "common/pipeline_sm90.cuh"
#include "common/stream_plan_sm80.cuh"
#include "formats/formats.cuh"

namespace corex {
namespace stream {

#if __CUDA_ARCH__ >= 800

// A lane's elements of each quad: those that meet its 16 bytes of each line.
template <typename Of>
struct Tokens {
  static constexpr int kPieces = 2 * Of::kChunk / kLineBytes;
  Words pieces[Of::kQuads][kPieces];
  float factors[Of::kQuads];  // of this lane's products

  // In bytes, within the chunk.
  static __device__ int place(int piece) {
    constexpr int kRatio = Of::kInputRatio;
    return ((piece / kRatio * 8 + lane() % 8) * kRatio + piece % kRatio) * sizeof(Words);
  }

  // With zeros after the row's end.
  static __device__ void read(Words (&to)[kPieces], const char* row, int row_bytes, int chunk) {
    const int first = 2 * Of::kChunk * chunk;
    COREX_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      to[i] = {};
      if (place(i) < row_bytes - first)
        to[i] = *reinterpret_cast<const Words*>(row + first + place(i));
    }
  }

  __device__ void prepare() {
    COREX_UNROLL
    for (int q = 0; q < Of::kQuads; ++q)
      factors[q] = Policy<Of::kFormat>::template prepare<Of::kType>(pieces[q]);
  }
};

// Copies the rows of a run's jobs. What overhangs the matrix comes as zeros.
template <typename Of>
class RowCopy {
 public:
#if __CUDA_ARCH__ >= 900
  static constexpr int kArrivals = 1;

  __device__ explicit RowCopy(bool reads_once) : policy_(cache_policy(reads_once)) {}
  __device__ void enter(const TiledMatrix&, const Run& run) {
    word_ = run.chunk * (Of::kChunkBytes / 4), matrix_ = run.matrix;
  }

  __device__ __forceinline__ void fetch(const TiledMatrix& of, int row, uint32_t to,
                                        Barrier done) const {
    if (!is_elected()) return;
    done.arrive_expecting(kTileRows * Of::kChunkBytes);
    copy_box_of_four(to, of.map, word_, row, matrix_, done, policy_);
  }

 private:
  const uint64_t policy_;
  int word_, matrix_;
#else
  static constexpr int kArrivals = 0;

  __device__ explicit RowCopy(bool) {}
  __device__ void enter(const TiledMatrix& of, const Run& run) {
    const int first = run.chunk * Of::kChunkBytes + lane() % 8 * sizeof(Words);
    from_ = of.data + run.matrix * of.matrix_stride + first, bytes_ = of.row_bytes - first;
  }

  __device__ __forceinline__ void fetch(const TiledMatrix& of, int row, uint32_t to,
                                        Barrier) const {
    row += lane() / 8, to += lane() / 8 * Of::kChunkBytes + lane() % 8 * sizeof(Words);
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const char* const from = from_ + row * of.row_stride + half * of.half_stride;
      const int bytes = row < (half ? of.rows - of.half_rows : of.outputs) ? bytes_ : 0;
      COREX_UNROLL
      for (int at = 0; at < Of::kChunkBytes; at += kLineBytes)
        copy_async(to + half * kHalfTile * Of::kChunkBytes + at, from + at, at < bytes);
    }
  }

 private:
  const char* from_;
  int bytes_;
#endif
};

// `run_at(i)` gives the warp's run number i. `index` is the warp's among those that share `queues`.
template <typename Of, typename RunAt>
class WeightStream {
 public:
  __device__ WeightStream(const TiledMatrix& matrix, char* shared, const Queues& queues, int index,
                          RunAt run_at)
      : matrix_(matrix),
        run_at_(run_at),
        fills_in_turn_(queues.fills_in_turn),
        depth_(queues.depth),
        first_(shared_address(shared) + queues.at + index * depth_ * Of::kJobBytes),
        barriers_(shared_address(shared) + queues.barriers_at + index * depth_ * kBarrierBytes),
        rows_(queues.reads_once) {
    init_barriers();
  }

  __device__ void start(int runs) {
    runs_ = runs, next_run_ = 0, left_ = 0, started_ = 0;
    COREX_NO_UNROLL
    for (; started_ < depth_ && has_job(); ++started_) {
      if (fills_in_turn_ && started_ > 0) barrier(started_ - 1).wait(0);
      fetch(started_);
    }
  }

  // Before any multiplication: drops what was fetched, because `run_at` will change its mind.
  __device__ void cancel() const {
    COREX_NO_UNROLL
    for (int place = 0; place < started_; ++place) barrier(place).wait(0);
    __syncwarp();
    init_barriers();
  }

  __device__ bool has_fetched_all() const { return left_ == 0 && next_run_ == runs_; }

  // Calls `take(i, quad, product)` with this lane's result for each job of the next run. With
  // nothing more to fetch it releases the next kernel, whose first loads then fill the pause.
  template <typename Take>
  __device__ void multiply(const Run& run, const Tokens<Of>& tokens, Take take) {
    const typename Policy<Of::kFormat>::Reader reader(matrix_);
    COREX_NO_UNROLL
    for (int i = 0; i < run.count; ++i) {
      barrier(place_).wait(phase_);
      float products[Of::kQuads] = {};
      reader.template multiply<Of>({first_ + place_ * Of::kJobBytes, run.tile + i * run.step},
                                   tokens.pieces, products);
      COREX_UNROLL
      for (int q = 0; q < Of::kQuads; ++q) take(i, q, products[q] * tokens.factors[q]);
      if (has_job()) {
        __syncwarp();
        fetch(place_);
      } else {
        let_next_kernel_start();
      }
      if (++place_ == depth_) place_ = 0, phase_ ^= 1;
    }
  }

 private:
  static constexpr bool kLanesCopy = Of::kFormat != Format::plain || RowCopy<Of>::kArrivals == 0;

  __device__ void init_barriers() const {
    if (lane() < depth_) barrier(lane()).init(RowCopy<Of>::kArrivals + kLanesCopy * kWarpSize);
#if __CUDA_ARCH__ >= 900
    publish_to_async_units();
#endif
    __syncwarp();
  }

  __device__ Barrier barrier(int place) const { return {barriers_ + place * kBarrierBytes}; }

  __device__ __forceinline__ bool has_job() {
    if (__builtin_expect(left_ > 0, true)) return true;
    while (left_ == 0 && next_run_ < runs_) enter(run_at_(next_run_++));
    return left_ > 0;
  }

  __device__ void enter(const Run& run) {
    row_ = run.tile * matrix_.tile_outputs, step_ = kept(run.step * matrix_.tile_outputs);
    left_ = run.count;
    rows_.enter(matrix_, run);
    scale_.template enter<Of>(matrix_, run);
  }

  __device__ __forceinline__ void fetch(int place) {
    const uint32_t to = first_ + place * Of::kJobBytes;
    scale_.fetch(matrix_, row_, to + kTileRows * Of::kChunkBytes);
    rows_.fetch(matrix_, row_, to, barrier(place));
    if (kLanesCopy) barrier(place).arrive_after_copies();
    --left_, row_ += step_;
  }

  const TiledMatrix& matrix_;
  RunAt run_at_;
  const bool fills_in_turn_;
  const int depth_;
  const uint32_t first_, barriers_;
  int place_ = 0, phase_ = 0;  // of the oldest job
  int runs_, next_run_, started_;
  int row_, step_, left_;  // of the run being fetched
  RowCopy<Of> rows_;
  typename Policy<Of::kFormat>::ScaleCopy scale_;
};

template <typename Of, typename RunAt>
__device__ WeightStream<Of, RunAt> make_stream(const TiledMatrix& matrix, char* shared,
                                               const Queues& queues, int index, RunAt run_at) {
  return {matrix, shared, queues, index, run_at};
}

#endif  // __CUDA_ARCH__ >= 800

}  // namespace stream
}  // namespace corex
