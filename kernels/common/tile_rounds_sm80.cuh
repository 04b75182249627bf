// Drives the weight stream for kernels in which each tile gives outputs of its own.
#pragma once

#include "common/weight_stream_sm80.cuh"

namespace corex {
namespace stream {

#if __CUDA_ARCH__ >= 800

// A block's tiles, from `begin` to `end`. Its rounds are counted from the tile `origin`.
struct Rounds {
  const RoundsLayout& layout;
  int origin, begin, end;
  int own = uniform(stream::warp());

  __device__ int warp() const { return own; }
  __device__ int row() const { return layout.columns.quotient(warp()); }
  __device__ int column() const { return warp() - row() * layout.columns.value; }
  __device__ int count() const {
    return begin < end ? layout.tiles.quotient(end - origin - 1) + 1 : 0;
  }
  __device__ int runs() const { return count() * layout.passes.value; }
  __device__ int first_of(int round) const {
    return larger(begin, origin + round * layout.tiles.value);
  }
  __device__ int tiles_of(int round) const {
    return smaller(end, origin + (round + 1) * layout.tiles.value) - first_of(round);
  }

  __device__ Run run_at(int index) const {
    const int round = layout.passes.quotient(index), pass = index - round * layout.passes.value;
    const int chunk = pass * layout.columns.value + column(), step = layout.rows.value;
    const int count = layout.rows.quotient(tiles_of(round) + step - 1 - row());
    return {0, chunk, first_of(round) + row(), step, chunk < layout.chunks ? count : 0};
  }

  // `enter(i)` gives run i, with its tokens in place. A whole warp calls emit(tile, quad, this
  // lane's product).
  template <typename Of, typename Stream, typename Enter, typename Emit>
  __device__ void multiply(Stream& stream, const Tokens<Of>& tokens, char* shared, Enter enter,
                           Emit emit) const {
    const int columns = layout.columns.value, item_bytes = columns * kLineBytes;
    const uint32_t sums = shared_address(shared) + layout.sums_at + lane() * sizeof(float);
    const uint32_t own = kept(sums + (row() * Of::kQuads * columns + column()) * kLineBytes);
    const int step = kept(layout.rows.value * Of::kQuads * item_bytes);
    COREX_NO_UNROLL
    for (int round = 0, index = 0; round < count(); ++round) {
      if (round > 0) __syncthreads();
      COREX_NO_UNROLL
      for (int pass = 0; pass < layout.passes.value; ++pass) {
        stream.multiply(enter(index++), tokens, [&](int i, int quad, float product) {
          const uint32_t at = own + i * step + quad * item_bytes;
          store_shared(at, pass > 0 ? load_shared<float>(at) + product : product);
        });
      }
      __syncthreads();
      COREX_NO_UNROLL
      for (int item = warp(); item < tiles_of(round) * Of::kQuads; item += warps()) {
        float sum = 0;
        COREX_NO_UNROLL
        for (int first = 0; first < columns; first += 8) {
          const uint32_t at = sums + item * item_bytes + first * kLineBytes;
          float parts[8];
          COREX_UNROLL
          for (int c = 0; c < 8; ++c)
            parts[c] = c < columns - first ? load_shared<float>(at + c * kLineBytes) : 0.0f;
          sum += ((parts[0] + parts[1]) + (parts[2] + parts[3])) +
                 ((parts[4] + parts[5]) + (parts[6] + parts[7]));
        }
        emit(first_of(round) + item / Of::kQuads, item % Of::kQuads, sum);
      }
    }
  }

  // Turns a lane's product into its value, and returns the output that it is for, or -1.
  static __device__ int finish(const TiledMatrix& matrix, int tile, float& product) {
    if (matrix.gated) product = silu(product) * __shfl_down_sync(~0u, product, kHalfTile * kQuad);
    const int column = tile * matrix.tile_outputs + product_row();
    return product_row() < matrix.tile_outputs && column < matrix.outputs ? column : -1;
  }
};

#endif

}  // namespace stream
}  // namespace corex
