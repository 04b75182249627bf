// The engine of the few-token projections and experts. Each warp copies tiles of eight weight rows
// through its own ring in shared memory and multiplies them with up to sixteen tokens on tensor
// cores. The ring is filled before the input exists, which keeps memory busy between kernels.
#pragma once

#include "common/launch.cuh"
#include "common/team.cuh"

namespace corex {
namespace stream {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kTileRows = 8, kMaxTokens = 16;
constexpr int kStageRowBytes = 256, kStageBytes = kTileRows * kStageRowBytes;
constexpr int kMinDepth = 3, kMaxDepth = 6;

// A gated tile holds four gate rows, then their four up rows.
constexpr int kHalfTile = kTileRows / 2;

inline bool can_stream(const View& view, DType type) {
  return view.dtype == type && size_of(type) == 2 && view.has_aligned_rows() &&
         view.size[view.rank - 1] > 0 && view.size[view.rank - 1] < (1 << 20);
}

// Tokens lie this far apart in shared memory, so that two neighbours use different banks.
COREX_INLINE int token_pitch(int row_bytes) { return (row_bytes + 127) / 128 * 128 + 64; }

// Lays out a block's shared memory: what `take` hands out, then the rings.
class SharedPlan {
 public:
  int take(int64_t bytes) {
    const int64_t offset = used_;
    used_ += ceil_div(bytes, 128) * 128;
    return static_cast<int>(offset);
  }

  // Deep enough to cover memory latency, and if possible small enough to leave half of the
  // multiprocessor to the next kernel. Zero if nothing fits.
  int depth(const Chip& chip) const {
    constexpr int kReserved = 4096;  // by the driver, and for a small kernel in between
    for (const int limit :
         {chip.shared_bytes_per_multiprocessor / 2 - kReserved, chip.shared_bytes_per_block}) {
      const int64_t stages = (limit - used_) / (kWarps * kStageBytes);
      if (stages >= kMinDepth) return smaller<int64_t>(stages, kMaxDepth);
    }
    return 0;
  }

  int rings() const { return static_cast<int>(used_); }
  size_t bytes(int depth) const { return used_ + depth * kWarps * kStageBytes; }

 private:
  int64_t used_ = 0;
};

// Halves the tokens of a launch until `plan` finds room for them. Returns the plan's bytes, or 0.
template <typename Plan>
size_t fit_tokens(int& tokens, Plan plan) {
  while (plan() == 0 && tokens > 1) tokens = (tokens + 1) / 2;
  return plan();
}

template <typename Params>
void launch_streamed(const Cuda& device, void (*kernel)(Params), const Params& params, int blocks,
                     size_t shared_bytes, bool starts_early) {
  prefer_shared_memory(kernel, device.chip.shared_bytes_per_block);
  launch(device, {dim3(blocks), kThreads, shared_bytes, starts_early}, kernel, params);
}

#if __CUDA_ARCH__ >= 800

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }

// Sixteen bytes from global to shared memory, or zeros if not `wanted`.
__device__ __forceinline__ void copy_async(char* to, const char* from, bool wanted = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(to))), "l"(from),
                 "r"(wanted ? 16 : 0)
               : "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void wait_for_all_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// The whole block copies `count` rows to shared memory, `token_pitch` apart.
__device__ __forceinline__ void copy_rows_async(char* to, const char* from, int64_t stride_bytes,
                                                int count, int row_bytes) {
  const int pieces = row_bytes / 16, pitch = token_pitch(row_bytes);
  for (int i = threadIdx.x; i < count * pieces; i += kThreads) {
    const int row = i / pieces, offset = i % pieces * 16;
    copy_async(to + row * pitch + offset, from + row * stride_bytes + offset);
  }
}

struct Span {
  int begin, end;  // bytes of a row
};

// This warp's part of a row that the whole block shares. It may be empty.
__device__ __forceinline__ Span warp_span(int row_bytes) {
  const int share = (row_bytes + kWarps * 128 - 1) / (kWarps * 128) * 128;
  return {warp() * share, smaller(row_bytes, (warp() + 1) * share)};
}

