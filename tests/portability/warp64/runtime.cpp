// A GPU with warps of 64 and 32 KiB of shared memory. Each thread is a fiber that runs until it
// must wait, so that nothing is in step by luck.
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include <algorithm>
#include <vector>

#include "cuda_runtime.h"

constexpr int kWarp = 64, kMostThreads = 1024, kStackBytes = 128 << 10;
constexpr int kSharedBytes = 32 << 10, kStaticSharedBytes = 64;  // the reductions' own

namespace corex {
alignas(64) thread_local unsigned char team_scratch[2 * kSharedBytes];
}

dim3 threadIdx, blockIdx, blockDim;

namespace {

struct Fiber {
  jmp_buf place;
  bool has_stack;
  int awaited_gap;
  unsigned bits;
} fibers[kMostThreads];

jmp_buf scheduler;
std::function<void()> body;
std::vector<int> ready, at_barrier;
unsigned finished;

struct Count {
  long launches = 0;
  ~Count() { printf("%ld launches on the emulated GPU\n", launches); }
} count;

void pause() {
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void serve() {
  for (;; pause()) body(), ++finished;
}

void resume(int thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].has_stack) _longjmp(fibers[thread].place, 1);
  fibers[thread].has_stack = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
  makecontext(&start, serve, 0);
  setcontext(&start);
}

}  // namespace

unsigned exchange_with_lane(unsigned bits, int gap) {
  Fiber &own = fibers[threadIdx.x], &other = fibers[threadIdx.x ^ gap];
  if (gap < kWarp && other.awaited_gap == gap) {
    other.awaited_gap = 0;
    ready.push_back(threadIdx.x ^ gap);
    std::swap(bits, other.bits);
    return bits;
  }
  own.awaited_gap = gap, own.bits = bits;
  pause();
  return own.bits;
}

void __syncthreads() {
  at_barrier.push_back(threadIdx.x);
  if (at_barrier.size() == blockDim.x) ready.swap(at_barrier);
  pause();
}

cudaError_t emulate(dim3 blocks, dim3 threads, size_t shared_bytes, std::function<void()> thread) {
  if (blocks.x == 0 || blocks.y * blocks.z != 1 || threads.x == 0 || threads.x > kMostThreads ||
      shared_bytes + kStaticSharedBytes > kSharedBytes) {
    return cudaErrorInvalidConfiguration;
  }
  ++count.launches;
  body = thread, blockDim = threads;
  constexpr unsigned char kNan = 0xff;
  unsigned char* const shared = corex::team_scratch;
  memset(shared, kNan, 2 * kSharedBytes);
  for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) {
    memset(shared, kNan, shared_bytes);
    for (unsigned i = 0; i < threads.x; ++i)
      ready.push_back(blockIdx.x % 2 ? i : threads.x - 1 - i);
    for (finished = 0; !ready.empty();) {
      const int next = ready.back();
      ready.pop_back();
      resume(next);
    }
    if (finished == threads.x) continue;
    for (Fiber& fiber : fibers) fiber = {};
    at_barrier.clear();
    return cudaErrorHang;
  }
  const auto is_untouched = [](unsigned char byte) { return byte == kNan; };
  return std::all_of(shared + shared_bytes, shared + 2 * kSharedBytes, is_untouched)
             ? cudaSuccess
             : cudaErrorOverrun;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  const char* claimed = getenv("EMULATED_WARP_SIZE");
  *value = which == cudaDevAttrWarpSize              ? (claimed ? atoi(claimed) : kWarp)
           : which == cudaDevAttrMultiProcessorCount ? 16
                                                     : kSharedBytes;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorHang      ? "threads wait for others that never come"
         : error == cudaErrorOverrun ? "a write beyond the block's shared memory"
                                     : "the launch does not fit the GPU";
}

// The linker puts these in the place of the bindings' own, so that every tensor is on this GPU.
extern "C" int emulated_device_of(const void*) { return 0; }
extern "C" void* emulated_stream(int) { return nullptr; }
