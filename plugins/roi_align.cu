// Multi-level rotated RoIAlign: one launch for all levels, images and boxes.
#include "roi_align.cuh"

namespace diffdet {

constexpr int kRoiThreads = 256;  // the most in a block; any multiple of 32 works

// A thread sums N channels of one bin. A block covers a few bins of one box, and first works out
// their samples together, so geometry is computed once per sample however many channels there are.
template <typename T, int N>
DIFFDET_DEVICE void pool(const DiffdetRoiAlign& args) {
  __shared__ Roi roi;
  __shared__ Taps taps[kRoiThreads];
  if (threadIdx.x == 0) roi = place(args, blockIdx.x);

  const int packs = args.channels / N, items = args.bins * args.bins * packs;
  const int first_item = blockIdx.y * blockDim.x, item = first_item + threadIdx.x;
  const int first_bin = first_item / packs;
  const int bin_count = (min(first_item + int(blockDim.x), items) - 1) / packs - first_bin + 1;
  const int tile = blockDim.x / bin_count;  // samples per bin that fit at once
  const Taps* own = taps + (item / packs - first_bin);
  __syncthreads();

  const auto* column = static_cast<const Pack<T, N>*>(roi.data) + roi.first_cell * packs + item % packs;
  const int samples = roi.samples();
  float sum[N] = {};
  for (int start = 0; start < samples; start += tile) {
    const int count = min(tile, samples - start);
    if (start) __syncthreads();
    if (threadIdx.x < count * bin_count)
      taps[threadIdx.x] = locate(roi, args.bins, first_bin + threadIdx.x % bin_count, start + threadIdx.x / bin_count);
    __syncthreads();
    if (item < items) {
#pragma unroll 2
      for (int i = 0; i < count; ++i) accumulate(sum, own[i * bin_count], column, packs);
    }
  }
  if (item < items)
    static_cast<Pack<T, N>*>(args.output)[size_t(blockIdx.x) * items + item] =
        finish<T>(sum, args.orientations, roi.angle);
}

// The grid is (boxes of all images, blocks for each box). Those by fields need 8 n channels at 16-byte addresses.
DIFFDET_KERNEL __launch_bounds__(kRoiThreads) diffdet_roi_align_half_fields(const DiffdetRoiAlign args) { pool<Half, kField>(args); }
DIFFDET_KERNEL __launch_bounds__(kRoiThreads) diffdet_roi_align_float_fields(const DiffdetRoiAlign args) { pool<float, kField>(args); }
DIFFDET_KERNEL __launch_bounds__(kRoiThreads) diffdet_roi_align_half(const DiffdetRoiAlign args) { pool<Half, 1>(args); }
DIFFDET_KERNEL __launch_bounds__(kRoiThreads) diffdet_roi_align_float(const DiffdetRoiAlign args) { pool<float, 1>(args); }

}  // namespace diffdet
