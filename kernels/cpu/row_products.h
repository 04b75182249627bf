// `RowProducts`, in tiles of four weight rows by a few inputs, with a vector of sums for each pair.
#pragma once

#include "cpu/vector_kernels.h"

namespace corex {
namespace {

constexpr int kTileRows = 4, kTileInputs = kLanes == 16 ? 6 : 3;  // all the registers
constexpr int kPanelColumns = 1024;                               // a tile's inputs stay in L1
constexpr int kPanelRows = 32;  // and its weights in L2, beside the next panel's
constexpr int kLineBytes = 64;

COREX_INLINE void fetch_ahead(const char* stream) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(stream) + 1024));
}

// Walks through the next rows while the current ones are multiplied.
struct Lookahead {
  uintptr_t at;
  int pace;  // bytes for each line that is multiplied

  COREX_INLINE void advance(int lines) {
    COREX_WHOLLY_UNROLL
    for (int i = 0; i < lines; ++i, at += pace)
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
  }
};

struct Tile {
  int64_t row, input, first_column, end_column;
  int64_t gap;  // between its rows
};

template <typename Reader, int kInputs>
COREX_INLINE void add_step(Floats (&sums)[kInputs][kTileRows], const Reader (&readers)[kTileRows],
                           const char* const (&rows)[kTileRows], int64_t offset,
                           const float* inputs, int64_t pitch) {
  COREX_WHOLLY_UNROLL
  for (int p = 0; p < Reader::kParts; ++p) {
    Floats x[kInputs];
    COREX_WHOLLY_UNROLL
    for (int i = 0; i < kInputs; ++i) {
      x[i] = load(inputs + i * pitch + p * kLanes);
      asm("" : "+v"(x[i]));  // or the compiler loads it again for each row
    }
    COREX_WHOLLY_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      const Floats weights = readers[r].part(rows[r] + offset, p);
      COREX_WHOLLY_UNROLL
      for (int i = 0; i < kInputs; ++i) sums[i][r] = Reader::add_product(weights, x[i], sums[i][r]);
    }
    // No registers are left to keep this part's loads for the next.
    if (kInputs > 1) asm volatile("" ::: "memory");
  }
}

template <typename Reader, int kInputs>
__attribute__((noinline)) void multiply_tile(const RowProducts& job, const Tile& tile,
                                             Lookahead& shared_lookahead) {
  constexpr int kInputStep = Reader::kParts * kLanes;
  // The last row stands in for those that are lacking.
  const auto row_of = [&](int r) {
    return job.weight.row(job.matrix,
                          job.first_row + smaller(tile.row + r * tile.gap, job.rows - 1));
  };
  const WeightRow stored[kTileRows] = {row_of(0), row_of(1), row_of(2), row_of(3)};
  const char* rows[kTileRows];
  Reader readers[kTileRows];
  Floats sums[kInputs][kTileRows];
  COREX_WHOLLY_UNROLL
  for (int r = 0; r < kTileRows; ++r) {
    rows[r] = stored[r].values.data;
    COREX_WHOLLY_UNROLL
    for (int i = 0; i < kInputs; ++i) sums[i][r] = Floats{};
  }
  const int64_t pitch = job.input_pitch, end = tile.end_column / kVectorStep;
  const float* inputs = job.inputs + tile.input * pitch;
  const int64_t group_mask = ((int64_t{1} << job.weight.group_shift) - 1) % kPanelColumns;
  const auto enter = [&](int64_t step) {
    if (!Reader::kHasGroups || (step * kVectorStep & group_mask) != 0) return;
    COREX_WHOLLY_UNROLL
    for (int r = 0; r < kTileRows; ++r) readers[r].enter(stored[r], step * kVectorStep);
  };

  const bool is_spread = tile.gap > 1;
  Lookahead lookahead = shared_lookahead;
  for (int64_t step = tile.first_column / kVectorStep; step < end; ++step) {
    enter(step);
    if (is_spread) {
      COREX_WHOLLY_UNROLL
      for (const char* row : rows) fetch_ahead(row + step * Reader::kStepBytes);
    } else {
      lookahead.advance(kTileRows * Reader::kStepBytes / kLineBytes);
    }
    add_step(sums, readers, rows, step * Reader::kStepBytes, inputs + step * kInputStep, pitch);
  }
  shared_lookahead = lookahead;

  if (const int left = tile.end_column % kVectorStep * Reader::kStepBytes / kVectorStep) {
    char padded[kTileRows][Reader::kStepBytes];
    COREX_WHOLLY_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      for (int i = 0; i < Reader::kStepBytes; ++i)
        padded[r][i] = i < left ? rows[r][end * Reader::kStepBytes + i] : 0;
      rows[r] = padded[r];
    }
    enter(end);
    add_step(sums, readers, rows, 0, inputs + end * kInputStep, pitch);
  }

  COREX_WHOLLY_UNROLL
  for (int i = 0; i < kInputs; ++i) {
    float* out = job.out + (tile.input + i) * job.out_pitch + tile.row;
    const Four own = sums_of(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
    if (!is_spread) store(out, tile.first_column == 0 ? own : own + load<Four>(out));
    for (int r = 0; is_spread && r < kTileRows; ++r)
      out[r * tile.gap] = tile.first_column == 0 ? own[r] : own[r] + out[r * tile.gap];
  }
}

