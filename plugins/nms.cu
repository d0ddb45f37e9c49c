// The ensemble and per-class rotated NMS, in four launches whose sizes do not depend on the data:
// select each step's best pairs, sort them, compare all pairs, and sweep the comparisons.
#include "overlap.cuh"

namespace diffdet {

using Key = unsigned long long;  // the score's bits, then the pair's index reversed: larger is better
using Word = unsigned;           // one bit for each of 32 candidates
constexpr int kNmsThreads = 1024;  // threads of the kernels that run as one block per image or step
constexpr Word kAll = 0xffffffffu;

struct Detection {
  Box box;
  float score, label;
};

DIFFDET_DEVICE int candidates(const DiffdetNms& args) { return args.steps * args.boxes_per_step; }
DIFFDET_DEVICE int words(const DiffdetNms& args) { return divide_up(candidates(args), 32); }
DIFFDET_DEVICE int pairs_per_step(const DiffdetNms& args) { return args.boxes_per_step * args.classes; }

DIFFDET_DEVICE const float* scores_of(const DiffdetNms& args, int image) {
  return args.scores + size_t(image) * args.steps * pairs_per_step(args);
}

DIFFDET_DEVICE Detection* detections_of(const DiffdetNms& args, int image) {
  return reinterpret_cast<Detection*>(args.detections) + size_t(image) * candidates(args);
}

// Floats that are not negative sort as their bits do. NaN sorts first, so the caller sees it.
DIFFDET_DEVICE Key key_of(const float* scores, unsigned pair) { return Key(__float_as_uint(scores[pair])) << 32 | ~pair; }

DIFFDET_DEVICE Detection unpack(const DiffdetNms& args, int image, Key key) {
  const unsigned pair = ~unsigned(key);
  const Box* boxes = reinterpret_cast<const Box*>(args.boxes) + size_t(image) * candidates(args);
  return {boxes[pair / args.classes], scores_of(args, image)[pair], float(pair % args.classes)};
}

DIFFDET_DEVICE bool suppresses(const Detection& better, const Detection& worse, float threshold) {
  return better.label == worse.label && iou(better.box, worse.box) > threshold;
}

// Radix select, a byte at a time from the top. Keys are distinct, so exactly enough are taken.
DIFFDET_KERNEL __launch_bounds__(kNmsThreads) diffdet_nms_select(const DiffdetNms args) {
  __shared__ int histogram[256], wanted, taken;
  __shared__ Key lowest;
  __shared__ bool settled;
  const float* scores = scores_of(args, blockIdx.y);
  const int first = blockIdx.x * pairs_per_step(args), end = first + pairs_per_step(args);
  if (threadIdx.x == 0) wanted = args.boxes_per_step, taken = 0, lowest = 0, settled = args.classes == 1;
  __syncthreads();
  for (int shift = 56; !settled; shift -= 8) {
    if (threadIdx.x < 256) histogram[threadIdx.x] = 0;
    __syncthreads();
    for (int pair = first + threadIdx.x; pair < end; pair += kNmsThreads) {
      const Key digit = (key_of(scores, pair) ^ lowest) >> shift;
      if (digit < 256) atomicAdd(histogram + digit, 1);
    }
    __syncthreads();
    if (threadIdx.x < 32) {  // each lane takes eight digits, the highest first
      const int top = 255 - 8 * threadIdx.x, need = wanted;
      int lane_count = 0;
      for (int i = 0; i < 8; ++i) lane_count += histogram[top - i];
      int prefix_count = lane_count;
      for (int step = 1; step < 32; step *= 2) {
        const int before = __shfl_up_sync(kAll, prefix_count, step);
        if (threadIdx.x >= step) prefix_count += before;
      }
      __syncwarp();
      int left = need - (prefix_count - lane_count), digit = top;
      if (left > 0 && left <= lane_count) {
        while (histogram[digit] < left) left -= histogram[digit--];
        lowest |= Key(digit) << shift, wanted = left, settled = histogram[digit] == left;
      }
    }
    __syncthreads();
  }
  Key* keys = args.keys + size_t(blockIdx.y) * candidates(args) + blockIdx.x * args.boxes_per_step;
  for (int pair = first + threadIdx.x; pair < end; pair += kNmsThreads)
    if (const Key key = key_of(scores, pair); key >= lowest) keys[atomicAdd(&taken, 1)] = key;
}

// One warp ranks each candidate, by counting the better keys.
DIFFDET_KERNEL diffdet_nms_sort(const DiffdetNms args) {
  const int count = candidates(args), index = blockIdx.x * blockDim.y + threadIdx.y;
  if (index >= count) return;
  const Key* keys = args.keys + size_t(blockIdx.y) * count;
  const Key key = keys[index];
  int rank = 0;
  for (int other = threadIdx.x; other < count; other += 32) rank += keys[other] > key;
  for (int step = 16; step; step /= 2) rank += __shfl_down_sync(kAll, rank, step);
  if (threadIdx.x == 0) detections_of(args, blockIdx.y)[rank] = unpack(args, blockIdx.y, key);
}

// Bit j of masks[word][row] says whether candidate 32 * word + j is better than `row` and would
// suppress it. Words past the row's own are never written or read.
DIFFDET_KERNEL diffdet_nms_compare(const DiffdetNms args) {
  const int count = candidates(args), row = blockIdx.x * blockDim.y + threadIdx.y, word = blockIdx.y;
  if (row >= count || word > row / 32) return;
  const Detection* sorted = detections_of(args, blockIdx.z);
  const int other = 32 * word + threadIdx.x;
  const Word bits = __ballot_sync(kAll, other < row && suppresses(sorted[other], sorted[row], args.threshold));
  if (threadIdx.x == 0) args.masks[(size_t(blockIdx.z) * words(args) + word) * count + row] = bits;
}

// Greedy suppression is the one fixed point of "a row lives unless a better living row beats it".
// A block iterates to it for 1024 rows at a time, which takes as many rounds as the longest chain.
DIFFDET_KERNEL __launch_bounds__(kNmsThreads) diffdet_nms_sweep(const DiffdetNms args) {
  __shared__ Word alive[DIFFDET_MAX_CANDIDATES / 32];
  const int count = candidates(args);
  const Word* masks = args.masks + size_t(blockIdx.x) * words(args) * count;
  for (int first = 0; first < count; first += kNmsThreads) {
    const int row = first + threadIdx.x, first_word = first / 32;
    const bool leader = threadIdx.x % 32 == 0;
    Word beaten = row >= count, rivals[kNmsThreads / 32];
    if (row < count)
      for (int word = 0; word < first_word; ++word) beaten |= masks[size_t(word) * count + row] & alive[word];
#pragma unroll
    for (int i = 0; i < kNmsThreads / 32; ++i)
      rivals[i] = row < count && i <= threadIdx.x / 32 ? masks[size_t(first_word + i) * count + row] : 0;
    bool lives = !beaten, changed;
    do {
      const Word bits = __ballot_sync(kAll, lives);
      if (leader) alive[row / 32] = bits;
      __syncthreads();
      Word now = beaten;
#pragma unroll
      for (int i = 0; i < kNmsThreads / 32; ++i) now |= rivals[i] & alive[first_word + i];
      changed = lives != !now;
      lives = !now;
    } while (__syncthreads_or(changed));
    if (row < count && !lives) detections_of(args, blockIdx.x)[row].label = -1;
  }
}

}  // namespace diffdet
