// Drives the weight stream for kernels in which each tile gives outputs of its own.
#pragma once

#include "common/weight_stream_sm80.cuh"

namespace corex {
namespace stream {

// The tiles first, first + step, and so on, before `end`.
struct TilesOfBlock {
  int first, step, count;

  __device__ TilesOfBlock(int first, int step, int end)
      : first(first), step(step), count(static_cast<uint32_t>(end + step - 1 - first) / step) {}
  __device__ int operator[](int i) const { return first + i * step; }
};

struct Rounds : RoundsLayout {
#if __CUDA_ARCH__ >= 800
  __device__ int tile_of_job(const TilesOfBlock& tiles, int job) const {
    return tiles[chunks.quotient(job)];
  }
  __device__ int chunk_of_job(int job) const { return job - chunks.quotient(job) * chunks.value; }

  // A whole warp calls emit(tile, quad, this lane's product).
  template <int kQuads, typename Stream, typename Input, typename Emit>
  __device__ void run(Stream& stream, char* shared, const TilesOfBlock& tiles, Input input,
                      Emit emit) const {
    float* products = reinterpret_cast<float*>(shared + products_at) + lane();
    COREX_NO_UNROLL
    for (int first = 0; first < tiles.count; first += tiles_per_round) {
      const int count = smaller(tiles.count - first, tiles_per_round),
                first_job = first * chunks.value;
      if (first > 0) __syncthreads();
      stream.template multiply_until<kQuads>(
          first_job + count * chunks.value, input, [&](int job, int quad, float product) {
            products[((job - first_job) * kQuads + quad) * kWarpSize] = product;
          });
      __syncthreads();
      COREX_NO_UNROLL
      for (int i = warp(); i < count * kQuads; i += warps()) {
        const float* parts =
            products + (i / kQuads * chunks.value * kQuads + i % kQuads) * kWarpSize;
        float product = 0;
        COREX_NO_UNROLL
        for (int chunk = 0; chunk < chunks.value; chunk += 4) {
          COREX_UNROLL
          for (int c = chunk; c < chunk + 4; ++c) {
            product += c < chunks.value ? parts[c * kQuads * kWarpSize] : 0.0f;
          }
        }
        emit(tiles[first + i / kQuads], i % kQuads, product);
      }
    }
  }

  // Turns a lane's product into its value, and returns the output that it is for, or -1.
  static __device__ int finish(const TiledMatrix& matrix, int tile, float& product) {
    if (matrix.gated) product = silu(product) * __shfl_down_sync(~0u, product, kHalfTile * kQuad);
    const int column = tile * matrix.outputs_per_tile() + product_row();
    return product_row() < matrix.outputs_per_tile() && column < matrix.outputs ? column : -1;
  }
#endif
};

}  // namespace stream
}  // namespace corex
