// How the TensorRT plugin launches RoIAlign. These functions return NULL, or a message that says what is wrong.
#pragma once

#include <cuda_runtime_api.h>

#include "arguments.h"

namespace diffdet {

const char* invalid(const DiffdetRoiAlign& args);

// These neither allocate nor wait, so they can be captured in a CUDA graph.
const char* launch_roi_align(const DiffdetRoiAlign& args, cudaStream_t stream);
const char* launch_filtered_roi_align(const DiffdetFilteredRoiAlign& args, cudaStream_t stream);

}  // namespace diffdet
