// Multi-level rotated RoIAlign: one launch for all levels, images and boxes.
#include "roi_align.cuh"

namespace diffdet {

// A block covers a few bins of one box.
template <typename T, int N>
DIFFDET_DEVICE void pool(const DiffdetRoiAlign& args) {
  __shared__ Roi roi;
  __shared__ Taps taps[kRoiThreads];
  if (threadIdx.x == 0) roi = locate_roi(args, blockIdx.x);
  const int items = args.bins * args.bins * (args.channels / N), first_item = blockIdx.y * blockDim.x;
  const Pack<T, N> pooled = pool_items<T, N>(args, roi, taps, first_item);
  if (first_item + threadIdx.x < items)
    static_cast<Pack<T, N>*>(args.output)[size_t(blockIdx.x) * items + first_item + threadIdx.x] = pooled;
}

// The grid is (boxes of all images, blocks for each box).
// The `_fields` kernels need a multiple of 8 channels, at 16-byte addresses.
DIFFDET_KERNEL __launch_bounds__(kRoiThreads) diffdet_roi_align_half_fields(const DiffdetRoiAlign args) { pool<Half, kField>(args); }
DIFFDET_KERNEL __launch_bounds__(kRoiThreads) diffdet_roi_align_float_fields(const DiffdetRoiAlign args) { pool<float, kField>(args); }
DIFFDET_KERNEL __launch_bounds__(kRoiThreads) diffdet_roi_align_half(const DiffdetRoiAlign args) { pool<Half, 1>(args); }
DIFFDET_KERNEL __launch_bounds__(kRoiThreads) diffdet_roi_align_float(const DiffdetRoiAlign args) { pool<float, 1>(args); }

}  // namespace diffdet
