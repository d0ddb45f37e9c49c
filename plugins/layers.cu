// The memory-bound FP16 layers between the products and convolutions, each as one pass of 16-byte accesses.
#include "pack.cuh"

namespace diffdet {
namespace {

constexpr int kThreads = 256;

__device__ __forceinline__ const Halves* halves(const void* data) { return static_cast<const Halves*>(data); }

// A warp to a row.
__global__ void norm_kernel(const DiffdetNorm args) {
  const int packs = args.width / kField, lane = threadIdx.x % 32, row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (row >= args.rows) return;
  const bool active = lane < packs;
  const size_t at = size_t(row) * packs + lane;
  const Halves scale = halves(args.scale)[active ? lane : 0], shift = halves(args.shift)[active ? lane : 0];
  float x[kField] = {};
  if (active) add(x, halves(args.input)[at]);
  if (active && args.residual) add(x, halves(args.residual)[at]);
  normalise(x, packs, active, scale, shift, args.relu);
  if (active) static_cast<Halves*>(args.output)[at] = packed<__half>(x);
}

// In the kernels on maps, a thread makes 8 channels of one cell; the grid is (row's packs, rows, images).
__global__ void merge_kernel(const DiffdetMerge args) {
  const int packs = args.channels / kField, item = blockIdx.x * kThreads + threadIdx.x;
  if (item >= args.width * packs) return;
  const size_t row = size_t(blockIdx.z) * args.height + blockIdx.y;
  Halves& own = static_cast<Halves*>(args.map)[row * args.width * packs + item];
  float sum[kField] = {};
  add(sum, own);
  add(sum, halves(args.bias)[item % packs]);
  if (args.coarser) add(sum, halves(args.coarser)[(row / 2 * (args.width / 2) + item / packs / 2) * packs + item % packs]);
  own = packed<__half>(sum);
}

__global__ void max_pool_kernel(const DiffdetMaxPool args) {
  const int packs = args.channels / kField, item = blockIdx.x * kThreads + threadIdx.x;
  if (item >= args.width / 2 * packs) return;
  const Halves* image = halves(args.input) + size_t(blockIdx.z) * args.height * args.width * packs + item % packs;
  Pack<__half2, kField / 2> best;
#pragma unroll
  for (int i = 0; i < 9; ++i) {  // the padding is a second look at the edge
    const int y = max(2 * int(blockIdx.y) + i / 3 - 1, 0), x = max(2 * (item / packs) + i % 3 - 1, 0);
    const auto cell = reinterpret_cast<const decltype(best)*>(image)[(size_t(y) * args.width + x) * packs];
#pragma unroll
    for (int j = 0; j < kField / 2; ++j) best.value[j] = i ? __hmax2_nan(best.value[j], cell.value[j]) : cell.value[j];
  }
  static_cast<decltype(best)*>(args.output)[(size_t(blockIdx.z) * gridDim.y + blockIdx.y) * (args.width / 2) * packs + item] = best;
}

// A thread makes one row of a 2 x 2 block: two pixels of (r, g, b, 0).
__global__ void stem_input_kernel(const DiffdetStemInput args) {
  const int across = args.width / 2 + 3, item = blockIdx.x * kThreads + threadIdx.x;
  if (item >= 2 * across) return;
  const int y = 2 * (int(blockIdx.y) - 2) + item % 2, left = 2 * (item / 2 - 2);
  const float* size = args.sizes + 2 * blockIdx.z;
  const bool row_is_real = y >= 0 && y < fminf(size[0], args.height);
  float values[kField] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (!row_is_real || left + i < 0 || left + i >= fminf(size[1], args.width)) continue;
    const uint8_t* pixel = args.image + 3 * ((size_t(blockIdx.z) * args.height + y) * args.width + left + i);
#pragma unroll
    for (int c = 0; c < 3; ++c) values[4 * i + c] = (pixel[c] - args.mean[c]) / args.deviation[c];
  }
  static_cast<Halves*>(args.output)[(size_t(blockIdx.z) * gridDim.y + blockIdx.y) * 2 * across + item] = packed<__half>(values);
}

template <typename Arguments>
const char* launch(void (*kernel)(Arguments), const Arguments& args, int items, int rows, int batch, void* stream) {
  kernel<<<dim3(divide_up(items, kThreads), rows, batch), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(args);
  return launch_failure();
}

}  // namespace
}  // namespace diffdet

using namespace diffdet;

const char* diffdet_norm(const DiffdetNorm* args, void* stream) {
  if (args->width % kField || args->width > 32 * kField) return "the width must be a multiple of 8, up to 256";
  return launch(norm_kernel, *args, 32 * args->rows, 1, 1, stream);
}

const char* diffdet_merge(const DiffdetMerge* args, void* stream) {
  if (args->channels % kField) return "the channels must be a multiple of 8";
  if (args->coarser && (args->height % 2 || args->width % 2)) return "a map with a coarser one needs even sides";
  return launch(merge_kernel, *args, args->width * args->channels / kField, args->height, args->batch, stream);
}

const char* diffdet_max_pool(const DiffdetMaxPool* args, void* stream) {
  if (args->channels % kField || args->height % 2 || args->width % 2) return "it needs even sides and a multiple of 8 channels";
  return launch(max_pool_kernel, *args, args->width / 2 * args->channels / kField, args->height / 2, args->batch, stream);
}

const char* diffdet_stem_input(const DiffdetStemInput* args, void* stream) {
  if (args->height % 2 || args->width % 2) return "it needs even sides";
  return launch(stem_input_kernel, *args, 2 * (args->width / 2 + 3), args->height / 2 + 3, args->batch, stream);
}
