// The sizes of the plugin's launches, as host code that needs no nvcc. A test holds them to those in kernels.py.
#pragma once

#include <cstdint>

#include "roi_align.cuh"

namespace diffdet {

struct LaunchSizes {
  int boxes, blocks_per_box;  // the grid
  int threads;
};

// Whether channels can move a field at a time, in 16-byte accesses.
inline bool has_fields(const DiffdetRoiAlign& args) {
  uintptr_t addresses = reinterpret_cast<uintptr_t>(args.output);
  for (int i = 0; i < args.level_count; ++i) addresses |= reinterpret_cast<uintptr_t>(args.levels[i].data);
  return args.channels % kField == 0 && addresses % 16 == 0;
}

inline LaunchSizes launch_sizes(const DiffdetRoiAlign& args) {
  const int items = args.bins * args.bins * args.channels / (has_fields(args) ? kField : 1);
  const int blocks = divide_up(items, kRoiThreads);
  return {args.batch * args.boxes_per_image, blocks, 32 * divide_up(items, 32 * blocks)};
}

inline LaunchSizes launch_sizes(const DiffdetFilteredRoiAlign& args) {
  return {args.pooling.batch * args.pooling.boxes_per_image, 1, kRoiThreads};
}

}  // namespace diffdet
