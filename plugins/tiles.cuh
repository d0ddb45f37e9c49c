// WMMA: one warp multiplies 16 x 16 tiles of FP16 on tensor cores, and adds them up in FP32.
//
// These are the PTX instructions behind mma.h, which NVRTC would need a toolkit's headers for. A fragment is
// opaque: nothing here knows which lane holds which element, so the tests' simulator can stand in for them.
// Tiles lie row by row in shared memory. Their address and the stride of their rows are multiples of 32 bytes.
#pragma once

#include "pack.cuh"

namespace diffdet {

constexpr int kTile = 16;

#ifdef __CUDACC__

#define DIFFDET_EIGHT(kind, x) kind(x[0]), kind(x[1]), kind(x[2]), kind(x[3]), kind(x[4]), kind(x[5]), kind(x[6]), kind(x[7])

DIFFDET_DEVICE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

struct LeftTile {
  unsigned part[8];

  DIFFDET_DEVICE LeftTile(const Half* tile, int stride) {
    asm volatile("wmma.load.a.sync.aligned.row.m16n16k16.shared.f16 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8], %9;"
                 : DIFFDET_EIGHT("=r", part) : "r"(shared_address(tile)), "r"(stride) : "memory");
  }
};

struct RightTile {
  unsigned part[8];

  DIFFDET_DEVICE RightTile(const Half* tile, int stride) {
    asm volatile("wmma.load.b.sync.aligned.row.m16n16k16.shared.f16 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8], %9;"
                 : DIFFDET_EIGHT("=r", part) : "r"(shared_address(tile)), "r"(stride) : "memory");
  }
};

struct SumTile {
  float part[8] = {};

  DIFFDET_DEVICE void add_product(const LeftTile& left, const RightTile& right) {
    asm volatile(
        "wmma.mma.sync.aligned.row.row.m16n16k16.f32.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "
        "{%8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19, %20, %21, %22, %23}, {%0, %1, %2, %3, %4, %5, %6, %7};"
        : DIFFDET_EIGHT("+f", part) : DIFFDET_EIGHT("r", left.part), DIFFDET_EIGHT("r", right.part));
  }

  DIFFDET_DEVICE void store(float* tile, int stride) const {
    asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.shared.f32 [%8], {%0, %1, %2, %3, %4, %5, %6, %7}, %9;"
                 : : DIFFDET_EIGHT("f", part), "r"(shared_address(tile)), "r"(stride) : "memory");
  }
};

#else

using LeftTile = simulator::Tile<Half>;
using RightTile = simulator::Tile<Half>;
using SumTile = simulator::SumTile;

#endif

}  // namespace diffdet