// A tile as one lane sees it: the lane copies from rows `copied_row()` and `copied_row() + 4`.
struct Job {
  const char* rows[2];
  Span span;
};

__device__ __forceinline__ int copied_row() { return lane() / 8; }

// A lane holds rows 2 · (lane % 4) and the next, for tokens lane / 4 and lane / 4 + 8.
struct Products {
  float2 of_token[2];
};

// `open(i)` describes the warp's job i. Jobs are multiplied in that order.
template <DType kType, typename Open>
class WeightStream {
 public:
  __device__ WeightStream(char* rings, int depth, int jobs, Open open)
      : ring_(rings + warp() * depth * kStageBytes), depth_(depth), jobs_(jobs), open_(open) {
    if (jobs_ > 0) job_ = open_(0);
    for (int stage = 0; stage < depth_; ++stage) fetch();
  }

  // The next kernel's weights queue up right behind this one's last.
  __device__ void pass_on_if_drained() const {
    if (warp() == 0 && opened_ >= jobs_) let_next_kernel_start();
  }

  // `tokens` are this lane's two input rows in shared memory, or null.
  __device__ Products multiply(Span span, const char* const (&tokens)[2]) {
    float sums[4][4] = {};
    for (int at = span.begin; at < span.end; at += kStageRowBytes) {
      Words inputs[2][4], weights[4];
      COREX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int offset = at + piece(i) * 16;
        COREX_UNROLL
        for (int half = 0; half < 2; ++half) {
          const bool live = tokens[half] != nullptr && offset < span.end;
          inputs[half][i] = live ? *reinterpret_cast<const Words*>(tokens[half] + offset) : Words{};
        }
      }
      wait_for_oldest_stage();
      __syncwarp();
      COREX_UNROLL
      for (int i = 0; i < 4; ++i)
        weights[i] = *reinterpret_cast<Words*>(place(lane() / 4, piece(i)));
      __syncwarp();
      fetch();
      // The order of the terms is free as long as both operands agree, so neither is shuffled.
      COREX_UNROLL
      for (int word = 0; word < 4; word += 2) {
        COREX_UNROLL
        for (int i = 0; i < 4; ++i) mma(sums[i], inputs[0][i], inputs[1][i], weights[i], word);
      }
    }
    float total[4];
    COREX_UNROLL
    for (int i = 0; i < 4; ++i) total[i] = (sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i]);
    return {{{total[0], total[1]}, {total[2], total[3]}}};
  }

  __device__ void wait_for_oldest_stage() const {
    static_assert(kMinDepth == 3 && kMaxDepth == 6);
    if (depth_ == 6) return wait_for_copies<5>();
    if (depth_ == 5) return wait_for_copies<4>();
    if (depth_ == 4) return wait_for_copies<3>();
    wait_for_copies<2>();
  }

 private:
  static __device__ int piece(int i) { return lane() % 4 + 4 * i; }

  // Odd rows swap their halves of each 128 bytes, which spreads the reads over all banks.
  __device__ char* place(int row, int piece) const {
    return ring_ + slot_ * kStageBytes + row * kStageRowBytes + (piece ^ row % 2 * 4) * 16;
  }

  // Refills the current slot and moves on. Past the last job it commits empty groups, so that the
  // oldest stage is always the same number of groups back.
  __device__ void fetch() {
    if (opened_ < jobs_) {
      COREX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int piece = lane() % 8 + i % 2 * 8, offset = job_.span.begin + piece * 16;
        const bool wanted = offset < job_.span.end;
        copy_async(place(copied_row() + i / 2 * kHalfTile, piece),
                   job_.rows[i / 2] + (wanted ? offset : 0), wanted);
      }
      job_.span.begin += kStageRowBytes;
      if (job_.span.begin >= job_.span.end && ++opened_ < jobs_) job_ = open_(opened_);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    slot_ = slot_ + 1 == depth_ ? 0 : slot_ + 1;
  }

  static __device__ __forceinline__ void mma(float (&sums)[4], const Words& low, const Words& high,
                                             const Words& weights, int word) {
#define COREX_MMA(format)                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." format "." format                              \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                            \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                            \
      : "r"(low.at[word]), "r"(high.at[word]), "r"(low.at[word + 1]), "r"(high.at[word + 1]), \
        "r"(weights.at[word]), "r"(weights.at[word + 1]))
    if constexpr (kType == DType::bf16) {
      COREX_MMA("bf16");
    } else {
      COREX_MMA("f16");
    }
