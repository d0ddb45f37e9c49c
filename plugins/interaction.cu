// RoIAlign fused with a box's two products and their norms, on tensor cores:
//
//   output = ReLU(LN(ReLU(LN(RoI @ narrow)) @ widen))
//
// One block takes one box. Its two matrices stream into shared memory while it pools, and neither
// the RoI nor anything between the products reaches device memory.
#include "roi_align.cuh"

namespace diffdet {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kMaxRows = 49;  // bins^2
constexpr int kGroup = 4;     // samples whose 16 loads are in flight together

// A row's extra 16 bytes spread the rows of each 8 x 8 tile over all banks.
template <int C, int D>
struct Shared {
  Halves roi[kMaxRows][C / kField + 1], narrow[C][D / kField + 1], widen[D][C / kField + 1];
  Taps taps[kWarps][32];
};

#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ uint32_t offset_of(const void* shared) { return __cvta_generic_to_shared(shared); }

template <int kRows, int kPitch>
__device__ __forceinline__ void start_copy(Halves (&target)[kRows][kPitch], const Halves* source) {
  constexpr int kPacks = kPitch - 1;
  for (int i = threadIdx.x; i < kRows * kPacks; i += kThreads)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(offset_of(&target[i / kPacks][i % kPacks])), "l"(source + i));
}

// Adds a (16 x 16) times the tile of `matrix` at (16 k, 16 n) to two 16 x 8 accumulators.
template <int kRows, int kPitch>
__device__ __forceinline__ void multiply(float (*sums)[4], const uint32_t (&a)[4], const Halves (&matrix)[kRows][kPitch], int k, int n) {
  const int lane = threadIdx.x % 32;
  uint32_t b[4];
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
               : "r"(offset_of(&matrix[16 * k + lane % 16][2 * n + lane / 16])));
#pragma unroll
  for (int i = 0; i < 2; ++i)
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]));
}

__device__ __forceinline__ uint32_t pair(float low, float high) {
  const __half2 both = __floats2half2_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&both);
}

// A warp pools every eighth bin, a lane to 8 channels. Its lanes first locate 32 samples together.
template <int C, int D>
__device__ __forceinline__ void pool(Shared<C, D>& shared, const DiffdetRoiAlign& args) {
  constexpr int kPacks = C / kField;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Roi roi = place(args, blockIdx.x);
  const Halves* column = static_cast<const Halves*>(roi.data) + roi.first_cell * kPacks + min(lane, kPacks - 1);
  const int slots = max(1, divide_up(roi.samples(), kGroup)) * kGroup;  // per bin; spare ones weigh nothing
  const int total = divide_up(args.bins * args.bins - warp, kWarps) * slots;
  float sum[kField] = {};
  int bin = warp, left = slots;
  for (int start = 0; start < total; start += 32) {
    const int slot = start + lane, sample = slot % slots;
    __syncwarp();
    shared.taps[warp][lane] =
        slot < total && sample < roi.samples() ? locate(roi, args.bins, warp + slot / slots * kWarps, sample) : Taps{};
    __syncwarp();
    for (int first = 0; first < min(32, total - start); first += kGroup) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) accumulate(sum, shared.taps[warp][first + i], column, kPacks);
      if ((left -= kGroup)) continue;
      if (lane < kPacks) shared.roi[bin][lane] = finish<__half>(sum, args.orientations, roi.angle);
#pragma unroll
      for (int i = 0; i < kField; ++i) sum[i] = 0;
      bin += kWarps, left = slots;
    }
  }
}

// A warp takes 16 rows through both products, and writes the result over those rows of the RoI.
// In a fragment a lane holds columns 2 (lane % 4) and the next, of rows lane / 4 and 8 further on.
template <int C, int D>
__device__ __forceinline__ void filter(Shared<C, D>& shared, const DiffdetInteraction& args, int first_row, int rows) {
  const int lane = threadIdx.x % 32;
  float x[D / 8][4] = {};
#pragma unroll 4
  for (int k = 0; k < C / 16; ++k) {
    uint32_t a[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"(offset_of(&shared.roi[min(first_row + lane % 16, rows - 1)][2 * k + lane / 16]))
                 : "memory");
#pragma unroll
    for (int n = 0; n < D / 16; ++n) multiply(x + 2 * n, a, shared.narrow, k, n);
  }

  uint32_t narrowed[D / 16][4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float sum = 0, squares = 0;
#pragma unroll
    for (int n = 0; n < D / 8; ++n) sum += x[n][2 * half] + x[n][2 * half + 1];
    const float mean = lane_sum<4>(sum) / D;
#pragma unroll
    for (int i = 0; i < D / 4; ++i) {
      float& value = x[i / 2][2 * half + i % 2];
      value -= mean, squares += value * value;
    }
    const float gain = rsqrtf(lane_sum<4>(squares) / D + kEpsilon);
#pragma unroll
    for (int n = 0; n < D / 8; ++n) {
      const float2 scale = __half22float2(static_cast<const __half2*>(args.narrow_scale)[4 * n + lane % 4]);
      const float2 shift = __half22float2(static_cast<const __half2*>(args.narrow_shift)[4 * n + lane % 4]);
      narrowed[n / 2][2 * (n % 2) + half] = pair(rectify(x[n][2 * half] * gain * scale.x + shift.x),
                                                 rectify(x[n][2 * half + 1] * gain * scale.y + shift.y));
    }
  }

  __syncwarp();
#pragma unroll 2
  for (int n = 0; n < C / 16; ++n) {
    float y[2][4] = {};
#pragma unroll
    for (int k = 0; k < D / 16; ++k) multiply(y, narrowed[k], shared.widen, k, n);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (const int row = first_row + lane / 4 + 8 * (i % 2); row < rows)
        reinterpret_cast<uint32_t*>(&shared.roi[row][2 * n + i / 2])[lane % 4] = pair(y[i / 2][2 * (i % 2)], y[i / 2][2 * (i % 2) + 1]);
  }
}
#endif

template <int C, int D>
__global__ void __launch_bounds__(kThreads, 2) interaction_kernel(const DiffdetInteraction args) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<C, D>*>(memory);
  constexpr int kPacks = C / kField;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, rows = args.pool.bins * args.pool.bins;

  const Halves* matrices = static_cast<const Halves*>(args.matrices) + size_t(blockIdx.x) * 2 * D * kPacks;
  start_copy(shared.narrow, matrices);
  start_copy(shared.widen, matrices + D * kPacks);
  pool(shared, args.pool);
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  if (16 * warp < rows) filter(shared, args, 16 * warp, rows);

  const bool active = lane < kPacks;
  const Halves scale = static_cast<const Halves*>(args.wide_scale)[active ? lane : 0];
  const Halves shift = static_cast<const Halves*>(args.wide_shift)[active ? lane : 0];
  __syncthreads();
#pragma unroll 2
  for (int row = warp; row < rows; row += kWarps) {
    float y[kField] = {};
    if (active) add(y, shared.roi[row][lane]);
    normalise(y, kPacks, active, scale, shift, true);
    if (active) static_cast<Halves*>(args.pool.output)[(size_t(blockIdx.x) * rows + row) * kPacks + lane] = packed<__half>(y);
  }
#else
  __trap();
#endif
}

// Launches the kernel or, with no `args`, only finds out whether this GPU can.
template <int C, int D>
const char* launch(const DiffdetInteraction* args, void* stream) {
  constexpr auto kernel = interaction_kernel<C, D>;
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, kernel) ||
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<C, D>)))
    return launch_failure();
  if (attributes.ptxVersion < 80) return "it needs compute capability 8.0";
  if (args && args->pool.batch && args->pool.boxes_per_image)
    kernel<<<args->pool.batch * args->pool.boxes_per_image, kThreads, sizeof(Shared<C, D>), static_cast<cudaStream_t>(stream)>>>(*args);
  return launch_failure();
}

const char* dispatch(int channels, int dynamic, int bins, const DiffdetInteraction* args, void* stream) {
  if (bins * bins > kMaxRows) return "it takes at most 7 x 7 bins";
  if (channels == 256 && dynamic == 64) return launch<256, 64>(args, stream);
  if (channels == 96 && dynamic == 16) return launch<96, 16>(args, stream);
  return "it is compiled for the widths (256, 64) and (96, 16)";
}

}  // namespace
}  // namespace diffdet

int diffdet_has_interaction(int channels, int dynamic, int bins) {
  return !diffdet::dispatch(channels, dynamic, bins, nullptr, nullptr);
}

const char* diffdet_interaction(const DiffdetInteraction* args, void* stream) {
  if (const char* failure = diffdet::invalid(args->pool)) return failure;
  if (!args->pool.half || !diffdet::has_fields(args->pool)) return "it needs FP16 maps at 16-byte addresses";
  return diffdet::dispatch(args->pool.channels, args->dynamic, args->pool.bins, args, stream);
}
