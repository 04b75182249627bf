#include "linear/groups_cpu.h"

#include "linear/linear.h"

namespace corex {
namespace {

constexpr int64_t kMostInputs = 48;  // of a task; with its weights they stay in L2

// Large enough to keep memory streaming, and small enough to give many threads some.
int64_t outputs_per_task(const GroupProducts& p, int64_t batches) {
  const int64_t row_bytes = larger<int64_t>(p.weight.row_bytes(), 1);
  const int64_t share = batches * p.weight.rows() * row_bytes / 64;
  const int64_t bytes = smaller<int64_t>(larger<int64_t>(share, 64 << 10), 1 << 20);
  return whole_steps(smaller<int64_t>(ceil_div(bytes, row_bytes << p.gated), 1024));
}

}  // namespace

void multiply_groups(const GroupProducts& p, const Cpu& device) {
  const VectorKernels& kernels = *device.vectors;
  std::vector<InputGroup> batches;
  int64_t most = 0;
  for (const InputGroup& group : p.groups) {
    int64_t first = group.first;
    for (int64_t left = ceil_div(group.end - first, kMostInputs); left > 0; --left) {
      const int64_t count = (group.end - first) / left;
      batches.push_back({group.matrix, first, first + count});
      most = larger(most, count);
      first += count;
    }
  }
  const int64_t columns = p.weight.columns(), outputs = p.weight.rows() >> p.gated;
  const int64_t width = outputs_per_task(p, batches.size()), parts = ceil_div(outputs, width);
  // The gap keeps the inputs out of each other's sets in L1.
  const int64_t pitch = whole_steps(columns) + 5 * kVectorStep;

  draw_tasks(device, batches.size() * parts, [&] {
    return [&, inputs = FloatBuffer(most * pitch), sums = FloatBuffer(2 * most * width),
            prepared = int64_t{-1}](int64_t task) mutable {
      const InputGroup& batch = batches[task / parts];
      const int64_t count = batch.end - batch.first;
      for (int64_t i = 0; i < count && prepared != task / parts; ++i)
        kernels.prepare(p.input(batch.first + i), p.weight.values.dtype, inputs + i * pitch);
      prepared = task / parts;

      const int64_t first = task % parts * width, rows = smaller(width, outputs - first);
      for (int half = 0; half <= p.gated; ++half) {
        kernels.multiply({p.weight, batch.matrix, half * outputs + first, rows, columns, inputs,
                          count, pitch, sums + half * most * width, width});
      }
      for (int64_t i = 0; i < count; ++i) {
        float* values = sums + i * width;
        if (p.gated) kernels.activate(values, values + most * width, rows);
        for (int64_t r = 0; p.bias && r < rows; ++r) values[r] += p.bias.row()[first + r];
        kernels.narrow(values, p.out(batch.first + i).slice(first, rows));
      }
    };
  });
}

bool project_in_vectors(const View& x, const Projection& p, const Cpu& device) {
  if (!multiplies_in_vectors(p.weight, device)) return false;
  multiply_groups({p.weight.as_stack(),
                   p.gated,
                   {{0, 0, x.size[0]}},
                   [&](int64_t token) { return x.row(token); },
                   [&](int64_t token) { return p.out.row(token); },
                   p.bias},
                  device);
  return true;
}

}  // namespace corex
