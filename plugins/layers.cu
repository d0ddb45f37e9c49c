// The memory-bound FP16 layers between the products and convolutions, each as one pass of 16-byte accesses.
#include "pack.cuh"

namespace diffdet {
namespace {

constexpr int kThreads = 256;

DIFFDET_SHARED const Halves* halves(const void* data) { return static_cast<const Halves*>(data); }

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

// The layers on maps. Each makes 16 bytes of output: one `item` of one row of one image.
struct Extent {
  int items, rows;
};

DIFFDET_SHARED Extent extent(const DiffdetMerge& args) { return {args.width * args.channels / kField, args.height}; }

DIFFDET_SHARED void make(const DiffdetMerge& args, int item, int row, int image) {
  const int packs = args.channels / kField;
  const size_t line = size_t(image) * args.height + row;
  Halves& own = static_cast<Halves*>(args.map)[line * args.width * packs + item];
  float sum[kField] = {};
  add(sum, own);
  add(sum, halves(args.bias)[item % packs]);
  if (args.coarser) add(sum, halves(args.coarser)[(line / 2 * (args.width / 2) + item / packs / 2) * packs + item % packs]);
  own = packed<__half>(sum);
}

DIFFDET_SHARED Extent extent(const DiffdetMaxPool& args) { return {args.width / 2 * args.channels / kField, args.height / 2}; }

DIFFDET_SHARED void make(const DiffdetMaxPool& args, int item, int row, int image) {
  const int packs = args.channels / kField;
  const Halves* cells = halves(args.input) + size_t(image) * args.height * args.width * packs + item % packs;
  Halves best;
#pragma unroll
  for (int i = 0; i < 9; ++i) {  // the padding is a second look at the edge
    const int y = 2 * row + i / 3 - 1, x = 2 * (item / packs) + i % 3 - 1;
    const Halves cell = cells[(size_t(y < 0 ? 0 : y) * args.width + (x < 0 ? 0 : x)) * packs];
#pragma unroll
    for (int j = 0; j < kField; ++j) best.value[j] = i ? __hmax_nan(best.value[j], cell.value[j]) : cell.value[j];
  }
  static_cast<Halves*>(args.output)[(size_t(image) * extent(args).rows + row) * extent(args).items + item] = best;
}

DIFFDET_SHARED Extent extent(const DiffdetStemInput& args) { return {2 * (args.width / 2 + 3), args.height / 2 + 3}; }

// An item is one row of a 2 x 2 block: two pixels of (r, g, b, 0).
DIFFDET_SHARED void make(const DiffdetStemInput& args, int item, int row, int image) {
  const int y = 2 * (row - 2) + item % 2, left = 2 * (item / 2 - 2);
  const float* size = args.sizes + 2 * image;
  const bool row_is_real = y >= 0 && y < fminf(size[0], args.height);
  float values[kField] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (!row_is_real || left + i < 0 || left + i >= fminf(size[1], args.width)) continue;
    const uint8_t* pixel = args.image + 3 * ((size_t(image) * args.height + y) * args.width + left + i);
#pragma unroll
    for (int c = 0; c < 3; ++c) values[4 * i + c] = (pixel[c] - args.mean[c]) / args.deviation[c];
  }
  static_cast<Halves*>(args.output)[(size_t(image) * extent(args).rows + row) * extent(args).items + item] = packed<__half>(values);
}

const char* invalid(const DiffdetMerge& args) {
  if (args.channels % kField) return "the channels must be a multiple of 8";
  return args.coarser && (args.height % 2 || args.width % 2) ? "a map with a coarser one needs even sides" : nullptr;
}

const char* invalid(const DiffdetMaxPool& args) {
  return args.channels % kField || args.height % 2 || args.width % 2 ? "it needs even sides and 8 n channels" : nullptr;
}

const char* invalid(const DiffdetStemInput& args) { return args.height % 2 || args.width % 2 ? "it needs even sides" : nullptr; }

template <typename Arguments>
__global__ void map_kernel(const Arguments args) {
  const int item = blockIdx.x * kThreads + threadIdx.x;
  if (item < extent(args).items) make(args, item, blockIdx.y, blockIdx.z);
}

template <typename Arguments>
const char* on_device(const Arguments& args, void* stream) {
  if (const char* failure = invalid(args)) return failure;
  const dim3 grid(divide_up(extent(args).items, kThreads), extent(args).rows, args.batch);
  map_kernel<<<grid, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(args);
  return launch_failure();
}

template <typename Arguments>
const char* on_host(const Arguments& args) {
  if (const char* failure = invalid(args)) return failure;
  for (int image = 0; image < args.batch; ++image)
    for (int row = 0; row < extent(args).rows; ++row)
      for (int item = 0; item < extent(args).items; ++item) make(args, item, row, image);
  return nullptr;
}

}  // namespace
}  // namespace diffdet

using namespace diffdet;

const char* diffdet_norm(const DiffdetNorm* args, void* stream) {
  if (args->width % kField || args->width > 32 * kField) return "the width must be a multiple of 8, up to 256";
  norm_kernel<<<divide_up(args->rows, kThreads / 32), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(*args);
  return launch_failure();
}

const char* diffdet_merge(const DiffdetMerge* args, void* stream) { return on_device(*args, stream); }
const char* diffdet_merge_host(const DiffdetMerge* args) { return on_host(*args); }
const char* diffdet_max_pool(const DiffdetMaxPool* args, void* stream) { return on_device(*args, stream); }
const char* diffdet_max_pool_host(const DiffdetMaxPool* args) { return on_host(*args); }
const char* diffdet_stem_input(const DiffdetStemInput* args, void* stream) { return on_device(*args, stream); }
const char* diffdet_stem_input_host(const DiffdetStemInput* args) { return on_host(*args); }
