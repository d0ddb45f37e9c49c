// Bilinear resizing of 8-bit images, in the fixed-point arithmetic of OpenCV or of Pillow.
//
// A model has seen one library's rounding, and a grey level's difference moves its boxes.
#include "common.cuh"

namespace diffdet {
namespace {

DIFFDET_SHARED int limit(int x, int low, int high) { return x < low ? low : x > high ? high : x; }

DIFFDET_SHARED int channel(const DiffdetResize& args, int x, int y, int c) {
  return args.source[size_t(y) * args.pitch + size_t(x) * args.pixel_bytes + (args.bgr ? 2 - c : c)];
}

// OpenCV: two neighbours, with weights of 11 bits.
struct Pair {
  int first, second, first_weight, second_weight;

  DIFFDET_SHARED Pair(int index, int from, int to, bool snap_to_edge) {
    float position = float((index + 0.5) * (1 / (double(to) / from)) - 0.5);
    const int low = int(floorf(position));
    position = snap_to_edge && (low < 0 || low >= from - 1) ? 0 : position - low;
    first = limit(low, 0, from - 1), second = limit(low + 1, 0, from - 1);
    first_weight = int(rintf((1 - position) * 2048)), second_weight = int(rintf(position * 2048));
  }
};

DIFFDET_SHARED void interpolate(const DiffdetResize& args, int x, int y, uint8_t* rgb) {
  const Pair cols(x, args.source_width, args.width, true), rows(y, args.source_height, args.height, false);
  for (int c = 0; c < 3; ++c) {
    const auto across = [&](int row) {
      return (channel(args, cols.first, row, c) * cols.first_weight + channel(args, cols.second, row, c) * cols.second_weight) >> 4;
    };
    rgb[c] = ((rows.first_weight * across(rows.first) >> 16) + (rows.second_weight * across(rows.second) >> 16) + 2) >> 2;
  }
}

// Pillow: a triangle that widens as the image shrinks, with weights of 22 bits.
struct Triangle {
  int begin, end;
  double centre, slope, total;

  DIFFDET_SHARED Triangle(int index, int from, int to) {
    const double scale = double(from) / to, reach = fmax(scale, 1.0);
    centre = (index + 0.5) * scale, slope = 1 / reach, total = 0;
    begin = limit(int(centre - reach + 0.5), 0, from), end = limit(int(centre + reach + 0.5), 0, from);
    for (int i = begin; i < end; ++i) total += height(i);
  }
  DIFFDET_SHARED double height(int i) const { return fmax(1 - fabs((i - centre + 0.5) * slope), 0.0); }
  DIFFDET_SHARED int weight(int i) const { return int(0.5 + height(i) / total * (1 << 22)); }
};

DIFFDET_SHARED void average(const DiffdetResize& args, int x, int y, uint8_t* rgb) {
  const Triangle cols(x, args.source_width, args.width), rows(y, args.source_height, args.height);
  constexpr int kHalf = 1 << 21;
  int down[3] = {kHalf, kHalf, kHalf};
  for (int row = rows.begin; row < rows.end; ++row) {
    int across[3] = {kHalf, kHalf, kHalf};
    for (int col = cols.begin; col < cols.end; ++col)
      for (int c = 0, weight = cols.weight(col); c < 3; ++c) across[c] += channel(args, col, row, c) * weight;
    for (int c = 0, weight = rows.weight(row); c < 3; ++c) down[c] += limit(across[c] >> 22, 0, 255) * weight;
  }
  for (int c = 0; c < 3; ++c) rgb[c] = limit(down[c] >> 22, 0, 255);
}

DIFFDET_SHARED void make_pixel(const DiffdetResize& args, int x, int y) {
  uint8_t* rgb = args.canvas + 3 * (size_t(y) * args.canvas_width + x);
  if (x >= args.width || y >= args.height)
    rgb[0] = rgb[1] = rgb[2] = 0;
  else if (args.width == args.source_width && args.height == args.source_height)
    for (int c = 0; c < 3; ++c) rgb[c] = channel(args, x, y, c);
  else
    args.antialias ? average(args, x, y, rgb) : interpolate(args, x, y, rgb);
}

__global__ void resize_kernel(const DiffdetResize args) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  if (x < args.canvas_width) make_pixel(args, x, blockIdx.y);
}

const char* invalid(const DiffdetResize& args) {
  if (args.source_width < 1 || args.source_height < 1 || args.width < 1 || args.height < 1) return "a size is not positive";
  if (args.width > args.canvas_width || args.height > args.canvas_height) return "the canvas is too small";
  return args.pixel_bytes < 3 || args.pitch < size_t(args.source_width) * args.pixel_bytes ? "the pitch is too small" : nullptr;
}

}  // namespace
}  // namespace diffdet

const char* diffdet_resize(const DiffdetResize* args, void* stream) {
  if (const char* failure = diffdet::invalid(*args)) return failure;
  const dim3 grid(diffdet::divide_up(args->canvas_width, 256), args->canvas_height);
  diffdet::resize_kernel<<<grid, 256, 0, static_cast<cudaStream_t>(stream)>>>(*args);
  return diffdet::launch_failure();
}

const char* diffdet_resize_host(const DiffdetResize* args) {
  if (const char* failure = diffdet::invalid(*args)) return failure;
  for (int y = 0; y < args->canvas_height; ++y)
    for (int x = 0; x < args->canvas_width; ++x) diffdet::make_pixel(*args, x, y);
  return nullptr;
}
