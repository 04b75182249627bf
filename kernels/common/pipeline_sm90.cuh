// Hopper's TMA, and the barriers in shared memory on which its copies complete. Ampere has
// the barriers too, but for `arrive_expecting`.
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "common/copies_sm80.cuh"

namespace corex {

struct MapDimension {
  int64_t size, stride_bytes;  // the first dimension is contiguous, and its stride is not read
  int box;                     // how much of it one copy takes
};

// For a tensor of 16-bit elements, innermost dimension first. A box has rows of 64 elements, and
// lands `swizzled` at a multiple of 1024 bytes, or rows of 32 and lands `swizzled_narrow`. What
// lies outside the tensor arrives as zeros.
CUtensorMap tensor_map(const void* data, std::initializer_list<MapDimension> dimensions);

// For one of 32-bit words, whose boxes land as they are.
CUtensorMap word_map(const void* data, std::initializer_list<MapDimension> dimensions);

// Where `address` in this block's shared memory is in another block of its cluster.
__device__ __forceinline__ uint32_t in_block(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Tells the compiler that the whole warp agrees, so that it may use the warp's own registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Keeps a value in a register. The compiler would load or compute it again in each turn of a loop,
// and a lone warp waits for every such instruction.
template <typename T>
__device__ __forceinline__ T kept(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

struct Barrier {
  uint32_t address;  // of eight bytes in shared memory

  // Follow with publish_to_async_units() and a barrier of the block.
  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ void arrive_in_block(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(rank, address))
                 : "memory");
  }

  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's copy_async calls so far have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Until the phase of this parity has completed. On a fresh barrier, parity 1 has.
  __device__ void wait(int parity) const {
#if __CUDA_ARCH__ >= 900
#define COREX_POLL "try_wait"
#else
#define COREX_POLL "test_wait"
#endif
    asm volatile("{ .reg .pred done; again: mbarrier." COREX_POLL
                 ".parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra again; }" ::"r"(address),
                 "r"(parity)
                 : "memory");
#undef COREX_POLL
  }

  __device__ bool has_completed(int parity) const {
    uint32_t is_done;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(is_done)
        : "r"(address), "r"(parity)
        : "memory");
    return is_done;
  }
};

// Writes a word to another block of the cluster, and arrives at its barrier when that has landed.
__device__ __forceinline__ void send_to_block(int rank, uint32_t to, uint32_t word, Barrier done) {
  asm volatile(
      "mbarrier.arrive.expect_tx.relaxed.cluster.shared::cluster.b64 _, [%2], 4;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          in_block(rank, to)),
      "r"(word), "r"(in_block(rank, done.address))
      : "memory");
}

// After ordinary writes to shared memory that TMA or a warpgroup's product will use.
__device__ __forceinline__ void publish_to_async_units() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A barrier of `threads` threads. Number 0 is __syncthreads()'s.
__device__ __forceinline__ void sync_threads(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// By all threads of all its blocks.
__device__ __forceinline__ void meet_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// For data that is read once, and should leave L2 to the rest.
__device__ __forceinline__ uint64_t cache_policy(bool is_read_once) {
  uint64_t policy;
  if (is_read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// Chips after Hopper may take a slow path for the cluster-wide name of a block's own memory.
#if __CUDA_ARCH__ >= 1000
#define COREX_OWN_SHARED "shared::cta"
#else
#define COREX_OWN_SHARED "shared::cluster"
#endif

// One thread copies a multiple of 16 bytes.
__device__ __forceinline__ void copy_bytes(uint32_t to, const char* from, int bytes, Barrier done,
                                           uint64_t policy) {
  asm volatile(
      "cp.async.bulk." COREX_OWN_SHARED
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(done.address), "l"(policy)
      : "memory");
}

// One thread copies a box of a three-dimensional map, which must be a __grid_constant__ parameter.
// With `to_pair`, it lands in both blocks of a cluster of two, and completes on each one's barrier.
__device__ __forceinline__ void copy_box(uint32_t to, const CUtensorMap& map, int x, int y, int z,
                                         Barrier done, uint64_t policy, bool to_pair) {
#define COREX_COPY_BOX(option, mask)                                                       \
  asm volatile(                                                                            \
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" option \
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5]" mask ", %6;" ::"r"(to),             \
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done.address), "l"(policy)                    \
      : "memory")
  if (to_pair) {
    COREX_COPY_BOX(".multicast::cluster", ", 3");
  } else {
    COREX_COPY_BOX("", "");
  }
#undef COREX_COPY_BOX
}

// The same for a map of four dimensions, whose box starts the third.
__device__ __forceinline__ void copy_box_of_four(uint32_t to, const CUtensorMap& map, int x, int y,
                                                 int w, Barrier done, uint64_t policy) {
  asm volatile("cp.async.bulk.tensor.4d." COREX_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3, 0, %4}], "
               "[%5], %6;" ::"r"(to),
               "l"(&map), "r"(x), "r"(y), "r"(w), "r"(done.address), "l"(policy)
               : "memory");
}

// True in one lane of a whole warp. For any other test, the compiler wraps a copy in a loop.
__device__ __forceinline__ bool is_elected() {
  uint32_t is_one;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
               : "=r"(is_one));
  return is_one;
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace corex
