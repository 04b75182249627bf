// How the tuned GPU kernels read each format of weights. plain.cuh says what a format supplies.
#pragma once

#if __CUDA_ARCH__ >= 800
#include "formats/fp8.cuh"
#include "formats/int4.cuh"
#include "formats/nvfp4.cuh"
#endif
