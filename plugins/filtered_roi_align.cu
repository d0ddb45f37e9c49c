// RoIAlign and the instance interaction's filter in one launch, so that the RoIs never reach global memory:
//
//   hidden = relu(norm(rois * (narrow + bias)))     (bins^2, dynamic)
//   output = relu(norm(hidden * (widen + bias)))    (bins^2, channels)
//
// A block of eight warps does one box. Its two matrices pass through shared memory in chunks, and the next
// chunk is fetched while the tensor cores work on this one. All of it fits the 48 KB that every GPU gives.
#include "roi_align.cuh"
#include "tiles.cuh"

namespace diffdet {

constexpr int kWarpsPerBox = kRoiThreads / 32;
constexpr int kMaxBins = 64, kMaxChannels = 256, kMaxDynamic = 64;
constexpr int kRowTiles = kMaxBins / kTile;
constexpr int kNarrowChunk = 64, kWidenChunk = kTile;  // rows of each matrix in a chunk
constexpr int kPacksPerThread = kNarrowChunk * kMaxDynamic / kField / kRoiThreads;

// Rows are 32 bytes longer than their values, so that a tile's rows do not all start in one bank.
constexpr int kWideStride = kMaxChannels + 16, kNarrowStride = kMaxDynamic + 16;
constexpr int kWideSumStride = kMaxChannels + 8, kNarrowSumStride = kMaxDynamic + 8;

// The members of a union are used one after the other, with a barrier between them.
struct alignas(32) FilterMemory {
  union {
    Half rois[kMaxBins * kWideStride];
    struct {
      float sums[kMaxBins * kNarrowSumStride];
      Half values[kMaxBins * kNarrowStride];
    } hidden;
    float output_sums[kTile * kWideSumStride];
  };
  union {
    Taps taps[kRoiThreads];
    Half chunk[kNarrowChunk * kNarrowStride];
  };
};
static_assert(kWidenChunk * kWideStride <= kNarrowChunk * kNarrowStride && kWidenChunk * kMaxChannels <= kNarrowChunk * kMaxDynamic);

// One of a box's matrices, which the block brings into shared memory a chunk of rows at a time.
struct Matrix {
  const Halves *weights, *bias;
  int rows, packs_per_row, chunk_rows;
  Halves fetched[kPacksPerThread];

  DIFFDET_DEVICE int packs_from(int first_row) const { return min(chunk_rows, rows - first_row) * packs_per_row; }

  DIFFDET_DEVICE void fetch(int first_row) {
#pragma unroll
    for (int i = 0; i < kPacksPerThread; ++i) {
      const int pack = threadIdx.x + i * kRoiThreads;
      if (pack < packs_from(first_row)) fetched[i] = weights[first_row * packs_per_row + pack];
    }
  }

  // Shares the chunk that was fetched, with its bias, and begins to fetch the next.
  DIFFDET_DEVICE void share(int first_row, Half* chunk, int stride) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPacksPerThread; ++i) {
      const int pack = threadIdx.x + i * kRoiThreads;
      if (pack >= packs_from(first_row)) continue;
      float values[kField] = {};
      add(values, fetched[i]);
      add(values, bias[first_row * packs_per_row + pack]);
      reinterpret_cast<Halves*>(chunk + pack / packs_per_row * stride)[pack % packs_per_row] = packed<Half>(values);
    }
    fetch(first_row + chunk_rows);
    __syncthreads();
  }
};

// The calling warp normalises and rectifies one row of sums. `norm` is the scales, and then the shifts.
DIFFDET_DEVICE void finish_row(const float* sums, int packs, const Halves* norm, Half* row) {
  const int lane = threadIdx.x % 32;
  const bool active = lane < packs;
  float x[kField] = {};
  if (active) add(x, reinterpret_cast<const Pack<float, kField>*>(sums)[lane]);
  normalise(x, packs, active, norm[active ? lane : 0], norm[packs + (active ? lane : 0)], true);
  if (active) reinterpret_cast<Halves*>(row)[lane] = packed<Half>(x);
}

