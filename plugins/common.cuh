// What every kernel shares.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

#include "diffdet.h"

#define DIFFDET_SHARED __host__ __device__ __forceinline__

namespace diffdet {

struct Box {
  float cx, cy, w, h, angle;
};

// NaN becomes `low`, so that a broken box never turns into a wild address.
DIFFDET_SHARED float clamp(float x, float low, float high) { return fminf(fmaxf(x, low), high); }

DIFFDET_SHARED constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

inline const char* launch_failure() {
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace diffdet
