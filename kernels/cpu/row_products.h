// `RowProducts`, in tiles of four weight rows by a few inputs, with a vector of sums for each pair.
#pragma once

#include "cpu/vector_kernels.h"

namespace corex {
namespace {

constexpr int kTileRows = 4, kTileInputs = kLanes == 16 ? 6 : 3;  // all the registers
constexpr int kPanelColumns = 1024;                               // a tile's inputs stay in L1
constexpr int kPanelRows = 32;  // and its weights in L2, beside the next panel's
constexpr int kMostStreamedInputs = 4, kMostInputBytesInL1 = 32 << 10;
constexpr int kLineBytes = 64, kStreamAhead = 1536;

enum Cache { kL2 = 2, kL1 = 3 };  // as `__builtin_prefetch` counts

// An address to fetch may lie past any allocation, so it is no pointer.
COREX_INLINE uintptr_t address_of(const void* at) { return reinterpret_cast<uintptr_t>(at); }

template <Cache kCache = kL1>
COREX_INLINE void fetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kCache);
}

// Walks through the next weights while the current ones are multiplied, in four places.
struct Lookahead {
  uintptr_t at;
  int64_t gap, pace;  // in bytes. The pace is for each line of a row that is multiplied

  // Through one run of memory, as quickly as `pace` takes four rows.
  static Lookahead in_order(uintptr_t at, int64_t pace) { return {at, pace, kTileRows * pace}; }

  template <Cache kCache, int kStepBytes>
  COREX_INLINE void advance(uint64_t step) {
    if (step * kStepBytes % kLineBytes != 0) return;
    COREX_WHOLLY_UNROLL
    for (int line = 0; line < kStepBytes; line += kLineBytes, at += pace) {
      COREX_WHOLLY_UNROLL
      for (int r = 0; r < kTileRows; ++r) fetch<kCache>(at + r * gap);
    }
  }
};

// A job, with its rows' places worked out once. No fetch is issued while a tile is set up.
struct Products : RowProducts {
  const char* weights = weight.row(matrix, first_row).values.data;
  int64_t row_bytes = weight.values.stride[1] * size_of(weight.values.dtype);
};

