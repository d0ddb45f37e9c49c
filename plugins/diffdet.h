// The C interface of libdiffdet_plugins.so. plugins/native.py mirrors these structures.
//
// A box is five floats: cx, cy, w, h, angle. Functions return NULL, or a message if they fail.
// Those that take a stream only launch kernels: they neither allocate nor wait, so they can be
// captured in a CUDA graph. Each `_host` twin runs the same arithmetic on host memory.
#pragma once

#include <stddef.h>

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

DIFFDET_API const char* diffdet_roi_align(const DiffdetRoiAlign* args, void* stream);
DIFFDET_API const char* diffdet_roi_align_host(const DiffdetRoiAlign* args);

DIFFDET_API size_t diffdet_nms_workspace(const DiffdetNms* args);
DIFFDET_API const char* diffdet_nms(const DiffdetNms* args, void* stream);
DIFFDET_API const char* diffdet_nms_host(const DiffdetNms* args);
DIFFDET_API void diffdet_iou_host(const float* a, const float* b, float* iou, int count);

// The major version of the TensorRT headers used, or 0 if the library has no TensorRT plugins.
DIFFDET_API int diffdet_tensorrt_major(void);
