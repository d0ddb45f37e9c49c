// Multi-level rotated RoIAlign: one launch for all levels, images and boxes.
#include "roi_align.cuh"

namespace diffdet {
namespace {

constexpr int kThreads = 256;

// A thread sums N channels of one bin. A block covers a few bins of one box, and first works out
// their samples together, so geometry is computed once per sample however many channels there are.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads) roi_align_kernel(const DiffdetRoiAlign args) {
  __shared__ Roi roi;
  __shared__ Taps taps[kThreads];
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

template <typename T, int N>
struct OnDevice {
  static const char* run(const DiffdetRoiAlign& args, void* stream) {
    const int items = args.bins * args.bins * (args.channels / N);
    const int threads = divide_up(divide_up(items, divide_up(items, kThreads)), 32) * 32;
    const dim3 grid(args.batch * args.boxes_per_image, divide_up(items, threads));
    roi_align_kernel<T, N><<<grid, threads, 0, static_cast<cudaStream_t>(stream)>>>(args);
    return launch_failure();
  }
};

template <typename T, int N>
struct OnHost {
  static const char* run(const DiffdetRoiAlign& args, void*) {
    const int packs = args.channels / N;
    auto* output = static_cast<Pack<T, N>*>(args.output);
    for (int index = 0; index < args.batch * args.boxes_per_image; ++index) {
      const Roi roi = place(args, index);
      const auto* cells = static_cast<const Pack<T, N>*>(roi.data) + roi.first_cell * packs;
      for (int bin = 0; bin < args.bins * args.bins; ++bin)
        for (int pack = 0; pack < packs; ++pack) {
          float sum[N] = {};
          for (int sample = 0; sample < roi.samples(); ++sample)
            accumulate(sum, locate(roi, args.bins, bin, sample), cells + pack, packs);
          *output++ = finish<T>(sum, args.orientations, roi.angle);
        }
    }
    return nullptr;
  }
};

template <template <typename, int> class Target>
const char* dispatch(const DiffdetRoiAlign& args, void* stream) {
  if (const char* failure = invalid(args)) return failure;
  if (args.batch == 0 || args.boxes_per_image == 0) return nullptr;
  if (has_fields(args))
    return args.half ? Target<__half, kField>::run(args, stream) : Target<float, kField>::run(args, stream);
  return args.half ? Target<__half, 1>::run(args, stream) : Target<float, 1>::run(args, stream);
}

}  // namespace
}  // namespace diffdet

const char* diffdet_roi_align(const DiffdetRoiAlign* args, void* stream) {
  return diffdet::dispatch<diffdet::OnDevice>(*args, stream);
}

const char* diffdet_roi_align_host(const DiffdetRoiAlign* args) {
  return diffdet::dispatch<diffdet::OnHost>(*args, nullptr);
}