#undef COREX_MMA
  }

  char* ring_;
  int depth_, jobs_, opened_ = 0, slot_ = 0;
  Open open_;
  Job job_;
};

template <DType kType, typename Open>
__device__ WeightStream<kType, Open> start_stream(char* rings, int depth, int jobs, Open open) {
  return {rings, depth, jobs, open};
}

// For kernels whose warps each take a `warp_span` of every tile. Multiplies the block's `tiles`
// with the tokens at `inputs` and calls emit(i, token, row, product, product of row + 4).
template <typename Stream, typename Emit>
__device__ void multiply_shared_tiles(Stream& stream, int tiles, const char* inputs, int tokens,
                                      int row_bytes, float* partials, Emit emit) {
  const int pitch = token_pitch(row_bytes), first = lane() / 4, outputs = tokens * kTileRows;
  const char* const rows[2] = {first < tokens ? inputs + first * pitch : nullptr,
                               first + 8 < tokens ? inputs + (first + 8) * pitch : nullptr};
  for (int i = 0; i < tiles; ++i) {
    const Products products = stream.multiply(warp_span(row_bytes), rows);
    stream.pass_on_if_drained();
    // Two buffers in turn make one barrier a tile enough.
    float* buffer = partials + i % 2 * kWarps * outputs;
    COREX_UNROLL
    for (int half = 0; half < 2; ++half) {
      float* to = buffer + warp() * outputs + (first + 8 * half) * kTileRows + lane() % 4 * 2;
      if (rows[half] != nullptr) *reinterpret_cast<float2*>(to) = products.of_token[half];
    }
    __syncthreads();
    if (warp() * kWarpSize >= outputs) continue;
    const bool live = threadIdx.x < outputs;
    float product = 0;
    COREX_UNROLL
    for (int w = 0; w < kWarps; ++w) product += live ? buffer[w * outputs + threadIdx.x] : 0.0f;
    const float partner = __shfl_down_sync(~0u, product, kHalfTile);
    if (live) emit(i, threadIdx.x / kTileRows, threadIdx.x % kTileRows, product, partner);
  }
}

// Block b takes tiles b, b + blocks, and so on.
__device__ __forceinline__ int tiles_of_block(int tiles) {
  return (tiles + gridDim.x - 1 - blockIdx.x) / gridDim.x;
}

__device__ __forceinline__ int tile_of_block(int i) { return blockIdx.x + i * gridDim.x; }

#endif  // __CUDA_ARCH__ >= 800

inline int64_t partials_bytes(int tokens) {
  return 2 * kWarps * tokens * kTileRows * sizeof(float);
}

// A matrix whose rows, or pairs of gate and up rows, become outputs.
struct TiledMatrix {
  const char* data;
  int64_t row_stride;  // bytes
  int outputs;
  bool gated;

  COREX_INLINE int outputs_per_tile() const { return gated ? kHalfTile : kTileRows; }
  COREX_INLINE int tiles() const { return gated ? (outputs + 3) / 4 : (outputs + 7) / 8; }

#if __CUDA_ARCH__ >= 800
  // A tile that overhangs the matrix repeats its last row.
  __device__ Job job(int tile, Span span, int64_t offset = 0) const {
    const int first = tile * outputs_per_tile() + copied_row();
    const int low = smaller(first, outputs - 1);
    const int high = gated ? outputs + low : smaller(first + kHalfTile, outputs - 1);
    return {{data + offset + low * row_stride, data + offset + high * row_stride}, span};
  }

  // The output that a row of a tile gives, or -1.
  __device__ int output(int tile, int row) const {
    const int column = tile * outputs_per_tile() + row;
    return row < outputs_per_tile() && column < outputs ? column : -1;
  }

  __device__ float value(float product, float partner) const {
    return gated ? silu(product) * partner : product;
  }
#endif
};

}  // namespace stream
}  // namespace corex
