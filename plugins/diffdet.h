// The C interface of libdiffdet_plugins.so. plugins/native.py mirrors these structures.
//
// A box is five floats: cx, cy, w, h, angle. Functions return NULL, or a message if they fail.
// Those that take a stream only launch kernels: they neither allocate nor wait, so they can be
// captured in a CUDA graph. Each `_host` twin runs the same arithmetic on host memory.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define DIFFDET_API extern "C" __attribute__((visibility("default")))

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

struct DiffdetNms {
  const float* boxes;   // (batch, steps, boxes_per_step, 5)
  const float* scores;  // (batch, steps, boxes_per_step, classes), none negative
  // (batch, steps * boxes_per_step, 7): box, score and class of each step's `boxes_per_step` best
  // (box, class) pairs, best first. The class of a suppressed row is -1.
  float* detections;
  void* workspace;  // diffdet_nms_workspace() bytes; unused on the host
  int steps, batch, boxes_per_step, classes;
  float threshold;
};

// Scales an image into the top left of an RGB canvas, and makes the rest black.
struct DiffdetResize {
  const uint8_t* source;
  uint8_t* canvas;  // (canvas_height, canvas_width, 3)
  size_t pitch;     // bytes from one row of the source to the next
  int source_height, source_width, height, width, canvas_height, canvas_width;
  int pixel_bytes;  // 3, or 4 to skip alpha
  int bgr;
  int antialias;  // Pillow's filter; otherwise OpenCV's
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
  const uint8_t* image;
  const float *sizes, *mean, *deviation;
  void* output;  // (batch, height / 2 + 3, width / 2 + 3, 2, 2, 4), starting 4 pixels up and to the left
  int batch, height, width;
};

DIFFDET_API const char* diffdet_roi_align(const DiffdetRoiAlign* args, void* stream);
DIFFDET_API const char* diffdet_roi_align_host(const DiffdetRoiAlign* args);

DIFFDET_API size_t diffdet_nms_workspace(const DiffdetNms* args);
DIFFDET_API const char* diffdet_nms(const DiffdetNms* args, void* stream);
DIFFDET_API const char* diffdet_nms_host(const DiffdetNms* args);
DIFFDET_API void diffdet_iou_host(const float* a, const float* b, float* iou, int count);

DIFFDET_API const char* diffdet_resize(const DiffdetResize* args, void* stream);
DIFFDET_API const char* diffdet_resize_host(const DiffdetResize* args);

DIFFDET_API const char* diffdet_norm(const DiffdetNorm* args, void* stream);
DIFFDET_API const char* diffdet_merge(const DiffdetMerge* args, void* stream);
DIFFDET_API const char* diffdet_merge_host(const DiffdetMerge* args);
DIFFDET_API const char* diffdet_max_pool(const DiffdetMaxPool* args, void* stream);
DIFFDET_API const char* diffdet_max_pool_host(const DiffdetMaxPool* args);
DIFFDET_API const char* diffdet_stem_input(const DiffdetStemInput* args, void* stream);
DIFFDET_API const char* diffdet_stem_input_host(const DiffdetStemInput* args);

// The major version of the TensorRT headers used, or 0 if the library has no TensorRT plugins.
DIFFDET_API int diffdet_tensorrt_major(void);
