// Bilinear resizing of 8-bit images, in the fixed-point arithmetic of OpenCV or of Pillow.
//
// A model has seen one library's rounding, and a grey level's difference moves its boxes. Both libraries
// compute their weights in FP64, which an Orin runs at 1/64 of the rate. So one launch tabulates the weights
// of each column and row, and the launch over the pixels needs only integers.
#include "common.cuh"

namespace diffdet {

// The source pixels that one column or row reads: `count` of them from `first`. Its weights follow it in the table.
struct Span {
  int first, count;

  DIFFDET_DEVICE int* weights() { return reinterpret_cast<int*>(this + 1); }
};

// Columns come first in the table, and then rows.
DIFFDET_DEVICE Span& span_at(const DiffdetResize& args, int entry) {
  return *reinterpret_cast<Span*>(args.table + size_t(entry) * (2 + args.taps));
}

DIFFDET_DEVICE int limit(int x, int low, int high) { return x < low ? low : x > high ? high : x; }

DIFFDET_DEVICE int channel(const DiffdetResize& args, int x, int y, int c) {
  return args.image[y * args.pitch + size_t(x) * args.pixel_bytes + (args.bgr ? 2 - c : c)];
}

// OpenCV: two neighbours, with weights of 11 bits. At an edge both are the same pixel, and `count` is 1.
DIFFDET_DEVICE void weigh_pair(Span& span, int index, int from, int to, bool snap_to_edge) {
  float position = float((index + 0.5) * (1 / (double(to) / from)) - 0.5);
  const int low = int(floorf(position));
  position = snap_to_edge && (low < 0 || low >= from - 1) ? 0 : position - low;
  span.first = limit(low, 0, from - 1);
  span.count = limit(low + 1, 0, from - 1) - span.first + 1;
  span.weights()[0] = int(rintf((1 - position) * 2048));
  span.weights()[1] = int(rintf(position * 2048));
}

DIFFDET_DEVICE int interpolate(const DiffdetResize& args, Span& cols, Span& rows, int c) {
  int sum = 2;
  for (int i = 0; i < 2; ++i) {
    const int row = rows.first + i * (rows.count - 1);
    const int left = channel(args, cols.first, row, c), right = channel(args, cols.first + cols.count - 1, row, c);
    sum += rows.weights()[i] * ((left * cols.weights()[0] + right * cols.weights()[1]) >> 4) >> 16;
  }
  return sum >> 2;
}

// Pillow: a triangle that widens as the image shrinks, with weights of 22 bits.
DIFFDET_DEVICE void weigh_triangle(Span& span, int index, int from, int to) {
  const double scale = double(from) / to, reach = fmax(scale, 1.0), centre = (index + 0.5) * scale, slope = 1 / reach;
  span.first = limit(int(centre - reach + 0.5), 0, from);
  span.count = limit(int(centre + reach + 0.5), 0, from) - span.first;
  const auto height = [&](int i) { return fmax(1 - fabs((span.first + i - centre + 0.5) * slope), 0.0); };
  double total = 0;
  for (int i = 0; i < span.count; ++i) total += height(i);
  for (int i = 0; i < span.count; ++i) span.weights()[i] = int(0.5 + height(i) / total * (1 << 22));
}

DIFFDET_DEVICE int average(const DiffdetResize& args, Span& cols, Span& rows, int c) {
  constexpr int kRounding = 1 << 21;
  int down = kRounding;
  for (int j = 0; j < rows.count; ++j) {
    int across = kRounding;
    for (int i = 0; i < cols.count; ++i) across += channel(args, cols.first + i, rows.first + j, c) * cols.weights()[i];
    down += limit(across >> 22, 0, 255) * rows.weights()[j];
  }
  return limit(down >> 22, 0, 255);
}

// One thread tabulates each column or row. An image that keeps its size needs no table.
DIFFDET_KERNEL diffdet_resize_table(const DiffdetResize args) {
  const int entry = blockIdx.x * blockDim.x + threadIdx.x;
  if (entry >= args.width + args.height) return;
  const bool column = entry < args.width;
  const int index = column ? entry : entry - args.width;
  const int from = column ? args.source_width : args.source_height, to = column ? args.width : args.height;
  if (args.antialias)
    weigh_triangle(span_at(args, entry), index, from, to);
  else
    weigh_pair(span_at(args, entry), index, from, to, column);
}

// One thread writes each pixel of the canvas. The grid is (blocks along a row, rows).
DIFFDET_KERNEL diffdet_resize(const DiffdetResize args) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y;
  if (x >= args.canvas_width) return;
  Byte* rgb = args.canvas + 3 * (size_t(y) * args.canvas_width + x);
  for (int c = 0; c < 3; ++c) {
    if (x >= args.width || y >= args.height)
      rgb[c] = 0;
    else if (args.width == args.source_width && args.height == args.source_height)
      rgb[c] = channel(args, x, y, c);
    else if (args.antialias)
      rgb[c] = average(args, span_at(args, x), span_at(args, args.width + y), c);
    else
      rgb[c] = interpolate(args, span_at(args, x), span_at(args, args.width + y), c);
  }
}

}  // namespace diffdet