struct Tile {
  int64_t row, gap;  // between its rows
  int64_t column, end_column, input;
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

// The sums over one panel of columns.
template <typename Reader, Cache kCache, int kInputs>
COREX_INLINE void multiply_panel(const Products& job, const int64_t (&ids)[kTileRows],
                                 const float* inputs, uint64_t column, Lookahead& lookahead,
                                 Floats (&sums)[kInputs][kTileRows]) {
  constexpr int kInputStep = Reader::kParts * kLanes;
  const char* rows[kTileRows];
  Reader readers[kTileRows];
  const auto row_of = [&](int r) __attribute__((always_inline)) {
    return job.weight.row(job.matrix, job.first_row + ids[r]);
  };
  const WeightRow stored[kTileRows] = {row_of(0), row_of(1), row_of(2), row_of(3)};
  COREX_WHOLLY_UNROLL
  for (int r = 0; r < kTileRows; ++r) {
    rows[r] = job.weights + ids[r] * job.row_bytes;
    COREX_WHOLLY_UNROLL
    for (int i = 0; i < kInputs; ++i) sums[i][r] = Floats{};
  }
  const uint64_t end_column = smaller<uint64_t>(column + kPanelColumns, job.columns);
  const int64_t pitch = job.input_pitch, end = end_column / kVectorStep;
  const int64_t group_mask = ((int64_t{1} << job.weight.group_shift) - 1) % kPanelColumns;
  const auto enter = [&](int64_t step) {
    if (!Reader::kHasGroups || (step * kVectorStep & group_mask) != 0) return;
    COREX_WHOLLY_UNROLL
    for (int r = 0; r < kTileRows; ++r) readers[r].enter(stored[r], step * kVectorStep);
  };

  for (int64_t step = column / kVectorStep; step < end; ++step) {
    enter(step);
    lookahead.advance<kCache, Reader::kStepBytes>(step);
    add_step(sums, readers, rows, step * Reader::kStepBytes, inputs + step * kInputStep, pitch);
  }

  if (const int left = end_column % kVectorStep * Reader::kStepBytes / kVectorStep) {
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
}

template <typename Reader, Cache kCache, int kInputs>
__attribute__((noinline)) void multiply_tile(const Products& job, const Tile& tile,
                                             Lookahead& shared_lookahead) {
  int64_t ids[kTileRows];
  // The last row stands in for those that are lacking.
  COREX_WHOLLY_UNROLL
  for (int r = 0; r < kTileRows; ++r) ids[r] = smaller(tile.row + r * tile.gap, job.rows - 1);
  const float* inputs = job.inputs + tile.input * job.input_pitch;
  float* out = job.out + tile.input * job.out_pitch + tile.row;
  const int64_t gap = tile.gap, out_pitch = job.out_pitch;
  Lookahead lookahead = shared_lookahead;
  Four totals[kInputs] = {};
  // Only a tile of adjacent rows goes on from an earlier one.
  COREX_WHOLLY_UNROLL
  for (int i = 0; i < kInputs; ++i) {
    if (tile.column > 0) totals[i] = load<Four>(out + i * out_pitch);
  }
  for (int64_t column = tile.column; column < tile.end_column; column += kPanelColumns) {
    Floats sums[kInputs][kTileRows];
    multiply_panel<Reader, kCache>(job, ids, inputs, column, lookahead, sums);
    COREX_WHOLLY_UNROLL
    for (int i = 0; i < kInputs; ++i)
      totals[i] += sums_of(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
  }
  shared_lookahead = lookahead;
  COREX_WHOLLY_UNROLL
  for (int i = 0; i < kInputs; ++i, out += out_pitch) {
    if (gap == 1) store(out, totals[i]);
    COREX_WHOLLY_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      if (gap > 1) out[r * gap] = totals[i][r];
    }
  }
}

template <typename Reader, Cache kCache, int kMost = kTileInputs>
COREX_INLINE void multiply_inputs(int inputs, const Products& job, const Tile& tile,
                                  Lookahead& lookahead) {
  if constexpr (kMost > 1) {
    if (inputs < kMost)
      return multiply_inputs<Reader, kCache, kMost - 1>(inputs, job, tile, lookahead);
  }
  multiply_tile<Reader, kCache, kMost>(job, tile, lookahead);
}

// The three orders in which to take a job's tiles. They give the same bits.
template <typename Reader>
class Orders {
 public:
  explicit Orders(const RowProducts& job)
      : job{job},
        passes(ceil_div(job.input_count, kTileInputs)),
        pace(ceil_div(kLineBytes, passes)) {}

  void run() const {
    constexpr int kPanelBytes = kPanelColumns / kVectorStep * Reader::kParts * sizeof(Floats);
    if (passes == 1 && job.input_count <= kMostStreamedInputs) return in_streams();
    if (job.input_count * kPanelBytes <= kMostInputBytesInL1) return by_columns();
    in_panels();
  }

 private:
  // For few inputs memory is the limit. Four long streams read it fastest, so a tile takes a row
  // from each quarter.
  void in_streams() const {
    const int64_t gap = ceil_div(job.rows, kTileRows);
    for (int64_t row = 0; row < gap; ++row) {
      Lookahead ahead{at(row, 0) + kStreamAhead, gap * job.row_bytes, pace};
      multiply_inputs<Reader, kL1>(job.input_count, job, {row, gap, 0, job.columns, 0}, ahead);
    }
  }

  // All inputs of a panel's columns stay in L1, and the weights go straight there, a tile ahead.
  void by_columns() const {
    for (int64_t column = 0; column == 0 || column < job.columns; column += kPanelColumns) {
      for (int64_t row = 0; row < job.rows; row += kTileRows) {
        const uintptr_t next = row + kTileRows < job.rows ? at(row + kTileRows, column)
                                                          : at(0, column + kPanelColumns);
        auto ahead = job.columns <= kPanelColumns ? Lookahead::in_order(next, pace)
                                                  : Lookahead{next, job.row_bytes, pace};
        each_pass([&](int64_t input, int count) {
          multiply_inputs<Reader, kL1>(count, job, tile(row, column, input), ahead);
        });
      }
    }
  }

  // For many, a panel of weights stays in L2 while the next is fetched.
  void in_panels() const {
    for (int64_t first = 0; first < job.rows; first += kPanelRows) {
      const int64_t end = smaller(first + kPanelRows, job.rows);
      auto ahead = Lookahead::in_order(at(end, 0), end < job.rows ? pace : 0);
      for (int64_t column = 0; column == 0 || column < job.columns; column += kPanelColumns) {
        each_pass([&](int64_t input, int count) {
          for (int64_t row = first; row < end; row += kTileRows)
            multiply_inputs<Reader, kL2>(count, job, tile(row, column, input), ahead);
        });
      }
    }
  }

  template <typename Pass>
  COREX_INLINE void each_pass(Pass pass) const {
    for (int64_t left = passes, input = 0; left > 0; --left) {
      const int count = (job.input_count - input) / left;
      pass(input, count);
      input += count;
    }
  }

  Tile tile(int64_t row, int64_t column, int64_t input) const {
    return {row, 1, column, smaller(column + kPanelColumns, job.columns), input};
  }

  uintptr_t at(int64_t row, int64_t column) const {
    return address_of(job.weights) + row * job.row_bytes +
           column / kVectorStep * Reader::kStepBytes;
  }

  const Products job;
  const int64_t passes, pace;
};

void multiply(const RowProducts& job) {
  with_format(job.weight.format(), [&](auto known) {
    if constexpr (known != Format::plain) return Orders<VectorReader<known>>(job).run();
    if (job.weight.values.dtype == DType::bf16) return Orders<Bf16Reader>(job).run();
    if (job.weight.values.dtype == DType::f16) return Orders<F16Reader>(job).run();
    Orders<F32Reader>(job).run();
  });
}

}  // namespace
}  // namespace corex
