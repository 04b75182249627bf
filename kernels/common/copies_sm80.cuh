// Shared memory by its own addresses, and asynchronous copies into it.
#pragma once

#include "common/view.h"

namespace corex {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename T>
__device__ __forceinline__ T load_shared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

template <typename T>
__device__ __forceinline__ void store_shared(uint32_t address, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

// Four or eight bytes. Unless `is_live`, reads nothing and writes zeros.
template <int kBytes>
__device__ __forceinline__ void copy_few_async(uint32_t to, const void* from, bool is_live = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
               "r"(is_live ? kBytes : 0)
               : "memory");
}

// Sixteen bytes.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Unless `is_live`, reads nothing and writes zeros.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool is_live) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(is_live ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ __forceinline__ void close_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Where the 16-byte piece `piece` of row `row` lies in a tile of 128-byte rows. Eight rows then use
// every bank once. Hopper's TMA and tensor cores call this the 128-byte swizzle.
__device__ __forceinline__ uint32_t swizzled(int row, int piece) {
  return row * 128 + ((piece ^ row) & 7) * 16;
}

// The same for rows of 64 bytes.
__device__ __forceinline__ uint32_t swizzled_narrow(int row, int piece) {
  return row * 64 + ((piece ^ row >> 1) & 3) * 16;
}

}  // namespace corex
