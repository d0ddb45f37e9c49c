// The one argument of each kernel. plugins/kernels.py mirrors these structures.
//
// A box is five floats: cx, cy, w, h, angle. Nothing here or in a kernel includes a system header, so
// NVRTC compiles the kernels on a machine that has only a driver.
#pragma once

enum { DIFFDET_MAX_LEVELS = 6, DIFFDET_MAX_SAMPLES = 256, DIFFDET_MAX_CANDIDATES = 65536 };

struct DiffdetLevel {
  const void* data;  // (batch, height, width, channels)
  int height, width;
  float stride;
};

struct DiffdetRoiAlign {
  DiffdetLevel levels[DIFFDET_MAX_LEVELS];
  const float* boxes;  // (batch, boxes_per_image, 5), in input pixels
  void* output;        // (batch, boxes_per_image, bins * bins, channels)
  int level_count, batch, boxes_per_image, channels, bins;
  int samples;       // per bin and axis; 0 takes about one per cell
  int half;          // whether the levels and the output are FP16 rather than FP32
  int orientations;  // 8 for RiRoIAlign, which turns each field of 8 channels with the box; else 1
  float finest;      // a box leaves the first level when sqrt(w * h) reaches twice this
};

// All in FP16 at 16-byte addresses. There are at most 64 bins, and the channels (to 256) and `dynamic` (to 64) are
// multiples of 16.
struct DiffdetFilteredRoiAlign {
  DiffdetRoiAlign pooling;  // its output receives the filtered RoIs
  const void* narrow;       // (boxes of all images, channels, dynamic), without its bias
  const void* widen;        // (boxes of all images, dynamic, channels), likewise
  // The biases of `narrow` and of `widen`, the first norm's scales and shifts, and the second's, end to end.
  const void* parameters;
  int dynamic;
  int pitch;  // values from one box's matrix to the next box's
};

struct DiffdetNms {
  const float* boxes;   // (batch, steps, boxes_per_step, 5)
  const float* scores;  // (batch, steps, boxes_per_step, classes), none negative
  // (batch, steps * boxes_per_step, 7): box, score and class of each step's `boxes_per_step` best
  // (box, class) pairs, best first. The class of a suppressed row is -1.
  float* detections;
  unsigned long long* keys;  // (batch, steps * boxes_per_step), a workspace
  unsigned* masks;           // (batch, a word for each 32 rows, rows), a workspace
  int steps, batch, boxes_per_step, classes;
  float threshold;
};

// Scales an image into the top left of an RGB canvas, and makes the rest black.
struct DiffdetResize {
  const unsigned char* image;
  unsigned char* canvas;  // (canvas_height, canvas_width, 3)
  int* table;             // (width + height, 2 + taps), a workspace
  long long pitch;        // bytes from one row of the source to the next
  int source_height, source_width, height, width, canvas_height, canvas_width;
  int pixel_bytes;  // 3, or 4 to skip alpha
  int bgr;
  int antialias;  // Pillow's filter; otherwise OpenCV's
  int taps;       // the most source pixels that one pixel reads along an axis
};

// The rest take FP16 at 16-byte addresses, and maps shaped (batch, height, width, channels).

// LayerNorm(input + residual) over rows of `width`, and perhaps ReLU. `residual` may be NULL.
struct DiffdetNorm {
  const void *input, *residual, *scale, *shift;
  void* output;
  int rows, width, relu;
};

// map += bias + the nearest-neighbour enlargement of `coarser`, which may be NULL.
struct DiffdetMerge {
  void* map;
  const void *bias, *coarser;
  int batch, channels, height, width;
};

// 3 x 3, with a stride of 2 and a padding of 1.
struct DiffdetMaxPool {
  const void* input;
  void* output;
  int batch, channels, height, width;
};

// Normalises RGB pixels, zeroes those beyond each image's (height, width) in `sizes`, and packs them.
struct DiffdetStemInput {
  const unsigned char* image;
  const float *sizes, *mean, *deviation;
  void* output;  // (batch, height / 2 + 3, width / 2 + 3, 2, 2, 4), starting 4 pixels up and to the left
  int batch, height, width;
};
