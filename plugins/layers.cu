// The memory-bound FP16 layers between the products and convolutions, each as one pass of 16-byte accesses.
#include "pack.cuh"

namespace diffdet {

DIFFDET_DEVICE const Halves* halves(const void* data) { return static_cast<const Halves*>(data); }

// One warp normalises each row.
DIFFDET_KERNEL diffdet_norm(const DiffdetNorm args) {
  const int packs = args.width / kField, lane = threadIdx.x % 32, row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (row >= args.rows) return;
  const bool active = lane < packs;
  const size_t at = size_t(row) * packs + lane;
  const Halves scale = halves(args.scale)[active ? lane : 0], shift = halves(args.shift)[active ? lane : 0];
  float x[kField] = {};
  if (active) add(x, halves(args.input)[at]);
  if (active && args.residual) add(x, halves(args.residual)[at]);
  normalise(x, packs, active, scale, shift, args.relu);
  if (active) static_cast<Halves*>(args.output)[at] = packed<Half>(x);
}

// The layers on maps. Each makes 16 bytes of output: one `item` of one row of one image.
struct Extent {
  int items, rows;
};

DIFFDET_DEVICE Extent extent(const DiffdetMerge& args) { return {args.width * args.channels / kField, args.height}; }

DIFFDET_DEVICE void make(const DiffdetMerge& args, int item, int row, int image) {
  const int packs = args.channels / kField;
  const size_t line = size_t(image) * args.height + row;
  Halves& cell = static_cast<Halves*>(args.map)[line * args.width * packs + item];
  float sum[kField] = {};
  add(sum, cell);
  add(sum, halves(args.bias)[item % packs]);
  if (args.coarser) add(sum, halves(args.coarser)[(line / 2 * (args.width / 2) + item / packs / 2) * packs + item % packs]);
  cell = packed<Half>(sum);
}

DIFFDET_DEVICE Extent extent(const DiffdetMaxPool& args) { return {args.width / 2 * args.channels / kField, args.height / 2}; }

DIFFDET_DEVICE void make(const DiffdetMaxPool& args, int item, int row, int image) {
  const int packs = args.channels / kField;
  const Halves* cells = halves(args.input) + size_t(image) * args.height * args.width * packs + item % packs;
  float best[kField];
#pragma unroll
  for (int i = 0; i < 9; ++i) {  // the padding repeats the edge, which cannot change a maximum
    const int y = 2 * row + i / 3 - 1, x = 2 * (item / packs) + i % 3 - 1;
    const Halves cell = cells[(size_t(y < 0 ? 0 : y) * args.width + (x < 0 ? 0 : x)) * packs];
#pragma unroll
    for (int j = 0; j < kField; ++j) {
      const float value = float(cell.value[j]);
      if (i == 0 || value > best[j] || value != value) best[j] = value;  // NaN wins, so an overflow is not hidden
    }
  }
  static_cast<Halves*>(args.output)[(size_t(image) * extent(args).rows + row) * extent(args).items + item] = packed<Half>(best);
}

DIFFDET_DEVICE Extent extent(const DiffdetStemInput& args) { return {2 * (args.width / 2 + 3), args.height / 2 + 3}; }

// An item is one row of a 2 x 2 block: two pixels of (r, g, b, 0).
DIFFDET_DEVICE void make(const DiffdetStemInput& args, int item, int row, int image) {
  const int y = 2 * (row - 2) + item % 2, left = 2 * (item / 2 - 2);
  const float* size = args.sizes + 2 * image;
  const bool row_is_real = y >= 0 && y < fminf(size[0], args.height);
  float values[kField] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (!row_is_real || left + i < 0 || left + i >= fminf(size[1], args.width)) continue;
    const Byte* pixel = args.image + 3 * ((size_t(image) * args.height + y) * args.width + left + i);
#pragma unroll
    for (int c = 0; c < 3; ++c) values[4 * i + c] = (pixel[c] - args.mean[c]) / args.deviation[c];
  }
  static_cast<Halves*>(args.output)[(size_t(image) * extent(args).rows + row) * extent(args).items + item] = packed<Half>(values);
}

// The grid is (blocks along a row, rows, images).
template <typename Arguments>
DIFFDET_DEVICE void make_item(const Arguments& args) {
  const int item = blockIdx.x * blockDim.x + threadIdx.x;
  if (item < extent(args).items) make(args, item, blockIdx.y, blockIdx.z);
}

DIFFDET_KERNEL diffdet_merge(const DiffdetMerge args) { make_item(args); }
DIFFDET_KERNEL diffdet_max_pool(const DiffdetMaxPool args) { make_item(args); }
DIFFDET_KERNEL diffdet_stem_input(const DiffdetStemInput args) { make_item(args); }

}  // namespace diffdet
