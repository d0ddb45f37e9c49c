// What every kernel shares.
#pragma once

#include "arguments.h"

#define DIFFDET_DEVICE __device__ __forceinline__
#define DIFFDET_KERNEL extern "C" __global__ void

namespace diffdet {

using Byte = unsigned char;

struct Box {
  float cx, cy, w, h, angle;
};

// NaN becomes `low`, so that a broken box never turns into a wild address.
DIFFDET_DEVICE float clamp(float x, float low, float high) { return fminf(fmaxf(x, low), high); }

__host__ DIFFDET_DEVICE constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

}  // namespace diffdet
