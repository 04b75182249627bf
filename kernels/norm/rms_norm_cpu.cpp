// rms_norm.h on the CPU's vector kernels.
#include "cpu/workers.h"
#include "norm/rms_norm.h"

namespace corex {

bool rms_norm_in_vectors(const RmsNormArgs& a, const Cpu& device) {
  if (!device.vectors) return false;
  constexpr int64_t kElements = 16384;  // of a task
  const VectorKernels& kernels = *device.vectors;
  const int64_t heads = a.x.size[1], size = a.x.size[2], rows = a.x.size[0] * heads;
  const int64_t run = ceil_div(kElements, larger<int64_t>(size, 1));
  const float inverse_size = 1.0 / size;

  draw_tasks(device, ceil_div(rows, run), [&] {
    FloatBuffer weights(size);
    kernels.widen(a.weight.row(), weights);
    for (int64_t i = 0; i < size; ++i) weights[i] += a.weight_offset;
    return [&, weights = std::move(weights), x = FloatBuffer(size), residual = FloatBuffer(size),
            gate = FloatBuffer(size), out = FloatBuffer(size)](int64_t task) {
      for (int64_t row = task * run; row < smaller((task + 1) * run, rows); ++row) {
        const int64_t token = row / heads, head = row % heads;
        kernels.widen(a.x.row(token, head), x);
        if (a.residual) {
          kernels.widen(a.residual.row(token, head), residual);
          kernels.add(x, residual, a.x.dtype, size);
        }
        if (a.sum_out) kernels.narrow(x, a.sum_out.row(token, head));
        const float inverse = a.inverse
                                  ? a.inverse.row(token)[head]
                                  : inverse_sqrt(kernels.squares(x, size) * inverse_size + a.eps);
        kernels.scale(x, inverse, weights, size, out);
        if (a.gate) {
          kernels.widen(a.gate.row(token, head), gate);
          kernels.activate(gate, out, size);
        }
        kernels.narrow(a.gate ? gate : out, a.out.row(token, head));
      }
    };
  });
  return true;
}

}  // namespace corex
