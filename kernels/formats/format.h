// What the header of a weight format supplies. Its .cuh has the GPU's tuned code.
#pragma once

#include "common/view.h"

namespace corex {

enum class Format : int32_t { plain, fp8, int4, nvfp4, last = nvfp4 };

struct FormatTraits {
  const char* name;
  // In the weight stream:
  int input_ratio;    // bytes of a token for each byte of a weight row
  int scale_bytes;    // of shared memory, for a job's scales
  int step_elements;  // a row must be a whole number of steps
  // In the GEMM:
  int group_bytes;    // of shared memory, for a tile's scales of one group
  int widening_time;  // of a panel of a whole tile, in nanoseconds
  // Of quantized values:
  DType dtype = DType::u8;
  bool is_packed = false;  // two to a byte
  int column_unit = 1;
  bool may_scale_rows = false;
};

struct Extent {
  int64_t rows, columns;
};

// As a group's shift: all of a row's elements share a scale.
constexpr int kWholeRow = 30;

// Of one matrix.
struct ScaleShape {
  int group_shift;
  DType dtype;
  int64_t rows, columns;
  int64_t zero_columns = -1;  // bytes; negative for a format without zero points
  int row_shift = 0;          // of the rows that share a scale
};

// A float for each row of a stack, which the tuned GPU kernels put on that row's sums. They lie
// in fours.
struct RowScales {
  const char* data = nullptr;  // if there are any
  int64_t matrix_bytes = 0;
  int four_bytes = 0;

  COREX_INLINE const float* of(int matrix, uint32_t row) const {
    const char* four = data + matrix * matrix_bytes + int64_t{four_bytes} * (row / 4);
    return reinterpret_cast<const float*>(four) + row % 4;
  }
};

// One row of a weight. Its elements share a scale, and a zero point, in groups.
struct StoredRow {
  Row values, scales, zeros;
  int group_shift, zero_shift;
  const char* block_scales = nullptr;  // within a group, with the stride of `scales`

  static COREX_INLINE uint32_t byte(const Row& row, int64_t i) {
    return static_cast<uint8_t>(row.data[i * row.stride]);
  }
};

// Each format has kTraits. A quantized one also has:
//   scale_shape   what its scales must be, given its extent, theirs, and the activations' type
//   is_aligned    whether the tuned kernels can read its scales and zero points, which are dense
//   row_scales    of a stack
//   find_scales   of row i of a stack's matrix
//   pack          elements i to i + 7 of a row, before their scale
template <Format kFormat>
struct Layout;

// The CPU's tuned kernels read a row in steps of this many elements.
constexpr int kVectorStep = 32;

}  // namespace corex