// The grid is the boxes of all images.
DIFFDET_KERNEL __launch_bounds__(kRoiThreads, 2) diffdet_filtered_roi_align(const DiffdetFilteredRoiAlign args) {
  __shared__ FilterMemory memory;
  __shared__ Roi roi;
  const DiffdetRoiAlign& pooling = args.pooling;
  const int bins = pooling.bins * pooling.bins, channels = pooling.channels, warp = threadIdx.x / 32;
  const int wide_packs = channels / kField, narrow_packs = args.dynamic / kField, row_tiles = divide_up(bins, kTile);
  const size_t box_offset = size_t(blockIdx.x) * args.pitch / kField;
  const Halves* parameters = static_cast<const Halves*>(args.parameters);
  const int matrix_packs = channels * narrow_packs;
  const Halves *narrow_norm = parameters + 2 * matrix_packs, *wide_norm = narrow_norm + 2 * narrow_packs;

  Matrix narrow{static_cast<const Halves*>(args.narrow) + box_offset, parameters, channels, narrow_packs, kNarrowChunk};
  narrow.fetch(0);
  if (threadIdx.x == 0) roi = locate_roi(pooling, blockIdx.x);
  for (int first = 0; first < row_tiles * kTile * wide_packs; first += kRoiThreads) {
    const int item = first + threadIdx.x;
    const Halves pooled = pool_items<Half, kField>(pooling, roi, memory.taps, first);  // zeros past the last bin
    if (item < row_tiles * kTile * wide_packs)
      reinterpret_cast<Halves*>(memory.rois + item / wide_packs * kWideStride)[item % wide_packs] = pooled;
  }

  // The first product has at most 4 x 4 tiles. A warp makes two neighbours in one row of them.
  const int row = warp / 2 * kTile, column = warp % 2 * 2 * kTile;
  SumTile hidden[2];
  for (int first = 0; first < channels; first += kNarrowChunk) {
    narrow.share(first, memory.chunk, kNarrowStride);
    for (int k = 0; k < min(kNarrowChunk, channels - first) && row < bins && column < args.dynamic; k += kTile) {
      const LeftTile left(memory.rois + row * kWideStride + first + k, kWideStride);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (column + i * kTile < args.dynamic)
          hidden[i].add_product(left, RightTile(memory.chunk + k * kNarrowStride + column + i * kTile, kNarrowStride));
    }
  }
  Matrix widen{static_cast<const Halves*>(args.widen) + box_offset, parameters + matrix_packs, args.dynamic, wide_packs, kWidenChunk};
  widen.fetch(0);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2; ++i) hidden[i].store(memory.hidden.sums + row * kNarrowSumStride + column + i * kTile, kNarrowSumStride);
  __syncthreads();
  for (int bin = warp; bin < row_tiles * kTile; bin += kWarpsPerBox)
    finish_row(memory.hidden.sums + bin * kNarrowSumStride, narrow_packs, narrow_norm, memory.hidden.values + bin * kNarrowStride);

  // The second has at most 4 x 16. A warp makes two columns of them.
  SumTile output[kRowTiles][2];
  for (int first = 0; first < args.dynamic; first += kWidenChunk) {
    widen.share(first, memory.chunk, kWideStride);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int warp_column = (warp + i * kWarpsPerBox) * kTile;
      if (warp_column >= channels) continue;
      const RightTile right(memory.chunk + warp_column, kWideStride);
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile)
        if (tile < row_tiles)
          output[tile][i].add_product(LeftTile(memory.hidden.values + tile * kTile * kNarrowStride + first, kNarrowStride), right);
    }
  }
  Half* filtered = static_cast<Half*>(pooling.output) + size_t(blockIdx.x) * bins * channels;
#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile) {  // all their sums at once would not fit
    if (tile >= row_tiles) break;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2; ++i) output[tile][i].store(memory.output_sums + (warp + i * kWarpsPerBox) * kTile, kWideSumStride);
    __syncthreads();
    for (int line = warp; line < min(kTile, bins - tile * kTile); line += kWarpsPerBox)
      finish_row(memory.output_sums + line * kWideSumStride, wide_packs, wide_norm, filtered + (tile * kTile + line) * channels);
  }
}

}  // namespace diffdet
