// As much of CUDA 10.2 as the portable kernels may use, for a host compiler. There is no
// __syncwarp, which cannot be trusted on CoreX.
#pragma once

#include <math.h>
#include <stddef.h>
#include <string.h>

#include <functional>

#define __CUDACC__
#define __CUDA_ARCH__ 300
#define __host__
#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __forceinline__ inline __attribute__((always_inline))
#define __shared__ thread_local  // Blocks run one after another, on fibers of one thread.

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorHang, cudaErrorOverrun };
enum cudaDeviceAttr {
  cudaDevAttrMaxSharedMemoryPerBlock,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrWarpSize
};
struct cudaFuncAttributes {};
using cudaStream_t = struct Stream*;

#pragma GCC visibility push(default)
extern dim3 threadIdx, blockIdx, blockDim;
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device);
const char* cudaGetErrorString(cudaError_t error);
cudaError_t emulate(dim3 blocks, dim3 threads, size_t shared_bytes, std::function<void()> thread);
unsigned exchange_with_lane(unsigned bits, int gap);
void __syncthreads();
#pragma GCC visibility pop

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }

// An address has no type to call it by, so this takes the names from its one caller.
#define cudaLaunchKernel(address, blocks, threads, arguments, shared_bytes, stream) \
  emulate(blocks, threads, shared_bytes, [&] { kernel(params...); })

template <typename T>
T __shfl_xor_sync(unsigned, T value, int gap, int width) {
  unsigned bits;
  memcpy(&bits, &value, sizeof bits);
  if (gap < width) bits = exchange_with_lane(bits, gap);
  memcpy(&value, &bits, sizeof bits);
  return value;
}

// A fiber runs until it waits for another, so any change is atomic.
template <typename T>
T replaced(T* place, T value) {
  const T old = *place;
  return *place = value, old;
}
#define atomicAdd(place, value) replaced(place, *(place) + (value))
#define atomicOr(place, bits) replaced(place, *(place) | (bits))
#define atomicMax(place, value) replaced(place, *(place) < (value) ? (value) : *(place))
#define atomicMin(place, value) replaced(place, *(place) > (value) ? (value) : *(place))

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf
