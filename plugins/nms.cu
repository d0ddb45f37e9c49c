// The ensemble and per-class rotated NMS, in four launches whose sizes do not depend on the data:
// select each step's best pairs, sort them, compare all pairs, and sweep the comparisons.
#include <algorithm>
#include <cstring>
#include <functional>
#include <vector>

#include "overlap.cuh"

namespace diffdet {
namespace {

using Key = unsigned long long;  // the score's bits, then the pair's index reversed: larger is better
using Word = uint32_t;           // one bit for each of 32 candidates
constexpr int kWide = 1024;      // threads of the kernels that run as one block per job
constexpr int kWarps = 8;        // of those that give a warp to each candidate
constexpr Word kAll = 0xffffffffu;

struct Detection {
  Box box;
  float score, label;
};

DIFFDET_SHARED int candidates(const DiffdetNms& args) { return args.steps * args.boxes_per_step; }
DIFFDET_SHARED int words(const DiffdetNms& args) { return divide_up(candidates(args), 32); }
DIFFDET_SHARED int pairs_per_step(const DiffdetNms& args) { return args.boxes_per_step * args.classes; }

DIFFDET_SHARED const float* scores_of(const DiffdetNms& args, int image) {
  return args.scores + size_t(image) * args.steps * pairs_per_step(args);
}

DIFFDET_SHARED Detection* detections_of(const DiffdetNms& args, int image) {
  return reinterpret_cast<Detection*>(args.detections) + size_t(image) * candidates(args);
}

// Floats that are not negative sort as their bits do. NaN sorts first, so the caller sees it.
DIFFDET_SHARED Key key_of(const float* scores, uint32_t pair) {
  uint32_t bits;
  memcpy(&bits, scores + pair, sizeof bits);
  return Key(bits) << 32 | ~pair;
}

DIFFDET_SHARED Detection unpack(const DiffdetNms& args, int image, Key key) {
  const uint32_t pair = ~uint32_t(key);
  const Box* boxes = reinterpret_cast<const Box*>(args.boxes) + size_t(image) * candidates(args);
  return {boxes[pair / args.classes], scores_of(args, image)[pair], float(pair % args.classes)};
}

DIFFDET_SHARED bool suppresses(const Detection& better, const Detection& worse, float threshold) {
  return better.label == worse.label && iou(better.box, worse.box) > threshold;
}

// Radix select, a byte at a time from the top. Keys are distinct, so exactly enough are taken.
__global__ void __launch_bounds__(kWide) select_kernel(const DiffdetNms args, Key* keys) {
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
    for (int pair = first + threadIdx.x; pair < end; pair += kWide) {
      const Key digit = (key_of(scores, pair) ^ lowest) >> shift;
      if (digit < 256) atomicAdd(histogram + digit, 1);
    }
    __syncthreads();
    if (threadIdx.x < 32) {  // each lane takes eight digits, the highest first
      const int top = 255 - 8 * threadIdx.x, need = wanted;
      int own = 0;
      for (int i = 0; i < 8; ++i) own += histogram[top - i];
      int through = own;
      for (int step = 1; step < 32; step *= 2) {
        const int before = __shfl_up_sync(kAll, through, step);
        if (threadIdx.x >= step) through += before;
      }
      __syncwarp();
      int left = need - (through - own), digit = top;
      if (left > 0 && left <= own) {
        while (histogram[digit] < left) left -= histogram[digit--];
        lowest |= Key(digit) << shift, wanted = left, settled = histogram[digit] == left;
      }
    }
    __syncthreads();
  }
  keys += size_t(blockIdx.y) * candidates(args) + blockIdx.x * args.boxes_per_step;
  for (int pair = first + threadIdx.x; pair < end; pair += kWide)
    if (const Key key = key_of(scores, pair); key >= lowest) keys[atomicAdd(&taken, 1)] = key;
}

// A candidate's place is the number of better keys.
__global__ void sort_kernel(const DiffdetNms args, const Key* keys) {
  const int count = candidates(args), index = blockIdx.x * kWarps + threadIdx.y;
  if (index >= count) return;
  keys += size_t(blockIdx.y) * count;
  const Key key = keys[index];
  int place = 0;
  for (int other = threadIdx.x; other < count; other += 32) place += keys[other] > key;
  for (int step = 16; step; step /= 2) place += __shfl_down_sync(kAll, place, step);
  if (threadIdx.x == 0) detections_of(args, blockIdx.y)[place] = unpack(args, blockIdx.y, key);
}

// Bit j of masks[word][row] says whether candidate 32 * word + j is better than `row` and would
// suppress it. Words past the row's own are never written or read.
__global__ void compare_kernel(const DiffdetNms args, Word* masks) {
  const int count = candidates(args), row = blockIdx.x * kWarps + threadIdx.y, word = blockIdx.y;
  if (row >= count || word > row / 32) return;
  const Detection* sorted = detections_of(args, blockIdx.z);
  const int other = 32 * word + threadIdx.x;
  const Word bits = __ballot_sync(kAll, other < row && suppresses(sorted[other], sorted[row], args.threshold));
  if (threadIdx.x == 0) masks[(size_t(blockIdx.z) * words(args) + word) * count + row] = bits;
}

// Greedy suppression is the one fixed point of "a row lives unless a better living row beats it".
// A block iterates to it for 1024 rows at a time, which takes as many rounds as the longest chain.
__global__ void __launch_bounds__(kWide) sweep_kernel(const DiffdetNms args, const Word* masks) {
  __shared__ Word alive[DIFFDET_MAX_CANDIDATES / 32];
  const int count = candidates(args);
  masks += size_t(blockIdx.x) * words(args) * count;
  for (int first = 0; first < count; first += kWide) {
    const int row = first + threadIdx.x, first_word = first / 32;
    const bool leader = threadIdx.x % 32 == 0;
    Word beaten = row >= count, rivals[kWide / 32];
    if (row < count)
      for (int word = 0; word < first_word; ++word) beaten |= masks[size_t(word) * count + row] & alive[word];
#pragma unroll
    for (int i = 0; i < kWide / 32; ++i)
      rivals[i] = row < count && i <= threadIdx.x / 32 ? masks[size_t(first_word + i) * count + row] : 0;
    bool lives = !beaten, changed;
    do {
      const Word bits = __ballot_sync(kAll, lives);
      if (leader) alive[row / 32] = bits;
      __syncthreads();
      Word now = beaten;
#pragma unroll
      for (int i = 0; i < kWide / 32; ++i) now |= rivals[i] & alive[first_word + i];
      changed = lives != !now;
      lives = !now;
    } while (__syncthreads_or(changed));
    if (row < count && !lives) detections_of(args, blockIdx.x)[row].label = -1;
  }
}

const char* invalid(const DiffdetNms& args) {
  if (args.steps < 1 || args.batch < 1 || args.boxes_per_step < 1 || args.classes < 1) return "every count must be positive";
  const long long count = 1LL * args.steps * args.boxes_per_step;
  if (count > DIFFDET_MAX_CANDIDATES) return "steps times boxes must not exceed 65536";
  return count * args.classes > INT32_MAX - kWide ? "there are too many (box, class) pairs" : nullptr;
}

}  // namespace
}  // namespace diffdet

