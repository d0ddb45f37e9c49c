// A test double of the CUDA execution model, so that g++ can run the kernels' device code.
//
// Blocks run one after another. A block's threads are fibers, which switch only at barriers and warp
// operations, last thread first, so a missing barrier tends to show. It is no evidence about a GPU.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#undef __shared__
#undef __launch_bounds__
#define __shared__ static
#define __launch_bounds__(...)
#define cudaGetLastError() cudaSuccess
#define cudaGetErrorString(status) ""

using std::max;
using std::min;
inline uint3 threadIdx, blockIdx;
inline dim3 blockDim;

namespace simulator {

struct Barrier {
  unsigned members = 0, arrived = 0, round = 0;
  void release_if_full() {
    if (arrived && arrived == members) arrived = 0, ++round;
  }
};

struct Fiber {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(1 << 16);
  unsigned value;
  bool done;
};

inline std::vector<Fiber> fibers(1024);
inline Barrier block, warps[32];
inline ucontext_t scheduler;
inline unsigned current;
inline std::function<void()> body;

inline void wait(Barrier& barrier) {
  const unsigned round = barrier.round;
  ++barrier.arrived, barrier.release_if_full();
  while (barrier.round == round) swapcontext(&fibers[current].context, &scheduler);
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

inline void run_thread() {
  body();
  fibers[current].done = true;
  for (Barrier* barrier : {&block, &warps[current / 32]}) --barrier->members, barrier->release_if_full();
}

inline void run_block(unsigned count) {
  for (unsigned i = 0; i < count; ++i) {
    Fiber& fiber = fibers[i];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
    fiber.context.uc_link = &scheduler, fiber.done = false;
    makecontext(&fiber.context, run_thread, 0);
    ++block.members, ++warps[i / 32].members;
  }
  while (block.members)
    for (current = count; current-- > 0;) {
      threadIdx = {current % blockDim.x, current / blockDim.x, 0};
      if (!fibers[current].done) swapcontext(&scheduler, &fibers[current].context);
    }
}

inline void launch(dim3 grid, dim3 threads, int, void*, std::function<void()> kernel) {
  body = kernel, blockDim = threads;
  for (unsigned i = 0; i < grid.x * grid.y * grid.z; ++i) {
    blockIdx = {i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y};
    run_block(threads.x * threads.y);
  }
}

}  // namespace simulator

inline void __syncthreads() { simulator::wait(simulator::block); }
inline void __syncwarp() { simulator::wait(simulator::warps[simulator::current / 32]); }
inline int atomicAdd(int* total, int value) { return (*total += value) - value; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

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