template <typename Reader, int kMost = kTileInputs>
COREX_INLINE void multiply_inputs(int inputs, const RowProducts& job, const Tile& tile,
                                  Lookahead& lookahead) {
  if constexpr (kMost > 1) {
    if (inputs < kMost) return multiply_inputs<Reader, kMost - 1>(inputs, job, tile, lookahead);
  }
  multiply_tile<Reader, kMost>(job, tile, lookahead);
}

// Where one pass takes all the inputs, memory is the limit. Four long streams read it fastest, so
// a tile takes a row from each quarter.
template <typename Reader>
void multiply_streams(const RowProducts& job) {
  const int64_t gap = ceil_div(job.rows, kTileRows);
  Lookahead none{};
  for (int64_t row = 0; row < gap; ++row) {
    for (int64_t column = 0; column == 0 || column < job.columns; column += kPanelColumns) {
      const Tile tile{row, 0, column, smaller(column + kPanelColumns, job.columns), gap};
      multiply_inputs<Reader>(job.input_count, job, tile, none);
    }
  }
}

template <typename Reader>
void multiply_panels(const RowProducts& job) {
  const int64_t passes = ceil_div(job.input_count, kTileInputs);
  if (passes == 1) return multiply_streams<Reader>(job);
  for (int64_t first = 0; first < job.rows; first += kPanelRows) {
    const int64_t end = smaller(first + kPanelRows, job.rows);
    const char* next = job.weight.row(job.matrix, job.first_row + end).values.data;
    Lookahead lookahead{reinterpret_cast<uintptr_t>(next),
                        end < job.rows ? static_cast<int>(ceil_div(kLineBytes, passes)) : 0};
    for (int64_t column = 0; column == 0 || column < job.columns; column += kPanelColumns) {
      Tile tile{0, 0, column, smaller(column + kPanelColumns, job.columns), 1};
      for (int64_t left = passes; left > 0; --left) {
        const int inputs = (job.input_count - tile.input) / left;
        for (tile.row = first; tile.row < end; tile.row += kTileRows)
          multiply_inputs<Reader>(inputs, job, tile, lookahead);
        tile.input += inputs;
      }
    }
  }
}

void multiply(const RowProducts& job) {
  with_format(job.weight.format(), [&](auto known) {
    if constexpr (known != Format::plain) return multiply_panels<VectorReader<known>>(job);
    if (job.weight.values.dtype == DType::bf16) return multiply_panels<Bf16Reader>(job);
    if (job.weight.values.dtype == DType::f16) return multiply_panels<F16Reader>(job);
    multiply_panels<F32Reader>(job);
  });
}

}  // namespace
}  // namespace corex