using namespace diffdet;

size_t diffdet_nms_workspace(const DiffdetNms* args) {
  return size_t(args->batch) * candidates(*args) * (sizeof(Key) + words(*args) * sizeof(Word));
}

const char* diffdet_nms(const DiffdetNms* args, void* stream_handle) {
  if (const char* failure = invalid(*args)) return failure;
  const auto stream = static_cast<cudaStream_t>(stream_handle);
  auto* keys = static_cast<Key*>(args->workspace);
  auto* masks = reinterpret_cast<Word*>(keys + size_t(args->batch) * candidates(*args));
  const int groups = divide_up(candidates(*args), kWarps);
  select_kernel<<<dim3(args->steps, args->batch), kWide, 0, stream>>>(*args, keys);
  sort_kernel<<<dim3(groups, args->batch), dim3(32, kWarps), 0, stream>>>(*args, keys);
  compare_kernel<<<dim3(groups, words(*args), args->batch), dim3(32, kWarps), 0, stream>>>(*args, masks);
  sweep_kernel<<<args->batch, kWide, 0, stream>>>(*args, masks);
  return launch_failure();
}

const char* diffdet_nms_host(const DiffdetNms* args) {
  if (const char* failure = invalid(*args)) return failure;
  const int pairs = pairs_per_step(*args);
  for (int image = 0; image < args->batch; ++image) {
    std::vector<Key> keys, step_keys(pairs);
    for (int step = 0; step < args->steps; ++step) {
      for (int i = 0; i < pairs; ++i) step_keys[i] = key_of(scores_of(*args, image), step * pairs + i);
      const auto last = step_keys.begin() + args->boxes_per_step;
      std::nth_element(step_keys.begin(), last, step_keys.end(), std::greater<>());
      keys.insert(keys.end(), step_keys.begin(), last);
    }
    std::sort(keys.begin(), keys.end(), std::greater<>());
    Detection* sorted = detections_of(*args, image);
    for (size_t row = 0; row < keys.size(); ++row) {
      sorted[row] = unpack(*args, image, keys[row]);
      const auto beats = [&](const Detection& better) { return suppresses(better, sorted[row], args->threshold); };
      if (std::any_of(sorted, sorted + row, beats)) sorted[row].label = -1;
    }
  }
  return nullptr;
}

void diffdet_iou_host(const float* a, const float* b, float* result, int count) {
  for (int i = 0; i < count; ++i) result[i] = iou(reinterpret_cast<const Box*>(a)[i], reinterpret_cast<const Box*>(b)[i]);
}
