// What the tuned CPU kernels need around their inner loops: threads and buffers.
#pragma once

#include <atomic>
#include <memory>

#include "common/device.h"
#include "cpu/vector_kernels.h"

namespace corex {

// Zeros, aligned to a cache line.
class FloatBuffer {
 public:
  explicit FloatBuffer(int64_t size) : steps_(new Step[ceil_div(size, kVectorStep) + 1]()) {}
  operator float*() const { return steps_[0].at; }

 private:
  struct alignas(64) Step {
    float at[kVectorStep];
  };
  std::unique_ptr<Step[]> steps_;
};

inline void fetch_row(const Row& row) {
  for (int64_t i = 0; i < row.size; i += 64 / size_of(row.dtype)) {
    __builtin_prefetch(row.address(i));
    asm volatile("");  // GCC drops the call of a function that only prefetches.
  }
}

// Each thread calls `start` once, and its result with the tasks that it draws. Drawing them one by
// one evens out tasks of unequal size, and cores that are shared.
template <typename Start>
void draw_tasks(const Cpu& device, int64_t count, const Start& start) {
  std::atomic<int64_t> next{0};
  device.host.parallel_for(count, 1, [&](int64_t, int64_t) {
    auto run = start();
    for (int64_t task; (task = next++) < count;) run(task);
  });
}

}  // namespace corex
