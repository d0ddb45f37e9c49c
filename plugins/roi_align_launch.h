// How the TensorRT plugin launches RoIAlign. Both functions return NULL, or a message that says what is wrong.
#pragma once

#include <cuda_runtime_api.h>

#include "arguments.h"

namespace diffdet {

const char* invalid(const DiffdetRoiAlign& args);

// Neither allocates nor waits, so it can be captured in a CUDA graph.
const char* launch_roi_align(const DiffdetRoiAlign& args, cudaStream_t stream);

}  // namespace diffdet
