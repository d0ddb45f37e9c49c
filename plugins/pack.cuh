// Channels in 16-byte accesses, and layer normalisation of a row that one warp holds.
#pragma once

#include "common.cuh"

namespace diffdet {

constexpr int kField = 8;  // channels handled together: 16 bytes of FP16, and one RiRoIAlign field
constexpr float kEpsilon = 1e-5f;

// FP16 is only stored, never computed in, so two conversions replace cuda_fp16.h and the toolkit that it needs.
#ifdef __CUDACC__
struct Half {
  unsigned short bits;

  Half() = default;
  DIFFDET_DEVICE explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  DIFFDET_DEVICE explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};
#else
using Half = _Float16;  // the tests' simulator
#endif

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T value[N];
};

using Halves = Pack<Half, kField>;

template <typename T, int N>
DIFFDET_DEVICE void add(float (&sum)[N], const Pack<T, N> pack, float weight = 1) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum[i] += weight * float(pack.value[i]);
}

template <typename T, int N>
DIFFDET_DEVICE Pack<T, N> packed(const float (&values)[N]) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.value[i] = T(values[i]);
  return pack;
}

// ReLU that lets NaN through, so that an overflow is reported and not hidden.
DIFFDET_DEVICE float rectify(float x) { return x < 0 ? 0 : x; }

// The sum over each group of `kLanes` neighbouring lanes.
template <int kLanes>
DIFFDET_DEVICE float lane_sum(float x) {
#pragma unroll
  for (int step = kLanes / 2; step; step /= 2) x += __shfl_xor_sync(0xffffffffu, x, step);
  return x;
}

// Each of the first `packs` lanes holds 8 values of the row; the others hold zeros. Statistics are FP32.
DIFFDET_DEVICE void normalise(float (&x)[kField], int packs, bool active, const Halves& scale,
                              const Halves& shift, bool relu) {
  float sum = 0, squares = 0;
#pragma unroll
  for (int i = 0; i < kField; ++i) sum += x[i];
  const float mean = lane_sum<32>(sum) / (packs * kField);
#pragma unroll
  for (int i = 0; i < kField; ++i) x[i] -= mean, squares += x[i] * x[i];
  const float gain = rsqrtf(lane_sum<32>(active ? squares : 0) / (packs * kField) + kEpsilon);
#pragma unroll
  for (int i = 0; i < kField; ++i) {
    x[i] = x[i] * gain * float(scale.value[i]) + float(shift.value[i]);
    if (relu) x[i] = rectify(x[i]);
  }
}

}  // namespace diffdet
