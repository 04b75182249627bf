// The inner loops of the tuned CPU kernels, compiled once for each instruction set. Each runs on
// one thread. docs/cpu-kernels.md has the design.
#pragma once

#include "common/weight.h"

namespace corex {

// Float buffers hold whole steps, and the loops below may run on to their ends.
COREX_INLINE int64_t whole_steps(int64_t size) { return ceil_div(size, kVectorStep) * kVectorStep; }

// out[i][r] = input i · row first_row + r. A sum's order depends on the row's length alone.
struct RowProducts {
  const Weight& weight;  // a stack, with contiguous rows
  int64_t matrix, first_row, rows, columns;
  const float* inputs;  // as `prepare` leaves them
  int64_t input_count, input_pitch;
  float* out;
  int64_t out_pitch;
};

// One token of the delta rule on some rows of a head's state. `values` become the outputs.
struct DeltaStep {
  const float* before;  // (rows, size), with rows rounded up to four
  float* after;         // the same memory, or apart from it
  int64_t rows, size;
  const float *query, *key;
  float* values;
  float decay, beta;
};

// A row's softmax so far.
struct RunningSoftmax {
  float top, total;
};

// out[r] = out[r] · rescale[r] + the sum of weights[r][k] · values[k].
struct ValueSums {
  static constexpr int kRowUnit = 8;
  float* out;
  const float *rescale, *weights, *values;
  int64_t rows, keys, weight_pitch, size;  // rows are rounded up to the unit
};

struct VectorKernels {
  // These two touch no more than the row's own size.
  void (*widen)(const Row& from, float* to);
  void (*narrow)(const float* from, const Row& to);
  // Lays an input out as `multiply` reads it beside weights of `type`.
  void (*prepare)(const Row& x, DType type, float* to);
  void (*multiply)(const RowProducts& job);
  // gate = silu(gate) · up
  void (*activate)(float* gate, const float* up, int64_t size);
  // total += values · weight, with each term rounded to `type`
  void (*add_terms)(float* total, const float* values, float weight, DType type, int64_t size);
  // x += other, rounded to `type`
  void (*add)(float* x, const float* other, DType type, int64_t size);
  // The sum of the squares. What follows x in its buffer must be zero.
  float (*squares)(const float* x, int64_t size);
  // out = x · factor · weights
  void (*scale)(const float* x, float factor, const float* weights, int64_t size, float* out);
  // out = silu of the sum of weights[tap] · inputs[tap], which is rounded to `type`
  void (*convolve)(const float* const* inputs, const float* weights, int64_t taps, int64_t size,
                   DType type, float* out);
  void (*step)(const DeltaStep& job);
  // Turns the first `seen` scores into weights and the rest into zeros. Returns the factor by which
  // earlier weights shrink.
  float (*weigh)(float* scores, int64_t seen, int64_t size, float scale, RunningSoftmax& softmax);
  void (*add_values)(const ValueSums& job);
};

}  // namespace corex
