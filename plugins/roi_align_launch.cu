// The plugin's side of RoIAlign. Python launches the same kernels by their `launches` in kernels.py.
#include "roi_align_launch.h"

#include <cstdint>

#include "filtered_roi_align.cu"
#include "roi_align.cu"
#include "roi_align_sizes.h"

namespace diffdet {
namespace {

const char* launch_failure() {
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace

const char* invalid(const DiffdetRoiAlign& args) {
  if (args.level_count < 1 || args.level_count > DIFFDET_MAX_LEVELS) return "there must be 1 to 6 levels";
  for (int i = 0; i < args.level_count; ++i)
    if (args.levels[i].height < 1 || args.levels[i].width < 1 || !(args.levels[i].stride > 0))
      return "every level needs a positive size and stride";
  for (int i = 0; i < args.level_count; ++i)
    if (double(args.levels[i].height) * args.levels[i].width * args.channels > INT32_MAX) return "a level is too large";
  if (args.batch < 0 || args.boxes_per_image < 0 || args.channels < 1) return "a count is out of range";
  if (args.bins < 1 || args.bins > 64) return "bins must be 1 to 64";
  if (args.samples < 0 || args.samples > DIFFDET_MAX_SAMPLES) return "samples must be 0 to 256";
  if (!(args.finest > 0)) return "finest must be positive";
  if (args.orientations != 1 && !(args.orientations == kField && has_fields(args)))
    return "orientations must be 1, or 8 with whole fields of channels at 16-byte addresses";
  return nullptr;
}

const char* launch_roi_align(const DiffdetRoiAlign& args, cudaStream_t stream) {
  if (const char* failure = invalid(args)) return failure;
  if (args.batch == 0 || args.boxes_per_image == 0) return nullptr;
  const auto by_fields = args.half ? diffdet_roi_align_half_fields : diffdet_roi_align_float_fields;
  const auto by_channels = args.half ? diffdet_roi_align_half : diffdet_roi_align_float;
  const auto kernel = has_fields(args) ? by_fields : by_channels;
  const LaunchSizes sizes = launch_sizes(args);
  kernel<<<dim3(sizes.boxes, sizes.blocks_per_box), sizes.threads, 0, stream>>>(args);
  return launch_failure();
}

const char* launch_filtered_roi_align(const DiffdetFilteredRoiAlign& args, cudaStream_t stream) {
  const DiffdetRoiAlign& pooling = args.pooling;
  if (const char* failure = invalid(pooling)) return failure;
  const uintptr_t addresses = uintptr_t(args.narrow) | uintptr_t(args.widen) | uintptr_t(args.parameters);
  if (!pooling.half || !has_fields(pooling) || addresses % 16) return "the filter needs FP16 at 16-byte addresses";
  const bool fits = pooling.bins * pooling.bins <= kMaxBins && pooling.channels <= kMaxChannels && args.dynamic <= kMaxDynamic;
  if (!fits || pooling.channels % kTile || args.dynamic % kTile) return "the filter does not take a stage of this size";
  if (pooling.batch == 0 || pooling.boxes_per_image == 0) return nullptr;
  const LaunchSizes sizes = launch_sizes(args);
  diffdet_filtered_roi_align<<<dim3(sizes.boxes, sizes.blocks_per_box), sizes.threads, 0, stream>>>(args);
  return launch_failure();
}

}  // namespace diffdet
