// The arithmetic of multi-level rotated RoIAlign.
#pragma once

#include "pack.cuh"

namespace diffdet {

constexpr int kRoiThreads = 256;  // the most in a block; any multiple of 32 works

// A box on the level that it pools from, in cells.
struct Roi {
  const void* data;
  size_t first_cell;  // of the box's image
  int height, width, across, down;  // the last two count samples per bin
  float x, y, w, h, cos, sin, angle;

  DIFFDET_DEVICE int samples() const { return across * down; }
};

// One bilinear sample: four cells of the image and their share of the bin.
struct alignas(16) Taps {
  int cell[4];
  float weight[4];
};

DIFFDET_DEVICE Roi locate_roi(const DiffdetRoiAlign& args, int index) {
  const Box box = reinterpret_cast<const Box*>(args.boxes)[index];
  const float scale = sqrtf(box.w * box.h) / args.finest + 1e-6f;
  DiffdetLevel level = args.levels[0];
#pragma unroll  // a run-time index would copy the arguments to local memory
  for (int i = 1; i < DIFFDET_MAX_LEVELS; ++i)
    if (i < args.level_count && scale >= float(1 << i)) level = args.levels[i];

  Roi roi;
  roi.data = level.data;
  roi.first_cell = size_t(index / args.boxes_per_image) * level.height * level.width;
  roi.height = level.height;
  roi.width = level.width;
  roi.x = box.cx / level.stride - 0.5f;
  roi.y = box.cy / level.stride - 0.5f;
  roi.w = box.w / level.stride;
  roi.h = box.h / level.stride;
  roi.cos = cosf(box.angle);
  roi.sin = sinf(box.angle);
  roi.angle = box.angle;
  roi.across = args.samples ? args.samples : int(clamp(ceilf(roi.w / args.bins), 0, DIFFDET_MAX_SAMPLES));
  roi.down = args.samples ? args.samples : int(clamp(ceilf(roi.h / args.bins), 0, DIFFDET_MAX_SAMPLES));
  return roi;
}

// Up to a cell past the edge repeats the edge; beyond that a sample is zero.
DIFFDET_DEVICE Taps locate(const Roi& roi, int bins, int bin, int sample) {
  const float u = ((bin % bins + (sample % roi.across + 0.5f) / roi.across) / bins - 0.5f) * roi.w;
  const float v = ((bin / bins + (sample / roi.across + 0.5f) / roi.down) / bins - 0.5f) * roi.h;
  float x = roi.x + u * roi.cos - v * roi.sin;
  float y = roi.y + u * roi.sin + v * roi.cos;
  const bool inside = x >= -1 && x <= roi.width && y >= -1 && y <= roi.height;
  const float share = inside ? 1.0f / roi.samples() : 0.0f;
  x = clamp(x, 0, roi.width - 1);
  y = clamp(y, 0, roi.height - 1);
  const int left = int(x), top = int(y);
  const int right = left + 1 < roi.width, below = top + 1 < roi.height ? roi.width : 0;
  const int cell = top * roi.width + left;
  const float fx = x - left, upper = (1 - (y - top)) * share, lower = (y - top) * share;
  return {{cell, cell + right, cell + below, cell + below + right},
          {upper * (1 - fx), upper * fx, lower * (1 - fx), lower * fx}};
}

// `column` points at the wanted channels of the image's first cell.
template <typename T, int N>
DIFFDET_DEVICE void accumulate(float (&sum)[N], const Taps& taps, const Pack<T, N>* column, int packs) {
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) add(sum, column[unsigned(taps.cell[tap] * packs)], taps.weight[tap]);
}

// RiRoIAlign: output rotation o reads input rotation o - angle / 45 degrees, cyclically.
DIFFDET_DEVICE void align_orientation(float (&field)[kField], float angle) {
  const float turns = -angle * (kField / 6.283185307f), whole = floorf(turns), rest = turns - whole;
  const int shift = int(clamp(whole, -1e6f, 1e6f)) & (kField - 1);
  float moved[kField];
#pragma unroll
  for (int bit = 1; bit < kField; bit *= 2) {  // a barrel shift keeps the field in registers
#pragma unroll
    for (int i = 0; i < kField; ++i) moved[i] = field[(i + bit) % kField];
#pragma unroll
    for (int i = 0; i < kField; ++i) field[i] = shift & bit ? moved[i] : field[i];
  }
#pragma unroll
  for (int i = 0; i < kField; ++i) moved[i] = (1 - rest) * field[i] + rest * field[(i + 1) % kField];
#pragma unroll
  for (int i = 0; i < kField; ++i) field[i] = moved[i];
}

template <typename T, int N>
DIFFDET_DEVICE Pack<T, N> finish(float (&sum)[N], int orientations, float angle) {
  if constexpr (N == kField)
    if (orientations == kField) align_orientation(sum, angle);
  return packed<T>(sum);
}

// An item is N channels of one bin. The threads of a block each sum one, from `first_item` on, and get zeros past the
// last. They first work out their bins' samples together, so geometry is computed once per sample however many
// channels there are. `roi` and `taps` are in shared memory, and this begins with a barrier.
template <typename T, int N>
DIFFDET_DEVICE Pack<T, N> pool_items(const DiffdetRoiAlign& args, const Roi& roi, Taps* taps, int first_item) {
  __syncthreads();
  const int packs = args.channels / N, items = args.bins * args.bins * packs, item = first_item + threadIdx.x;
  float sum[N] = {};
  if (first_item >= items) return packed<T>(sum);
  const int first_bin = first_item / packs;
  const int bin_count = (min(first_item + int(blockDim.x), items) - 1) / packs - first_bin + 1;
  const int tile = blockDim.x / bin_count;  // samples per bin that fit at once
  const Taps* bin_taps = taps + (item / packs - first_bin);
  const auto* column = static_cast<const Pack<T, N>*>(roi.data) + roi.first_cell * packs + item % packs;
  const int samples = roi.samples();
  for (int start = 0; start < samples; start += tile) {
    const int count = min(tile, samples - start);
    if (start) __syncthreads();
    if (threadIdx.x < count * bin_count)
      taps[threadIdx.x] = locate(roi, args.bins, first_bin + threadIdx.x % bin_count, start + threadIdx.x / bin_count);
    __syncthreads();
    if (item < items) {
#pragma unroll 2
      for (int i = 0; i < count; ++i) accumulate(sum, bin_taps[i * bin_count], column, packs);
    }
  }
  return finish<T>(sum, args.orientations, roi.angle);
}

}  // namespace diffdet
