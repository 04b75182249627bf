// A head's fp32 state in shared memory, moved by TMA where there is one: loads through L1 return in
// order, so the block's small ones would wait behind the state.
#pragma once

#include "common/pipeline_sm90.cuh"
#include "gdn/head128.cuh"

namespace corex::head128 {

constexpr int kWarpRows = 16, kWarps = kHead / kWarpRows, kBlock = kWarps * kWarpSize;
constexpr int kQuadsInRow = kHead / 4, kRowBytes = kHead * sizeof(float);
constexpr int kStateBytes = kHead * kRowBytes;

// States pass through L2 without pushing other data out.
__device__ inline uint64_t state_policy() { return cache_policy(true); }

// The second half is shifted by half the banks. A warp has a run of rows in each.
struct StagedState {
  static constexpr int kHalfBytes = kStateBytes / 2, kShift = 64, kBytes = kStateBytes + kShift;
  static constexpr int kRunRows = kWarpRows / 2, kRunBytes = kRunRows * kRowBytes;

  char* data;
  Barrier landed;

  __device__ float4* row(int row) const {
    return reinterpret_cast<float4*>(data + row * kRowBytes + row / (kHead / 2) * kShift);
  }

  __device__ void prepare() const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x > 0) return;
    landed.init(1);
    publish_to_async_units();
#endif
  }

  __device__ void fetch(const char* state) const {
#if __CUDA_ARCH__ >= 900
    const uint64_t policy = state_policy();
    if (threadIdx.x >= kWarpSize) return;
    __syncwarp();
    if (!is_elected()) return;
    landed.arrive_expecting(kStateBytes);
    for_each_half(0, [&](char* staged, int offset) {
      copy_bytes(shared_address(staged), state + offset, kHalfBytes, landed, policy);
    });
#else
    // With a cache policy on these, nvcc 13.0 emits illegal instructions for Hopper.
    for_each_own_quad(
        [&](char* staged, int offset) { copy_async(shared_address(staged), state + offset); });
#endif
  }

  // Must follow wait_for_copies() and a barrier of the block.
  __device__ void await() const {
#if __CUDA_ARCH__ >= 900
    landed.wait(0);
#endif
  }

  // Between a warp's changes to its rows and its `store` of them.
  __device__ void publish() const {
#if __CUDA_ARCH__ >= 900
    publish_to_async_units();
#endif
    __syncwarp();
  }

  __device__ void store(char* state) const {
#if __CUDA_ARCH__ >= 900
    if (!is_elected()) return;
    const uint64_t policy = state_policy();
    for_each_half(own_run(), [&](char* staged, int offset) {
      asm volatile(
          "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(
              state + offset),
          "r"(shared_address(staged)), "n"(kRunBytes), "l"(policy)
          : "memory");
    });
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
#else
    for_each_own_quad([&](char* staged, int offset) {
      __stcs(reinterpret_cast<float4*>(state + offset), *reinterpret_cast<float4*>(staged));
    });
#endif
  }

  // Before the block gives up its shared memory.
  __device__ void await_store() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
#endif
  }

 private:
  __device__ static int own_run() { return threadIdx.x / kWarpSize * kRunBytes; }

  // Gives `move` the place of that byte of each half, here and in the stored state.
  template <typename Move>
  __device__ void for_each_half(int offset, Move move) const {
    move(data + offset, offset);
    move(data + kHalfBytes + kShift + offset, kHalfBytes + offset);
  }

  template <typename Move>
  __device__ void for_each_own_quad(Move move) const {
    COREX_UNROLL
    for (int row = 0; row < kRunRows; ++row)
      for_each_half(own_run() + row * kRowBytes + threadIdx.x % kWarpSize * sizeof(float4), move);
  }
};

}  // namespace corex::head128
