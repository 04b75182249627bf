// What the header of a weight format supplies. Its .cuh has the GPU's tuned code.
#pragma once

#include "common/view.h"

namespace corex {

enum class Format : int32_t { plain, fp8, int4, last = int4 };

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
};

// Of one matrix.
struct ScaleShape {
  int group_shift;
  DType dtype;
  int64_t rows, columns;
  int64_t zero_columns = -1;  // bytes; negative for a format without zero points
};

// One row of a weight. Its elements share a scale, and a zero point, in groups.
struct StoredRow {
  Row values, scales, zeros;
  int group_shift, zero_shift;

  static COREX_INLINE uint32_t byte(const Row& row, int64_t i) {
    return static_cast<uint8_t>(row.data[i * row.stride]);
  }
};

// Each format has kTraits. A quantized one also has:
//   scale_shape   what its scales must be, given how many rows they have and the activations' type
//   is_aligned    whether the tuned kernels can read its scales and zero points, which are dense
//   find_scales   of row i of a stack's matrix
//   pack          elements i to i + 7 of a row, before their scale
template <Format kFormat>
struct Layout;

// The CPU's tuned kernels read a row in steps of this many elements.
constexpr int kVectorStep = 32;

}  // namespace corex
