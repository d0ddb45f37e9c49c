// A test double of the CUDA execution model, so that g++ can run the kernels' very source.
//
// Blocks run one after another. A block's threads are fibers, which switch only at barriers and warp
// operations, last thread first, so a missing barrier tends to show. It is no evidence about a GPU.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

using std::max;
using std::min;

struct Dim {
  unsigned x, y, z;
};

inline Dim threadIdx, blockIdx, blockDim;

namespace simulator {

struct Barrier {
  unsigned members = 0, arrived = 0, round = 0;
  void release_if_full() {
    if (arrived && arrived == members) arrived = 0, ++round;
  }
};

// makecontext only gives a fiber its stack. Switches use _longjmp, which unlike swapcontext makes no system call.
struct Fiber {
  jmp_buf place;
  std::vector<char> stack;
  unsigned value;
  bool done;
};

inline std::vector<Fiber> fibers(1024);
inline Barrier block, warps[32];
inline jmp_buf scheduler;
inline unsigned current;
inline std::function<void()> body;

__attribute__((noinline)) inline void pause() {
  if (!_setjmp(fibers[current].place)) _longjmp(scheduler, 1);
}

inline void wait(Barrier& barrier) {
  const unsigned round = barrier.round;
  ++barrier.arrived, barrier.release_if_full();
  while (barrier.round == round) pause();
}

// Every member shows a value, and then reads the others' through `read`.
template <typename T, typename Read>
auto exchange(Barrier& barrier, T value, Read read) {
  std::memcpy(&fibers[current].value, &value, 4);
  wait(barrier);
  const auto result = read();
  wait(barrier);
  return result;
}

template <typename T>
T shuffle(T value, int lane) {
  return exchange(warps[current / 32], value, [&] {
    if (lane >= 0 && lane < 32) std::memcpy(&value, &fibers[current / 32 * 32 + lane].value, 4);
    return value;
  });
}

inline void run_threads() {
  while (true) {
    body();
    fibers[current].done = true;
    for (Barrier* barrier : {&block, &warps[current / 32]}) --barrier->members, barrier->release_if_full();
    pause();
  }
}

__attribute__((noinline)) inline void resume(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (!fiber.stack.empty()) _longjmp(fiber.place, 1);
  static ucontext_t start;
  fiber.stack.resize(1 << 15);
  getcontext(&start);
  start.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
  makecontext(&start, run_threads, 0);
  setcontext(&start);
}

inline void run_block(unsigned count) {
  for (unsigned i = 0; i < count; ++i) fibers[i].done = false, ++block.members, ++warps[i / 32].members;
  while (block.members)
    for (current = count; current-- > 0;) {
      threadIdx = {current % blockDim.x, current / blockDim.x, 0};
      if (!fibers[current].done) resume(fibers[current]);
    }
}

inline void launch(Dim grid, Dim threads, std::function<void()> kernel) {
  body = kernel, blockDim = threads;
  for (unsigned i = 0; i < grid.x * grid.y * grid.z; ++i) {
    blockIdx = {i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y};
    run_block(threads.x * threads.y);
  }
}

// WMMA. Its fragments are opaque, so here a warp's first lane holds the whole tile. Every lane must take part.
inline bool holds_tiles(const void* address, int stride_bytes) {
  assert(uintptr_t(address) % 32 == 0 && stride_bytes % 32 == 0);
  wait(warps[current / 32]);
  return current % 32 == 0;
}

template <typename T>
struct Tile {
  float values[16][16];

  Tile(const T* tile, int stride) {
    if (holds_tiles(tile, stride * sizeof(T)))
      for (int i = 0; i < 256; ++i) values[i / 16][i % 16] = tile[i / 16 * stride + i % 16];
  }
};

struct SumTile {
  float values[16][16] = {};

  template <typename T>
  void add_product(const Tile<T>& left, const Tile<T>& right) {
    if (current % 32) return;
    for (int row = 0; row < 16; ++row)
      for (int k = 0; k < 16; ++k)
        for (int column = 0; column < 16; ++column) values[row][column] += left.values[row][k] * right.values[k][column];
  }

  void store(float* tile, int stride) const {
    if (holds_tiles(tile, stride * sizeof(float)))
      for (int i = 0; i < 256; ++i) tile[i / 16 * stride + i % 16] = values[i / 16][i % 16];
  }
};

}  // namespace simulator

inline void __syncthreads() { simulator::wait(simulator::block); }
inline void __syncwarp() { simulator::wait(simulator::warps[simulator::current / 32]); }
inline int atomicAdd(int* total, int value) { return (*total += value) - value; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

inline unsigned __float_as_uint(float value) {
  unsigned bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

template <typename T>
T __shfl_up_sync(unsigned, T value, int step) { return simulator::shuffle(value, int(simulator::current % 32) - step); }
template <typename T>
T __shfl_down_sync(unsigned, T value, int step) { return simulator::shuffle(value, simulator::current % 32 + step); }
template <typename T>
T __shfl_xor_sync(unsigned, T value, int mask) { return simulator::shuffle(value, simulator::current % 32 ^ mask); }

inline unsigned __ballot_sync(unsigned, int vote) {
  using namespace simulator;
  return exchange(warps[current / 32], vote, [] {
    unsigned bits = 0;
    for (int lane = 0; lane < 32; ++lane) bits |= unsigned(fibers[current / 32 * 32 + lane].value != 0) << lane;
    return bits;
  });
}

inline int __syncthreads_or(int vote) {
  using namespace simulator;
  const auto last = fibers.begin() + blockDim.x * blockDim.y;
  return exchange(block, vote, [&] { return std::any_of(fibers.begin(), last, [](const Fiber& f) { return f.value; }); });
}
